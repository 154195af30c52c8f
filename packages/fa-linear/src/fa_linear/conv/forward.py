"""The forward kernel of the conv."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.conv.column import (
    ConvColumn,
    ConvFilter,
    ConvInputs,
    Window,
    clear_rows,
    launch,
    load_filter,
    load_window,
    slide,
)
from fa_linear.conv.config import ConvConfig
from fa_linear.conv.tiles import ConvTile, locate
from fa_linear.streaming import symbolic
from fa_linear.streaming.activation import activate
from fa_linear.streaming.vectors import store_floats, values_of


class ConvOutputs(NamedTuple):
    out: cute.Tensor
    final_state: Int64


class _ConvForwardThread(NamedTuple):
    column: ConvColumn
    inputs: ConvInputs
    outputs: ConvOutputs
    filter: ConvFilter


def program(config: ConvConfig) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def forward(*arguments: Any) -> None:
        inputs, rest = ConvInputs.split(arguments)
        launch(conv_forward(config, inputs, ConvOutputs(*rest[:-1])), config, inputs, rest[-1])

    return forward, (
        *ConvInputs.symbolic(config),
        symbolic.rows(config.dtype),
        Int64(0),
        current_stream(),
    )


@cute.kernel
def conv_forward(config: Constexpr[ConvConfig], inputs: ConvInputs, outputs: ConvOutputs) -> None:
    column = ConvColumn.of(config, inputs)
    if column.worker < inputs.workers:
        thread = _ConvForwardThread(column, inputs, outputs, load_filter(column, inputs))
        for number in cutlass.range(column.worker, inputs.tiles.count, inputs.workers, unroll=1):
            tile = locate(inputs.tiles, number, inputs.x.shape[1])
            if tile.is_padding:
                clear_rows(column, outputs.out, tile)
            elif tile.is_used:
                _convolve_tile(thread, tile)


@cute.jit
def _convolve_tile(thread: _ConvForwardThread, tile: ConvTile) -> None:
    config = thread.column.config
    for index in cutlass.range(config.tuning.stages, unroll=1):
        _fetch(thread, tile, index)
    window = load_window(thread.column, thread.inputs.x, thread.inputs.initial_state, tile)
    for index in cutlass.range(tile.rows, unroll=config.unroll):
        _convolve_row(thread, tile, window, index)
    if (thread.outputs.final_state != 0) & (tile.first + tile.rows == tile.length):
        _store_final_state(thread, tile, window)
    thread.column.ring().drain()


def _fetch(thread: _ConvForwardThread, tile: ConvTile, index: Int32) -> None:
    column = thread.column
    column.ring().fetch(index, [(column.row(thread.inputs.x, tile, index), index < tile.rows)])


def _convolve_row(thread: _ConvForwardThread, tile: ConvTile, window: Window, index: Int32) -> None:
    column, out = thread.column, thread.outputs.out
    (x,) = column.ring().take(index)
    _fetch(thread, tile, index + column.config.tuning.stages)
    sums = thread.filter.apply(slide(window, x))
    values = [activate(column.config.activation, total) for total in sums]
    store_floats(column.row(out, tile, index), out.element_type, values)


def _store_final_state(thread: _ConvForwardThread, tile: ConvTile, window: Window) -> None:
    for index, held in enumerate(window):
        address = thread.column.state_row(thread.outputs.final_state, tile, index)
        store_floats(address, Float32, values_of(held))
