"""What a `BlockMask` can be built from, checked and behind one interface."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from fa_core.backend.checks import is_integer

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Sizes = tuple[Any, ...]

_AXES = ("batch", "heads", "seq_q", "seq_k")


class Box(NamedTuple):
    """A part of a mask. The last row and key stand in for those after them."""

    starts: Sizes
    sizes: Sizes
    shape: Sizes  # of the whole

    def place(self, axis: int, index: Tensor) -> Tensor:
        """In the whole, of an index in the box."""
        index = index + self.starts[axis] if self.starts[axis] else index
        return index.clamp(max=self.shape[axis] - 1) if axis >= 2 else index

    def indices(self, device: torch.device) -> tuple[Tensor, ...]:
        """One for each axis. They broadcast to the box."""
        return tuple(
            self.place(axis, torch.arange(size, device=device)).view(-1, *[1] * (3 - axis))
            for axis, size in enumerate(self.sizes)
        )


class MaskSource(NamedTuple):
    shape: Sizes
    device: torch.device
    evaluate: Callable[[Box], Tensor]


def of(source: Any, sizes: Sizes, device: Any) -> MaskSource:
    for name, size in zip(_AXES, sizes, strict=True):
        if size is not None and not is_integer(size):
            raise TypeError(f"{name} must be an integer or None, got {type(size).__name__}")
        if size is not None and size < 0:
            raise ValueError(f"{name} must not be negative, got {size}")
    if isinstance(source, Tensor):
        return _of_tensor(source if device is None else source.to(device), sizes)
    if isinstance(source, flex_attention.BlockMask):
        return _of_flex(source if device is None else source.to(device), sizes)
    if not callable(source):
        raise TypeError(
            "source must be a rule (b, h, i, j) -> bool, a FlexAttention BlockMask or a boolean "
            f"tensor, got {type(source).__name__}"
        )
    if sizes[2] is None or sizes[3] is None:
        raise ValueError(f"seq_q and seq_k must be given with a rule, got {sizes[2:]}")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = tuple(1 if size is None else size for size in sizes)
    return MaskSource(shape, torch.device(device), partial(_apply, source, torch.device(device)))


def _of_tensor(source: Tensor, sizes: Sizes) -> MaskSource:
    if source.dtype != torch.bool:
        raise TypeError(f"a tensor must be boolean to be a mask, got {source.dtype}")
    if not 2 <= source.ndim <= 4:
        raise ValueError(
            "a tensor must have 2 to 4 dimensions to be a mask, the last of (batch, heads, seq_q, "
            f"seq_k), got shape {tuple(source.shape)}"
        )
    source = source[(None,) * (4 - source.ndim)]
    shape = _shape(source.shape, sizes, broadcast_axes=4)
    source = source.expand(shape)
    return MaskSource(shape, source.device, lambda box: source[box.indices(source.device)])


def _of_flex(source: flex_attention.BlockMask, sizes: Sizes) -> MaskSource:
    """A block counts if it is listed: whole if it is full, or else as `mask_mod` says."""
    shape = _shape(source.shape, sizes, broadcast_axes=2)
    (block_rows, block_keys), device = source.BLOCK_SIZE, source.kv_indices.device
    grid = (*shape[:2], -1, (shape[3] + block_keys - 1) // block_keys)
    partial_blocks = _listed(source.kv_num_blocks, source.kv_indices, grid)
    full_blocks = torch.zeros_like(partial_blocks)
    if source.full_kv_num_blocks is not None and source.full_kv_indices is not None:
        full_blocks = _listed(source.full_kv_num_blocks, source.full_kv_indices, grid)

    def evaluate(box: Box) -> Tensor:
        batch, head, row, key = box.indices(device)
        block = (batch, head, row // block_rows, key // block_keys)
        return full_blocks[block] | (partial_blocks[block] & _apply(source.mask_mod, device, box))

    return MaskSource(shape, device, evaluate)


def _listed(counts: Tensor, indices: Tensor, grid: Sizes) -> Tensor:
    columns = grid[3]
    counted = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    indices = torch.where(counted & (indices >= 0), indices, columns).clamp(max=columns)
    blocks = counted.new_zeros((*indices.shape[:-1], columns + 1))
    return blocks.scatter(-1, indices.long(), True)[..., :columns].expand(grid)


def _shape(own: Sizes, sizes: Sizes, broadcast_axes: int) -> Sizes:
    for axis, (name, size) in enumerate(zip(_AXES, sizes, strict=True)):
        if size is not None and size != own[axis] and (own[axis] != 1 or axis >= broadcast_axes):
            raise ValueError(f"{name} must be the source's, {own[axis]}, or None, got {size}")
    return tuple(own[axis] if size is None else size for axis, size in enumerate(sizes))


def _apply(rule: Rule, device: torch.device, box: Box) -> Tensor:
    """The rule sees scalars, as it does in FlexAttention."""

    def in_box(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = rule(box.place(0, b), box.place(1, h), box.place(2, i), box.place(3, j))
        if not isinstance(visible, Tensor) or visible.dtype != torch.bool:
            given = visible.dtype if isinstance(visible, Tensor) else type(visible).__name__
            raise TypeError(f"a mask's rule must return a boolean tensor, got {given}")
        if visible.ndim:
            shape = tuple(visible.shape)
            raise ValueError(f"a mask's rule must return one boolean, got shape {shape}")
        return visible

    batch, heads, rows, keys = box.sizes
    return flex_attention.create_mask(in_box, batch, heads, rows, keys, device)
