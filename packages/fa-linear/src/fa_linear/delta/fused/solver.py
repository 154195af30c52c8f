"""A warpgroup beside the scan, which makes each chunk's record from its keys' products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_linear._toolkit.primitives import tma
from fa_linear._toolkit.primitives.memory import shared_base, store
from fa_linear._toolkit.primitives.scalar import lane_index
from fa_linear.delta.fused.config import SOLVER_THREADS, SUBCHUNK_PAIRS
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.factors import ChunkFactors, Floats, causal
from fa_linear.delta.kernels.inversion import System
from fa_linear.delta.kernels.layouts import SUBCHUNKS, VECTOR_BYTES, ChunkRecord, triangle_offset
from fa_linear.delta.kernels.problem import GatedProblem

GATE_WARP = SUBCHUNKS - 1  # it has the least else to do
_BARRIER = 2

Products = tuple[Floats, Floats]  # a subchunk's keys times one's keys, and times its queries
ReadProducts = Callable[[Int32], Products]


def subchunks_of(pair: Int32) -> tuple[Int32, Int32]:
    """The earlier and the later one. Pairs are numbered by the later one first."""
    later = 1 + Int32(pair > 0) + Int32(pair > 2)
    return pair - ((later * (later - 1)) >> 1), later


@dataclass(frozen=True)
class Solver:
    problem: GatedProblem
    warp: Int32
    record: Int32  # in shared memory
    saved: Int64  # in global memory
    saves_vectors: Constexpr[bool]

    @property
    def factors(self) -> ChunkFactors:
        return ChunkFactors(*(self.shared("factors") + i * VECTOR_BYTES for i in range(4)))

    @cute.jit
    def write_system(self, within: ReadProducts, between: ReadProducts) -> None:
        """Given readers of the products within a subchunk, and between those of a pair.

        Two warps take three pairs each. The others take two subchunks, and invert both at once.
        Unrolled, the loops are slower: the scan's warps share the instruction cache.
        """
        _synchronize()
        if self.warp < 2:
            for pair in cutlass.range(self.warp, SUBCHUNK_PAIRS, 2, unroll=1):
                self._write_pair(pair, between)
        else:
            for own in cutlass.range(self.warp - 2, SUBCHUNKS, 2, unroll=1):
                self._write_diagonal(own, within)
            cute.arch.sync_warp()
            self._system.invert_diagonal(self.warp - 2 + 2 * (lane_index() >> 4))
        if self.warp == GATE_WARP:
            self._write_vectors()
        _synchronize()

    def write_inverse(self) -> None:
        self._system.invert_row(
            self.warp, partial(self._write_subtile, ChunkRecord.INVERSE, self.warp)
        )
        tma.make_visible_to_async_readers()

    def save_triangles(self) -> None:
        """Once every warp has written its part, one copies them to global memory."""
        with cute.arch.elect_one():
            tma.store_bytes(self.saved, self.record, Int32(ChunkRecord.VECTORS))
            cute.arch.cp_async_bulk_commit_group()

    def shared(self, name: str) -> Int32:
        return shared_base() + self.problem.config.solving_memory.buffers[name]

    def _write_diagonal(self, own: Int32, within: ReadProducts) -> None:
        system, scores = self.factors.system_and_scores(own, own, *within(own))
        self._system.store_diagonal(own, system)
        self._write_subtile(ChunkRecord.SCORES, own, own, causal(scores, 0))

    def _write_pair(self, pair: Int32, between: ReadProducts) -> None:
        earlier, later = subchunks_of(pair)
        system, scores = self.factors.system_and_scores(earlier, later, *between(pair))
        self._system.store_above_diagonal(earlier, later, system)
        self._write_subtile(ChunkRecord.SCORES, earlier, later, scores)

    def _write_subtile(self, triangle: int, earlier: Int32, later: Int32, values: Floats) -> None:
        address = self.record + triangle + triangle_offset(earlier, later)
        subtiles.store_subtile(address, self.problem.arithmetic.narrow(values))

    def _write_vectors(self) -> None:
        for name, values in self.factors.vectors().items():
            start = ChunkRecord.VECTORS + ChunkRecord.vector(name)
            if start < ChunkRecord.SCAN_BYTES:
                store(self.record + 8 * lane_index() + start, values)
            if self.saves_vectors:
                store(self.saved + Int64(8 * lane_index()) + start, values)

    @property
    def _system(self) -> System:
        return System(self.shared("system"))


def _synchronize() -> None:
    cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=SOLVER_THREADS)
