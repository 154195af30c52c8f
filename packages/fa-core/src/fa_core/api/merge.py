"""Combining attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fa_core.backend import lse_dtype
from fa_core.backend.checks import check_tensor


def merge_attention(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Merge the results of the same queries over disjoint keys into the result over all of them.

    Args:
        outs: The partial outputs, dense or packed: a sequence, or one tensor stacked on axis 0.
        lses: Their `lse`s, likewise. Where one is -inf, that part's output is ignored.

    Returns:
        `(out, lse)`, both differentiable. Give `sinks` to one of the parts only.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    _check_parts(outs, lses)
    dtype = torch.promote_types(lse_dtype(outs[0].dtype), lse_dtype(lses[0].dtype))
    stacked = torch.stack(lses).to(dtype)

    # Rows that are empty in every part get harmless values first: a NaN that is masked only
    # afterwards would still reach the gradients.
    peak = stacked.detach().amax(0)
    no_keys = peak == -math.inf
    peak = peak.masked_fill(no_keys, 0)
    weights = (stacked - peak).exp()
    total = weights.sum(0).masked_fill(no_keys, 1)
    lse = (peak + total.log()).masked_fill(no_keys, -math.inf)

    shares = (weights / total).mT.unsqueeze(-1)
    ignored = (stacked == -math.inf).mT.unsqueeze(-1)
    out = outs[0].masked_fill(ignored[0], 0) * shares[0]
    for index in range(1, len(outs)):
        out = out + outs[index].masked_fill(ignored[index], 0) * shares[index]
    return out.to(outs[0].dtype).contiguous(), lse


def _parts(name: str, parts: object) -> list[Tensor]:
    if isinstance(parts, Tensor):
        parts = parts.unbind(0) if parts.ndim else ()
    if not isinstance(parts, Sequence):
        raise TypeError(
            f"{name} must be a sequence of tensors or a stacked tensor, got {type(parts).__name__}"
        )
    if len(parts) == 0:
        raise ValueError(f"{name} must have at least one part, got none")
    for index, part in enumerate(parts):
        check_tensor(f"{name}[{index}]", part)
        if not part.is_floating_point():
            raise TypeError(f"{name}[{index}] must have a floating-point dtype, got {part.dtype}")
        if part.dtype != parts[0].dtype:
            raise TypeError(
                f"{name}[{index}] must have the dtype of {name}[0], {parts[0].dtype}, "
                f"got {part.dtype}"
            )
    return list(parts)


def _check_parts(outs: list[Tensor], lses: list[Tensor]) -> None:
    if len(lses) != len(outs):
        raise ValueError(f"lses must have as many parts as outs, {len(outs)}, got {len(lses)}")
    first = outs[0]
    if first.ndim not in (3, 4):
        raise ValueError(
            "outs[0] must have shape (batch, seq, heads, dim) or (total, heads, dim), "
            f"got {tuple(first.shape)}"
        )
    *batch, rows, heads, _ = first.shape
    expected = (("outs", outs, tuple(first.shape)), ("lses", lses, (*batch, heads, rows)))
    for name, parts, shape in expected:
        for index, part in enumerate(parts):
            if tuple(part.shape) != shape:
                raise ValueError(
                    f"{name}[{index}] must have shape {shape}, got {tuple(part.shape)}"
                )
            if part.device != first.device:
                raise ValueError(
                    f"{name}[{index}] must be on the device of outs[0], {first.device}, "
                    f"got {part.device}"
                )
