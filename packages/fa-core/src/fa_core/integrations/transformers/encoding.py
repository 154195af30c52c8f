"""The tensor that the mask function sends to the attention function.

It is int32 `(batch, 1, rows, columns)`, which transformers takes for a finished mask. What the host
must know is in its shape, because that survives compiling, checkpointing and a change of device:

- A row for each query holds `lo`, `hi`, `own_key`, `is_real` and `faults`.
- The number of further columns has a bit each for `causal`, `is_final` and whether `faults` count.
- Rows after the queries' hold `real_keys`, laid end to end.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fa_core.integrations.transformers.intervals import Intervals

_COLUMNS = 5
_CAUSAL, _FINAL, _UNCHECKED = 1, 2, 4

# What may be done with a sealed mask: moving it, describing it, and offloading it.
_MOVING = frozenset(
    {"to", "cpu", "cuda", "contiguous", "clone", "detach", "requires_grad_", "pin_memory"}
)
_HARMLESS = frozenset(
    {
        *("__get__", "__set__", "__repr__", "__format__", "__len__", "__hash__", "__reduce_ex__"),
        *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset"),
        *("element_size", "get_device", "data_ptr", "untyped_storage", "record_stream"),
        *("view_as", "empty_like", "copy_"),
    }
)


class Mask(NamedTuple):
    keys: Intervals
    own_key: Tensor  # each query's index among the keys, which a static cache hides
    is_real: Tensor  # false for a query that is padding, unless it is the only query
    causal: bool  # whether `keys` lie within bottom-right causal
    real_keys: Tensor | None  # (batch, seq_k), if `keys` include padding
    is_final: bool  # whether `keys` already follow the call's packing, if it has one
    faults: Tensor | None  # as from `checks.faults`: the queries whose keys have gaps


class Sealed(Tensor):
    """An encoded mask that refuses to be computed with, where it might pass for a real one."""

    content: Tensor  # what our code reads, so that no compiled graph takes a subclass

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling():  # a layer that is compiled by itself
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        is_harmless = name in _HARMLESS or name.startswith(("is_", "_is_", "has_"))
        if is_harmless or name in _MOVING:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **(kwargs or {}))
                if name not in _MOVING:
                    return result
                if is_ours(result):
                    return result if isinstance(result, cls) else seal(result)
        raise NotImplementedError(
            "fa_core cannot run a model that computes with its attention mask, as this one does "
            f"in {name}: use another attn_implementation, or pass a 4-D attention_mask"
        )


def seal(tensor: Tensor) -> Tensor:
    sealed = tensor.as_subclass(Sealed)
    sealed.content = tensor
    return sealed


def unseal(tensor: Tensor) -> Tensor:
    return tensor.content if isinstance(tensor, Sealed) else tensor


def encode(mask: Mask, batch: int, seq_q: int) -> Tensor:
    flags = _CAUSAL * mask.causal + _FINAL * mask.is_final
    flags += _UNCHECKED * (mask.faults is not None)
    never_read = mask.own_key
    columns = [*mask.keys, mask.own_key, mask.is_real]
    columns += [never_read if mask.faults is None else mask.faults, *[never_read] * flags]
    table = torch.stack([x.expand(batch, seq_q) for x in columns], -1).int()
    if mask.real_keys is not None:
        width = len(columns)
        tail = pad(mask.real_keys.int(), (0, -mask.real_keys.shape[1] % width))
        table = torch.cat([table, tail.unflatten(1, (-1, width)).expand(batch, -1, -1)], 1)
    return table[:, None]


def is_ours(tensor: Tensor) -> bool:
    if tensor.dtype != torch.int32 or tensor.ndim != 4 or tensor.shape[1] != 1:
        return False
    return _COLUMNS <= tensor.shape[3] <= _COLUMNS + _CAUSAL + _FINAL + _UNCHECKED


def fits(tensor: Tensor, seq_q: int, seq_k: int) -> bool:
    rows, width = tensor.shape[2:]
    return rows == seq_q or rows == 1 or rows == seq_q + (seq_k + width - 1) // width


def decode(tensor: Tensor, seq_q: int, seq_k: int) -> Mask:
    table, real_keys = unseal(tensor)[:, 0], None
    if table.shape[1] > seq_q:
        table, real_keys = table[:, :seq_q], table[:, seq_q:].flatten(1)[:, :seq_k].bool()
    lo, hi, own_key, is_real, has_gap, *spare = table.unbind(-1)
    causal, is_final, unchecked = (len(spare) & x > 0 for x in (_CAUSAL, _FINAL, _UNCHECKED))
    faults = has_gap.bool() if unchecked else None
    return Mask(Intervals(lo, hi), own_key, is_real, causal, real_keys, is_final, faults)


def real_queries(tensor: Tensor, seq_q: int) -> Tensor:
    return unseal(tensor)[:, 0, :seq_q, 3]
