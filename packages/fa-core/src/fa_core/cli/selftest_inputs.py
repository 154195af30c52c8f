"""What makes the self-test's inputs hard for attention: scores that jump, and many tiles.

Many tiles come from copies of a case's heads, so the reference computes only one copy.
"""

from __future__ import annotations

import torch
from torch import Tensor

HEADS, KV_HEADS = 6, 2

# The first KV head keeps flat scores, where every key counts and a missing one shows.
_PEAKS = (1, 1, 1, 2, 4, 1)  # factors on each head's scores
# The last head has a few keys that rise above the rest by up to this much. An fp32 exponential
# overflows at 88, so a kernel cannot get by with a stale maximum.
_HIGHEST_SPIKE = 250.0
_SPIKED_KEYS = 1 / 48
_SPIKED_ROWS = 16  # one in so many, because their gradients are the least accurate

_TILES_PER_MULTIPROCESSOR = 3  # the third is the first to reuse one of two buffers

# The tensors that have an axis of heads. A gradient has that of its tensor.
_HEAD_AXES = {
    **dict.fromkeys(("q", "k", "v", "k_cache", "v_cache", "key_indices", "out", "lse"), -2),
    **dict.fromkeys(("sinks", "alibi_slopes"), -1),
    **dict.fromkeys(("bias", "mask"), -3),
}


def peaked_queries(rows: tuple[int, ...], dim: int) -> Tensor:
    """In the last KV head, the first column is reserved for the spikes."""
    q = torch.randn(*rows, HEADS, dim) * torch.tensor(_PEAKS)[:, None]
    q[..., HEADS // KV_HEADS :, 0] = 0
    spiked = q.view(-1, HEADS, dim)[::_SPIKED_ROWS, -1, 0]
    spiked[0::2], spiked[1::2] = _spike(dim), -_spike(dim)
    return q


def spiked_keys(rows: tuple[int, ...], dim: int) -> Tensor:
    """Spikes lie anywhere, so they come late whichever way a kernel takes the keys."""
    k = torch.randn(*rows, KV_HEADS, dim)
    heights = _spike(dim) * (2 * torch.rand(rows) - 1)
    k[..., -1, 0] = torch.where(torch.rand(rows) < _SPIKED_KEYS, heights, 0)
    return k


def _spike(dim: int) -> float:
    """The same in q and in k, so that neither magnifies the rounding in the other's gradient."""
    return (_HIGHEST_SPIKE * dim**0.5) ** 0.5


def multiprocessors(device: str) -> int:
    if torch.device(device).type != "cuda":
        return 0
    return torch.cuda.get_device_properties(device).multi_processor_count


def copies_to_crowd(device: str, tiles: int) -> int:
    """Of a case with this many tiles, so that blocks which take tile after tile have to."""
    return -(-_TILES_PER_MULTIPROCESSOR * multiprocessors(device) // tiles)


def head_axis(name: str) -> int | None:
    return _HEAD_AXES.get(name) or _HEAD_AXES.get(name.removeprefix("d"))


def repeat_heads(name: str, x: Tensor, copies: int) -> Tensor:
    axis = head_axis(name)
    return x if axis is None else torch.cat([x] * copies, axis)
