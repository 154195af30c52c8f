"""The kernel that finds dS and P. A block takes one query tile, and some of its key tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint8, Uint32, cute

from fa_sm90._toolkit.attention.mask import Interval
from fa_sm90._toolkit.primitives import fragment, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import load, store_if
from fa_sm90._toolkit.primitives.scalar import (
    ceil_div,
    divide,
    larger,
    ptx,
    select,
    thread_index,
    warp_index,
)
from fa_sm90._toolkit.primitives.sequences import QUERIES
from fa_sm90._toolkit.primitives.shared_memory import panel_count, tile_bytes
from fa_sm90._toolkit.primitives.tile import Tile
from fa_sm90._toolkit.primitives.warp_roles import WARPS
from fa_sm90._toolkit.wide.backward_pass import WideBackwardPass
from fa_sm90._toolkit.wide.key_rows import NO_KEY, KeyRows
from fa_sm90._toolkit.wide.query_rows import QueryNote, QueryRows
from fa_sm90.wide_backward.chunk import QueryChunk
from fa_sm90.wide_backward.ring import (
    BLOCK_THREADS,
    OperandRing,
    consumer_index,
    copied_row,
    copy_panel,
    spread,
    take_roles,
)
from fa_sm90.wide_backward.variants import DEPTH, TILE, WEIGHTS_BYTES, Sm90WideBackwardVariant


def launch(
    variant: Sm90WideBackwardVariant,
    backward: WideBackwardPass,
    chunk: QueryChunk,
    runs: Int32,
    stream: Any,
) -> None:
    attention_wide_weights(variant, backward, chunk, runs).launch(
        grid=(runs * chunk.tiles, 1, chunk.heads),
        block=BLOCK_THREADS,
        smem=variant.weights_memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_wide_weights(
    variant: Constexpr[Sm90WideBackwardVariant],
    backward: WideBackwardPass,
    chunk: QueryChunk,
    runs: Int32,
) -> None:
    # The runs of a tile go out together, so that its Q and dO stay in L2.
    tile, run = divide(cute.arch.block_idx()[0], runs)
    if backward.has_work(QUERIES, chunk.first_tile + tile):
        WeightsBlock.open(variant, backward, chunk, tile, run, runs).run()


@dataclass(frozen=True)
class WeightsBlock:
    variant: Sm90WideBackwardVariant
    backward: WideBackwardPass
    chunk: QueryChunk
    ring: OperandRing
    queries: QueryRows
    keys: KeyRows  # from the start of the sequence or list
    key_tiles: Interval
    tile: Int32
    runs: Int32

    @staticmethod
    def open(
        variant: Sm90WideBackwardVariant,
        backward: WideBackwardPass,
        chunk: QueryChunk,
        tile: Int32,
        run: Int32,
        runs: Int32,
    ) -> "WeightsBlock":
        head = cute.arch.block_idx()[2]
        queries, keys = backward.describe(QUERIES, chunk.first_tile + tile, chunk.first_head + head)
        hull = keys.run
        store_if((thread_index() | run | head) == 0, chunk.hull_address(tile), list(hull))
        keys = replace(keys, run=Interval(Int32(0), hull.hi))
        key_tiles = Interval(hull.lo // TILE + run, ceil_div(hull.hi, TILE))
        ring = OperandRing.open(variant.weights_memory)
        return WeightsBlock(variant, backward, chunk, ring, queries, keys, key_tiles, tile, runs)

    def run(self) -> None:
        roles = (partial(self._for_key_tiles, role) for role in (self._copy, self._multiply))
        take_roles(self.variant.registers, *roles)

    @cute.jit
    def _for_key_tiles(self, handle: Callable[[Int32, Int32], None]) -> None:
        first = Int32(0)
        for key_tile in cutlass.range(self.key_tiles.lo, self.key_tiles.hi, self.runs, unroll=1):
            handle(key_tile, first)
            first += sum(map(panel_count, self._dims))

    def _copy(self, key_tile: Int32, first: Int32) -> None:
        inputs, index = self.backward.inputs, copied_row(TILE)
        self.keys.prefetch(TILE * (key_tile + self.runs) + index)
        values = inputs.k if self.variant.features.latent else inputs.v
        lefts = self.queries.addresses(
            self.queries.row(index), (inputs.q, self.backward.tensors.dout)
        )
        rights = self.keys.addresses(self.keys.row(TILE * key_tile + index), (inputs.k, values))
        for left, right, dim in zip(lefts, rights, self._dims, strict=True):
            rows = spread(left, TILE), spread(right, TILE)
            self.ring.fill(first, Int32(panel_count(dim)), partial(self._copy_step, rows, dim))
            first += panel_count(dim)

    def _copy_step(
        self, rows: tuple[list[Int64], ...], dim: int, step: Int32, buffer: Int32
    ) -> None:
        for tile, own in zip(self._operands(buffer), rows, strict=True):
            copy_panel(tile, own, DEPTH * step, dim)

    def _multiply(self, key_tile: Int32, first: Int32) -> None:
        offset = TILE * key_tile
        allowed = [self._bias_bits(offset, half) for half in range(2)]
        # Before the products, which hide their loads.
        notes = [self._note(half)._replace(bias=None) for half in range(2)]
        existing = self.keys.existing(offset, TILE) if self.variant.features.key_indices else None
        scores, dprobs = (fragment.accumulator(TILE, 0.0) for _ in range(2))
        for result, dim in zip((scores, dprobs), self._dims, strict=True):
            self.ring.drain(first, Int32(panel_count(dim)), partial(self._start_product, result))
            first += panel_count(dim)
        self._to_weights(scores, dprobs, offset, allowed, notes, existing)
        slot = self.chunk.slot(cute.arch.block_idx()[2], self.tile, key_tile)
        for start, weights in ((slot, scores), (slot + WEIGHTS_BYTES, dprobs)):
            rows = [
                (start + Int64(2 * TILE * _own_row(half)), cutlass.Boolean(True))
                for half in range(2)
            ]
            fragment.scatter_rows(weights, self._dtype, rows.__getitem__)

    def _start_product(self, result: cute.Tensor, buffer: Int32) -> None:
        left, right = self._operands(buffer)
        wgmma.multiply(
            result, left.view(row=wgmma.ROWS * consumer_index()), right, DEPTH, accumulate=True
        )

    def _bias_bits(self, offset: Int32, half: int) -> Any:
        """One for each of this thread's scores in a row. Later, the loads would spill."""
        if not self.variant.features.bias:
            return None
        start, bits = self._note(half).bias, Uint32(0)
        for bit in range(TILE // 4):
            key = self._key(offset, 4 * (bit // 2) + bit % 2)
            (allowed,) = load(start + Int64(larger(key, 0)), Uint8)
            bits |= Uint32(allowed != 0) << bit
        return ptx("mov.b32 {$w0}, {$r0};", bits, results=(Uint32,))  # or LLVM would defer them

    def _to_weights(
        self,
        scores: cute.Tensor,
        dprobs: cute.Tensor,
        offset: Int32,
        allowed: list[Any],
        notes: list[QueryNote],
        existing: Any,
    ) -> None:
        """In place. A row that does not exist has weights too, but only meets zeros."""
        features = self.variant.features
        for half, (bits, note) in enumerate(zip(allowed, notes, strict=True)):
            for bit, i in enumerate(fragment.row_elements(scores, half)):
                if existing is None:
                    key = self._key(offset, i)
                else:
                    key = select(existing.has(i), note.seen.lo, NO_KEY)  # any that the row sees
                if bits is not None:
                    key = select(((bits >> bit) & 1) != 0, key, NO_KEY)
                dscore, dprobs[i] = self.backward.weights(note, key, scores[i], dprobs[i])
                # Latent keys add dV to dK, which therefore cannot be scaled at the end.
                scores[i] = dscore * self.backward.inputs.scale if features.latent else dscore

    def _note(self, half: int) -> QueryNote:
        return self.queries.note(self.queries.row(_own_row(half)))

    def _key(self, offset: Int32, element: int) -> Int32:
        return self.keys.row(offset + fragment.own_column() + fragment.column(element))

    def _operands(self, buffer: Int32) -> list[Tile]:
        return [Tile(buffer + i * tile_bytes(TILE, DEPTH), TILE, self._dtype) for i in range(2)]

    @property
    def _dims(self) -> tuple[int, int]:
        return self.variant.features.head_dim, self.variant.features.head_dim_v

    @property
    def _dtype(self) -> Any:
        return self.backward.inputs.q.element_type


def _own_row(half: int) -> Int32:
    return FRAGMENT_ROWS * (warp_index() - WARPS) + fragment.own_row(half)
