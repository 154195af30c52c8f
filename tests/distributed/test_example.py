"""The example learns under torchrun, and its losses do not depend on the number of ranks."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .world import LOOPBACK

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "context_parallel.py")


def _train(device):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(EXAMPLE)["train"](torch.device(device), 96, 3, False)
    return output.getvalue()


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_it_learns(smallest):
    first, second, third = losses(smallest.run(_train, smallest.device)[0])
    assert first > second > third


def test_two_ranks_under_torchrun_match_four(four_cpus):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = subprocess.check_output(
        [*torchrun, *on_loopback, EXAMPLE, "--length=96", "--steps=3"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        text=True,
        timeout=180,
    )
    assert losses(output) == pytest.approx(losses(four_cpus.run(_train, "cpu")[0]), abs=2e-4)
