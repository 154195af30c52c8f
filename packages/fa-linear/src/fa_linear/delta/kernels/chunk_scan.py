"""A warp's scan of one segment: where its state comes from and where its results go."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store
from fa_linear._toolkit.primitives.scalar import divide, select
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear.delta.kernels.branches import if_present
from fa_linear.delta.kernels.chunk_mma import ValueSlice, value_column
from fa_linear.delta.kernels.layouts import SplitPoint
from fa_linear.delta.kernels.problem import (
    DeltaChunk,
    DeltaProblem,
    DeltaSegment,
    row_address,
    row_bytes,
)
from fa_linear.delta.kernels.stash import anchored
from fa_linear.delta.kernels.subtiles import Words
from fa_linear.delta.kernels.token_by_token import TokenByToken, finite_rows


class BoundaryStates(NamedTuple):
    """The addresses of the states that scans start from and end with."""

    initial: Int64
    dfinal: Int64
    result: Int64  # the final state, or in the backward the initial state's gradient


class ScanTensors(NamedTuple):
    """What the scans read and write for each chunk, besides the inputs."""

    result: cute.Tensor  # the output, or in the backward dv
    dout: Any
    checkpoints: Int64

    def anchored(self, zero: Int32) -> "ScanTensors":
        dout = None if self.dout is None else anchored(self.dout, zero)
        return ScanTensors(anchored(self.result, zero), dout, self.checkpoints)


@dataclass(frozen=True)
class ChunkScan:
    """A subclass loads the chunks and multiplies."""

    problem: DeltaProblem
    tensors: ScanTensors
    sources: Any  # the subclass's own
    segment: DeltaSegment
    head: Int32
    column: Int32  # this warp's first
    summary: Constexpr[bool]
    reverse: Constexpr[bool] = False

    @staticmethod
    def sources_of(problem: DeltaProblem, tensors: ScanTensors, *more: Any) -> Any:
        return None

    @staticmethod
    def resources(config: Any) -> tuple[int, int]:
        """A block's threads and its bytes of shared memory."""
        return config.scan_threads, config.scan_bytes

    def summarize(self) -> None:
        dk, dv = self.problem.config.dk, self.problem.config.dv
        state = fragment.accumulator(dk)
        for i in range(dk // 2):
            one_at = self.column + self._value_column(i) - dv - fragment.own_column()
            state[i] = select(one_at == fragment.column(i), Float32(1), 0.0)
        self._scan_chunks(state)
        after = self._unstashed()
        target = after._split(after._stop) + SplitPoint(dk, dv).constant
        for i in range(0, dk // 2, 2):
            own = (after.column + self._value_column(i)) * dk + fragment.own_column()
            store(target + Int64(4 * own) + 4 * fragment.column(i), [state[i], state[i + 1]])

    def scan(self, states: BoundaryStates) -> None:
        state = self._first_state(states)
        self._scan_chunks(state)
        if self.reverse == self.problem.config.backward:
            after = self._unstashed()
            target = after._state_at(after._stop, states.result, Int64(0))
            if_present(target, partial(after._store_state, state))
            if not self.problem.config.backward:
                after._redo_unless_finite(state, states)

    def _first_state(self, states: BoundaryStates) -> cute.Tensor:
        given = states.dfinal if self.reverse else states.initial
        state = fragment.accumulator(self.problem.config.dk, 0.0)
        source = self._state_at(self._start, given, self._split(self._start) + SplitPoint.STATE)
        if_present(source, partial(self._load_state, state))
        return state

    @cute.jit
    def _redo_unless_finite(self, last_state: cute.Tensor, states: BoundaryStates) -> None:
        first, second = finite_rows(last_state)
        if not cute.arch.vote_all_sync(first & second):
            place = (self.head, self._key_head, self.column)
            again = self._token_by_token(
                self.problem, self.tensors.result, *place, self._first_state(states)
            )
            cute.arch.sync_warp()
            for number in cutlass.range(self.segment.first, self.segment.end, unroll=1):
                again.redo(self.segment.chunk(number))

    @property
    def _token_by_token(self) -> type[TokenByToken]:
        return TokenByToken

    def _scan_chunks(self, state: cute.Tensor) -> None:
        raise NotImplementedError

    def _unstashed(self) -> "ChunkScan":
        """The same scan, which a subclass short of registers may read back from its stash."""
        return self

    @property
    def _start(self) -> Int32:
        return self.segment.end if self.reverse else self.segment.first

    @property
    def _stop(self) -> Int32:
        return self.segment.first if self.reverse else self.segment.end

    def _chunk(self, done: Int32) -> DeltaChunk:
        return self.segment.chunk(self._start - 1 - done if self.reverse else self._start + done)

    def _split(self, number: Int32) -> Int64:
        return self.problem.split(number, self.head, int(self.reverse))

    def _state_at(self, number: Int32, base: Int64, if_split: Int64) -> Int64:
        own = self.problem.state(base, self.segment.sequence, self.head)
        return select(DeltaSegment.whole(self.segment.sequence).is_split_at(number), if_split, own)

    @property
    def _needs_queries(self) -> bool:
        return self.reverse or not (self.summary or self.problem.config.backward)

    @property
    def _key_head(self) -> Int32:
        return divide(self.head, self.problem.group)[0]

    def _result(self, chunk: DeltaChunk) -> ValueSlice:
        return self._slice(self.tensors.result, chunk.results)

    def _slice(self, tensor: cute.Tensor, span: Span) -> ValueSlice:
        address = row_address(tensor, span, Int32(0), self.head) + Int64(2 * self.column)
        return ValueSlice(address, row_bytes(tensor), span.length)

    @staticmethod
    def _store(target: ValueSlice, results: list[Words]) -> None:
        for subtile, words in enumerate(results):
            target.store(subtile, words)

    def _checkpoint(self, chunk: DeltaChunk, offset: int) -> Int64 | None:
        if self.summary or not self.problem.config.backward:
            return None
        base = self.tensors.checkpoints + offset
        return self.problem.checkpoint(base, chunk.number, self.head, self.column >> 4)

    def _load_state(self, state: cute.Tensor, source: Int64) -> None:
        for i in range(cute.size(state)):
            state[i] = load(self._element(source, i), Float32)[0]

    def _store_state(self, state: cute.Tensor, target: Int64) -> None:
        for i in range(cute.size(state)):
            store(self._element(target, i), [state[i]])

    def _element(self, state: Int64, i: int) -> Int64:
        config = self.problem.config
        own = fragment.own_column() * config.dv + self.column + value_column(config, 0)
        second = fragment.half(i) * (2 if config.permutes_columns else 8)
        return state + Int64(4 * own) + 4 * (fragment.column(i) * config.dv + second)

    def _value_column(self, i: int) -> Int32:
        return value_column(self.problem.config, fragment.half(i))
