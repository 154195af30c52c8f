"""The reverse scan with all gradients, for a decay in each channel."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment, tma, wgmma
from fa_linear._toolkit.primitives.channel import Channel
from fa_linear._toolkit.primitives.memory import load, registers, store
from fa_linear._toolkit.primitives.scalar import thread_index, warp_index
from fa_linear.delta.fused.kda_tiles import (
    KdaChunkMma,
    KdaTiles,
    LaneTokens,
    own_channel,
    own_panel,
    own_subchunk,
    prefetch_gates,
    store_own_rows,
)
from fa_linear.delta.fused.reverse_scan import ResidentSlices, ReverseScan
from fa_linear.delta.kda.config import TILE_BYTES
from fa_linear.delta.kda.gradients import KdaGradientBlock, LaneInputs, store_tiles
from fa_linear.delta.kda.problem import KdaProblem
from fa_linear.delta.kda.subchunk_sums import SubchunkSums
from fa_linear.delta.kernels.layouts import ChunkRecord


@dataclass(frozen=True)
class _ResidentSums(ResidentSlices, SubchunkSums):
    pass


@dataclass(frozen=True)
class KdaReverseScan(ReverseScan):
    problem: KdaProblem

    inputs: Any = None  # the next chunk's `LaneInputs`

    def _scan_chunks(self, state: cute.Tensor) -> None:
        scan = replace(self, inputs=LaneInputs.of(2))
        scan._fetch(Int32(0))
        ReverseScan._scan_chunks(scan, state)

    def _fetch(self, item: Int32) -> None:
        span = self._chunk(item).inputs
        self.inputs.fetch(self.problem, span, self.head, own_subchunk(), own_channel())

    def _differentiate(self, state: cute.Tensor, item: Int32) -> None:
        problem, chunk, warp = self.problem, self._chunk(item), warp_index()
        block = KdaGradientBlock(problem, self.tensors, self.sources.results, chunk, self.head)
        own = _ResidentSums(problem.config, problem.arithmetic, warp & 3, warp >> 2)
        self._channel.wait(item)
        block.stash()
        self._keep_vectors()
        cute.arch.sync_threads()
        tokens = LaneTokens(problem.arithmetic, *self.inputs.take())
        store_tiles(own, tokens.q, tokens.k, tokens.decays)
        cute.arch.sync_threads()

        record = self._shared("record")
        k, q, written = tiles = KdaTiles.at(self._shared("tiles"), problem.k.element_type)
        store_own_rows(tiles, tokens.within_chunk(own.shared("totals"), record))
        tma.make_visible_to_async_readers()
        mma = KdaChunkMma(problem.arithmetic, state, k, q, record, self._tile("dout"), written)
        rounded = mma.rounded_state()
        cute.arch.sync_threads()
        self._step(mma, rounded, item)

        products = own.start_products(registers(4, Float32, 0.0))
        own.add_carried(products)
        wgmma.wait()
        self._free_slices()
        self._as_loader(self._load_operands, item + 1)
        self._as_loader(self._load_slices, item + 1)
        prefetch_gates(problem, self._chunk(item + 1), self.head)
        # The rest needs all registers, so the state waits in the place of the tiles and of dv.
        parked = self._shared("tiles") + own_panel() * (2 * TILE_BYTES)
        fragment.to_shared(state, parked)
        block.finish(own, products)
        self._fetch(item + 1)
        fragment.from_shared(state, parked)

    @cute.jit
    def _keep_vectors(self) -> None:
        """The next record will arrive while they are still needed."""
        offset = 16 * thread_index()
        if offset < ChunkRecord.BYTES - ChunkRecord.VECTORS:
            words = load(self._shared("record") + ChunkRecord.VECTORS + offset, Int32, 4)
            store(self._shared("vectors") + offset, words)

    @property
    def _channel(self) -> Channel:
        return self._ring("record")

    def _load_ahead(self, item: Int32) -> None:
        """The lanes read q and k themselves."""
        span, row = self._rows(self._chunk(item).inputs)
        for source in (self.sources.q, self.sources.k):
            source.prefetch(self._tile("dout"), span, self.head, row)

    def _load_operands(self, item: Int32) -> None:
        channel, record = self._channel, self.problem.record(self._chunk(item).number, self.head)
        channel.expect(item, ChunkRecord.BYTES)
        tma.load_bytes(channel.buffers, record, ChunkRecord.BYTES, channel.full(item))
