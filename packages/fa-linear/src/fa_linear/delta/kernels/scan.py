"""The kernels that walk along a sequence. A block takes some value columns of one head.

`summarize` finds the affine map that leads to each cut, by scanning from the state [0 | I] with
values [v | 0]. `scan` starts from the true states and writes the results.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_core.device import async_copy, strip
from fa_core.device.memory import load, registers, shared_base, store
from fa_core.device.scalar import divide, select, thread_index, warp_index
from fa_core.device.sequences import Span
from fa_core.device.tile import Tile
from fa_linear.delta.kernels import squares
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    CHUNK_SQUARES,
    SIDE,
    SLICE_BYTES,
    SLICE_ROW_BYTES,
    Checkpoint,
    Cut,
    Record,
)
from fa_linear.delta.kernels.parking import anchored, park, recall
from fa_linear.delta.kernels.problem import Chunk, Problem, Run, row_address, row_bytes
from fa_linear.delta.kernels.recurrence import Slice, Step, operands, staged_operands, value_column
from fa_linear.delta.kernels.squares import Words


class Ends(NamedTuple):
    """The addresses of the states that scans start from and end with."""

    initial: Int64
    dfinal: Int64
    result: Int64  # the final state, or in the backward the initial state's gradient


class Streams(NamedTuple):
    result: cute.Tensor  # the output, or in the backward dv
    dout: Any
    checkpoints: Int64

    def anchored(self, zero: Int32) -> "Streams":
        dout = None if self.dout is None else anchored(self.dout, zero)
        return Streams(anchored(self.result, zero), dout, self.checkpoints)


def summarize(problem: Problem, streams: Streams, stream: Any) -> None:
    variant = problem.variant
    kernel = delta_summarize(problem, streams)
    _launch(kernel, problem, problem.cut_count, variant.dv + variant.dk, stream)


def scan(problem: Problem, streams: Streams, ends: Ends, stream: Any) -> None:
    runs = problem.sequences.count + problem.cut_count
    _launch(delta_scan(problem, streams, ends), problem, runs, problem.variant.dv, stream)


def _launch(kernel: Any, problem: Problem, runs: Int32, columns: int, stream: Any) -> None:
    variant = problem.variant
    kernel.launch(
        grid=runs * problem.v_heads * (variant.directions * columns // variant.scan_columns),
        block=variant.scan_threads,
        smem=variant.scan_memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


def _place(problem: Problem, columns: int) -> tuple[Int32, Int32, Int32, Int32]:
    """This warp's run, direction, head and first column. Neighbouring blocks share their keys."""
    width = problem.variant.scan_columns
    rest, part = divide(cute.arch.block_idx()[0], columns // width)
    rest, head = divide(rest, problem.v_heads)
    run, direction = divide(rest, problem.variant.directions)
    return run, direction, head, part * width + SIDE * warp_index()


@cute.kernel
def delta_summarize(problem: Problem, streams: Streams) -> None:
    index, direction, head, column = _place(problem, problem.variant.dv + problem.variant.dk)
    cut = (index + 1) * problem.cut_spacing
    whole = problem.holding(cut)
    if whole.is_cut_at(cut):
        forwards = _Walk(problem, streams, problem.back_to_cut(whole, cut), head, column, True)
        backwards = replace(forwards, run=problem.up_to_cut(whole, cut), reverse=True)
        _either(problem, direction, forwards.summarize, backwards.summarize)


@cute.kernel
def delta_scan(problem: Problem, streams: Streams, ends: Ends) -> None:
    index, direction, head, column = _place(problem, problem.variant.dv)
    # The runs that begin at a cut come first, and those that begin a sequence follow.
    from_cut = index < problem.cut_count
    cut = select(from_cut, index + 1, 0) * problem.cut_spacing
    number = select(from_cut, problem.holding(cut).sequence.number, index - problem.cut_count)
    whole = problem.numbered(number)
    run = problem.up_to_cut(whole, select(from_cut, cut, whole.first))
    if whole.is_cut_at(cut) | (index >= problem.cut_count):
        forwards = _Walk(problem, streams, run, head, column, False)
        backwards = replace(forwards, reverse=True)
        _either(problem, direction, partial(forwards.scan, ends), partial(backwards.scan, ends))


@cute.jit
def _either(
    problem: Problem, direction: Int32, forwards: Callable[[], None], backwards: Callable[[], None]
) -> None:
    if cutlass.const_expr(not problem.variant.backward):
        forwards()
    else:
        if direction == 0:
            forwards()
        else:
            backwards()


@cute.jit
def _if_present(address: Int64, action: Callable[[Int64], None]) -> None:
    if address != 0:
        action(address)


@dataclass(frozen=True)
class _Walk:
    problem: Problem
    streams: Streams
    run: Run
    head: Int32
    column: Int32  # this warp's first
    summary: Constexpr[bool]
    reverse: Constexpr[bool] = False

    def summarize(self) -> None:
        dk, dv = self.problem.variant.dk, self.problem.variant.dv
        state = strip.accumulator(dk)
        for i in range(dk // 2):
            one_at = self.column + value_column(strip.half(i)) - dv - strip.own_column()
            state[i] = select(one_at == strip.column(i), Float32(1), 0.0)
        self._walk(state)
        after = self._recalled()
        target = after._cut(after._stop) + Cut(dk, dv).constant
        for i in range(0, dk // 2, 2):
            own = (after.column + value_column(strip.half(i))) * dk + strip.own_column()
            store(target + Int64(4 * own) + 4 * strip.column(i), [state[i], state[i + 1]])

    def scan(self, ends: Ends) -> None:
        given = ends.dfinal if self.reverse else ends.initial
        state = strip.accumulator(self.problem.variant.dk, 0.0)
        source = self._state_at(self._start, given, self._cut(self._start) + Cut.STATE)
        _if_present(source, partial(self._load_state, state))
        self._walk(state)
        if self.reverse == self.problem.variant.backward:
            after = self._recalled()
            target = after._state_at(after._stop, ends.result, Int64(0))
            _if_present(target, partial(after._store_state, state))

    @cute.jit
    def _walk(self, state: cute.Tensor) -> None:
        two_stages = self.problem.variant.tuning.scan_stages == 2
        fetched = registers(4 * CHUNK_SQUARES, Int32, 0)
        self._park()
        if cutlass.const_expr(two_stages):
            self._load(self._step(state, 0), fetched, Int32(0))
        for done in cutlass.range(self.run.end - self.run.first, unroll=1):
            if cutlass.const_expr(not two_stages):
                cute.arch.sync_threads()
                self._recalled()._load(self._step(state, 0), None, done)
            async_copy.wait()
            here, values = self._recalled(), None
            if cutlass.const_expr(two_stages):
                values = operands(fetched)
                here._load(self._step(state, (done + 1) & 1), fetched, done + 1)
            here._advance(self._step(state, done & int(two_stages)), here._chunk(done), values)
        cute.arch.cp_async_wait_group(0)

    @property
    def _start(self) -> Int32:
        return self.run.end if self.reverse else self.run.first

    @property
    def _stop(self) -> Int32:
        return self.run.first if self.reverse else self.run.end

    def _chunk(self, done: Int32) -> Chunk:
        return self.run.chunk(self._start - 1 - done if self.reverse else self._start + done)

    def _cut(self, number: Int32) -> Int64:
        return self.problem.cut(number, self.head, int(self.reverse))

    def _state_at(self, number: Int32, states: Int64, if_cut: Int64) -> Int64:
        own = self.problem.state(states, self.run.sequence, self.head)
        return select(Run.whole(self.run.sequence).is_cut_at(number), if_cut, own)

    @property
    def _is_wide(self) -> bool:
        """Whether the state takes half of the registers, so that all else must be frugal."""
        return self.problem.variant.dk > 128

    @property
    def _lot(self) -> Int32:
        return shared_base() + self.problem.variant.scan_memory.offsets["parking"]

    def _park(self) -> None:
        if self._is_wide:
            park(self._lot, (Int32(0), self.head, self.column, *self.run.integers()))

    def _recalled(self) -> "_Walk":
        if not self._is_wide:
            return self
        zero, head, column, *run = recall(self._lot, 3 + len(self.run.integers()))
        problem, streams = self.problem.anchored(zero), self.streams.anchored(zero)
        return replace(
            self,
            problem=problem,
            streams=streams,
            run=Run.of_integers(run),
            head=head,
            column=column,
        )

    def _advance(self, step: Step, chunk: Chunk, values: list[Words] | None) -> None:
        (self._advance_gradient if self.reverse else self._advance_state)(step, chunk, values)

    def _advance_state(self, step: Step, chunk: Chunk, v: list[Words] | None) -> None:
        checkpoint = self._checkpoint(chunk, Checkpoint.STATE)
        tiles = [step.k, step.q] if self._needs_queries and not self._is_wide else [step.k]
        recalled, *queried = step.project(tiles, checkpoint)
        errors = step.errors(v or staged_operands(self._staged_values), recalled)
        rounded = step.rounded(errors)
        if queried:
            self._store(self._result(chunk), step.output(queried[0], rounded))
        elif self._needs_queries:
            self._write_output_apart(step, chunk, rounded)
        if checkpoint is not None:
            address = checkpoint + Checkpoint(self.problem.variant.dk).errors
            self._store(Slice(address, SLICE_ROW_BYTES, None), rounded)
        step.decay()
        if self._is_wide:  # the unrounded errors take too many registers to keep
            written = [step.arithmetic.widen(words) for words in rounded]
        else:
            written = [squares.elements(errors, t) for t in range(CHUNK_SQUARES)]
        step.add(step.weights(written, "write"), step.k)

    @cute.jit
    def _write_output_apart(self, step: Step, chunk: Chunk, errors: list[Words]) -> None:
        """The branch is always taken. It stops ptxas from overlapping this with the rest."""
        if chunk.results.length > 0:
            output = step.output(step.project_again(step.q), errors)
            cute.arch.sync_threads()  # or the addresses would be worked out before the products
            self._store(self._recalled()._result(chunk), output)

    def _advance_gradient(self, step: Step, chunk: Chunk, dout: list[Words] | None) -> None:
        checkpoint = self._checkpoint(chunk, Checkpoint(self.problem.variant.dk).state_gradient)
        (recalled,) = step.project([step.k], checkpoint)
        dout = dout or staged_operands(self._staged_values)
        dv = step.value_gradients(dout, recalled)
        if not self.summary:
            self._store(self._result(chunk), step.rounded(dv))
        step.decay()
        negated = [[-x for x in squares.elements(dv, t)] for t in range(CHUNK_SQUARES)]
        step.add(step.weights(negated, "read"), step.k)
        step.add(step.weights([step.arithmetic.widen(words) for words in dout], "query"), step.q)

    @property
    def _needs_queries(self) -> bool:
        return self.reverse or not (self.summary or self.problem.variant.backward)

    def _step(self, state: cute.Tensor, stage: Int32 | int) -> Step:
        memory, dtype = self.problem.variant.scan_stage, self.problem.k.element_type
        k, q, record = (shared_base() + stage * memory.size + at for at in memory.offsets.values())
        keys, queries = (Tile(address, CHUNK, dtype) for address in (k, q))
        return Step(self.problem.arithmetic, state, keys, queries, record)

    def _load(self, step: Step, fetched: cute.Tensor | None, done: Int32) -> None:
        chunk = self._chunk(done)
        problem, threads = self.problem, self.problem.variant.scan_threads
        key_head = divide(self.head, problem.group)[0]
        async_copy.load_rows(step.k, problem.k, chunk.inputs, key_head, Int32(0), threads)
        if self._needs_queries:
            async_copy.load_rows(step.q, problem.q, chunk.inputs, key_head, Int32(0), threads)
        record = problem.record(chunk.number, self.head)
        async_copy.load_bytes(step.record, record, Record.SCAN_BYTES, threads)
        if fetched is None:
            self._values(chunk).stage(self._staged_values)
        else:
            self._values(chunk).fetch(fetched)
        async_copy.commit()

    @property
    def _staged_values(self) -> Int32:
        """Two stages leave no room for values, which then wait in registers instead."""
        offset = self.problem.variant.scan_memory.offsets["values"]
        return shared_base() + offset + (thread_index() >> 5) * SLICE_BYTES

    def _values(self, chunk: Chunk) -> Slice:
        span = chunk.inputs
        if self.summary:
            span = span._replace(length=select(self._has_values, span.length, 0))
        return self._slice(self.streams.dout if self.reverse else self.problem.v, span)

    @property
    def _has_values(self) -> Boolean:
        return self.column < self.problem.variant.dv

    def _result(self, chunk: Chunk) -> Slice:
        return self._slice(self.streams.result, chunk.results)

    def _slice(self, tensor: cute.Tensor, span: Span) -> Slice:
        address = row_address(tensor, span, Int32(0), self.head) + Int64(2 * self.column)
        return Slice(address, row_bytes(tensor), span.length)

    @staticmethod
    def _store(target: Slice, results: list[Words]) -> None:
        for square, words in enumerate(results):
            target.store(square, words)

    def _checkpoint(self, chunk: Chunk, offset: int) -> Int64 | None:
        if self.summary or not self.problem.variant.backward:
            return None
        base = self.streams.checkpoints + offset
        return self.problem.checkpoint(base, chunk.number, self.head, self.column >> 4)

    def _load_state(self, state: cute.Tensor, source: Int64) -> None:
        for i in range(cute.size(state)):
            state[i] = load(self._element(source, i), Float32)[0]

    def _store_state(self, state: cute.Tensor, target: Int64) -> None:
        for i in range(cute.size(state)):
            store(self._element(target, i), [state[i]])

    def _element(self, state: Int64, i: int) -> Int64:
        dv = self.problem.variant.dv
        own = strip.own_column() * dv + self.column + value_column(0)
        return state + Int64(4 * own) + 4 * (strip.column(i) * dv + 2 * strip.half(i))
