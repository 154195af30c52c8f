"""The steps on a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear import checks, host
from fa_linear._toolkit.primitives.layout import readable, trimmed
from fa_linear.step.call import DeltaStepCall, DeltaStepsCall
from fa_linear.step.variants import DeltaStepsVariant, DeltaStepVariant


def check_accepted(q: Tensor, v: Tensor) -> None:
    checks.check_kernels_accept("q", q, host.DTYPES)
    checks.check_kernel_head_dims(q, v)


def step(call: DeltaStepCall) -> Tensor:
    q, k, v, g, beta, state = call[:6]
    check_accepted(q, v)
    if not v.numel() or not state.numel():
        return v.new_zeros(v.shape)

    g, beta = _readable_gate(g, q), _readable_gate(beta, q)
    variant = DeltaStepVariant.choose(
        (q.dtype, g.dtype, beta.dtype), q.shape[2], _has_vectors(state)
    )
    slots = checks.as_int32(call.state_indices)
    out = v.new_empty(v.shape)
    torch.autograd.graph.increment_version(state)
    host.launcher(variant, q.device)(
        q, k, v, g, beta, state, out, host.address(slots), call.output_scale, int(call.normalize_qk)
    )
    return out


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
