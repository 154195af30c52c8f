"""Hopper's scan, with TMA and wgmma. A warpgroup takes 64 columns. The first warp also loads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import tma, wgmma
from fa_linear._toolkit.primitives.channel import Channel, open_channels
from fa_linear._toolkit.primitives.scalar import warp_index
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear._toolkit.primitives.shared_memory import panel_count
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear._toolkit.primitives.tma import RowSource
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.chunk_mma import Factors
from fa_linear.delta.kernels.chunk_scan import ChunkScan, ScanTensors
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SUBCHUNKS,
    SUBTILE,
    TRIANGLE_BYTES,
    ChunkCheckpoint,
    ChunkRecord,
)
from fa_linear.delta.kernels.problem import DeltaChunk, DeltaProblem
from fa_linear.delta.kernels.subtiles import Words
from fa_linear.delta.kernels.warpgroup_mma import WarpgroupChunkMma


class ScanTmaSources(NamedTuple):
    q: RowSource
    k: RowSource
    v: RowSource
    dout: RowSource | None

    @staticmethod
    def of(problem: DeltaProblem, tensors: ScanTensors) -> "ScanTmaSources":
        source = partial(RowSource.of, box_rows=CHUNK, packed=problem.config.packed)
        dout = None if tensors.dout is None else source(tensors.dout)
        return ScanTmaSources(source(problem.q), source(problem.k), source(problem.v), dout)


@dataclass(frozen=True)
class WarpgroupScan(ChunkScan):
    _mma_kind = WarpgroupChunkMma

    @staticmethod
    def sources_of(problem: DeltaProblem, tensors: ScanTensors, *more: Any) -> Any:
        return ScanTmaSources.of(problem, tensors)

    def _scan_chunks(self, state: cute.Tensor) -> None:
        open_channels((self._channel,))
        self._consume(state)

    @cute.jit
    def _consume(self, state: cute.Tensor) -> None:
        channel, key_head = self._channel, self._key_head
        for item in cutlass.range(channel.stages - 1, unroll=1):
            self._load(state, key_head, item)
        for done in cutlass.range(self.segment.end - self.segment.first, unroll=1):
            self._advance(state, key_head, done)

    def _advance(self, state: cute.Tensor, key_head: Int32, done: Int32) -> None:
        channel = self._channel
        mma = self._mma(state, channel.buffer(done))
        rounded = mma.rounded_state()
        self._wait_for(done)
        advance = self._advance_gradient if self.reverse else self._advance_state
        # Its branch also keeps ptxas from hoisting the first wait above the work that hides it.
        load_ahead = partial(self._load, state, key_head, done + channel.stages - 1)
        chunk = self._chunk(done)
        if results := advance(mma, rounded, chunk, load_ahead):
            self._store_results(mma, chunk, results)
        wgmma.wait()
        channel.release(done)

    def _wait_for(self, item: Int32) -> None:
        self._channel.wait(item)

    def _advance_state(
        self,
        mma: WarpgroupChunkMma,
        state: list[Words],
        chunk: DeltaChunk,
        load_ahead: Callable[[], None],
    ) -> list[Words]:
        """Return the outputs, if any, while the state's update is still running."""
        k_state = mma.start_projection(state, mma.k)
        q_state = mma.start_projection(state, mma.q) if self._needs_queries else None
        checkpoint = self._save_checkpoint(state, chunk, ChunkCheckpoint.STATE)
        values, read = mma.own_values(), self._factors(mma, "read")
        load_ahead()
        wgmma.wait(pending=int(q_state is not None and not self._is_frugal))
        mma.decay()
        residuals = _combined(mma, map(mma.arithmetic.widen, values), k_state, negated(read()))
        v_new = mma.start_triangle(residuals, ChunkRecord.INVERSE, to_later=True)
        write = self._factors(mma, "write")
        wgmma.wait()
        update, rounded = mma.scaled_operand(by_subtile(v_new), write()), mma.rounded(v_new)
        if q_state is not None:
            intra = mma.start_triangle(rounded, ChunkRecord.SCORES, to_later=True)
        mma.start_adding(update, mma.written)
        if q_state is not None:
            query = mma.factors("query")
            wgmma.wait(pending=1)
            return _combined(mma, by_subtile(intra), q_state, query)
        if checkpoint is not None:
            address = checkpoint + self.problem.config.checkpoint.v_new
            subtiles.store_subtiles(address, rounded)
        return []

    def _advance_gradient(
        self,
        mma: WarpgroupChunkMma,
        state: list[Words],
        chunk: DeltaChunk,
        load_ahead: Callable[[], None],
    ) -> list[Words]:
        k_dstate = mma.start_projection(state, mma.written)
        dout = mma.own_values()
        if self._is_frugal:
            wgmma.wait()
        intra = mma.start_triangle(dout, ChunkRecord.SCORES, to_later=False)
        self._save_checkpoint(state, chunk, self.problem.config.checkpoint.state_gradient)
        scaled_dout = mma.scaled_operand(map(mma.arithmetic.widen, dout), mma.factors("query"))
        write = self._factors(mma, "write")
        load_ahead()
        wgmma.wait()
        mma.decay()
        dv_new = _combined(mma, by_subtile(intra), k_dstate, write())
        dv = mma.start_triangle(dv_new, ChunkRecord.INVERSE, to_later=False)
        mma.start_adding(scaled_dout, mma.q)
        read = mma.factors("read")
        wgmma.wait(pending=1)
        mma.start_adding(mma.scaled_operand(by_subtile(dv), negated(read)), mma.k)
        return [] if self.summary else mma.rounded(dv)

    @property
    def _is_frugal(self) -> bool:
        """Whether to overlap less, because another warpgroup has some of the registers."""
        return False

    def _factors(self, mma: WarpgroupChunkMma, name: str) -> Callable[[], Factors]:
        """Read while a product runs, if there are registers for them."""
        if self._is_frugal:
            return partial(mma.factors, name)
        factors = mma.factors(name)
        return lambda: factors

    @property
    def _value_source(self) -> RowSource:
        return self.sources.dout if self.reverse else self.sources.v

    def _store_results(self, mma: Any, chunk: DeltaChunk, results: list[Words]) -> None:
        self._store(self._result(chunk), results)

    def _save_checkpoint(self, state: list[Words], chunk: DeltaChunk, offset: int) -> Int64 | None:
        checkpoint = self._checkpoint(chunk, offset)
        if checkpoint is not None:
            subtiles.store_subtiles(checkpoint, state)
        return checkpoint

    @property
    def _channel(self) -> Channel:
        config = self.problem.config
        return Channel.of(config.warpgroup_memory, "stages", readers=config.scan_threads // 32)

    def _mma(self, state: cute.Tensor, stage: Int32) -> WarpgroupChunkMma:
        offsets, dtype = self.problem.config.scan_stage.offsets, self.problem.k.element_type
        k, q, values = (Tile(stage + offsets[name], CHUNK, dtype) for name in ("k", "q", "values"))
        record = stage + offsets["record"]
        return self._mma_kind(self.problem.arithmetic, state, k, q, record, values, k)

    @cute.jit
    def _load(self, state: cute.Tensor, key_head: Int32, item: Int32) -> None:
        if (warp_index() == 0) & (item < self.segment.end - self.segment.first):
            self._load_chunk(self._mma(state, self._channel.acquire(item)), key_head, item)

    def _load_chunk(self, mma: WarpgroupChunkMma, key_head: Int32, item: Int32) -> None:
        channel, chunk = self._channel, self._chunk(item)
        unused = 0 if self._needs_queries else 2 * CHUNK * self.problem.config.dk + TRIANGLE_BYTES
        channel.expect(item, channel.stage_bytes - unused)
        barrier, queries = channel.full(item), mma.q if self._needs_queries else None
        self._load_keys(mma.k, queries, key_head, chunk, barrier)
        self._load_values(mma.values, chunk, barrier)
        first = ChunkRecord.SCORES if self._needs_queries else ChunkRecord.INVERSE
        record = self.problem.record(chunk.number, self.head)
        tma.load_bytes(mma.record + first, record + first, ChunkRecord.SCAN_BYTES - first, barrier)

    def _load_keys(
        self, k: Tile, q: Tile | None, key_head: Int32, chunk: DeltaChunk, barrier: cute.Pointer
    ) -> None:
        span, row = self._rows(chunk.inputs)
        self.sources.k.load(k, span, key_head, row, barrier)
        if q is not None:
            self.sources.q.load(q, span, key_head, row, barrier)

    def _load_values(self, target: Tile, chunk: DeltaChunk, barrier: cute.Pointer) -> None:
        """A summary's columns past dv lie outside the tensor, and read as 0."""
        span, row = self._rows(chunk.inputs)
        first = (self.column - SUBTILE * warp_index()) >> 6
        for panel in range(panel_count(self.problem.config.scan_columns)):
            self._value_source.load_panel(
                target.view(panel=panel), span, self.head, row, first + panel, barrier
            )

    def _rows(self, span: Span) -> tuple[Span, Int32]:
        """A chunk's rows as TMA takes them."""
        return span, Int32(0) if self.problem.config.packed else span.start


def by_subtile(accumulator: cute.Tensor) -> list[list[Float32]]:
    return [subtiles.elements(accumulator, t) for t in range(SUBCHUNKS)]


def negated(factors: Factors) -> Factors:
    return [[-factor for factor in subtile] for subtile in factors]


def _combined(
    mma: WarpgroupChunkMma,
    base: Iterable[list[Float32]],
    accumulator: cute.Tensor,
    factors: Factors,
) -> list[Words]:
    """`base + accumulator * factors`, rounded."""
    products = map(subtiles.times, by_subtile(accumulator), factors)
    return [
        mma.arithmetic.narrow([a + b for a, b in zip(*pair, strict=True)])
        for pair in zip(base, products, strict=True)
    ]
