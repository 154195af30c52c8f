"""What is compiled into the wide backward, and how the host cuts a call into chunks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from fa_core.backend import Call, Problem
from fa_sm90._toolkit.attention.arguments import persistent_blocks, scratch, table_sequences
from fa_sm90._toolkit.attention.backend import MAX_HEAD_DIM
from fa_sm90._toolkit.attention.features import Features
from fa_sm90._toolkit.primitives.shared_memory import (
    PANEL_COLUMNS,
    SharedMemory,
    panel_count,
    tile_bytes,
)
from fa_sm90._toolkit.primitives.sizes import multiprocessors, round_up
from fa_sm90._toolkit.wide.tiles import backward_features

TILE = 128  # query rows, and keys
DEPTH = PANEL_COLUMNS  # the terms of a product in one step
WEIGHTS_BYTES = 2 * TILE * TILE  # dS or P of a tile of scores
SLOT_BYTES = 2 * WEIGHTS_BYTES
HULL_BYTES = 8

_MOST_PANELS = 4  # of a gradient in one accumulator
_MOST_STAGED_PANELS = 3
_BUSY_WAVES = 4
_FEWEST_RUNS = 4  # with fewer, the Q and dO of all running blocks outgrow L2


def scratch_budget(call: Call) -> int:
    """For the dS and P of one chunk."""
    return max(256 << 20, call.q.nbytes)


class ChunkSizes(NamedTuple):
    """A chunk is some query tiles of one KV head, or all of several."""

    tiles: Any = 0
    heads: Any = 0
    pitch: Any = 0  # the most key tiles that a query tile can meet
    key_tiles: Any = 0  # the most that a chunk's head can meet
    runs: Any = 0  # among which the key tiles of a query tile are dealt out
    most_blocks: Any = 0

    @staticmethod
    def of(call: Call) -> ChunkSizes:
        (seq, heads), (keys, kv_heads) = call.q.shape[-3:-1], call.k.shape[-3:-1]
        is_packed, sequences = call.cu_seqlens_q is not None, table_sequences(call)
        tokens, group = call.q.shape[:-2].numel(), heads // kv_heads
        if call.key_indices is not None:
            most_tiles, keys = tokens * _tiles(group), call.key_indices.shape[-1]
        else:
            most_tiles = _tiles((tokens + 16 * sequences) * group) + sequences
        pitch = max(_tiles(keys), 1)
        affordable = max(scratch_budget(call) // (pitch * SLOT_BYTES), 1)
        tiles = min(most_tiles, affordable)
        at_once = min(affordable // tiles, kv_heads)

        resident = persistent_blocks(call, multiprocessors(call.q.get_device()))
        runs = min(max(-(-_BUSY_WAVES * resident // (tiles * at_once)), _FEWEST_RUNS), pitch)
        if call.key_indices is not None:  # its items are short and alike, so blocks take turns
            return ChunkSizes(tiles, at_once, pitch, tiles * pitch, runs, resident)
        met = min(tiles // _tiles(seq * group) + 2, sequences)
        key_tiles = pitch + sequences if is_packed else met * pitch
        return ChunkSizes(tiles, at_once, pitch, key_tiles, runs, 2**30)


@dataclass(frozen=True)
class Sm90WideBackwardVariant:
    features: Features
    kept_rows = TILE
    sums_dk_dv = True
    registers = (72, 216)  # of a thread that copies, and of one that multiplies
    staging_registers = (72, 184)  # the same beside a writer, which has as many as the first

    @property
    def name(self) -> str:
        return f"wide-backward-{self.features.name}-{TILE}x{TILE}-wgmma"

    @property
    def columns(self) -> int:
        """Of a gradient in one item, such that all items are about as wide."""
        panels = panel_count(max(self.features.head_dim, self.features.head_dim_v))
        most = _MOST_STAGED_PANELS if self.stages_sums else _MOST_PANELS
        return -(-panels // -(-panels // most)) * PANEL_COLUMNS

    @property
    def stages_sums(self) -> bool:
        """Items of chosen keys are short, so their additions have to run beside the next one."""
        return self.features.key_indices

    @property
    def staged_row_bytes(self) -> int:
        return 4 * self.columns + 32  # so that the rows of a fragment meet in no bank

    def parts(self, dim: int) -> int:
        return round_up(dim, self.columns) // self.columns

    @property
    def weights_memory(self) -> SharedMemory:
        return SharedMemory(operands=(6, 2 * tile_bytes(TILE, DEPTH)))

    @property
    def gradients_memory(self) -> SharedMemory:
        return SharedMemory(
            operands=(
                4 - self.stages_sums,
                tile_bytes(TILE, DEPTH) + tile_bytes(DEPTH, self.columns),
            ),
            sums=(2 * self.stages_sums, TILE // 2 * self.staged_row_bytes),
        )

    def own_arguments(self, call: Call) -> tuple[Any, ...]:
        sizes = ChunkSizes.of(call)
        slots = scratch(call, sizes.heads * sizes.tiles * sizes.pitch * SLOT_BYTES)
        return slots, scratch(call, sizes.tiles * HULL_BYTES), *sizes

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from cutlass import Int32

        from fa_sm90._toolkit.primitives.symbolic import scratch_bytes
        from fa_sm90._toolkit.wide.backward_program import backward_program
        from fa_sm90.wide_backward.launch import launch

        sizes = (Int32(0) for _ in ChunkSizes._fields)
        return backward_program(self, launch, scratch_bytes(), scratch_bytes(), *sizes)


def wide_backward_variant(problem: Problem) -> Sm90WideBackwardVariant | None:
    """None for narrow heads, whose products would not pay for writing dS and P."""
    features = backward_features(problem)
    is_narrow = max(features.head_dim, features.head_dim_v) <= MAX_HEAD_DIM
    return None if is_narrow else Sm90WideBackwardVariant(features)


def _tiles(rows: int) -> int:
    return round_up(rows, TILE) // TILE
