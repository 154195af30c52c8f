"""The step's `torch.library` ops: `delta_step` for one plain token, `delta_steps` for the rest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import derivatives, in_place
from fa_linear import checks, selftest
from fa_linear.library import library
from fa_linear.step import launch, reference
from fa_linear.step.call import DeltaStepCall, DeltaStepsCall
from fa_linear.streaming import pool

library.define(
    "delta_step(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) state, "
    "Tensor? state_indices, float? scale, bool normalize_qk) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
library.define(
    "delta_steps(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) state, "
    "Tensor? state_indices, Tensor? cu_seqlens, Tensor? save_indices, float? scale, "
    "bool normalize_qk) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
delta_step = torch.ops.fa_linear.delta_step.default
delta_steps = torch.ops.fa_linear.delta_steps.default


def run_step(*arguments: Any) -> Tensor:
    call = DeltaStepCall._make(arguments)
    in_place.check_writable("state", call.state)
    pool.check_values(call.state, call.state_indices)
    return reference.step(call) if call.q.is_cpu else launch.step(call)


def run_steps(*arguments: Any) -> Tensor:
    call = DeltaStepsCall._make(arguments)
    in_place.check_writable("state", call.state)
    call = call._replace(cu_seqlens=checks.kernel_cu_seqlens(call.cu_seqlens, call.q.shape[1]))
    if call.save_indices is None:
        pool.check_values(call.state, call.state_indices)
    else:
        pool.check_saves(call.state, call.state_indices, call.save_indices, call.cu_seqlens)
    if not call.q.is_cpu:
        launch.check_accepted(call.q, call.v)
    if not (call.v.numel() and call.state.numel() and call.sequences):
        return call.v.new_zeros(call.v.shape)
    if call.q.is_cpu or not selftest.DELTA_STEPS.works(call.q.device):
        return reference.steps(call)
    return launch.steps(call)


def _fake_step(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return v.new_empty(v.shape)


for op, kernel in ((delta_step, run_step), (delta_steps, run_steps)):
    library.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, _fake_step, lib=library)
    derivatives.refuse_backward(library, op, "gated_delta_rule_step")
