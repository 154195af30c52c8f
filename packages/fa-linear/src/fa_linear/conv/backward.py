"""The backward kernel of the conv.

With `z` the sum before the activation, `dx[s] = sum over j of tap[j] * dz[s + width - 1 - j]`. So a
tile recomputes `dz` for `width - 1` rows past its end, and row `t` completes `dx[t - width + 1]`.
Rows of `dx` before a sequence's first are the gradient of its initial state. Each worker sums the
filter's gradient over its own tiles, in a fixed order, and the host adds the workers up.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.scalar import INT_MAX, larger, select, smaller
from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.conv.column import (
    ConvColumn,
    ConvFilter,
    ConvInputs,
    Window,
    clear_rows,
    empty_window,
    launch,
    load_filter,
    load_window,
    multiply_add,
    slide,
)
from fa_linear.conv.config import ConvConfig
from fa_linear.conv.tiles import ConvTile, locate
from fa_linear.streaming import symbolic
from fa_linear.streaming.activation import activate_with_slope
from fa_linear.streaming.vectors import Floats, assign, load_floats, store_floats, values_of, zeros


class ConvGradientTensors(NamedTuple):
    dout: cute.Tensor
    dx: cute.Tensor
    dfinal_state: Int64
    dinitial_state: Int64
    dfilter: Int64  # fp32 (workers, width + 1, dim): the taps, then the bias


class _ConvBackwardThread(NamedTuple):
    column: ConvColumn
    inputs: ConvInputs
    gradients: ConvGradientTensors
    filter: ConvFilter
    dfilter: list[cute.Tensor]


class _ConvTileState(NamedTuple):
    tile: ConvTile
    window: Window  # of x
    pending: Window  # the rows of dx that still lack terms


def program(config: ConvConfig) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def backward(*arguments: Any) -> None:
        inputs, rest = ConvInputs.split(arguments)
        launch(
            conv_backward(config, inputs, ConvGradientTensors(*rest[:-1])),
            config,
            inputs,
            rest[-1],
        )

    tensors = (symbolic.rows(config.dtype) for _ in range(2))
    addresses = (Int64(0) for _ in range(3))
    return backward, (*ConvInputs.symbolic(config), *tensors, *addresses, current_stream())


@cute.kernel
def conv_backward(
    config: Constexpr[ConvConfig], inputs: ConvInputs, gradients: ConvGradientTensors
) -> None:
    column = ConvColumn.of(config, inputs)
    if column.worker < inputs.workers:
        thread = _start(column, inputs, gradients)
        for number in cutlass.range(column.worker, inputs.tiles.count, inputs.workers, unroll=1):
            tile = locate(inputs.tiles, number, inputs.x.shape[1])
            if tile.is_padding:
                clear_rows(column, gradients.dx, tile)
            elif tile.is_used:
                _differentiate_tile(thread, tile)
        _store_filter_gradient(thread)


def _start(
    column: ConvColumn, inputs: ConvInputs, gradients: ConvGradientTensors
) -> _ConvBackwardThread:
    dfilter = [zeros(column.config.channels) for _ in range(column.config.width + 1)]
    return _ConvBackwardThread(column, inputs, gradients, load_filter(column, inputs), dfilter)


@cute.jit
def _differentiate_tile(thread: _ConvBackwardThread, tile: ConvTile) -> None:
    config = thread.column.config
    for index in cutlass.range(config.tuning.stages, unroll=1):
        _fetch(thread, tile, index)
    # The state of an empty sequence reaches no output, and may hold anything.
    initial_state = select(tile.length > 0, thread.inputs.initial_state, 0)
    window = load_window(thread.column, thread.inputs.x, initial_state, tile)
    state = _ConvTileState(tile, window, empty_window(config))
    for index in cutlass.range(config.history, unroll=1):
        _halo_row(thread, state, index)
    for index in cutlass.range(config.history, tile.rows, unroll=config.unroll):
        _inner_row(thread, state, index)
    for index in cutlass.range(
        larger(config.history, tile.rows), tile.rows + config.history, unroll=1
    ):
        _halo_row(thread, state, index)
    thread.column.ring().drain()


def _fetch(thread: _ConvBackwardThread, tile: ConvTile, index: Int32) -> None:
    column = thread.column
    wanted = index < smaller(tile.rows + column.config.history, tile.length - tile.first)
    tensors = (thread.inputs.x, thread.gradients.dout)
    column.ring().fetch(index, [(column.row(tensor, tile, index), wanted) for tensor in tensors])


def _spread_row(
    thread: _ConvBackwardThread, state: _ConvTileState, index: Int32, is_own: Boolean
) -> cute.Tensor:
    """Add one row's terms to the gradients, and return the row of dx that it completes."""
    config, (tile, window, pending) = thread.column.config, state
    x, dz = thread.column.ring().take(index)
    _fetch(thread, tile, index + config.tuning.stages)
    rows = slide(window, x)
    if config.activation is not None:
        slopes = (activate_with_slope(config.activation, z)[1] for z in thread.filter.apply(rows))
        dz = [dout * slope for dout, slope in zip(dz, slopes, strict=True)]

    own = [select(is_own, value, 0.0) for value in dz]
    *dtaps, dbias = thread.dfilter
    for dtap, row in zip(dtaps, rows, strict=True):
        assign(dtap, multiply_add(own, row, values_of(dtap)))
    assign(dbias, _add(own, values_of(dbias)))

    *older_taps, newest_tap = thread.filter.taps
    sums = [multiply_add(t, dz, values_of(p)) for t, p in zip(older_taps, pending, strict=True)]
    sums.append([tap * value for tap, value in zip(newest_tap, dz, strict=True)])
    dx = zeros(config.channels)
    for held, values in zip([dx, *pending], sums, strict=True):
        assign(held, values)
    return dx


def _inner_row(thread: _ConvBackwardThread, state: _ConvTileState, index: Int32) -> None:
    dx = _spread_row(thread, state, index, Boolean(True))
    address = thread.column.row(
        thread.gradients.dx, state.tile, index - thread.column.config.history
    )
    store_floats(address, thread.gradients.dx.element_type, values_of(dx))


@cute.jit
def _halo_row(thread: _ConvBackwardThread, state: _ConvTileState, index: Int32) -> None:
    """The row may be the next tile's, and the one it completes the last tile's or a state's."""
    gradients, history, tile = thread.gradients, thread.column.config.history, state.tile
    dx = _spread_row(thread, state, index, index < tile.rows)
    row = tile.first + index - history
    first_kept = select(gradients.dfinal_state != 0, tile.length - history, INT_MAX)
    if row >= first_kept:
        _add_final_gradient(thread, tile, dx, row - first_kept)
    if (row < 0) & (gradients.dinitial_state != 0):
        _store_initial_gradient(thread, tile, dx, row + history)
    address = thread.column.row(gradients.dx, tile, index - history)
    if index >= history:
        store_floats(address, gradients.dx.element_type, values_of(dx))


def _add_final_gradient(
    thread: _ConvBackwardThread, tile: ConvTile, dx: cute.Tensor, position: Int32
) -> None:
    address = thread.column.state_row(thread.gradients.dfinal_state, tile, position)
    assign(dx, _add(values_of(dx), load_floats(address, Float32, cute.size(dx))))


def _store_initial_gradient(
    thread: _ConvBackwardThread, tile: ConvTile, dx: cute.Tensor, position: Int32
) -> None:
    address = thread.column.state_row(thread.gradients.dinitial_state, tile, position)
    store_floats(address, Float32, values_of(dx))


def _store_filter_gradient(thread: _ConvBackwardThread) -> None:
    first = Int64(thread.column.worker) * len(thread.dfilter)
    for position, sums in enumerate(thread.dfilter):
        address = thread.column.float_row(thread.gradients.dfilter, first + position)
        store_floats(address, Float32, values_of(sums))


def _add(a: Floats, b: Floats) -> Floats:
    return [x + y for x, y in zip(a, b, strict=True)]
