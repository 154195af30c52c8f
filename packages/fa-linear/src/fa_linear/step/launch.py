"""The step on a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear import checks, host
from fa_linear.step.call import DeltaStepCall
from fa_linear.step.variants import DeltaStepVariant


def step(call: DeltaStepCall) -> Tensor:
    q, k, v, g, beta, state = call[:6]
    checks.check_kernels_accept("q", q, host.DTYPES)
    checks.check_kernel_head_dims(q, v)
    if not v.numel() or not state.numel():
        return v.new_zeros(v.shape)

    g, beta = (gate.to(host.common_dtype(q, gate)) for gate in (g, beta))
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


def _has_vectors(state: Tensor) -> bool:
    pool, head, row, column = state.stride()
    in_fours = not (pool | head | row | state.shape[3]) % 4
    return column == 1 and in_fours and not state.data_ptr() % host.VECTOR_BYTES
