"""The forward kernel of the conv."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.conv.column import (
    Column,
    Filter,
    Inputs,
    Window,
    clear_rows,
    launch,
    load_filter,
    load_window,
    slide,
)
from fa_linear.conv.tiles import Tile, locate
from fa_linear.conv.variants import ConvVariant
from fa_linear.streaming import symbolic
from fa_linear.streaming.activation import activate
from fa_linear.streaming.vectors import store_floats, values_of


class Outputs(NamedTuple):
    out: cute.Tensor
    final_state: Int64


class _Work(NamedTuple):
    column: Column
    inputs: Inputs
    outputs: Outputs
    filter: Filter


def program(variant: ConvVariant) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def forward(*arguments: Any) -> None:
        inputs, rest = Inputs.split(arguments)
        launch(conv_forward(variant, inputs, Outputs(*rest[:-1])), variant, inputs, rest[-1])

    return forward, (
        *Inputs.symbolic(variant),
        symbolic.rows(variant.dtype),
        Int64(0),
        current_stream(),
    )


@cute.kernel
def conv_forward(variant: Constexpr[ConvVariant], inputs: Inputs, outputs: Outputs) -> None:
    column = Column.of(variant, inputs)
    if column.worker < inputs.workers:
        work = _Work(column, inputs, outputs, load_filter(column, inputs))
        for number in cutlass.range(column.worker, inputs.tiles.count, inputs.workers, unroll=1):
            tile = locate(inputs.tiles, number, inputs.x.shape[1])
            if tile.is_padding:
                clear_rows(column, outputs.out, tile)
            elif tile.is_used:
                _convolve_tile(work, tile)


@cute.jit
def _convolve_tile(work: _Work, tile: Tile) -> None:
    variant = work.column.variant
    for index in cutlass.range(variant.tuning.stages, unroll=1):
        _fetch(work, tile, index)
    window = load_window(work.column, work.inputs.x, work.inputs.initial_state, tile)
    for index in cutlass.range(tile.rows, unroll=variant.unroll):
        _convolve_row(work, tile, window, index)
    if (work.outputs.final_state != 0) & (tile.first + tile.rows == tile.length):
        _store_final_state(work, tile, window)
    work.column.ring().drain()


def _fetch(work: _Work, tile: Tile, index: Int32) -> None:
    column = work.column
    column.ring().fetch(index, [(column.row(work.inputs.x, tile, index), index < tile.rows)])


def _convolve_row(work: _Work, tile: Tile, window: Window, index: Int32) -> None:
    column, out = work.column, work.outputs.out
    (x,) = column.ring().take(index)
    _fetch(work, tile, index + column.variant.tuning.stages)
    sums = work.filter.apply(slide(window, x))
    values = [activate(column.variant.activation, total) for total in sums]
    store_floats(column.row(out, tile, index), out.element_type, values)


def _store_final_state(work: _Work, tile: Tile, window: Window) -> None:
    for index, held in enumerate(window):
        address = work.column.state_row(work.outputs.final_state, tile, index)
        store_floats(address, Float32, values_of(held))
