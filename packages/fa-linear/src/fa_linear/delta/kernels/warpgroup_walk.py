"""Hopper's walk, with TMA and wgmma. A warpgroup takes 64 columns. The first warp also loads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import tma, wgmma
from fa_linear._toolkit.primitives.channel import Channel, open_channels
from fa_linear._toolkit.primitives.scalar import warp_index
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear._toolkit.primitives.shared_memory import panel_count
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear._toolkit.primitives.tma import RowSource
from fa_linear.delta.kernels import squares
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    CHUNK_SQUARES,
    TRIANGLE_BYTES,
    Checkpoint,
    Record,
)
from fa_linear.delta.kernels.problem import Chunk, Problem
from fa_linear.delta.kernels.recurrence import Factors
from fa_linear.delta.kernels.squares import Words
from fa_linear.delta.kernels.walk import Streams, Walk
from fa_linear.delta.kernels.warpgroup_step import WarpgroupStep


class Sources(NamedTuple):
    q: RowSource
    k: RowSource
    v: RowSource
    dout: RowSource | None

    @staticmethod
    def of(problem: Problem, streams: Streams) -> "Sources":
        source = partial(RowSource.of, box_rows=CHUNK, packed=problem.variant.packed)
        dout = None if streams.dout is None else source(streams.dout)
        return Sources(source(problem.q), source(problem.k), source(problem.v), dout)


@dataclass(frozen=True)
class WarpgroupWalk(Walk):
    @cute.jit
    def _walk(self, state: cute.Tensor) -> None:
        channel, key_head = self._channel, self._key_head
        open_channels((channel,))
        for item in cutlass.range(channel.stages - 1, unroll=1):
            self._load(state, key_head, item)
        for done in cutlass.range(self.run.end - self.run.first, unroll=1):
            self._advance(state, key_head, done)

    def _advance(self, state: cute.Tensor, key_head: Int32, done: Int32) -> None:
        channel = self._channel
        step = self._step(state, channel.buffer(done))
        rounded = step.rounded_state()
        channel.wait(done)
        advance = self._advance_gradient if self.reverse else self._advance_state
        # Its branch also keeps ptxas from hoisting the first wait above the work that hides it.
        load_ahead = partial(self._load, state, key_head, done + channel.stages - 1)
        advance(step, rounded, self._chunk(done), load_ahead)
        wgmma.wait()
        channel.release(done)

    def _advance_state(
        self, step: WarpgroupStep, state: list[Words], chunk: Chunk, load_ahead: Callable[[], None]
    ) -> None:
        recalled = step.start_projection(state, step.k)
        queried = step.start_projection(state, step.q) if self._needs_queries else None
        checkpoint = self._keep(state, chunk, Checkpoint.STATE)
        step.decay()
        values, read = step.own_values(), step.factors("read")
        load_ahead()
        wgmma.wait(pending=int(queried is not None))
        residuals = _combined(step, map(step.arithmetic.widen, values), recalled, _negated(read))
        errors = step.start_triangle(residuals, Record.INVERSE, to_later=True)
        write = step.factors("write")
        wgmma.wait()
        weights, rounded = step.weights(_squares(errors), write), step.rounded(errors)
        if queried is not None:
            attended = step.start_triangle(rounded, Record.SCORES, to_later=True)
        step.start_adding(weights, step.k)
        if queried is not None:
            query = step.factors("query")
            wgmma.wait(pending=1)
            self._store(self._result(chunk), _combined(step, _squares(attended), queried, query))
        elif checkpoint is not None:
            address = checkpoint + Checkpoint(self.problem.variant.dk).errors
            squares.store_squares(address, rounded)

    def _advance_gradient(
        self, step: WarpgroupStep, state: list[Words], chunk: Chunk, load_ahead: Callable[[], None]
    ) -> None:
        recalled = step.start_projection(state, step.k)
        dout = step.own_values()
        attended = step.start_triangle(dout, Record.SCORES, to_later=False)
        self._keep(state, chunk, Checkpoint(self.problem.variant.dk).state_gradient)
        step.decay()
        queried = step.weights(map(step.arithmetic.widen, dout), step.factors("query"))
        write = step.factors("write")
        load_ahead()
        wgmma.wait()
        derrors = _combined(step, _squares(attended), recalled, write)
        dv = step.start_triangle(derrors, Record.INVERSE, to_later=False)
        step.start_adding(queried, step.q)
        read = step.factors("read")
        wgmma.wait(pending=1)
        step.start_adding(step.weights(_squares(dv), _negated(read)), step.k)
        if not self.summary:
            self._store(self._result(chunk), step.rounded(dv))

    def _keep(self, state: list[Words], chunk: Chunk, offset: int) -> Int64 | None:
        checkpoint = self._checkpoint(chunk, offset)
        if checkpoint is not None:
            squares.store_squares(checkpoint, state)
        return checkpoint

    @property
    def _channel(self) -> Channel:
        variant = self.problem.variant
        return Channel.of(variant.warpgroup_memory, "stages", readers=variant.scan_threads // 32)

    def _step(self, state: cute.Tensor, stage: Int32) -> WarpgroupStep:
        offsets, dtype = self.problem.variant.scan_stage.offsets, self.problem.k.element_type
        k, q, values = (Tile(stage + offsets[name], CHUNK, dtype) for name in ("k", "q", "values"))
        return WarpgroupStep(
            self.problem.arithmetic, state, k, q, stage + offsets["record"], values
        )

    @cute.jit
    def _load(self, state: cute.Tensor, key_head: Int32, item: Int32) -> None:
        if (warp_index() == 0) & (item < self.run.end - self.run.first):
            self._load_chunk(self._step(state, self._channel.acquire(item)), key_head, item)

    def _load_chunk(self, step: WarpgroupStep, key_head: Int32, item: Int32) -> None:
        channel, sources, chunk = self._channel, self.sources, self._chunk(item)
        barrier, (span, row) = channel.full(item), self._rows(chunk)
        unused = 0 if self._needs_queries else 2 * CHUNK * self.problem.variant.dk + TRIANGLE_BYTES
        channel.expect(item, channel.stage_bytes - unused)
        sources.k.load(step.k, span, key_head, row, barrier)
        if self._needs_queries:
            sources.q.load(step.q, span, key_head, row, barrier)
        # A summary's columns past dv lie outside the tensor, and read as 0.
        values = sources.dout if self.reverse else sources.v
        for panel in range(panel_count(self.problem.variant.scan_columns)):
            target, number = step.values.view(panel=panel), (self.column >> 6) + panel
            values.load_panel(target, span, self.head, row, number, barrier)
        first = Record.SCORES if self._needs_queries else Record.INVERSE
        record = self.problem.record(chunk.number, self.head)
        tma.load_bytes(step.record + first, record + first, Record.SCAN_BYTES - first, barrier)

    def _rows(self, chunk: Chunk) -> tuple[Span, Int32]:
        """A chunk as `RowSource` takes it."""
        return chunk.inputs, Int32(0) if self.problem.variant.packed else chunk.inputs.start


def _squares(accumulator: cute.Tensor) -> list[list[Float32]]:
    return [squares.elements(accumulator, t) for t in range(CHUNK_SQUARES)]


def _negated(factors: Factors) -> Factors:
    return [[-factor for factor in square] for square in factors]


def _combined(
    step: WarpgroupStep, base: Iterable[list[Float32]], accumulator: cute.Tensor, factors: Factors
) -> list[Words]:
    """`base + accumulator * factors`, rounded."""
    products = map(squares.times, _squares(accumulator), factors)
    return [
        step.arithmetic.narrow([a + b for a, b in zip(*pair, strict=True)])
        for pair in zip(base, products, strict=True)
    ]
