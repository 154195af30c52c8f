"""The delta rule's error against float64, in thousandths of the result's norm.

Repeated keys are its worst case: a chunk's sums then cancel, and their roundings do not.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from delta_rule import Shape, fla_forward, make_inputs
from torch import Tensor

import fa_linear

SHAPE = Shape(1, 256, 2, 2)


def repeated_keys(inputs: list[Tensor]) -> list[Tensor]:
    q, k, v, g, beta = inputs
    k = k[:, :1].expand_as(k).contiguous()
    return [q, k, v, torch.full_like(g, -0.001), torch.full_like(beta, 0.835)]


def results(rule: Callable[..., Tensor], inputs: list[Tensor], dout: Tensor) -> dict[str, Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = rule(*leaves)
    gradients = torch.autograd.grad(out, leaves, dout.to(out))
    return dict(zip(("out", "dq", "dk", "dv", "dg", "dbeta"), (out, *gradients), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fla", action="store_true", help="also measure fla-core's forward")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    random = make_inputs(SHAPE, options.device)
    dout, rule = torch.randn_like(random[2]), fa_linear.gated_delta_rule
    for kind, inputs in (("random keys", random), ("repeated keys", repeated_keys(random))):
        exact = results(rule, [x.cpu().double() for x in inputs], dout)
        rows = {
            "fa, bf16": results(rule, inputs, dout),
            "fa, fp16": results(rule, [x.half() for x in inputs[:3]] + inputs[3:], dout),
        }
        if options.fla:
            rows["fla, bf16"] = {"out": fla_forward(inputs, final_state=True)[0]}
        for label, got in rows.items():
            errors = {n: (x.cpu() - exact[n]).norm() / exact[n].norm() for n, x in got.items()}
            figures = "  ".join(f"{name} {1e3 * error:.3g}" for name, error in errors.items())
            print(f"{kind:16}{label:12}{figures}", flush=True)


if __name__ == "__main__":
    main()
