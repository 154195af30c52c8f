"""The tensor that the mask function sends to the attention function.

It is int32 `(batch, 1, rows, columns)`, which transformers takes for a finished mask. What the host
must know is in its shape, because that survives compiling, checkpointing and a change of device:

- A row for each query holds `lo`, `hi`, `own_key` and `is_real`.
- The number of further columns has a bit each for `causal`, `is_final` and a block mask.
- Rows after the queries' hold `visible`. Each of its own rows starts a new one.
- A block mask adds rows too, but then the memory is laid out as its bits, its cells and the
  queries' rows, each for the whole batch. So a layer takes views of it, and copies nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fa_core.api.block_mask import BlockMask, assemble
from fa_core.backend.cells import CELL, cell_count
from fa_core.integrations.transformers.intervals import Intervals

_COLUMNS = 4
_CAUSAL, _FINAL, _BLOCKS = 1, 2, 4
_WORDS_OF_A_CELL = 2 * CELL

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
    is_final: bool  # whether `keys` already follow the call's packing, if it has one
    # What else is seen, if `keys` may have gaps. A tensor is boolean (batch, seq_q or 1, seq_k).
    visible: Tensor | BlockMask | None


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
    visible = mask.visible
    flags = _CAUSAL * mask.causal + _FINAL * mask.is_final
    flags += _BLOCKS * isinstance(visible, BlockMask)
    never_read = mask.own_key
    columns = [*mask.keys, mask.own_key, mask.is_real, *[never_read] * flags]
    table = torch.stack([x.expand(batch, seq_q) for x in columns], -1).int()
    width = len(columns)
    if isinstance(visible, BlockMask):
        bits = _padded(visible.bits.flatten(), batch * width * _WORDS_OF_A_CELL)
        cells = _padded(visible.cells.flatten(), batch * width)
        table = torch.cat([bits, cells, table.flatten()]).view(batch, -1, width)
    elif visible is not None:
        tail = _padded(visible.int(), width).flatten(1).unflatten(1, (-1, width))
        table = torch.cat([table, tail.expand(batch, -1, -1)], 1)
    return table[:, None]


def is_ours(tensor: Tensor) -> bool:
    if tensor.dtype != torch.int32 or tensor.ndim != 4 or tensor.shape[1] != 1:
        return False
    return _COLUMNS <= tensor.shape[3] <= _COLUMNS + _CAUSAL + _FINAL + _BLOCKS


def fits(tensor: Tensor, seq_q: int, seq_k: int) -> bool:
    rows, width = tensor.shape[2:]
    if _has(tensor, _BLOCKS):
        of_bits = _rows_of_bits(tensor, seq_q, seq_k)
        return of_bits > 0 and of_bits % _WORDS_OF_A_CELL == 0
    of_keys = _count(seq_k, width)
    return rows == seq_q or rows == 1 or rows == seq_q + of_keys or rows == seq_q * (1 + of_keys)


def decode(tensor: Tensor, seq_q: int, seq_k: int) -> Mask:
    tensor = unseal(tensor)
    batch, _, rows, width = tensor.shape
    visible: Tensor | BlockMask | None = None
    if _has(tensor, _BLOCKS):
        words, end = tensor.flatten(), batch * width * _rows_of_bits(tensor, seq_q, seq_k)
        grid = (batch, 1, cell_count(seq_q), cell_count(seq_k))
        cells = words.narrow(0, end, batch * grid[2] * grid[3]).view(grid)
        visible = assemble(cells, words[:end].view(-1, 2, CELL), seq_q, seq_k)
    elif rows > seq_q:
        of_keys = _count(seq_k, width)
        lines = 1 if rows == seq_q + of_keys else seq_q
        visible = tensor[:, 0, seq_q:].reshape(batch, lines, of_keys * width)[..., :seq_k].bool()
    lo, hi, own_key, is_real = _of_queries(tensor, seq_q).unbind(-1)
    causal, is_final = _has(tensor, _CAUSAL), _has(tensor, _FINAL)
    return Mask(Intervals(lo, hi), own_key, is_real, causal, is_final, visible)


def real_queries(tensor: Tensor, seq_q: int) -> Tensor:
    return _of_queries(unseal(tensor), seq_q)[..., 3]


def _of_queries(tensor: Tensor, seq_q: int) -> Tensor:
    if not _has(tensor, _BLOCKS):
        return tensor[:, 0, :seq_q, :_COLUMNS]
    batch = tensor.shape[0]
    return tensor.flatten(0, 2)[-batch * seq_q :, :_COLUMNS].unflatten(0, (batch, seq_q))


def _has(tensor: Tensor, flag: int) -> bool:
    return bool((tensor.shape[3] - _COLUMNS) // flag % 2 == 1)


def _rows_of_bits(tensor: Tensor, seq_q: int, seq_k: int) -> int:
    rows, width = tensor.shape[2:]
    return rows - seq_q - _count(cell_count(seq_q) * cell_count(seq_k), width)


def _padded(words: Tensor, unit: int) -> Tensor:
    """With whole units on the last axis."""
    return pad(words, (0, _count(words.shape[-1], unit) * unit - words.shape[-1]))


def _count(words: int, unit: int) -> int:
    """Always with words to spare, or a graph would be traced anew for sizes that leave none."""
    return words // unit + 1
