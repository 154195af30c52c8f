"""Time the gated delta rule, forward and backward, alone or beside fla-core's forward."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from timing import cpu_milliseconds, gpu_milliseconds
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

import fa_linear

DIM = 128
ROUNDS = 3
# Each of two bf16 implementations is about 0.4% from the exact result, in root mean square.
AGREEMENT = 2 * torch.finfo(torch.bfloat16).eps


class Shape(NamedTuple):
    batch: int
    seq: int
    heads: int
    v_heads: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.seq}, {self.heads} / {self.v_heads}"


SHAPES = (Shape(1, 8192, 16, 32), Shape(8, 4096, 16, 32), Shape(1, 32768, 4, 8))
SMALL = Shape(2, 1000, 2, 4)


def make_inputs(shape: Shape, device: str) -> list[Tensor]:
    """q, k, v, g and beta."""
    torch.manual_seed(0)
    randn = partial(torch.randn, device=device)
    tokens = (shape.batch, shape.seq)
    q, k = (normalize(randn(*tokens, shape.heads, DIM), dim=-1).bfloat16() for _ in range(2))
    v = randn(*tokens, shape.v_heads, DIM, dtype=torch.bfloat16)
    g = logsigmoid(randn(*tokens, shape.v_heads)) / 16
    return [q, k, v, g, randn(*tokens, shape.v_heads).sigmoid()]


def fla_forward(inputs: list[Tensor], final_state: bool) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    with torch.no_grad():
        return chunk_gated_delta_rule(*inputs, output_final_state=final_state)


def agrees_with_fla(shape: Shape) -> bool:
    inputs = make_inputs(shape, "cuda")
    ours = fa_linear.gated_delta_rule(*inputs, return_final_state=True)
    theirs = fla_forward(inputs, final_state=True)
    agrees = True
    for name, x, y in zip(("output", "final state"), ours, theirs, strict=True):
        difference = float((x.float() - y.float()).norm() / y.float().norm())
        close = difference <= AGREEMENT  # false for NaN
        verdict = "agrees with" if close else "DIFFERS from"
        print(f"{shape}: the {name} {verdict} fla's, relative rms difference {difference:.2g}")
        agrees &= close
    return agrees


def contenders(shape: Shape, device: str, with_fla: bool) -> dict[str, Callable[[], object]]:
    inputs = [x.requires_grad_() for x in make_inputs(shape, device)]
    out = fa_linear.gated_delta_rule(*inputs)
    dout = torch.randn_like(out)
    calls: dict[str, Callable[[], object]] = {
        "forward": lambda: fa_linear.gated_delta_rule(*inputs),
        "backward": lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True),
    }
    if with_fla:
        # With the final state, as in the check, so that Triton tunes one set of kernels.
        calls["fla forward"] = lambda: fla_forward(inputs, final_state=True)
    return calls


def measure(shape: Shape, device: str, with_fla: bool) -> dict[str, float]:
    """Median milliseconds. The contenders take turns, as the card's clock drifts."""
    calls = contenders(shape, device, with_fla)
    for call in calls.values():
        call()  # compiles
    timer = gpu_milliseconds if device == "cuda" else cpu_milliseconds
    rounds = [{name: timer(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--fla", action="store_true", help="also time and compare fla-core's forward")
    mode.add_argument(
        "--fla-check", action="store_true", help="only compare with fla-core, on one small shape"
    )
    mode.add_argument("--cpu", action="store_true", help="try the script on one small CPU shape")
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --cpu tries the script without one")
    if options.fla_check:
        return 0 if agrees_with_fla(SMALL) else 1

    device, shapes = ("cpu", (SMALL,)) if options.cpu else ("cuda", SHAPES)
    machine = "CPU" if options.cpu else torch.cuda.get_device_name()
    print(f"{machine}, PyTorch {torch.__version__}, bf16, dk = dv = {DIM}")
    print("batch x seq, heads / v heads")
    for shape in shapes:
        times = measure(shape, device, options.fla)
        cells = [f"{name} {milliseconds:.3f} ms" for name, milliseconds in times.items()]
        if options.fla:
            cells.append(f"fla / ours {times['fla forward'] / times['forward']:.2f}")
        print(f"{shape!s:<22}", "   ".join(cells), flush=True)
    agreements = [agrees_with_fla(shape) for shape in shapes if options.fla]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
