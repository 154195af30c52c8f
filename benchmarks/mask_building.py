"""The wall time of building a mask from a rule, in turns with FlexAttention's as it comes."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from harness.grids import BLOCK_MASKS
from harness.inputs import mask_arguments
from harness.timing import TurnTimer
from torch.nn.attention.flex_attention import create_block_mask

import fa_core as fa

BUILDERS = (fa.block_mask, create_block_mask)
MOST_TOKENS = 32_768  # `create_block_mask` holds every score's index at once


def build(builder: Callable[..., object], arguments: tuple[object, ...], device: str) -> None:
    """To its end, so that no build hides the host's time for the next."""
    builder(*arguments, device=device)
    torch.get_device_module(device).synchronize()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--smoke", action="store_true", help="try it on the CPU, with tiny shapes")
    options = parser.parse_args()
    device = "cpu" if options.smoke else "cuda"
    for case in BLOCK_MASKS:
        if case.dim == BLOCK_MASKS[0].dim and case.seq_q <= MOST_TOKENS:
            arguments = mask_arguments(case.for_smoke() if options.smoke else case)
            timers = [TurnTimer(partial(build, x, arguments, device), device) for x in BUILDERS]
            turns = [[x.eager_turn()["eager"] for x in timers] for _ in range(options.rounds)]
            ours, flex = map(statistics.median, zip(*turns, strict=True))
            name = f"{case.mask}-{case.seq_q}"
            print(f"{name:<28} fa {ours:6.2f} ms, FlexAttention {flex:6.2f} ms: {flex / ours:.2f}x")
