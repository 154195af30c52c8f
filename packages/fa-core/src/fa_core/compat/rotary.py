"""The rotary arguments of `flash_attn_with_kvcache`, and the two ways in which they are applied."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core import ops
from fa_core.api import cache_checks, checks
from fa_core.api.options import make_call
from fa_core.backend import Call, Rotary, in_place, sequences
from fa_core.compat.options import Options
from fa_core.ops.cache_checks import check_positions


def from_arguments(
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    options: Options,
    first_positions: Tensor | None = None,
    is_chunked: bool = False,
) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None or cos.ndim != 2 or sin.shape != cos.shape or not len(cos):
        shapes = [None if x is None else tuple(x.shape) for x in (cos, sin)]
        raise ValueError(
            "rotary_cos and rotary_sin must both have shape (positions, rotary_dim / 2), "
            f"got {shapes[0]} and {shapes[1]}"
        )
    # FlashAttention puts all of a sequence's queries at its first new position unless they are
    # masked by position.
    sides = [side for side in options["window"] or () if side is not None and side >= 0]
    counts_queries = options["causal"] or len(sides) > 0 or is_chunked
    return Rotary(cos, sin, first_positions, bool(interleaved), counts_queries)


def checked(rotary: Rotary, q: Tensor, batch: int) -> Rotary:
    cos, sin, first = rotary.cos, rotary.sin, rotary.first_positions
    checks.check_tensor_on(q.device, "rotary_cos", cos)
    checks.check_tensor_on(q.device, "rotary_sin", sin)
    if 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos must have at most half the head dim, {q.shape[-1]}, as columns, "
            f"got {cos.shape[1]}"
        )
    in_place.refuse_gradients(
        "flash_attn_with_kvcache", "flash_attn_func", rotary_cos=cos, rotary_sin=sin
    )
    if first is None:
        return rotary
    checks.check_indices(q.device, "rotary_seqlens", first)
    checks.check_broadcast("rotary_seqlens", first.shape, (batch,), "(batch,)")
    return rotary._replace(first_positions=sequences.as_int32(first.expand(batch)))


def attend(
    rotary: Rotary, q: Tensor, k_cache: Tensor, v_cache: Tensor, arguments: Options
) -> tuple[Tensor, Tensor]:
    """Leave the rotation to the plan. `arguments` are keywords of `attention_with_kvcache`."""
    rest = {name: value for name, value in arguments.items() if name not in ("k", "v")}
    new: Options = {"new_k": arguments["k"], "new_v": arguments["v"]}
    call = make_call(q, k_cache, v_cache, **new, **rest)
    return ops.attend_rotated(cache_checks.checked(call), rotary)


def applied(rotary: Rotary, call: Call, cu_seqlens_k: Tensor | None) -> tuple[Tensor, Tensor]:
    """q and the new keys, which have these boundaries, turned by PyTorch."""
    assert call.new_k is not None
    of_q, of_k = rotary.positions(call, cu_seqlens_k)
    if not torch.compiler.is_compiling() and sequences.checks_requested(call.q):
        check_positions(rotary, of_q, of_k)
    return rotary.turned(call.q, of_q), rotary.turned(call.new_k, of_k)
