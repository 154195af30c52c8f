"""The kernel that multiplies a chunk's dS and P into dQ, and into the sums of dK and dV."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_sm90._toolkit.primitives import fragment, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import slice_of
from fa_sm90._toolkit.primitives.scalar import as_predicate, lane_index, select, smaller, warp_index
from fa_sm90._toolkit.primitives.sequences import QUERIES
from fa_sm90._toolkit.primitives.shared_memory import PANEL_COLUMNS, tile_bytes
from fa_sm90._toolkit.primitives.tile import Tile, Transposed
from fa_sm90._toolkit.primitives.warp_roles import THREADS, WARPS
from fa_sm90._toolkit.wide.backward_pass import WideBackwardPass
from fa_sm90.wide_backward.chunk import QueryChunk
from fa_sm90.wide_backward.items import WEIGHTS_ROW_BYTES, Items, KeyItem, QueryItem, Target
from fa_sm90.wide_backward.ring import (
    BLOCK_THREADS,
    OperandRing,
    consumer_index,
    copied_row,
    copy_panel,
    spread,
    take_roles,
)
from fa_sm90.wide_backward.sum_writer import SumWriter
from fa_sm90.wide_backward.variants import DEPTH, Sm90WideBackwardVariant

_ADD_PAIR = "red.relaxed.gpu.global.add.v2.f32 [{$r0}], {{$r1}, {$r2}};"
_STORED_AT_ONCE = 32  # columns: 16 bytes from each lane of a quad


def launch(
    variant: Sm90WideBackwardVariant,
    backward: WideBackwardPass,
    chunk: QueryChunk,
    most_blocks: Int32,
    stream: Any,
) -> None:
    items = Items(variant, backward, chunk)
    attention_wide_gradients(variant, backward, chunk).launch(
        grid=smaller(items.of_queries + items.of_keys, most_blocks),
        block=BLOCK_THREADS + THREADS * variant.stages_sums,
        smem=variant.gradients_memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_wide_gradients(
    variant: Constexpr[Sm90WideBackwardVariant], backward: WideBackwardPass, chunk: QueryChunk
) -> None:
    if backward.has_work(QUERIES, chunk.first_tile):
        _open(Items(variant, backward, chunk)).run()


def _open(items: Items) -> "GradientsBlock":
    variant = items.variant
    sums = SumWriter.of(variant) if variant.stages_sums else None
    ring = OperandRing.open(variant.gradients_memory, *(sums.channels if sums else ()))
    return GradientsBlock(items, ring, sums)


@dataclass(frozen=True)
class GradientsBlock:
    items: Items
    ring: OperandRing
    sums: Any  # a `SumWriter`, if they are staged

    def run(self) -> None:
        copy, multiply = (partial(self._for_items, role) for role in (self._copy, self._multiply))
        if self.sums is None:
            take_roles(self.items.variant.registers, copy, multiply)
        else:
            take_roles(
                self.items.variant.staging_registers,
                copy,
                multiply,
                partial(self._for_items, self._send),
            )

    @cute.jit
    def _for_items(self, handle: Callable[[Any, Int32, Int32], Int32]) -> None:
        """`handle` takes an item, the steps before it, and the key items before it."""
        items, first, key_items = self.items, Int32(0), Int32(0)
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        for number in cutlass.range(block, items.of_queries + items.of_keys, blocks, unroll=1):
            if number >= items.of_queries:
                first += handle(items.key_item(number - items.of_queries), first, key_items)
                key_items += 1
            elif items.has_query_item(number):
                first += handle(items.query_item(number), first, key_items)

    def _send(self, item: QueryItem | KeyItem, first: Int32, key_items: Int32) -> Int32:
        if isinstance(item, KeyItem):
            self.sums.send(key_items, item)
        return item.steps

    def _copy(self, item: QueryItem | KeyItem, first: Int32, key_items: Int32) -> Int32:
        self.ring.fill(first, item.steps, partial(self._copy_step, item))
        return item.steps

    def _copy_step(self, item: QueryItem | KeyItem, step: Int32, buffer: Int32) -> None:
        sources = item.sources(step, copied_row(DEPTH))
        first_row = FRAGMENT_ROWS * warp_index() + (lane_index() >> 3)
        for consumer, start in enumerate(sources.weights):
            own = start + Int64(WEIGHTS_ROW_BYTES * first_row)
            rows = [
                select(start != 0, own + WEIGHTS_ROW_BYTES * i, 0)
                for i in range(0, FRAGMENT_ROWS, 4)
            ]
            copy_panel(self._square(buffer, consumer), rows, Int32(0), DEPTH)
        rows = spread(sources.row, DEPTH)
        for panel in range(self.items.variant.columns // PANEL_COLUMNS):
            column = item.first_column + panel * PANEL_COLUMNS
            copy_panel(self._square(buffer, 2 + panel), rows, column, sources.dim)

    def _multiply(self, item: QueryItem | KeyItem, first: Int32, key_items: Int32) -> Int32:
        own = FRAGMENT_ROWS * (warp_index() - WARPS)
        target = item.target([own + fragment.own_row(half) for half in range(2)])
        gradient = fragment.accumulator(self.items.variant.columns, 0.0)
        self.ring.drain(first, item.steps, partial(self._start_product, gradient, item.is_of_keys))
        fragment.scale_rows(gradient, [target.factor, target.factor])
        if item.is_of_keys and self.sums is not None:
            self.sums.stage(key_items, gradient)
        elif item.is_of_keys:
            _add(gradient, target, item.first_column, item.steps)
        else:
            _store(gradient, target, item.first_column, self._dtype)
        return item.steps

    def _start_product(self, gradient: cute.Tensor, is_of_keys: bool, buffer: Int32) -> None:
        weights = self._square(buffer, consumer_index())
        left = Transposed(weights) if is_of_keys else weights
        wgmma.multiply(gradient, left, Transposed(self._square(buffer, 2)), DEPTH, accumulate=True)

    def _square(self, buffer: Int32, index: Int32 | int) -> Tile:
        """A stage has each consumer's weights, and then the panels of the rows."""
        return Tile(buffer + index * tile_bytes(DEPTH, DEPTH), DEPTH, self._dtype)

    @property
    def _dtype(self) -> Any:
        return self.items.backward.inputs.q.element_type


def _store(gradient: cute.Tensor, target: Target, first_column: Int32, dtype: Any) -> None:
    for first in range(0, cute.size(gradient), _STORED_AT_ONCE // 2):
        column = first_column + 2 * first
        is_inside = column + 8 * (lane_index() & 3) < target.dim
        places = [(row + Int64(2 * column), is_inside & (row != 0)) for row in target.rows]
        fragment.scatter_rows(
            slice_of(gradient, first, _STORED_AT_ONCE // 2), dtype, places.__getitem__
        )


def _add(gradient: cute.Tensor, target: Target, first_column: Int32, steps: Int32) -> None:
    """Without `key_indices` one item of a launch adds to each sum, so the order is fixed."""
    own = first_column + fragment.own_column()
    starts = [row + Int64(4 * own) for row in target.rows]
    widths = [select((row != 0) & (steps > 0), target.dim - own, 0) for row in target.rows]
    for i in range(0, cute.size(gradient), 2):
        half, column = fragment.half(i), fragment.column(i)
        operands = [starts[half] + 4 * column, gradient[i], gradient[i + 1]]
        cute.arch.inline_ptx(
            _ADD_PAIR, read_only_args=operands, predicate=as_predicate(column < widths[half])
        )
