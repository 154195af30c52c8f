"""A warpgroup beside the scan, which makes each chunk's record from its keys' products.

A warp has a subchunk of earlier tokens. It finds that row of the scores, of the system and of the
inverse.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment, tma
from fa_linear._toolkit.primitives.memory import shared_base, store
from fa_linear._toolkit.primitives.scalar import lane_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.fused.config import SOLVER_THREADS
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.factors import ChunkFactors, Floats
from fa_linear.delta.kernels.inversion import invert_diagonal, row_of_inverse, store_system
from fa_linear.delta.kernels.layouts import (
    SUBCHUNKS,
    SUBTILE,
    VECTOR_BYTES,
    ChunkRecord,
    triangle_offset,
)
from fa_linear.delta.kernels.problem import GatedProblem
from fa_linear.delta.kernels.subtiles import subtile_of

GATE_WARP = SUBCHUNKS - 1  # it has the fewest subtiles
_BARRIER = 2

# For a later subchunk: this warp's keys times its keys, and times its queries.
PairProducts = Callable[[int], tuple[Floats, Floats]]


@dataclass(frozen=True)
class Solver:
    problem: GatedProblem
    warp: Int32
    record: Int32  # in shared memory
    saved: Int64  # in global memory
    saved_from: Constexpr[int]  # the first offset that is written there

    @property
    def factors(self) -> ChunkFactors:
        return ChunkFactors(*(self._shared("factors") + i * VECTOR_BYTES for i in range(4)))

    @cute.jit
    def own_products(self, k: Tile, q: Tile, terms: Int32, count: Constexpr[int]) -> cute.Tensor:
        """The first subtiles of: this warp's k with k, q with q, and k with q."""
        products = fragment.accumulator(count * SUBTILE, 0.0)
        for term in cutlass.range(terms, unroll=2):
            self._add_own_products(products, k, q, term)
        return products

    def _add_own_products(self, products: cute.Tensor, k: Tile, q: Tile, term: Int32) -> None:
        keys, queries = (subtiles.left(subtile_of(tile, self.warp, term)) for tile in (k, q))
        pairs = [(keys, keys), (queries, queries), (keys, queries)][: cute.size(products) // 8]
        for i, (left, right) in enumerate(pairs):
            self.problem.arithmetic.multiply(products, i, left, [right[j] for j in (0, 2, 1, 3)])

    @cute.jit
    def write_system(self, products: PairProducts) -> None:
        """Every warp has stored its part of the factors."""
        _synchronize()
        for later in cutlass.range_constexpr(SUBCHUNKS):
            if self.warp <= later:
                self._write_pairs(later, *products(later))
        if self.warp == GATE_WARP:
            self._write_vectors()

    @cute.jit
    def write_inverse(self) -> None:
        cute.arch.sync_warp()
        invert_diagonal(self._shared("system"), self.warp)
        _synchronize()
        for earlier in cutlass.range_constexpr(SUBCHUNKS):
            if self.warp == earlier:
                self._write_row_of_inverse(earlier)
        tma.make_visible_to_async_readers()

    def _write_pairs(self, later: int, with_keys: Floats, with_queries: Floats) -> None:
        system, scores = self.factors.system_and_scores(self.warp, later, with_keys, with_queries)
        store_system(self._shared("system"), self.warp, later, system)
        self._write_subtile(ChunkRecord.SCORES, triangle_offset(self.warp, later), scores)

    def _write_row_of_inverse(self, earlier: int) -> None:
        for later, values in row_of_inverse(self._shared("system"), earlier):
            self._write_subtile(ChunkRecord.INVERSE, triangle_offset(earlier, later), values)

    def _write_subtile(self, triangle: int, offset: Int32 | int, values: Floats) -> None:
        words = self.problem.arithmetic.narrow(values)
        for address in self._places(triangle, offset):
            subtiles.store_subtile(address, words)

    def _write_vectors(self) -> None:
        for name, values in self.factors.vectors().items():
            start = ChunkRecord.VECTORS + ChunkRecord.vector(name)
            for address in self._places(start, 8 * lane_index()):
                store(address, values)

    def _places(self, start: int, offset: Int32 | int) -> list[Int32 | Int64]:
        on_chip = [self.record + offset + start] if start < ChunkRecord.SCAN_BYTES else []
        return on_chip + ([self.saved + Int64(offset) + start] if start >= self.saved_from else [])

    def _shared(self, name: str) -> Int32:
        return shared_base() + self.problem.config.solving_memory.buffers[name]


def _synchronize() -> None:
    cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=SOLVER_THREADS)
