"""The last pass of the backward. A block finds dq, dk, dg and dbeta of one chunk of one key head.

It goes through the panels of key columns, in each through the group's value heads, and streams each
head in slices of 16 value columns. All sums have a fixed order.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import async_copy, fragment, tma, wgmma
from fa_linear._toolkit.primitives.memory import shared_base, store_if
from fa_linear._toolkit.primitives.scalar import (
    divide,
    lane_index,
    select,
    thread_index,
    warp_index,
)
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear.delta.call import NORM_EPSILON
from fa_linear.delta.kernels.chunk_scan import ScanTensors
from fa_linear.delta.kernels.config import GRADIENT_WARPS
from fa_linear.delta.kernels.gate_gradients import gate_gradients
from fa_linear.delta.kernels.head_gradients import HeadGradients
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SLICE_BYTES,
    SUBTILE,
    ChunkCheckpoint,
    ChunkRecord,
)
from fa_linear.delta.kernels.predicated import copy_if, load_or_zero
from fa_linear.delta.kernels.problem import DeltaChunk, DeltaProblem, row_address
from fa_linear.delta.kernels.slice_products import SliceProducts, ValueProducts
from fa_linear.delta.kernels.stash import stash, unstash
from fa_linear.delta.kernels.subtiles import SubtileMath, Words, times
from fa_linear.lanes import among, sum_across

_THREADS = 32 * GRADIENT_WARPS
_Block = TypeVar("_Block", bound="GradientBlock")


class DeltaGradientTensors(NamedTuple):
    dq: cute.Tensor
    dk: cute.Tensor
    dg: Int64
    dbeta: Int64


def gradients(
    problem: DeltaProblem, tensors: ScanTensors, results: DeltaGradientTensors, stream: Any
) -> None:
    delta_gradients(problem, tensors, results).launch(
        grid=problem.chunks * problem.heads,
        block=_THREADS,
        smem=problem.config.gradient_memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def delta_gradients(
    problem: DeltaProblem, tensors: ScanTensors, results: DeltaGradientTensors
) -> None:
    number, head = divide(cute.arch.block_idx()[0], problem.heads)
    chunk = problem.holding(number).chunk(number)
    if chunk.results.length > 0:
        block = GradientBlock(problem, tensors, results, chunk, head)
        block.stash()
        for panel in cutlass.range(problem.config.dk // problem.config.tuning.panel, unroll=1):
            block.unstashed().run_panel(panel)
        if problem.normalize != 0:
            block.unstashed().remove_radial_parts()


@dataclass(frozen=True)
class GradientBlock:
    problem: DeltaProblem
    tensors: ScanTensors
    results: DeltaGradientTensors
    chunk: DeltaChunk
    head: Int32

    def stash(self) -> None:
        chunk = self.chunk
        stash(
            self._stash_buffer,
            (Int32(0), self.head, chunk.number, chunk.inputs.length, *chunk.results),
        )

    def unstashed(self: _Block) -> _Block:
        zero, head, number, length, *span = unstash(self._stash_buffer, 7)
        rows = Span(*span)
        problem, tensors = self.problem.anchored(zero), self.tensors.anchored(zero)
        chunk = DeltaChunk(number, rows._replace(length=length), rows)
        return replace(self, problem=problem, tensors=tensors, chunk=chunk, head=head)

    @cute.jit
    def run_panel(self, panel: Int32) -> None:
        config = self.problem.config
        slices = config.dv // SUBTILE
        own = self._start(panel)
        for member in cutlass.range(self.problem.group, unroll=1):
            products = ValueProducts.zeros(config.tuning.panel)
            for item in cutlass.range(member * slices, (member + 1) * slices, unroll=1):
                self._add_slice(own, products, panel, member, item)
            own.apply_decay(products)
            cute.arch.sync_threads()
            if warp_index() == 0:
                self.unstashed().add_gate_gradients(own, panel, member)
            own.add_pair_terms()
        self.unstashed()._store(own, panel)
        async_copy.wait()

    def remove_radial_parts(self) -> None:
        """Finish the gradient of the normalisation, which needs whole rows of dq and dk."""
        problem, span = self.problem, self.chunk.inputs
        lanes = problem.config.dk // 8
        first, lane = divide(thread_index(), lanes)
        rows = [first + ahead for ahead in range(0, CHUNK, _THREADS // lanes)]

        def place(tensor: cute.Tensor, row: Int32) -> tuple[Boolean, Int64]:
            return row < span.length, row_address(tensor, span, row, self.head) + Int64(16 * lane)

        sides = ((problem.q, self.results.dq), (problem.k, self.results.dk))
        pieces = [(side, row) for side in sides for row in rows]
        loaded = [[load_or_zero(*place(t, row), Int32, 4) for t in side] for side, row in pieces]
        for (side, row), (x, dx) in zip(pieces, loaded, strict=True):
            store_if(*place(side[1], row), without_radial_part(problem.arithmetic, x, dx, lanes))

    def _add_slice(
        self, own: HeadGradients, products: ValueProducts, panel: Int32, member: Int32, item: Int32
    ) -> None:
        config = self.problem.config
        stages, is_async = config.gradient_stages, config.tuning.warpgroups
        cute.arch.cp_async_wait_group(stages - 2)
        if is_async:
            tma.make_visible_to_async_readers()
        cute.arch.sync_threads()
        if is_async:
            own.add_slice(products, divide(item, stages)[1])
        here = self.unstashed() if config.dk > 128 else self  # or the addresses would spill
        # A head has at least as many slices as there are stages, so these arrive in time.
        here._load_vectors(own, member, item == member * (config.dv // SUBTILE))
        here._load_slice(own, panel, item + (stages - 1))
        if is_async:
            wgmma.wait()
        else:
            own.add_slice(products, divide(item, stages)[1])

    def _start(self, panel: Int32) -> HeadGradients:
        problem, warp, width = self.problem, warp_index(), self.problem.config.tuning.panel
        sums = (fragment.accumulator(width // 2, 0.0) for _ in range(2))
        own = HeadGradients(problem.config, problem.arithmetic, warp & 3, warp >> 2, *sums)
        for name, tensor in (("q", problem.q), ("k", problem.k)):
            source = _columns(tensor, panel * width, width)
            async_copy.load_rows(
                own.tile(name), source, self.chunk.inputs, self.head, Int32(0), _THREADS
            )
        for item in range(problem.config.gradient_stages - 1):
            self._load_slice(own, panel, Int32(item))
        return own

    def _load_vectors(self, own: SliceProducts, member: Int32, wanted: Boolean) -> None:
        offset = 16 * thread_index()
        source = self.problem.record(self.chunk.number, self._v_head(member)) + ChunkRecord.VECTORS
        wanted &= offset < ChunkRecord.BYTES - ChunkRecord.VECTORS
        copy_if(own.shared("vectors") + offset, source + Int64(offset), wanted)

    def _load_slice(self, own: SliceProducts, panel: Int32, item: Int32) -> None:
        problem, config, span = self.problem, self.problem.config, self.chunk.inputs
        member, part = divide(item, config.dv // SUBTILE)
        stage, head = divide(item, config.gradient_stages)[1], self._v_head(member)
        exists, offset = member < problem.group, 16 * thread_index()

        layout, panel_bytes = (
            ChunkCheckpoint(config.dk),
            ChunkCheckpoint(config.tuning.panel).state_gradient,
        )
        checkpoint = problem.checkpoint(self.tensors.checkpoints, self.chunk.number, head, part)
        for name, start, size in (
            ("state", layout.STATE + panel * panel_bytes, panel_bytes),
            ("state_gradient", layout.state_gradient + panel * panel_bytes, panel_bytes),
            ("v_new", layout.v_new, SLICE_BYTES),
        ):
            source = checkpoint + Int64(start + offset)
            copy_if(own.staged(stage, name) + offset, source, exists & (offset < size))

        # Half of the threads copy dout, and the others dv, which follows it in a stage.
        row, column = (thread_index() >> 1) & (CHUNK - 1), SUBTILE * part + 8 * (thread_index() & 1)
        dout, dv = (
            row_address(t, span, row, head) for t in (self.tensors.dout, self.tensors.result)
        )
        source = select(offset < SLICE_BYTES, dout, dv) + Int64(2 * column)
        size = select(row < span.length, Int32(16), 0)
        copy_if(own.staged(stage, "dout") + offset, source, exists, size)
        async_copy.commit()

    def add_gate_gradients(self, own: HeadGradients, panel: Int32, member: Int32) -> None:
        span, config = self.chunk.results, self.problem.config
        bases = (self.results.dg, self.results.dbeta)
        for base, values in zip(bases, gate_gradients(own.shared), strict=True):
            for i, value in enumerate(values):
                row = 2 * lane_index() + i
                address = self.problem.token_float(base, span, row, self._v_head(member))
                if config.tuning.panel < config.dk:
                    value += load_or_zero((row < span.length) & (panel > 0), address, Float32)[0]
                store_if(row < span.length, address, [value])

    def _store(self, own: HeadGradients, panel: Int32) -> None:
        span, width = self.chunk.results, self.problem.config.tuning.panel // 2
        row = span.start + SUBTILE * own.rows
        for sums, tensor in ((own.dq, self.results.dq), (own.dk, self.results.dk)):
            target = _columns(tensor, (2 * panel + own.side) * width, width)
            fragment.store_rows(sums, target, span.batch, row, self.head, span.end)

    @property
    def _stash_buffer(self) -> Int32:
        return shared_base() + self.problem.config.gradient_memory.offsets["stash"]

    def _v_head(self, member: Int32) -> Int32:
        return self.head * self.problem.group + member


def without_radial_part(arithmetic: SubtileMath, row: Words, gradient: Words, lanes: int) -> Words:
    """So many neighbouring lanes share a row."""
    x, dx = arithmetic.widen(row), arithmetic.widen(gradient)
    length, along = (sum_across(sum(times(x, y)), among(lanes)) for y in (x, dx))
    radial = along * cute.arch.rcp_approx(length + NORM_EPSILON)
    return arithmetic.narrow([total - radial * value for value, total in zip(x, dx, strict=True)])


def _columns(tensor: cute.Tensor, first: Int32, count: int) -> cute.Tensor:
    layout = cute.make_layout((*tensor.shape[:3], count), stride=tensor.stride)
    return cute.make_tensor(tensor.iterator + first, layout)
