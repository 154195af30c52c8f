"""The steps on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from fa_core.backend import Launcher
from fa_linear import checks, host
from fa_linear._toolkit.primitives.allocation import allocator
from fa_linear._toolkit.primitives.layout import readable, trimmed
from fa_linear.step.call import DeltaStepCall, DeltaStepsCall
from fa_linear.step.variants import DeltaStepsVariant, DeltaStepVariant
from fa_linear.streaming import pool


def check_accepted(q: Tensor, v: Tensor) -> None:
    checks.check_kernels_accept("q", q, host.DTYPES)
    checks.check_kernel_head_dims(q, v)


def step(call: DeltaStepCall) -> Tensor:
    q, k, v, g, beta, state = call[:6]
    check_accepted(q, v)
    if not v.numel() or not state.numel():
        return v.new_zeros(v.shape)

    g, beta = _readable_gate(g, q), _readable_gate(beta, q)
    slots = checks.as_int32(call.state_indices)
    out = v.new_empty(v.shape)
    torch.autograd.graph.increment_version(state)
    _step_launcher(q, g, beta, state)(
        q, k, v, g, beta, state, out, host.address(slots), call.output_scale, int(call.normalize_qk)
    )
    return out


def prepare_step(*tensors: Any) -> Callable[..., Tensor] | None:
    """A faster `ops.run_step` for tensors like these, if the kernel reads them as they are."""
    q, _, v, g, beta, state, slots = tensors
    check_accepted(q, v)
    are_readable = all(_readable_gate(x, q) is x for x in (g, beta))
    if not (v.numel() and state.numel() and are_readable and checks.as_int32(slots) is slots):
        return None
    launch, default_scale = _step_launcher(q, g, beta, state), q.shape[-1] ** -0.5
    new_out = allocator(v.shape, v.dtype, v.device)

    def run(*arguments: Any) -> Tensor:
        q, k, v, g, beta, state, slots, scale, normalize_qk = arguments
        pool.check_values(state, slots)
        out, scale = new_out(), default_scale if scale is None else scale
        _increment_version((state,))
        launch(q, k, v, g, beta, state, out, host.address(slots), scale, int(normalize_qk))
        return out

    return run


def _step_launcher(q: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Launcher:
    dtypes = (q.dtype, g.dtype, beta.dtype)
    return host.launcher(DeltaStepVariant.choose(dtypes, q.shape[2], _has_vectors(state)), q.device)


def steps(call: DeltaStepsCall) -> Tensor:
    q, k, v, g, beta, state = call[:6]
    dk, dv = state.shape[2:]
    g, beta = _readable_gate(g, q), _readable_gate(beta, q)
    variant = DeltaStepsVariant.choose(
        (q.dtype, g.dtype, beta.dtype, state.dtype), dk, g.ndim == 4, _layout(state)
    )
    q, k, v = readable(q, variant.dk), readable(k, variant.dk), readable(v, host.padded(dv))
    g = readable(g, variant.dk) if variant.is_kda else g
    # No warp takes the rows outside `cu_seqlens`.
    out = v.new_empty(v.shape) if call.cu_seqlens is None else v.new_zeros(v.shape)
    indices = [checks.as_int32(x) for x in (call.state_indices, call.cu_seqlens, call.save_indices)]
    torch.autograd.graph.increment_version(state)
    host.launcher(variant, q.device)(
        *(q, k, v, g, beta, state.mT if variant.layout == "keys" else state, out),
        *map(host.address, indices),
        *(call.sequences, call.output_scale, int(call.normalize_qk)),
    )
    return trimmed(out, dv)


def _readable_gate(gate: Tensor, q: Tensor) -> Tensor:
    return gate if gate.dtype in (torch.float32, q.dtype) else gate.float()


def _layout(state: Tensor) -> str:
    if _has_vectors(state):
        return "values"
    return "keys" if not state.shape[3] % 4 and _has_vectors(state.mT) else "any"


def _has_vectors(state: Tensor) -> bool:
    pool, head, row, column = state.stride()
    in_fours = not (pool | head | row | state.shape[3]) % 4
    return column == 1 and in_fours and not state.data_ptr() % host.VECTOR_BYTES
