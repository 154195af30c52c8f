"""The last pass of KDA's backward. A block finds dq, dk, dg and dbeta of one chunk of one head.

It streams the slices as the delta rule's pass does, and adds the terms between subchunks on the
tensor cores. Then each lane takes one channel of a subchunk, and finishes it in fp32.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import async_copy, fragment
from fa_linear._toolkit.primitives.memory import load, registers, store, store_if
from fa_linear._toolkit.primitives.scalar import (
    divide,
    lane_index,
    select,
    thread_index,
    warp_index,
)
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_linear.delta.kda.config import CHANNELS_BYTES, DK
from fa_linear.delta.kda.decays import LEVELS, TOKENS, ChannelGradients, since_start, until_end
from fa_linear.delta.kda.problem import (
    ByChannel,
    KdaProblem,
    decayed,
    decays_of,
    read_words,
    store_words,
    token_addresses,
)
from fa_linear.delta.kda.subchunk_sums import SubchunkSums
from fa_linear.delta.kernels.chunk_scan import ScanTensors
from fa_linear.delta.kernels.config import GRADIENT_WARPS
from fa_linear.delta.kernels.gradients import DeltaGradientTensors, GradientBlock
from fa_linear.delta.kernels.layouts import SUBCHUNKS, SUBTILE, VECTOR_BYTES, ChunkRecord
from fa_linear.delta.kernels.predicated import store_low_half_if
from fa_linear.delta.kernels.problem import row_address, row_bytes
from fa_linear.delta.kernels.slice_products import ValueProducts
from fa_linear.delta.kernels.stash import unstash
from fa_linear.delta.kernels.subtiles import Words, times
from fa_linear.lanes import scattered_sums
from fa_linear.streaming.vectors import assign, load_floats, values_of, zeros

_LANES = 32
_PART_ELEMENTS = _LANES // 2  # of a fragment. A part is as many channels as a warp has lanes
_PART_BYTES = 4 * SUBTILE * _LANES


def gradients(
    problem: KdaProblem, tensors: ScanTensors, results: DeltaGradientTensors, stream: Any
) -> None:
    kda_gradients(problem, tensors, results).launch(
        grid=problem.chunks * problem.v_heads,
        block=32 * GRADIENT_WARPS,
        smem=problem.config.gradient_memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def kda_gradients(problem: KdaProblem, tensors: ScanTensors, results: DeltaGradientTensors) -> None:
    number, head = divide(cute.arch.block_idx()[0], problem.v_heads)
    chunk = problem.holding(number).chunk(number)
    if chunk.results.length > 0:
        warp = warp_index()
        own = SubchunkSums(problem.config, problem.arithmetic, warp & 3, warp >> 2)
        KdaGradientBlock(problem, tensors, results, chunk, head).run(own)


class LaneInputs(NamedTuple):
    """A lane's part of a subchunk, which may be on its way to these registers."""

    q: cute.Tensor
    k: cute.Tensor
    g: cute.Tensor

    @staticmethod
    def of(channels: int) -> "LaneInputs":
        q, k = (registers(SUBTILE, Int32, 0) for _ in range(2))
        return LaneInputs(q, k, zeros(channels * SUBTILE))

    def fetch(
        self, problem: KdaProblem, span: Span, head: Int32, subchunk: Int32, channel: Int32
    ) -> None:
        place = (span, head, subchunk, channel)
        assign(self.g, problem.gates(*place, cute.size(self.g) // SUBTILE))
        assign(self.q, read_words(problem.q, *place))
        assign(self.k, read_words(problem.k, *place))

    def take(self) -> tuple[Words, Words, ByChannel]:
        return values_of(self.q), values_of(self.k), decays_of(values_of(self.g))


@dataclass(frozen=True)
class KdaGradientBlock(GradientBlock):
    problem: KdaProblem

    @cute.jit
    def run(self, own: SubchunkSums) -> None:
        stages, products = self.problem.config.gradient_stages, own.zeros()
        self.stash()
        self._begin(own)
        for item in cutlass.range(self.problem.config.dv // SUBTILE, unroll=1):
            async_copy.wait(pending=stages - 2)
            self._load_slice(own, Int32(0), item + (stages - 1))
            own.add_slice(products, divide(item, stages)[1])
        async_copy.wait()
        self.finish(own, products)

    @cute.jit
    def finish(self, own: SubchunkSums, products: ValueProducts) -> None:
        """All that follows the sums over value columns."""
        own.share(products)
        cute.arch.sync_threads()
        own.add_other_subchunks(products)
        inputs = LaneInputs.of(1)
        self.unstashed()._fetch(inputs, own, _channel(own, Int32(0)))
        cute.arch.sync_threads()
        by_lane = registers(3 * SUBTILE, Float32)
        _hand_over(own, products, 0)
        _take_over(own, by_lane)
        _hand_over(own, products, 1)  # now, which frees its registers
        for part in cutlass.range(2, unroll=1):
            self.unstashed()._finish_part(self._unstashed_sums(own), inputs, by_lane, part)
            _take_over(self._unstashed_sums(own), by_lane)
        cute.arch.sync_threads()
        if thread_index() < self.chunk.results.length:
            self.unstashed()._store_dbeta(own)
        if self.problem.normalize != 0:
            self.unstashed().remove_radial_parts()

    @property
    def _stashed_zero(self) -> Int32:
        return unstash(self._stash_buffer, 1)[0]

    def _unstashed_sums(self, own: SubchunkSums) -> SubchunkSums:
        warp = (thread_index() >> 5) + self._stashed_zero
        return replace(own, rows=warp & 3, side=warp >> 2)

    def _begin(self, own: SubchunkSums) -> None:
        """Start the slices, and put the three tiles and the subchunks' decays in shared memory."""
        stages = self.problem.config.gradient_stages
        self._load_vectors(own, Int32(0), Boolean(True))
        for item in range(stages - 1):
            self._load_slice(own, Int32(0), Int32(item))
        inputs = LaneInputs.of(2)
        self._fetch(inputs, own, PANEL_COLUMNS * own.side + 2 * lane_index())
        async_copy.wait(pending=stages - 2)
        store_tiles(own, *inputs.take())

    def _fetch(self, inputs: LaneInputs, own: SubchunkSums, channel: Int32) -> None:
        inputs.fetch(self.problem, self.chunk.inputs, self.head, own.rows, channel)

    def _fetch_second_part(self, inputs: LaneInputs, own: SubchunkSums, part: Int32) -> None:
        """After that part this reads nothing, and yet ends the life of the registers."""
        span = self.chunk.inputs._replace(length=select(part == 0, self.chunk.inputs.length, 0))
        inputs.fetch(self.problem, span, self.head, own.rows, _channel(own, Int32(1)))

    def _finish_part(
        self, own: SubchunkSums, inputs: LaneInputs, by_lane: cute.Tensor, part: Int32
    ) -> None:
        channel = _channel(own, part)
        is_odd = (channel & 1) != 0
        *rows, (decays,) = inputs.take()
        q, k = (
            [select(is_odd, *reversed(own.arithmetic.widen([word]))) for word in words]
            for words in rows
        )
        dg, written = zeros(SUBTILE), times(k, own.write_factors())
        assign(dg, SUBTILE * [own.passing(channel)])
        of_q, of_k, of_written = (zeros(SUBTILE) for _ in range(3))
        sums = ChannelGradients(q, k, written, decays, of_q, of_k, of_written, dg)
        dq, dk, dwritten = (values_of(by_lane)[SUBTILE * i : SUBTILE * (i + 1)] for i in range(3))
        sums.add_arriving(dq, dk)
        sums.add_leaving(dwritten)

        def pair_gradients(later: int, earlier: range) -> tuple[list[Float32], list[Float32]]:
            offset = 4 * (SUBTILE * later + earlier.start)
            dscores, dsystem = (
                load_floats(own.square(i) + offset, Float32, len(earlier)) for i in range(2)
            )
            return dscores, dsystem

        sums.add_own_scores(pair_gradients)
        for level in LEVELS:
            _run_apart(self._stashed_zero, partial(sums.add_level, level, pair_gradients))
        dwrite = scattered_sums(times(k, values_of(sums.dwritten)))
        target = own.shared("dbeta") + (2 * own.side + part) * VECTOR_BYTES + 4 * SUBTILE * own.rows
        store(target + 4 * (lane_index() >> 1), [dwrite])
        here, own = self.unstashed(), self._unstashed_sums(own)
        here._fetch_second_part(inputs, own, part)
        here._store_channel(own, sums, part)

    def _store_channel(self, own: SubchunkSums, sums: ChannelGradients, part: Int32) -> None:
        channel = _channel(own, part)
        problem, span, first = self.problem, self.chunk.results, SUBTILE * own.rows
        through_writes = times(values_of(sums.dwritten), own.write_factors())
        dk = [x + y for x, y in zip(values_of(sums.dk), through_writes, strict=True)]
        exists = [span.length - first > t for t in TOKENS]
        for tensor, values in ((self.results.dq, sums.dq), (self.results.dk, dk)):
            start = row_address(tensor, span, first, self.head) + Int64(2 * channel)
            for t, address in enumerate(token_addresses(start, row_bytes(tensor))):
                store_low_half_if(exists[t], address, *own.arithmetic.narrow(2 * [values[t]]))
        start = problem.channel_float(self.results.dg, span, first, self.head, channel)
        for t, address in enumerate(token_addresses(start, problem.gate_pitch)):
            store_if(exists[t], address, [sums.dg[t]])

    def _store_dbeta(self, own: SubchunkSums) -> None:
        """Each thread takes a token."""
        row = thread_index()
        parts = (own.shared("dbeta") + i * VECTOR_BYTES + 4 * row for i in range(DK // _LANES))
        (norm,) = load(own.shared("vectors") + ChunkRecord.vector("key_norm") + 4 * row, Float32)
        address = self.problem.token_float(self.results.dbeta, self.chunk.results, row, self.head)
        store(address, [norm * sum(load(part, Float32)[0] for part in parts)])


def store_tiles(own: SubchunkSums, q: Words, k: Words, decays: ByChannel) -> None:
    """A lane has two channels. The chunk's vectors are in shared memory."""
    since, write = [since_start(x) for x in decays], own.write_factors()
    until = [times(until_end(x), write) for x in decays]
    for name, words, factors in (("q", q, since), ("k", k, since), ("written", k, until)):
        rows = own.tile(name).view(SUBTILE * own.rows, own.side)
        store_words(rows, decayed(own.arithmetic, words, factors))
    channel = PANEL_COLUMNS * own.side + 2 * lane_index()
    total = own.shared("totals") + own.rows * CHANNELS_BYTES + 4 * channel
    store(total, [factors[-1] for factors in since])


@cute.jit
def _run_apart(zero: Int32, action: Callable[[], None]) -> None:
    """A loop of one turn. In straight code, ptxas puts off the sums and spills their terms."""
    for _ in cutlass.range(zero + 1, unroll=1):
        action()
        cute.arch.sync_warp()


def _channel(own: SubchunkSums, part: Int32) -> Int32:
    return PANEL_COLUMNS * own.side + _LANES * part + lane_index()


def _hand_over(own: SubchunkSums, products: ValueProducts, part: int) -> None:
    """Put a part of the warp's three gradients in the place of the tiles."""
    cute.arch.sync_warp()
    sums = (products.dout_state, products.dv_state, products.vnew_dstate)
    for which, gradient in enumerate(sums):
        values = values_of(gradient)[_PART_ELEMENTS * part :]
        for i in range(0, _PART_ELEMENTS, 2):
            row, column = fragment.own_row(fragment.half(i)), fragment.own_column()
            store(_handed(own, which, row, column + fragment.column(i)), values[i : i + 2])


def _take_over(own: SubchunkSums, by_lane: cute.Tensor) -> None:
    """Read this lane's channel of each."""
    cute.arch.sync_warp()
    places = (_handed(own, which, t, lane_index()) for which in range(3) for t in TOKENS)
    assign(by_lane, [load(place, Float32)[0] for place in places])


def _handed(own: SubchunkSums, which: int, row: Int32 | int, column: Int32) -> Int32:
    """Rows are permuted so that a fragment spreads over the banks."""
    start = own.shared("q") + (3 * (SUBCHUNKS * own.side + own.rows) + which) * _PART_BYTES
    return start + 4 * (column ^ (8 * (row & 3))) + 4 * _LANES * row
