"""What a call on a KV cache hands to its kernels as plain numbers, and how the host decides them.

Rows to append and rotary tables go by address, so that they need no kernel of their own.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_core.backend import FP8, OPEN_SIDE, Call, Rotary, capacity, out_dtype

from ..attention.arguments import sequence_count
from ..primitives.layout import is_readable
from ..primitives.sizes import round_up
from . import split_kv
from .split_kv import ROWS, Partials


class Routing(NamedTuple):
    """Which requests go to the backend's forward kernel. The default sends none."""

    tile_rows: Any = 0
    min_tokens: Any = 0  # that all prefills must have together
    blocks: Any = 0  # that run at once
    join_share: Any = 0  # short requests join them, up to this many percent of a block's work
    max_splits: Any = 0
    tile_cost: Any = 0  # in keys

    @staticmethod
    def of(call: Call, tile_rows: int, multiprocessors: int, may_join: bool) -> Routing:
        *batch, seq, heads, _ = call.q.shape
        group, tokens = heads // call.k.shape[-2], call.q.shape[:-2].numel()
        min_tokens, splits, tile_cost = 1, 1, split_kv.PREFILL_TILE_COST
        # A deterministic request goes by its own size alone.
        if not (call.deterministic or call.num_splits == 1):
            min_tokens = busy_tokens(heads, tile_rows, multiprocessors)
            splits = min(split_kv.PREFILL_MAX_SPLITS, call.num_splits or OPEN_SIDE)
        if not split_kv.is_prefill(seq, group) or tokens < min_tokens:
            return Routing()
        room = split_kv.PREFILL_MAX_WAVES * multiprocessors * tile_rows
        is_short = capacity(call) < split_kv.PREFILL_MERGE_COST * tile_cost
        if is_short or (batch and 2 * tokens * heads > room):
            splits = 1
        joins = may_join and not (batch or call.deterministic) and 16 * group <= tile_rows
        share = split_kv.JOIN_SHARE if joins else 0
        return Routing(tile_rows, min_tokens, multiprocessors, share, splits, tile_cost)

    def partial_rows(self, call: Call) -> int:
        """To allocate, beside those of the split-KV kernel."""
        if self.max_splits <= 1:
            return 0
        room = split_kv.PREFILL_MAX_WAVES * self.blocks * self.tile_rows
        return min(call.q.shape[:-1].numel() * self.max_splits, room)


def busy_tokens(heads: int, tile_rows: int, multiprocessors: int) -> int:
    """From how many tokens on the forward kernel keeps enough of the GPU at work."""
    return -(-multiprocessors * tile_rows // (split_kv.PREFILL_IDLE_FACTOR * heads))


class SplitLimits(NamedTuple):
    """What the host decides from sizes alone. The lengths are for the device to read."""

    requests: Any = 0
    capacity: Any = 0  # of one request
    blocks: Any = 0  # to launch
    resident_blocks: Any = 0  # that the GPU runs at once, among which the keys are shared out
    max_splits: Any = 0
    rounds: Any = 0
    round_rows: Any = 0  # of partial results; 0 if there is one round
    partial_rows: Any = 0  # to allocate
    deterministic: Any = 0

    @staticmethod
    def of(call: Call, keys: int, dim_v: int, resident_blocks: int, routes: bool) -> SplitLimits:
        requests, kv_heads = sequence_count(call), call.k.shape[-2]
        slots, deterministic = min(capacity(call), OPEN_SIDE - 1), int(call.deterministic)
        if routes and call.cu_seqlens_q is None:  # all are alike, so none is left to split
            return SplitLimits(requests, slots, 0, resident_blocks, 1, 0, 0, 0, deterministic)
        tokens, heads = call.q.shape[:-2].numel(), call.q.shape[-2]
        most, least = split_kv.MAX_SPLITS, split_kv.MIN_STEPS
        if deterministic:
            most, least = split_kv.DETERMINISTIC_MAX_SPLITS, split_kv.DETERMINISTIC_MIN_STEPS
        reached = slots if call.key_indices is None else call.key_indices.shape[-1]
        most = max(min(most, call.num_splits or most, -(-reached // keys) // least), 1)
        if call.cu_seqlens_q is None and not deterministic:  # as `SplitPlanner.splits` would find
            are_alike = call.cache_seqlens is None or call.key_indices is not None
            sharing = _tiles(call, call.q.shape[1], 1) * (requests if are_alike else 1)
            most = max(min(most, resident_blocks // max(sharing, 1)), 1)
        rounds, round_rows = 1, 0
        if deterministic:
            split_tokens = min(tokens, split_kv.DETERMINISTIC_MAX_TOKENS * requests)
            partial_rows = split_tokens * heads * most
            room = split_kv.ROUND_BYTES // Partials(round_up(dim_v, 8)).offset(1)
            if partial_rows > room and most > 1:
                # The last request of a round may reach past its rows.
                rounds, round_rows = partial_rows // room + 1, room
                partial_rows = room + split_kv.DETERMINISTIC_MAX_TOKENS * heads * most
        else:
            partial_rows = min(tokens * heads * most, resident_blocks * ROWS)
        tiles = _tiles(call, tokens, requests)
        if routes:  # a guess at what is left
            tiles = min(tiles, requests * kv_heads + resident_blocks)
        blocks = min(tiles * most, tiles + resident_blocks)
        sizes = (most, rounds, round_rows, partial_rows if most > 1 else 0)
        return SplitLimits(requests, slots, blocks, resident_blocks, *sizes, deterministic)


def _tiles(call: Call, tokens: int, requests: int) -> int:
    """The most that so many have, before their keys are split."""
    kv_heads = call.k.shape[-2]
    group = call.q.shape[-2] // kv_heads
    if call.key_indices is not None:
        return tokens * round_up(group, ROWS) // ROWS * kv_heads
    return (tokens * group + (ROWS - 1) * requests) // ROWS * kv_heads


class Addresses(NamedTuple):
    """Each is 0 if there is no such tensor. Without lengths, every request is full."""

    lengths: Any = 0
    new_k: Any = 0
    new_v: Any = 0


class KeyLists(NamedTuple):
    """A call's `key_indices`."""

    address: Any = 0
    heads: Any = 0
    length: Any = 0

    @staticmethod
    def of(indices: Tensor) -> KeyLists:
        return KeyLists(indices.data_ptr(), *indices.shape[-2:])


class RowStrides(NamedTuple):
    """In bytes."""

    batch: Any = 0
    token: Any = 0
    head: Any = 0

    @staticmethod
    def of(rows: Tensor | None) -> RowStrides:
        if rows is None:
            return RowStrides()
        return RowStrides(*(rows.itemsize * stride for stride in (0, *rows.stride())[-4:-1]))


class NewRows(NamedTuple):
    tokens: Any = 0
    seq: Any = 0  # the tokens of each request, or of all if packed
    are_fp8: Any = 0

    @staticmethod
    def of(k: Tensor | None) -> NewRows:
        if k is None:
            return NewRows()
        return NewRows(k.shape[:-2].numel(), k.shape[-3], int(k.dtype == FP8))


class RotaryTables(NamedTuple):
    """As `Rotary`. The queries at `q` are turned into the program's own q."""

    pairs: Any = 0  # the tables' columns; 0 if nothing is turned
    positions: Any = 0
    cos: Any = 0
    sin: Any = 0
    stride: Any = 0  # in bytes
    are_fp32: Any = 0
    first_positions: Any = 0
    interleaved: Any = 0
    counts_queries: Any = 0
    q: Any = 0

    @staticmethod
    def can_hold(rotary: Rotary, call: Call) -> bool:
        cos, sin, pairs = rotary.cos, rotary.sin, rotary.cos.shape[1]
        is_alike = cos.dtype == sin.dtype and cos.stride() == sin.stride()
        if not is_alike or cos.dtype not in (out_dtype(call), torch.float32):
            return False
        fits = pairs % 8 == 0 and 0 < 2 * pairs <= call.q.shape[-1]
        return fits and is_readable(cos, pairs) and is_readable(sin, pairs)

    @staticmethod
    def of(rotary: Rotary, q: Tensor) -> RotaryTables:
        cos, first = rotary.cos, rotary.first_positions
        return RotaryTables(
            *(cos.shape[1], cos.shape[0], cos.data_ptr(), rotary.sin.data_ptr()),
            *(cos.itemsize * cos.stride(0), int(cos.dtype == torch.float32)),
            0 if first is None else first.data_ptr(),
            *(int(rotary.interleaved), int(rotary.counts_queries), q.data_ptr()),
        )
