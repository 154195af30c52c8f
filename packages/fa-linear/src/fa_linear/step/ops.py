"""The step's `torch.library` op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import derivatives, in_place
from fa_linear.library import library
from fa_linear.step import launch, reference
from fa_linear.step.call import DeltaStepCall
from fa_linear.streaming import pool

library.define(
    "delta_step(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) state, "
    "Tensor? state_indices, float? scale, bool normalize_qk) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
delta_step = torch.ops.fa_linear.delta_step.default


def _step(*arguments: Any) -> Tensor:
    call = DeltaStepCall._make(arguments)
    in_place.check_writable("state", call.state)
    pool.check_values(call.state, call.state_indices)
    return reference.step(call) if call.q.is_cpu else launch.step(call)


def _fake_step(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return v.new_empty(v.shape)


library.impl("delta_step", _step, "CompositeExplicitAutograd")
torch.library.register_fake(delta_step, _fake_step, lib=library)
derivatives.refuse_backward(library, delta_step, "gated_delta_rule_step")
