"""The scan with cp.async and mma.sync, which every GPU has."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Int32, cute

from fa_linear._toolkit.primitives import async_copy
from fa_linear._toolkit.primitives.memory import registers, shared_base
from fa_linear._toolkit.primitives.scalar import select, thread_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.chunk_mma import ChunkMma, ValueSlice, operands, staged_operands
from fa_linear.delta.kernels.chunk_scan import ChunkScan
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SLICE_BYTES,
    SUBCHUNKS,
    ChunkCheckpoint,
    ChunkRecord,
)
from fa_linear.delta.kernels.problem import DeltaChunk, DeltaSegment
from fa_linear.delta.kernels.stash import stash, unstash
from fa_linear.delta.kernels.subtiles import Words


@dataclass(frozen=True)
class WarpScan(ChunkScan):
    @cute.jit
    def _scan_chunks(self, state: cute.Tensor) -> None:
        two_stages = self.problem.config.tuning.scan_stages == 2
        fetched = registers(4 * SUBCHUNKS, Int32, 0)
        self._stash()
        if cutlass.const_expr(two_stages):
            self._load(self._mma(state, 0), fetched, Int32(0))
        for done in cutlass.range(self.segment.end - self.segment.first, unroll=1):
            if cutlass.const_expr(not two_stages):
                cute.arch.sync_threads()
                self._unstashed()._load(self._mma(state, 0), None, done)
            async_copy.wait()
            here, values = self._unstashed(), None
            if cutlass.const_expr(two_stages):
                values = operands(fetched)
                here._load(self._mma(state, (done + 1) & 1), fetched, done + 1)
            here._advance(self._mma(state, done & int(two_stages)), here._chunk(done), values)
        cute.arch.cp_async_wait_group(0)

    @property
    def _is_wide(self) -> bool:
        """Whether the state takes half of the registers, so that all else must be frugal."""
        return self.problem.config.dk > 128

    @property
    def _stash_buffer(self) -> Int32:
        return shared_base() + self.problem.config.scan_memory.offsets["stash"]

    def _stash(self) -> None:
        if self._is_wide:
            stash(self._stash_buffer, (Int32(0), self.head, self.column, *self.segment.integers()))

    def _unstashed(self) -> "WarpScan":
        if not self._is_wide:
            return self
        zero, head, column, *segment = unstash(self._stash_buffer, 3 + len(self.segment.integers()))
        problem, tensors = self.problem.anchored(zero), self.tensors.anchored(zero)
        return replace(
            self,
            problem=problem,
            tensors=tensors,
            segment=DeltaSegment.of_integers(segment),
            head=head,
            column=column,
        )

    def _advance(self, mma: ChunkMma, chunk: DeltaChunk, values: list[Words] | None) -> None:
        (self._advance_gradient if self.reverse else self._advance_state)(mma, chunk, values)

    def _advance_state(self, mma: ChunkMma, chunk: DeltaChunk, v: list[Words] | None) -> None:
        checkpoint = self._checkpoint(chunk, ChunkCheckpoint.STATE)
        tiles = [mma.k, mma.q] if self._needs_queries and not self._is_wide else [mma.k]
        k_state, *q_state = mma.project(tiles, checkpoint)
        v_new = mma.v_new(v or staged_operands(self._staged_values), k_state)
        rounded = mma.rounded(v_new)
        if q_state:
            self._store(self._result(chunk), mma.output(q_state[0], rounded))
        elif self._needs_queries:
            self._write_output_apart(mma, chunk, rounded)
        if checkpoint is not None:
            address = checkpoint + ChunkCheckpoint(self.problem.config.dk).v_new
            subtiles.store_subtiles(address, rounded)
        mma.decay()
        if self._is_wide:  # unrounded, v_new takes too many registers to keep
            written = [mma.arithmetic.widen(words) for words in rounded]
        else:
            written = [subtiles.elements(v_new, t) for t in range(SUBCHUNKS)]
        mma.add(mma.scaled_operand(written, mma.factors("write")), mma.k)

    @cute.jit
    def _write_output_apart(self, mma: ChunkMma, chunk: DeltaChunk, v_new: list[Words]) -> None:
        """The branch is always taken. It stops ptxas from overlapping this with the rest."""
        if chunk.results.length > 0:
            output = mma.output(mma.project_again(mma.q), v_new)
            cute.arch.sync_threads()  # or the addresses would be worked out before the products
            self._store(self._unstashed()._result(chunk), output)

    def _advance_gradient(self, mma: ChunkMma, chunk: DeltaChunk, dout: list[Words] | None) -> None:
        checkpoint = self._checkpoint(chunk, ChunkCheckpoint(self.problem.config.dk).state_gradient)
        (k_dstate,) = mma.project([mma.k], checkpoint)
        dout = dout or staged_operands(self._staged_values)
        dv = mma.value_gradients(dout, k_dstate)
        if not self.summary:
            self._store(self._result(chunk), mma.rounded(dv))
        mma.decay()
        mma.add_read_gradients(dv, dout)

    def _mma(self, state: cute.Tensor, stage: Int32 | int) -> ChunkMma:
        memory, dtype = self.problem.config.scan_stage, self.problem.k.element_type
        k, q, record = (shared_base() + stage * memory.size + at for at in memory.offsets.values())
        keys, queries = (Tile(address, CHUNK, dtype) for address in (k, q))
        return ChunkMma(self.problem.arithmetic, state, keys, queries, record)

    def _load(self, mma: ChunkMma, fetched: cute.Tensor | None, done: Int32) -> None:
        chunk = self._chunk(done)
        problem, threads = self.problem, self.problem.config.scan_threads
        key_head = self._key_head
        async_copy.load_rows(mma.k, problem.k, chunk.inputs, key_head, Int32(0), threads)
        if self._needs_queries:
            async_copy.load_rows(mma.q, problem.q, chunk.inputs, key_head, Int32(0), threads)
        record = problem.record(chunk.number, self.head)
        async_copy.load_bytes(mma.record, record, ChunkRecord.SCAN_BYTES, threads)
        if fetched is None:
            self._values(chunk).stage(self._staged_values)
        else:
            self._values(chunk).fetch(fetched)
        async_copy.commit()

    @property
    def _staged_values(self) -> Int32:
        """Two stages leave no room for values, which then wait in registers instead."""
        offset = self.problem.config.scan_memory.offsets["values"]
        return shared_base() + offset + (thread_index() >> 5) * SLICE_BYTES

    def _values(self, chunk: DeltaChunk) -> ValueSlice:
        span = chunk.inputs
        if self.summary:
            span = span._replace(length=select(self._has_values, span.length, 0))
        return self._slice(self.tensors.dout if self.reverse else self.problem.v, span)

    @property
    def _has_values(self) -> Boolean:
        return self.column < self.problem.config.dv
