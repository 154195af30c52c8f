"""An accepted SDPA call as a call of `attention`."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.api.attention import attention
from fa_core.integrations.sdpa.arguments import SdpaArguments

# Above `MASKING_BIAS`, and a power of 2, so that the sum which lifts a value to it is exact.
_LOWEST_FINITE_BIAS = -(2.0**127)


def attend(call: SdpaArguments) -> Tensor:
    batch = call.batch_shape()
    q, k, v = (_with_one_batch_axis(x, batch).transpose(1, 2) for x in call[:3])
    seq_q, seq_k = q.shape[1], k.shape[1]
    # SDPA's causal mask starts at the top left, and ours ends at the bottom right.
    key_range = None
    if call.is_causal and seq_q < seq_k:
        k, v = k[:, :seq_q], v[:, :seq_q]
    elif call.is_causal and seq_q > seq_k:
        ends = torch.arange(1, seq_q + 1, dtype=torch.int32, device=q.device)
        key_range = torch.stack([torch.zeros_like(ends), ends], -1).expand(q.shape[0], -1, -1)
    out = attention(
        q,
        k,
        v,
        causal=call.is_causal and key_range is None,
        key_range=key_range,
        scale=call.scale,
        bias=None if call.attn_mask is None else _bias(call.attn_mask, batch),
        dropout_p=call.dropout_p,
    ).transpose(1, 2)
    if len(batch) != 1:
        out = out.view(*batch, *out.shape[1:])
    # Callers `view` the result, which PyTorch lays out as the query.
    return out.contiguous() if call.query.is_contiguous() else out


def _with_one_batch_axis(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    if len(batch) == 1 and x.shape[0] == batch[0]:
        return x
    return x.expand(*batch, *x.shape[-3:]).reshape(-1, *x.shape[-3:])


def _bias(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    if mask.dtype not in (torch.bool, torch.float16):
        mask = _lifted(mask)
    if mask.ndim <= 3 or len(batch) == 1:
        return mask
    return _with_one_batch_axis(mask, batch)


def _lifted(mask: Tensor) -> Tensor:
    """To SDPA only -inf hides a key: a row that is all `finfo.min` takes the mean, and is not 0."""
    if not mask.requires_grad:  # so that an expanded mask is not written out
        mask = mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]
    return mask + (_LOWEST_FINITE_BIAS - mask.detach()).relu().nan_to_num(posinf=0)
