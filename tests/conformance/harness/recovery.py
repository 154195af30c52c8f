"""What follows every test that used the GPU."""

import os

import torch

from .memory import release_large_cache


def leave_gpu_usable(request):
    """Keep one test's device fault or cached memory from failing the tests after it."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as fault:
        # A CUDA context never recovers from a fault. xdist replaces a worker that exits.
        if hasattr(request.config, "workerinput"):
            os._exit(1)
        request.session.shouldfail = f"the GPU faulted in {request.node.nodeid}: {fault}"
        raise
    release_large_cache()
