"""The kernel of steps that have several tokens, a decay for each channel or a 16-bit pool.

A warp holds all `dk` rows of a few columns of one state in registers, from its first token to its
last. A thread has squares of 4 x 4 entries, which it can move as vectors along either axis. Warps
share nothing, so there are no barriers. The algebra is that of `kernel.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of, load
from fa_linear._toolkit.primitives.scalar import (
    LOG2_E,
    ceil_div,
    divide,
    exp2,
    lane_index,
    select,
    warp_index,
)
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.delta.call import NORM_EPSILON
from fa_linear.lanes import among, sums_across
from fa_linear.step.config import SQUARE, THREAD_ROWS, DeltaStepsConfig
from fa_linear.streaming import symbolic
from fa_linear.streaming.grid import launch_blocks
from fa_linear.streaming.tokens import PREFETCHED_TOKENS, tokens_of
from fa_linear.streaming.vectors import (
    Floats,
    advanced,
    dot,
    load_float,
    load_floats,
    load_floats_if,
    pool_slot,
    prefetch,
    size_of,
    store_floats_if,
    zeros,
)


class DeltaStepsArguments(NamedTuple):
    """q, k, v, out and a g for each channel have aligned rows, padded with zeros."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    g: cute.Tensor
    beta: cute.Tensor
    state: cute.Tensor  # transposed if the config's layout is "keys"
    out: cute.Tensor
    state_indices: Int64
    cu_seqlens: Int64
    save_indices: Int64
    sequences: Int32
    scale: Float32
    normalize_qk: Int32


def program(config: DeltaStepsConfig) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def steps(*values: Any) -> None:
        arguments = DeltaStepsArguments(*values[:-1])
        _, _, v_heads, dv = arguments.v.shape
        blocks = arguments.sequences * v_heads * ceil_div(dv, config.block_columns)
        launch_blocks(delta_steps(config, arguments), blocks, config.tuning, 0, values[-1])

    if config.layout == "any":
        state = symbolic.strided(config.state_dtype, 4)
    else:
        state = symbolic.rows(config.state_dtype, 4, multiple=SQUARE)
    return steps, (
        *(symbolic.rows(config.dtype, 4) for _ in range(3)),
        symbolic.rows(config.g_dtype, 4) if config.is_kda else symbolic.strided(config.g_dtype, 3),
        symbolic.strided(config.beta_dtype, 3),
        state,
        symbolic.rows(config.dtype, 4),
        *(Int64(0) for _ in range(3)),
        Int32(0),
        Float32(1),
        Int32(0),
        current_stream(),
    )


@cute.kernel
def delta_steps(config: Constexpr[DeltaStepsConfig], arguments: DeltaStepsArguments) -> None:
    _, rows, v_heads, dv = arguments.v.shape
    rest, part = divide(cute.arch.block_idx()[0], ceil_div(dv, config.block_columns))
    sequence, head = divide(rest, v_heads)
    row_lane, column_lane = _lane_place(config)
    column = part * config.block_columns + warp_index() * config.warp_columns + SQUARE * column_lane
    thread = _DeltaStepsThread(config, arguments, head, SQUARE * row_lane, column)

    tokens = tokens_of(sequence, arguments.cu_seqlens, rows)
    slot = pool_slot(arguments.state_indices, sequence)
    if thread.is_in_pool(slot) & (tokens.length > 0):
        thread.run(tokens, slot)
    else:
        thread.clear_outputs(tokens)


def _lane_place(config: DeltaStepsConfig) -> tuple[Int32, Int32]:
    """Which squares the lane has, down and across. Neighbouring lanes are neighbours in memory."""
    if config.layout == "keys":
        column_lane, row_lane = divide(lane_index(), config.row_lanes)
        return row_lane, column_lane
    return divide(lane_index(), config.column_lanes)


class _StateAccess(NamedTuple):
    address: Int64
    exists: Boolean
    entries: list[int]  # entry `SQUARE * i + j` is in the thread's row i and column j


@dataclass(frozen=True)
class _DeltaStepsThread:
    """A thread past the state's last row or column holds zeros, and takes part in the sums."""

    config: Constexpr[DeltaStepsConfig]
    arguments: DeltaStepsArguments
    head: Int32  # of v
    row: Int32  # its first
    column: Int32

    def is_in_pool(self, slot: Int32) -> Boolean:
        return (slot >= 0) & (slot < self.arguments.state.shape[0])

    @cute.jit
    def run(self, tokens: Span, slot: Int32) -> None:
        if cutlass.const_expr(self.config.prefetches_inputs):
            self._prefetch_inputs(tokens)
        state = self._read_state(slot)
        for token in cutlass.range(tokens.start, tokens.end, unroll=1):
            target = self._target(tokens, token, slot)
            self._advance(state, tokens.batch, token)
            if self.is_in_pool(target):
                self._write_state(state, target)

    def _prefetch_inputs(self, tokens: Span) -> None:
        """The loop would wait for memory at each token. Eight lanes take one token's lines."""
        given, (row, line) = self.arguments, divide(lane_index(), 32 // PREFETCHED_TOKENS)
        key_head = divide(self.head, divide(given.v.shape[2], given.q.shape[2])[0])[0]
        for tensor, head in zip(given[:5], 2 * [key_head] + 3 * [self.head], strict=True):
            size = size_of(tensor.element_type) * (tensor.shape[3] if len(tensor.shape) == 4 else 1)
            address = address_of(tensor, tokens.batch, tokens.start + row, head)
            prefetch((row < tokens.length) & (128 * line < size), address + Int64(128 * line))

    @cute.jit
    def clear_outputs(self, tokens: Span) -> None:
        for token in cutlass.range(tokens.start, tokens.end, unroll=1):
            self._store_output(tokens.batch, token, [Float32(0)] * SQUARE)

    @cute.jit
    def _target(self, tokens: Span, token: Int32, slot: Int32) -> Int32:
        """The place for the state after this token."""
        target = select(token == tokens.end - 1, slot, -1)
        if self.arguments.save_indices != 0:
            index = Int64(tokens.batch) * Int64(self.arguments.v.shape[1]) + Int64(token)
            target = load(self.arguments.save_indices + 4 * index, Int32)[0]
        return target

    def _advance(self, state: cute.Tensor, batch: Int32, token: Int32) -> None:
        given, place = self.arguments, (batch, token, self.head)
        key_head = divide(self.head, divide(given.v.shape[2], given.q.shape[2])[0])[0]
        k, q = (self._by_row(tensor, batch, token, key_head) for tensor in (given.k, given.q))
        column = select(self._has_values, self.column, 0)
        v = load_floats(address_of(given.v, *place, column), given.v.element_type, SQUARE)
        beta = load_float(address_of(given.beta, *place), given.beta.element_type)
        for i, decay in enumerate(self._decays(*place)):
            for entry in range(SQUARE * i, SQUARE * (i + 1)):
                state[entry] = state[entry] * decay

        columns = [[state[SQUARE * i + j] for i in range(THREAD_ROWS)] for j in range(SQUARE)]
        own = [dot(entries, x) for x in (k, q) for entries in columns]
        *sums, k_k, q_q, k_q = self._add_rows([*own, dot(k, k), dot(q, q), dot(k, q)])
        state_k, state_q = sums[:SQUARE], sums[SQUARE:]
        k_scale, q_scale = self._inverse_norm(k_k), self._inverse_norm(q_q)
        # This includes k's scale, because k is held as it was given.
        update = [k_scale * beta * (x - k_scale * s) for x, s in zip(v, state_k, strict=True)]

        for i, key in enumerate(k):
            for j, value in enumerate(update):
                state[SQUARE * i + j] = key * value + state[SQUARE * i + j]
        scale = given.scale * q_scale
        out = [scale * (s + k_q * u) for s, u in zip(state_q, update, strict=True)]
        self._store_output(batch, token, out)

    def _decays(self, *place: Int32) -> Floats:
        g = self.arguments.g
        if self.config.is_kda:
            return [exp2(x * LOG2_E) for x in self._by_row(g, *place)]
        return THREAD_ROWS * [exp2(load_float(address_of(g, *place), g.element_type) * LOG2_E)]

    def _by_row(self, tensor: cute.Tensor, *place: Int32) -> Floats:
        """The entries of a token's vector that belong to the thread's rows."""
        first, dtype = address_of(tensor, *place, self.row), tensor.element_type
        starts = (first + self._rows_ahead(i) * size_of(dtype) for i in self._square_tops)
        return [value for start in starts for value in load_floats(start, dtype, SQUARE)]

    def _add_rows(self, values: Floats) -> Floats:
        stride = 1 if self.config.layout == "keys" else self.config.column_lanes
        return sums_across(values, [stride * lanes for lanes in among(self.config.row_lanes)])

    def _inverse_norm(self, squares: Float32) -> Float32:
        inverse = Float32(cute.math.rsqrt(squares + NORM_EPSILON, approx=True, ftz=True))
        return select(self.arguments.normalize_qk != 0, inverse, 1.0)

    def _store_output(self, batch: Int32, token: Int32, values: Floats) -> None:
        out = self.arguments.out
        address = address_of(out, batch, token, self.head, self.column)
        store_floats_if(self._has_values & (self.row == 0), address, out.element_type, values)

    @cute.jit
    def _read_state(self, slot: Int32) -> cute.Tensor:
        state = zeros(THREAD_ROWS * SQUARE)
        for columns in cutlass.range_constexpr(self._column_groups):
            if self._has_columns(columns):
                self._read_columns(state, slot, columns)
        return state

    @cute.jit
    def _write_state(self, state: cute.Tensor, slot: Int32) -> None:
        for columns in cutlass.range_constexpr(self._column_groups):
            if self._has_columns(columns):
                self._write_columns(state, slot, columns)

    @property
    def _column_groups(self) -> int:
        """Vectors need a dv that is a multiple of the square, so its columns exist together."""
        return SQUARE if self.config.layout == "any" else 1

    def _has_columns(self, group: int) -> Boolean:
        dv = self.arguments.state.shape[2 if self.config.layout == "keys" else 3]
        return self.column + group < dv

    def _read_columns(self, state: cute.Tensor, slot: Int32, group: int) -> None:
        dtype = self.arguments.state.element_type
        for address, exists, entries in self._accesses(slot, group):
            values = load_floats_if(exists, address, dtype, len(entries))
            for entry, value in zip(entries, values, strict=True):
                state[entry] = value

    def _write_columns(self, state: cute.Tensor, slot: Int32, group: int) -> None:
        dtype = self.arguments.state.element_type
        for address, exists, entries in self._accesses(slot, group):
            store_floats_if(exists, address, dtype, [state[entry] for entry in entries])

    def _accesses(self, slot: Int32, group: int) -> Iterator[_StateAccess]:
        pool, layout = self.arguments.state, self.config.layout
        rows, columns = range(THREAD_ROWS), range(SQUARE)
        if layout == "values":
            runs = [[(i, j) for j in columns] for i in rows]
        elif layout == "keys":
            runs = [[(top + i, j) for i in columns] for j in columns for top in self._square_tops]
        else:
            runs = [[(i, group)] for i in rows]

        down, across = (3, 2) if layout == "keys" else (2, 3)
        start = (self.column, self.row) if layout == "keys" else (self.row, self.column)
        address, last = address_of(pool, slot, self.head, *start), (0, 0)
        for run in runs:
            row, column = self._rows_ahead(run[0][0]), run[0][1]
            moves = (row - last[0], pool.stride[down]), (column - last[1], pool.stride[across])
            elements = sum(count * Int64(stride) for count, stride in moves)
            address, last = advanced(address, elements * size_of(pool.element_type)), (row, column)
            exists = self.row + row < pool.shape[down] if layout == "any" else Boolean(True)
            yield _StateAccess(address, exists, [SQUARE * i + j for i, j in run])

    def _rows_ahead(self, i: int) -> int:
        """From the thread's first row to its row `i`. The lanes' squares alternate."""
        return i // SQUARE * SQUARE * self.config.row_lanes + i % SQUARE

    @property
    def _square_tops(self) -> range:
        return range(0, THREAD_ROWS, SQUARE)

    @property
    def _has_values(self) -> Boolean:
        return self.column < self.arguments.v.shape[3]
