"""The kernel of conv steps that have several tokens, drafts or a circular state.

A thread takes a run of channels of one sequence through all its tokens, with the last `width - 1`
in registers. No other thread touches those channels of the state.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of, load_or
from fa_linear._toolkit.primitives.scalar import ceil_div, divide, larger, select, thread_index
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear._toolkit.primitives.symbolic import current_stream, element_type
from fa_linear.conv.config import ConvStepsConfig
from fa_linear.streaming import symbolic
from fa_linear.streaming.activation import activate
from fa_linear.streaming.tokens import PREFETCHED_TOKENS, tokens_of
from fa_linear.streaming.vectors import (
    Floats,
    assign,
    load_floats,
    load_floats_if,
    pool_slot,
    prefetch,
    size_of,
    store_floats,
    store_floats_if,
    values_of,
    zeros,
)

_THREADS = 128


class ConvStepsArguments(NamedTuple):
    x: cute.Tensor  # (batch, seq, dim)
    state: cute.Tensor  # (pool, length, dim)
    out: cute.Tensor
    weight: Int64  # contiguous (dim, width)
    bias: Int64
    state_indices: Int64
    cu_seqlens: Int64
    accepted: Int64
    positions: Int64
    sequences: Int32
    length: Int32  # of the state, which has a dummy column if this is 0


class _StateColumns(NamedTuple):
    """What a sequence does with the columns of its state."""

    fits: Boolean
    history: Int32  # the first of the `width - 1` before its tokens, which may wrap around
    kept_from: Int32
    kept: Int32  # so many move from `kept_from` to the front
    first_token: Int32  # below 0 if the first tokens leave again within this step


def program(config: ConvStepsConfig) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def steps(*values: Any) -> None:
        arguments = ConvStepsArguments(*values[:-1])
        blocks = ceil_div(arguments.x.shape[2], _THREADS * config.channels)
        conv_steps(config, arguments).launch(
            grid=arguments.sequences * blocks, block=_THREADS, stream=values[-1]
        )

    tensor = symbolic.strided if config.channels == 1 else symbolic.rows
    return steps, (
        *(tensor(dtype, 3) for dtype in (config.dtype, config.state_dtype, config.dtype)),
        *(Int64(0) for _ in range(6)),
        Int32(0),
        Int32(0),
        current_stream(),
    )


@cute.kernel
def conv_steps(config: Constexpr[ConvStepsConfig], arguments: ConvStepsArguments) -> None:
    _, rows, dim = arguments.x.shape
    sequence, block = divide(cute.arch.block_idx()[0], ceil_div(dim, _THREADS * config.channels))
    tokens = tokens_of(sequence, arguments.cu_seqlens, rows)
    slot = pool_slot(arguments.state_indices, sequence)
    columns = _state_columns(config, arguments, sequence, tokens.length)
    channel = (block * _THREADS + thread_index()) * config.channels
    thread = _ConvStepsThread(config, arguments, tokens, slot, channel)
    if (channel < dim) & (tokens.length > 0):
        if (slot >= 0) & (slot < arguments.state.shape[0]) & columns.fits:
            thread.run(columns)
        else:
            thread.clear_outputs()


def _state_columns(
    config: ConvStepsConfig, arguments: ConvStepsArguments, sequence: Int32, count: Int32
) -> _StateColumns:
    length, history = arguments.length, config.width - 1
    has_drafts, is_circular = arguments.accepted != 0, arguments.positions != 0
    accepted = load_or(Int32(1), arguments.accepted, sequence)
    most_drafts = select(has_drafts, length - history + 1, larger(count, 1))
    position = _modulo(load_or(Int32(0), arguments.positions, sequence), larger(length, 1))
    before = select(position < history, position + length, position) - history

    def choose(rolling: Int32, drafts: Int32 | int, circular: Int32 | int) -> Int32:
        return select(has_drafts, Int32(drafts), select(is_circular, Int32(circular), rolling))

    return _StateColumns(
        fits=(accepted >= 1) & (accepted <= most_drafts) & (count <= most_drafts),
        history=choose(length - history, accepted - 1, before),
        kept_from=choose(count, accepted, 0),
        kept=choose(length - count, history - 1, 0),
        first_token=choose(length - count, history - 1, position),
    )


def _modulo(value: Int32, period: Int32) -> Int32:
    """From 0 to `period - 1`, for a value of either sign."""
    rest = divide(select(value < 0, -1 - value, value), period)[1]
    return select(value < 0, period - 1 - rest, rest)


@dataclass(frozen=True)
class _ConvStepsThread:
    config: Constexpr[ConvStepsConfig]
    arguments: ConvStepsArguments
    tokens: Span
    slot: Int32
    channel: Int32  # its first

    @cute.jit
    def run(self, columns: _StateColumns) -> None:
        self._prefetch_tokens()
        taps, bias = self._filter()
        window = self._history(columns.history)
        for column in cutlass.range(columns.kept, unroll=1):
            self._keep(Int32(column), self._column(columns.kept_from + column))
        target = columns.first_token
        for token in cutlass.range(self.tokens.start, self.tokens.end, unroll=1):
            self._convolve(token, target, window, taps, bias)
            target = self._wrapped(target + 1)

    @cute.jit
    def clear_outputs(self) -> None:
        for token in cutlass.range(self.tokens.start, self.tokens.end, unroll=1):
            self._store_output(token, [Float32(0)] * self.config.channels)

    def _prefetch_tokens(self) -> None:
        """The loop reads them one after another, and would wait for memory each time."""
        for row in range(PREFETCHED_TOKENS):
            place = (self.tokens.batch, self.tokens.start + row, self.channel)
            prefetch(self.tokens.length > row, address_of(self.arguments.x, *place))

    def _filter(self) -> tuple[cute.Tensor, cute.Tensor]:
        """Each channel's taps in turn, and the biases."""
        given, count, width = self.arguments, self.config.channels, self.config.width
        dtype = element_type(self.config.weight_dtype)
        offset, run_bytes = Int64(self.channel) * size_of(dtype), count * size_of(dtype)
        starts = (given.weight + width * offset + i * run_bytes for i in range(width))
        taps, bias = zeros(count * width), zeros(count)
        assign(taps, [tap for start in starts for tap in load_floats(start, dtype, count)])
        assign(bias, load_floats_if(given.bias != 0, given.bias + offset, dtype, count))
        return taps, bias

    def _history(self, first: Int32) -> cute.Tensor:
        """The tokens that the next output depends on, oldest first, and room for its own."""
        columns = (self._wrapped(first + age) for age in range(self.config.width - 1))
        window = zeros(self.config.channels * self.config.width)
        assign(window, [value for column in columns for value in self._column(column)])
        return window

    def _convolve(
        self, token: Int32, target: Int32, window: cute.Tensor, taps: cute.Tensor, bias: cute.Tensor
    ) -> None:
        x, count, width = self.arguments.x, self.config.channels, self.config.width
        address = address_of(x, self.tokens.batch, token, self.channel)
        newest = load_floats(address, x.element_type, count)
        values, sums = values_of(window)[:-count] + newest, values_of(bias)
        for age in range(width):
            for i in range(count):
                sums[i] = taps[i * width + age] * values[age * count + i] + sums[i]
        self._store_output(token, [activate(self.config.activation, total) for total in sums])
        self._keep(target, newest)
        assign(window, values[count:])

    def _wrapped(self, column: Int32) -> Int32:
        return select(column >= self.arguments.length, column - self.arguments.length, column)

    def _column(self, column: Int32) -> Floats:
        state = self.arguments.state
        address = address_of(state, self.slot, column, self.channel)
        return load_floats(address, state.element_type, self.config.channels)

    def _keep(self, column: Int32, values: Floats) -> None:
        state, exists = self.arguments.state, (column >= 0) & (column < self.arguments.length)
        address = address_of(state, self.slot, column, self.channel)
        store_floats_if(exists, address, state.element_type, values)

    def _store_output(self, token: Int32, values: Floats) -> None:
        out = self.arguments.out
        address = address_of(out, self.tokens.batch, token, self.channel)
        store_floats(address, out.element_type, values)
