"""The sharded functions beside activation checkpointing, autocast and inference mode."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from . import calls
from .calls import attention_call, conv_call, delta_call

every_function = pytest.mark.parametrize(
    ("make", "sizes"),
    [(attention_call, {}), (attention_call, {"heads": (2, 1)}), (delta_call, {}), (conv_call, {})],
    ids=["heads", "ring", "delta", "conv"],
)


def _run_checkpointed(call):
    def function(**arguments):
        return checkpoint(lambda: calls.distributed(call)(**arguments), use_reentrant=False)

    return calls.run_sharded(call, "zigzag", function=function)


@every_function
def test_checkpointing(pair, make, sizes):
    call = make(pair, **sizes)
    calls.assert_matches(pair.run(_run_checkpointed, call), call)


def _run_autocast(call):
    """The results from bf16 inputs, and from the same values in fp32 under autocast."""
    call = calls.local_part(call)
    wide = call.map(lambda _, x: x.float())
    expected = calls.distributed(call)(**call.tensors, **call.options)
    with torch.inference_mode(), torch.autocast(expected[0].device.type, torch.bfloat16):
        return calls.distributed(call)(**wide.tensors, **call.options), expected


@every_function
def test_autocast_in_inference_mode(pair, make, sizes):
    for results, expected in pair.run(_run_autocast, make(pair, dtype=torch.bfloat16, **sizes)):
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
