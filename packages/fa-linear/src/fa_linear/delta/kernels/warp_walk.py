"""The walk with cp.async and mma.sync, which every GPU has."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Int32, cute

from fa_linear._toolkit.primitives import async_copy
from fa_linear._toolkit.primitives.memory import registers, shared_base
from fa_linear._toolkit.primitives.scalar import select, thread_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kernels import squares
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    CHUNK_SQUARES,
    SLICE_BYTES,
    Checkpoint,
    Record,
)
from fa_linear.delta.kernels.parking import park, recall
from fa_linear.delta.kernels.problem import Chunk, Run
from fa_linear.delta.kernels.recurrence import Slice, Step, operands, staged_operands
from fa_linear.delta.kernels.squares import Words
from fa_linear.delta.kernels.walk import Walk


@dataclass(frozen=True)
class WarpWalk(Walk):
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
    def _is_wide(self) -> bool:
        """Whether the state takes half of the registers, so that all else must be frugal."""
        return self.problem.variant.dk > 128

    @property
    def _lot(self) -> Int32:
        return shared_base() + self.problem.variant.scan_memory.offsets["parking"]

    def _park(self) -> None:
        if self._is_wide:
            park(self._lot, (Int32(0), self.head, self.column, *self.run.integers()))

    def _recalled(self) -> "WarpWalk":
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
            squares.store_squares(address, rounded)
        step.decay()
        if self._is_wide:  # the unrounded errors take too many registers to keep
            written = [step.arithmetic.widen(words) for words in rounded]
        else:
            written = [squares.elements(errors, t) for t in range(CHUNK_SQUARES)]
        step.add(step.weights(written, step.factors("write")), step.k)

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
        step.add(step.weights(negated, step.factors("read")), step.k)
        step.add(step.weights(map(step.arithmetic.widen, dout), step.factors("query")), step.q)

    def _step(self, state: cute.Tensor, stage: Int32 | int) -> Step:
        memory, dtype = self.problem.variant.scan_stage, self.problem.k.element_type
        k, q, record = (shared_base() + stage * memory.size + at for at in memory.offsets.values())
        keys, queries = (Tile(address, CHUNK, dtype) for address in (k, q))
        return Step(self.problem.arithmetic, state, keys, queries, record)

    def _load(self, step: Step, fetched: cute.Tensor | None, done: Int32) -> None:
        chunk = self._chunk(done)
        problem, threads = self.problem, self.problem.variant.scan_threads
        key_head = self._key_head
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
