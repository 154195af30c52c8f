"""Whether to launch the kernels that have not yet run on a GPU."""

from __future__ import annotations

import torch

KDA, DELTA_STEPS, CONV_STEPS = FAMILIES = ("kda", "delta-steps", "conv-steps")

# The families to launch regardless, for tests and benchmarks. A backward has a thread of its own,
# so this holds for the whole process.
forced: set[str] = set()


def kernels_work(family: str, device: torch.device) -> bool:
    """The ops ask this on each call, and run their PyTorch reference on the GPU if it is False."""
    return family in forced


def describe(family: str, device: torch.device) -> str:
    """For `python -m fa_core info`."""
    if kernels_work(family, device):
        return "kernels"
    return "the PyTorch reference, because its kernels are not verified on this GPU"
