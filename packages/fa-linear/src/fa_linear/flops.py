"""Formulas for `FlopCounterMode`: the products of each definition, whichever kernel runs it."""

from __future__ import annotations

import math

import torch

from fa_core.backend.flops import Shapes, register


def _delta_rule(shapes: Shapes) -> int:
    """A token meets the state in three products: k @ S, the update and q @ S."""
    return 3 * 2 * math.prod(shapes["v"]) * shapes["q"][-1]


def _conv(shapes: Shapes) -> int:
    return 2 * math.prod(shapes["x"]) * shapes["weight"][1]


register(torch.ops.fa_linear.gated_delta_rule_forward, _delta_rule)
register(torch.ops.fa_linear.delta_step, _delta_rule)
register(torch.ops.fa_linear.delta_steps, _delta_rule)
register(torch.ops.fa_linear.conv_forward, _conv)
register(torch.ops.fa_linear.conv_steps, _conv)
register(torch.ops.fa_linear.conv_step, _conv)
# Each product has two factors, whose gradients cost as much as it does.
register(torch.ops.fa_linear.gated_delta_rule_backward, lambda shapes: 2 * _delta_rule(shapes))
register(torch.ops.fa_linear.conv_backward, lambda shapes: 2 * _conv(shapes))
