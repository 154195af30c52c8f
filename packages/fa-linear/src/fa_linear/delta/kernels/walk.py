"""A warp's way along a run of chunks: where its state comes from and where its results go."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store
from fa_linear._toolkit.primitives.scalar import divide, select
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear.delta.kernels.layouts import Cut
from fa_linear.delta.kernels.parking import anchored
from fa_linear.delta.kernels.problem import Chunk, Problem, Run, row_address, row_bytes
from fa_linear.delta.kernels.recurrence import Slice, value_column
from fa_linear.delta.kernels.squares import Words
from fa_linear.delta.kernels.token_by_token import TokenByToken, finite_rows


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


@cute.jit
def _if_present(address: Int64, action: Callable[[Int64], None]) -> None:
    if address != 0:
        action(address)


@dataclass(frozen=True)
class Walk:
    """A subclass loads the chunks and multiplies."""

    problem: Problem
    streams: Streams
    sources: Any  # the subclass's own
    run: Run
    head: Int32
    column: Int32  # this warp's first
    summary: Constexpr[bool]
    reverse: Constexpr[bool] = False

    def summarize(self) -> None:
        dk, dv = self.problem.variant.dk, self.problem.variant.dv
        state = fragment.accumulator(dk)
        for i in range(dk // 2):
            one_at = self.column + value_column(fragment.half(i)) - dv - fragment.own_column()
            state[i] = select(one_at == fragment.column(i), Float32(1), 0.0)
        self._walk(state)
        after = self._recalled()
        target = after._cut(after._stop) + Cut(dk, dv).constant
        for i in range(0, dk // 2, 2):
            own = (after.column + value_column(fragment.half(i))) * dk + fragment.own_column()
            store(target + Int64(4 * own) + 4 * fragment.column(i), [state[i], state[i + 1]])

    def scan(self, ends: Ends) -> None:
        state = self._first_state(ends)
        self._walk(state)
        if self.reverse == self.problem.variant.backward:
            after = self._recalled()
            target = after._state_at(after._stop, ends.result, Int64(0))
            _if_present(target, partial(after._store_state, state))
            if not self.problem.variant.backward:
                after._redo_unless_finite(state, ends)

    def _first_state(self, ends: Ends) -> cute.Tensor:
        given = ends.dfinal if self.reverse else ends.initial
        state = fragment.accumulator(self.problem.variant.dk, 0.0)
        source = self._state_at(self._start, given, self._cut(self._start) + Cut.STATE)
        _if_present(source, partial(self._load_state, state))
        return state

    @cute.jit
    def _redo_unless_finite(self, last_state: cute.Tensor, ends: Ends) -> None:
        first, second = finite_rows(last_state)
        if not cute.arch.vote_all_sync(first & second):
            place = (self.head, self._key_head, self.column)
            again = TokenByToken(self.problem, self.streams.result, *place, self._first_state(ends))
            cute.arch.sync_warp()
            for number in cutlass.range(self.run.first, self.run.end, unroll=1):
                again.take(self.run.chunk(number))

    def _walk(self, state: cute.Tensor) -> None:
        raise NotImplementedError

    def _recalled(self) -> "Walk":
        """The same walk, which a subclass short of registers may read back from shared memory."""
        return self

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
    def _needs_queries(self) -> bool:
        return self.reverse or not (self.summary or self.problem.variant.backward)

    @property
    def _key_head(self) -> Int32:
        return divide(self.head, self.problem.group)[0]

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
        own = fragment.own_column() * dv + self.column + value_column(0)
        return state + Int64(4 * own) + 4 * (fragment.column(i) * dv + 2 * fragment.half(i))
