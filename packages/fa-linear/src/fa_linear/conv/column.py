"""What the forward and the backward share. A thread moves down a column of a few channels.

States are fp32 `(sequences, width - 1, dim)` here, so that they are read like rows of x.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of
from fa_linear._toolkit.primitives.scalar import ceil_div, divide, thread_index
from fa_linear._toolkit.primitives.symbolic import element_type
from fa_linear.conv.config import ConvConfig
from fa_linear.conv.tiles import ConvTile, ConvTiling
from fa_linear.streaming import symbolic
from fa_linear.streaming.grid import launch_blocks
from fa_linear.streaming.ring import PrefetchRing
from fa_linear.streaming.vectors import (
    Floats,
    assign,
    load_floats,
    load_floats_if,
    size_of,
    store_floats,
    values_of,
    zeros,
)

Window = list[cute.Tensor]  # `width - 1` rows in registers, oldest first


class ConvInputs(NamedTuple):
    x: cute.Tensor
    weight: Int64
    bias: Int64
    initial_state: Int64
    workers: Int32  # threads to a column: worker `w` takes tiles `w`, `w + workers`, and so on
    tiles: ConvTiling

    @staticmethod
    def symbolic(config: ConvConfig) -> tuple[Any, ...]:
        addresses = (Int64(0) for _ in range(3))
        tiles = (Int64(0), Int32(0), Int32(0), Int32(0))
        return symbolic.rows(config.dtype), *addresses, Int32(0), *tiles

    @staticmethod
    def split(arguments: tuple[Any, ...]) -> tuple["ConvInputs", tuple[Any, ...]]:
        x, weight, bias, initial_state, workers = arguments[:5]
        tiles = ConvTiling(*arguments[5:9])
        return ConvInputs(x, weight, bias, initial_state, workers, tiles), arguments[9:]


class ConvFilter(NamedTuple):
    taps: list[Floats]  # by position, then by channel
    bias: Floats

    def apply(self, rows: list[Floats]) -> Floats:
        sums = self.bias
        for tap, row in zip(self.taps, rows, strict=True):
            sums = multiply_add(tap, row, sums)
        return sums


@dataclass(frozen=True)
class ConvColumn:
    config: Constexpr[ConvConfig]
    worker: Int32
    channel: Int32  # the first
    dim: Int32

    @staticmethod
    def of(config: ConvConfig, inputs: ConvInputs) -> "ConvColumn":
        thread = cute.arch.block_idx()[0] * config.tuning.threads + thread_index()
        dim = inputs.x.shape[2]
        worker, vector = divide(thread, divide(dim, config.channels)[0])
        return ConvColumn(config, worker, vector * config.channels, dim)

    def ring(self) -> PrefetchRing:
        config = self.config
        dtype = element_type(config.dtype)
        return PrefetchRing.of(config.tuning, config.streams, dtype, config.channels)

    def row(self, tensor: cute.Tensor, tile: ConvTile, index: Int32 | int) -> Int64:
        """The address of a row, counted from the tile's first."""
        first = address_of(tensor, tile.batch, tile.start + tile.first, self.channel)
        return first + Int64(index) * (Int64(tensor.stride[1]) * size_of(tensor.element_type))

    def state_row(self, states: Int64, tile: ConvTile, index: Int32 | int) -> Int64:
        return self.float_row(states, Int64(tile.sequence) * self.config.history + Int64(index))

    def float_row(self, matrix: Int64, row: Int64) -> Int64:
        return matrix + 4 * (row * Int64(self.dim) + Int64(self.channel))


def launch(kernel: Any, config: ConvConfig, inputs: ConvInputs, stream: Any) -> None:
    threads = inputs.workers * divide(inputs.x.shape[2], config.channels)[0]
    blocks = ceil_div(threads, config.tuning.threads)
    launch_blocks(kernel, blocks, config.tuning, config.shared_bytes, stream)


def multiply_add(a: Floats, b: Floats, sums: Floats) -> Floats:
    """Fused explicitly, so that a row rounds alike wherever it lies in a tile."""
    return [Float32(cute.math.fma(*terms)) for terms in zip(a, b, sums, strict=True)]


def load_filter(column: ConvColumn, inputs: ConvInputs) -> ConvFilter:
    width, channels = column.config.width, column.config.channels
    dtype = element_type(column.config.weight_dtype)
    offset = Int64(column.channel) * size_of(dtype)
    weights: Floats = []
    for piece in range(width):
        address = inputs.weight + offset * width + piece * channels * size_of(dtype)
        weights += load_floats(address, dtype, channels)
    bias = load_floats_if(inputs.bias != 0, inputs.bias + offset, dtype, channels)
    return ConvFilter([weights[position::width] for position in range(width)], bias)


def empty_window(config: ConvConfig) -> Window:
    return [zeros(config.channels) for _ in range(config.history)]


@cute.jit
def load_window(column: ConvColumn, x: cute.Tensor, initial_state: Int64, tile: ConvTile) -> Window:
    """The rows before a tile. No tile is shorter than a window, but for a sequence's last."""
    window = empty_window(column.config)
    if tile.first > 0:
        _fill_from_rows(window, column, x, tile)
    elif initial_state != 0:
        _fill_from_state(window, column, initial_state, tile)
    return window


def slide(window: Window, newest: Floats) -> list[Floats]:
    """Move the window on by a row, and return the `width` rows that end with that one."""
    rows = [*map(values_of, window), newest]
    for held, row in zip(window, rows[1:], strict=True):
        assign(held, row)
    return rows


@cute.jit
def clear_rows(column: ConvColumn, tensor: cute.Tensor, tile: ConvTile) -> None:
    for index in cutlass.range(tile.rows, unroll=1):
        _clear_row(column, tensor, tile, index)


def _clear_row(column: ConvColumn, tensor: cute.Tensor, tile: ConvTile, index: Int32) -> None:
    nothing = [Float32(0)] * column.config.channels
    store_floats(column.row(tensor, tile, index), tensor.element_type, nothing)


def _fill_from_rows(window: Window, column: ConvColumn, x: cute.Tensor, tile: ConvTile) -> None:
    for index, held in enumerate(window, start=-len(window)):
        assign(held, load_floats(column.row(x, tile, index), x.element_type, cute.size(held)))


def _fill_from_state(window: Window, column: ConvColumn, states: Int64, tile: ConvTile) -> None:
    for index, held in enumerate(window):
        assign(held, load_floats(column.state_row(states, tile, index), Float32, cute.size(held)))
