"""Patterns for `key_range`. Each gives `(lo, hi)` for the rows of one sequence."""

import random

import torch

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def left_padding(rows, keys, rng):
    return [(rng.randint(0, keys), keys)] * rows


def right_padding(rows, keys, rng):
    return [(0, rng.randint(0, keys))] * rows


def packing(rows, keys, rng):
    """Documents side by side, each causal within itself."""
    starts = [0, *(rng.randint(0, rows) for _ in range(4))]
    return [(max(start for start in starts if start <= row), row + 1) for row in range(rows)]


def prefix_lm(rows, keys, rng):
    prefix = rng.randint(0, keys)
    return [(0, max(prefix, row + 1 + keys - rows)) for row in range(rows)]


def all_empty(rows, keys, rng):
    return [(lo := rng.randint(0, keys), lo - row % 2 * 100) for row in range(rows)]


def empty_middle(rows, keys, rng):
    """Whole tiles of rows without a key, between rows that see every key."""
    return [(7, 7) if rows // 8 <= row < rows - rows // 8 else (0, keys) for row in range(rows)]


def out_of_range(rows, keys, rng):
    bounds = [INT32_MIN, -300, -1, keys // 3, keys // 2, keys + 1, keys + 300, INT32_MAX]
    return [(rng.choice(bounds), rng.choice(bounds)) for _ in range(rows)]


def scattered(rows, keys, rng):
    return [(lo := rng.randint(0, keys), lo + rng.randint(-5, 150)) for _ in range(rows)]


def descending(rows, keys, rng):
    return [(keys - row - 40, keys - row) for row in range(rows)]


def lone_far_rows(rows, keys, rng):
    """A tile's first and last rows say nothing about those between, and middle keys go unseen."""
    return [(keys - 9, keys) if row % 197 == 37 else (0, 20) for row in range(rows)]


KEY_RANGES = {
    pattern.__name__: pattern
    for pattern in (
        left_padding,
        right_padding,
        packing,
        prefix_lm,
        all_empty,
        empty_middle,
        out_of_range,
        scattered,
        descending,
        lone_far_rows,
    )
}


def with_key_range(inputs, pattern, seed=0):
    """Draw the named pattern anew for each sequence."""
    draw, rng = KEY_RANGES[pattern], random.Random(seed)
    if inputs.cu_seqlens_q is None:
        batch, seq_q, seq_k = *inputs.q.shape[:2], inputs.k.shape[1]
        ranges = [draw(seq_q, seq_k, rng) for _ in range(batch)]
    else:
        ranges = [(0, INT32_MAX)] * len(inputs.q)  # rows outside every sequence still see nothing
        for rows, keys in inputs.sequences():
            ranges[rows] = draw(rows.stop - rows.start, keys.stop - keys.start, rng)
    key_range = torch.tensor(ranges, dtype=torch.int32, device=inputs.q.device)
    return inputs._replace(key_range=key_range.view(*inputs.q.shape[:-2], 2))
