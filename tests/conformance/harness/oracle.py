"""Attention as its definition reads, with the score matrix written out and autograd's gradients.

It shares no code with the library. In float64 it is the oracle; in the dtype under test it is the
yardstick, which shows how much error that dtype excuses.
"""

from typing import NamedTuple

import torch

SCORES_AT_ONCE = 1 << 23


class Naive(NamedTuple):
    results: dict[str, torch.Tensor]
    row_sees_a_key: torch.Tensor  # in the shape of q without heads and dim
    key_is_seen: torch.Tensor


def naive_attention(
    inputs, dtype, *, causal=False, window=None, scale=None, softcap=None, dim_v=0, fp8_probs=False
):
    """Forward and backward, with every intermediate rounded to `dtype`."""
    packed = inputs.cu_seqlens_q is not None
    sequences = inputs.sequences() if packed else [(slice(None), slice(None))]
    q, k, v, dout, dlse, key_range, key_indices = (
        x[None] if packed and x is not None else x
        for x in (*inputs[:5], inputs.key_range, inputs.key_indices)
    )
    batch, seq_q, heads, dim = q.shape
    scale = dim**-0.5 if scale is None else scale
    wide = torch.promote_types(dtype, torch.float32)
    sinks = q.new_full((heads,), -torch.inf) if inputs.sinks is None else inputs.sinks

    out, dq, dk, dv = (x.new_zeros(x.shape, dtype=dtype) for x in (dout, q, k, v))
    lse = q.new_full((batch, heads, seq_q), -torch.inf, dtype=wide)
    dsinks = q.new_zeros(heads, dtype=wide)
    row_sees_a_key, key_is_seen = (x.new_zeros(x.shape[:2], dtype=torch.bool) for x in (q, k))

    shape = (batch, heads, seq_q, k.shape[1])
    dbias = None if inputs.bias is None else q.new_zeros(shape, dtype=wide)

    for number, (rows, keys) in enumerate(sequences):
        row_ranges = None if key_range is None else key_range[:, rows]
        visible = _visible(q[:, rows], k[:, keys], causal, window, row_ranges)
        if key_indices is not None:
            counts = _counts(key_indices[:, rows], visible.shape[2], heads)
            visible &= counts.any(1)
        row_sees_a_key[:, rows], key_is_seen[:, keys] = visible.any(2), visible.any(1)
        for entries, q_heads, kv_heads in _pieces(visible.shape, heads, k.shape[2]):
            at_q, at_k = (entries, rows, q_heads), (entries, keys, kv_heads)
            at_lse = (entries, q_heads, rows)
            operands = (q[at_q], k[at_k], v[at_k], sinks[q_heads])
            leaves = [x.detach().to(dtype).requires_grad_() for x in operands]
            at = (*at_lse, keys)
            added = _added(inputs, shape, at, number if packed else entries, wide)
            if key_indices is not None:  # a key that is listed twice has twice the weight
                weights = counts[entries, q_heads].to(wide).log()
                added = weights if added is None else added + weights
            dropout = 1 if inputs.dropout is None else inputs.dropout.expand(shape)[at].to(dtype)
            piece_out, piece_lse = _forward(
                *leaves, added, dropout, visible[entries], scale, softcap, fp8_probs
            )
            piece_dlse = torch.zeros_like(piece_lse) if dlse is None else dlse[at_lse].to(wide)
            dq[at_q], dk[at_k], dv[at_k], piece_dsinks, *piece_dbias = torch.autograd.grad(
                (piece_out, piece_lse),
                leaves if dbias is None else [*leaves, added],
                (dout[at_q].to(dtype), piece_dlse),
            )
            if dbias is not None:
                dbias[at] = piece_dbias[0]
            out[at_q], lse[at_lse] = piece_out.detach(), piece_lse.detach()
            dsinks[q_heads] += piece_dsinks

    dk[..., :dim_v] += dv[..., :dim_v]
    results = {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}
    if packed:
        results = {name: tensor[0] for name, tensor in results.items()}
        row_sees_a_key, key_is_seen = row_sees_a_key[0], key_is_seen[0]
    if inputs.sinks is not None:
        results["dsinks"] = dsinks
    if dbias is not None:
        results["dbias"] = dbias.sum_to_size(inputs.bias.shape)
    return Naive(results, row_sees_a_key, key_is_seen)


def _visible(q, k, causal, window, key_range):
    """The mask, as (batch, rows, keys)."""
    batch, seq_q, seq_k = *q.shape[:2], k.shape[1]
    key = torch.arange(seq_k, device=q.device)
    position = torch.arange(seq_q, device=q.device)[:, None] + seq_k - seq_q
    visible = torch.ones(batch, seq_q, seq_k, dtype=torch.bool, device=q.device)
    left, right = window or (None, None)
    if causal:
        visible &= key <= position
    if left is not None and left >= 0:
        visible &= key >= position - left
    if right is not None and right >= 0:
        visible &= key <= position + right
    if key_range is not None:
        visible &= (key >= key_range[..., :1]) & (key < key_range[..., 1:])
    return visible


def _counts(key_indices, keys, heads):
    """How often each row lists each key, as (batch, heads, rows, keys)."""
    listed = key_indices.long().transpose(1, 2)
    listed = listed.masked_fill((listed < 0) | (listed >= keys), keys)
    counts = listed.new_zeros(*listed.shape[:3], keys + 1)
    counts.scatter_add_(3, listed, torch.ones_like(listed))
    return counts[..., :keys].repeat_interleave(heads // counts.shape[1], 1)


def _added(inputs, shape, at, sequence, dtype):
    """What a bias and ALiBi add to one piece of the scores, or None."""
    if inputs.bias is None and inputs.alibi_slopes is None:
        return None
    bias = inputs.q.new_zeros(()) if inputs.bias is None else inputs.bias.detach()
    if bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -torch.inf)
    added = bias.expand(shape)[at].to(dtype, copy=True)
    if inputs.alibi_slopes is not None:
        sequences = shape[0] if inputs.cu_seqlens_q is None else len(inputs.cu_seqlens_q) - 1
        slopes = inputs.alibi_slopes.expand(sequences, shape[1])[sequence, at[1]]
        seq_q, seq_k = added.shape[2:]
        position, key = (torch.arange(n, device=added.device) for n in (seq_q, seq_k))
        added -= slopes[..., None, None].to(dtype) * (position[:, None] + seq_k - seq_q - key).abs()
    return added.requires_grad_()


def _pieces(mask_shape, heads, kv_heads):
    """Slices of the batch, query heads and KV heads whose scores fit in memory together."""
    batch, rows, keys = mask_shape
    group = heads // kv_heads
    groups_at_once = max(1, SCORES_AT_ONCE // max(1, group * rows * keys))
    batch_step = max(1, groups_at_once // kv_heads)
    for entry in range(0, batch, batch_step):
        for first in range(0, kv_heads, groups_at_once):
            last = first + groups_at_once
            entries = slice(entry, entry + batch_step)
            yield entries, slice(first * group, last * group), slice(first, last)


def _forward(q, k, v, sinks, added, dropout, visible, scale, softcap, fp8_probs):
    group = q.shape[2] // k.shape[2]
    k, v = (x.repeat_interleave(group, dim=2) for x in (k, v))
    scores = _product("bqhd,bkhd->bhqk", q, k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    visible = visible[:, None]
    if added is not None:
        scores, visible = (scores + added).to(scores.dtype), visible & (added > -torch.inf)
    scores = scores.masked_fill(~visible, -torch.inf)

    # The sink is one more column, without a value. A row with nothing at all gets a stand-in
    # there, which keeps NaN out of the gradients.
    sink = sinks[:, None, None].expand(*scores.shape[:3], 1)
    nothing = ~visible.any(3, keepdim=True) & sink.isneginf()
    logits = torch.cat([scores, sink.masked_fill(nothing, 0)], dim=3)

    probs = logits.softmax(3)[..., :-1]
    if fp8_probs and probs.numel():
        probs = probs + (_rounded_to_fp8(probs) - probs).detach()
    out = _product("bhqk,bkhd->bqhd", probs * dropout, v)
    lse = _widened(logits).logsumexp(3).masked_fill(nothing[..., 0], -torch.inf)
    return out, lse


def _rounded_to_fp8(probs):
    """Each row's largest is stored as 256, so that it is exact and few others underflow."""
    unit = probs.amax(3, keepdim=True).clamp(min=1e-30) / 256
    return (probs / unit).to(torch.float8_e4m3fn).to(probs.dtype) * unit


def _product(equation, a, b):
    # A half-precision matmul sums in fp32 and rounds once. Spelled out, it is fast on a CPU too.
    return torch.einsum(equation, _widened(a), _widened(b)).to(a.dtype)


def _widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))
