"""KDA on a GPU. Its records are large, so the backward writes them anew and nothing is saved."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear import host
from fa_linear._toolkit.primitives.layout import readable, trimmed
from fa_linear.delta.call import DeltaCall, DeltaGradients
from fa_linear.delta.fused.variants import FusedKdaVariant, fuses
from fa_linear.delta.kda.config import DK, TUNING
from fa_linear.delta.kda.variants import KdaVariant
from fa_linear.delta.kernels.config import tuning_for
from fa_linear.delta.kernels.variants import DeltaVariant
from fa_linear.delta.launch import DeltaLaunch, empty_records


def check_head_dim(dk: int) -> None:
    if dk > DK:
        raise ValueError(
            f"q must have a head dim of at most {DK} on a GPU if g has a decay for each channel, "
            f"got {dk}"
        )


def kda_variant_for(
    backward: bool, dtype: torch.dtype, dv: int, packed: bool, arch: str
) -> DeltaVariant:
    dv, tuning = host.padded_head_dim(dv), tuning_for(arch, DK)
    problem = (backward, host.dtype_names(dtype), DK, dv, packed)
    if fuses(tuning, DK, dv):
        return FusedKdaVariant(*problem, tuning)
    return KdaVariant(*problem, TUNING)


def forward(call: DeltaCall) -> tuple[Tensor, Tensor | None]:
    return _launch(call, backward=False).forward()


def backward(call: DeltaCall, dout: Tensor, dfinal_state: Tensor | None) -> DeltaGradients:
    launch, heads = _launch(call, backward=True), call.q.shape[2]
    dq, dk, dv, dg, dbeta, dinitial_state = launch.backward(dout, dfinal_state, *launch.gates)
    if heads != dq.shape[2]:
        dq, dk = (dx.unflatten(2, (heads, -1)).sum(3, dtype=dx.dtype) for dx in (dq, dk))
    return dq, dk, dv, trimmed(dg, call.g.shape[3]), dbeta, dinitial_state


def _launch(call: DeltaCall, *, backward: bool) -> DeltaLaunch:
    q, k, v = call[:3]
    if (group := v.shape[2] // q.shape[2]) > 1:  # with their own decays, heads share no product
        q, k = (x.repeat_interleave(group, 2) for x in (q, k))
    call = call._replace(q=q, k=k, g=readable(call.g, DK))
    packed = call.cu_seqlens is not None
    variant = kda_variant_for(backward, q.dtype, v.shape[3], packed, host.arch(q.device))
    return DeltaLaunch(call, empty_records(call, variant.record_bytes), variant)
