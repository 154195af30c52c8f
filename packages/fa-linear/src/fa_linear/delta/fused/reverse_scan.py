"""The reverse scan that finds all gradients of each chunk, so the state's never leaves the chip.

After a chunk's step of the scan, shared memory holds all the slices that the gradient pass would
stream, and the same warps go on as that pass. Block-wide barriers free the buffers for TMA.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment, tma, wgmma
from fa_linear._toolkit.primitives.channel import Channel, open_channels
from fa_linear._toolkit.primitives.memory import shared_base
from fa_linear._toolkit.primitives.scalar import thread_index, warp_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear._toolkit.primitives.tma import RowSource, RowTarget
from fa_linear.delta.fused.config import CHECKPOINT, DIM, SCAN_THREADS, SLICES
from fa_linear.delta.fused.scan import FusedChunkMma, FusedScan
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.chunk_scan import ScanTensors
from fa_linear.delta.kernels.gradients import DeltaGradientTensors
from fa_linear.delta.kernels.layouts import CHUNK
from fa_linear.delta.kernels.problem import DeltaChunk, DeltaProblem
from fa_linear.delta.kernels.slice_products import SliceProducts, ValueProducts
from fa_linear.delta.kernels.subtiles import Words
from fa_linear.delta.kernels.warpgroup_scan import ScanTmaSources

LOADING_WARP, _STORING_WARP = 0, 2


class ReverseSources(NamedTuple):
    q: RowSource
    k: RowSource
    dout: RowSource | None
    dv: RowTarget
    results: DeltaGradientTensors


@dataclass(frozen=True)
class ResidentSlices(SliceProducts):
    """Each stage is one slice of the chunk."""

    def staged(self, stage: Int32, name: str) -> Int32:
        if name == "state_gradient":
            return self.shared(name) + stage * CHECKPOINT.state_gradient
        offset = CHECKPOINT.v_new if name == "v_new" else CHECKPOINT.STATE
        return self.shared("checkpoint") + stage * CHECKPOINT.size + offset

    def start_products(self, state_dstate: cute.Tensor) -> ValueProducts:
        """Each is a group for `wgmma.wait`. Those over pairs of tokens are the last two."""
        dout, dv = self.tile("dout"), self.tile("dv")
        own, earlier = self._own_subtiles[0], self._earlier_subtiles[0]
        v_new, state = self._runs("v_new", 0), self._runs("state", own)
        lefts: list[Tile | wgmma.SquareRuns] = [dout, dv, v_new, dout, dv]
        rights = [
            state,
            state,
            self._runs("state_gradient", own),
            *2 * [self._runs("v_new", earlier)],
        ]
        results = [fragment.accumulator(width) for width in 3 * [DIM // 2] + 2 * [CHUNK // 2]]
        for result, left, right in zip(results, lefts, rights, strict=True):
            wgmma.multiply_runs(result, left, right, DIM, self.arithmetic.dtype)
        return ValueProducts._make([*results, state_dstate])

    def add_carried(self, products: ValueProducts) -> None:
        for part in range(SLICES):
            self._add_carried(products, Int32(part))

    def _runs(self, name: str, first: Int32 | int) -> wgmma.SquareRuns:
        pitch = CHECKPOINT.state_gradient if name == "state_gradient" else CHECKPOINT.size
        return wgmma.SquareRuns(self._subtile(Int32(0), name, first), pitch)


@dataclass(frozen=True)
class ReverseScan(FusedScan):
    """A subclass supplies the keys and queries, and finishes the gradients."""

    @staticmethod
    def sources_of(problem: DeltaProblem, tensors: ScanTensors, *more: Any) -> ReverseSources:
        q, k, _, dout = ScanTmaSources.of(problem, tensors)
        dv = RowTarget.of(tensors.result, CHUNK, problem.config.packed)
        return ReverseSources(q, k, dout, dv, *more)

    @staticmethod
    def resources(config: Any) -> tuple[int, int]:
        return SCAN_THREADS, config.reverse_memory.size

    @cute.jit
    def _scan_chunks(self, state: cute.Tensor) -> None:
        open_channels((self._channel, self._ring("dout"), self._ring("checkpoint")))
        self._as_loader(self._load_operands, Int32(0))
        self._as_loader(self._load_slices, Int32(0))
        for item in cutlass.range(self.segment.end - self.segment.first, unroll=1):
            self._differentiate(state, item)
        cute.arch.cp_async_bulk_wait_group(0)

    def _differentiate(self, state: cute.Tensor, item: Int32) -> None:
        raise NotImplementedError

    def _load_operands(self, item: Int32) -> None:
        """Those of `_channel`."""
        raise NotImplementedError

    def _step(self, mma: FusedChunkMma, rounded: list[Words], item: Int32) -> None:
        """The scan's, which leaves the state's gradient and dv in shared memory."""
        chunk = self._chunk(item)
        self._channel.wait(item)
        self._ring("dout").wait(item)
        load_ahead = partial(self._as_loader, self._load_ahead, item + 1)
        mma.put_values(self._tile("dv"), self._advance_gradient(mma, rounded, chunk, load_ahead))
        tma.make_visible_to_async_readers()
        cute.arch.sync_threads()
        wgmma.wait()
        self._store_dv(chunk)
        self._ring("checkpoint").wait(item)

    @staticmethod
    def _free_slices() -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_threads()

    @cute.jit
    def _store_dv(self, chunk: DeltaChunk) -> None:
        if warp_index() == _STORING_WARP:
            span, row = self._rows(chunk.results)
            self.sources.dv.store(self._tile("dv"), span, self.head, row)
            cute.arch.cp_async_bulk_commit_group()

    def _save_checkpoint(self, state: list[Words], chunk: DeltaChunk, offset: int) -> None:
        own = (thread_index() >> 5) * CHECKPOINT.state_gradient
        subtiles.store_subtiles(self._shared("state_gradient") + own, state)

    @cute.jit
    def _as_loader(self, load_item: Callable[[Int32], None], item: Int32) -> None:
        if (warp_index() == LOADING_WARP) & (item < self.segment.end - self.segment.first):
            load_item(item)

    def _load_ahead(self, item: Int32) -> None:
        """Called in the step of the chunk before."""
        raise NotImplementedError

    def _load_slices(self, item: Int32) -> None:
        chunk, dout, saved = self._chunk(item), self._ring("dout"), self._ring("checkpoint")
        dout.expect(item)
        self._load_values(self._tile("dout"), chunk, dout.full(item))
        saved.expect(item)
        source = self._saved_slices(chunk)
        tma.load_bytes(saved.buffers, source, saved.stage_bytes, saved.full(item))

    def _saved_slices(self, chunk: DeltaChunk) -> Int64:
        return self.problem.checkpoint(self.tensors.checkpoints, chunk.number, self.head, Int32(0))

    def _ring(self, name: str) -> Channel:
        return Channel.of(self.problem.config.reverse_memory, name, SLICES)

    def _shared(self, name: str) -> Int32:
        return shared_base() + self.problem.config.gradient_memory.offsets[name]

    def _tile(self, name: str) -> Tile:
        return Tile(self._shared(name), CHUNK, self.problem.k.element_type)
