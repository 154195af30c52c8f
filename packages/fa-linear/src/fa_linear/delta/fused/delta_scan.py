"""The forward's scan with its own records, for one decay a token.

Before each step, the scan's warpgroups multiply the next chunk's keys for the solver: the first
with the keys, and the second with the queries. The solver also saves the records.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment, wgmma
from fa_linear._toolkit.primitives.channel import Channel
from fa_linear._toolkit.primitives.scalar import select, warp_index
from fa_linear._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.fused.config import DIM, SLICES
from fa_linear.delta.fused.solver import Solver, subchunks_of
from fa_linear.delta.fused.solving_scan import SolvingScan
from fa_linear.delta.kda.config import TILE_BYTES
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.factors import Floats, KeyProducts, read_pair, store_norms
from fa_linear.delta.kernels.layouts import CHUNK, SUBCHUNKS, SUBTILE, ChunkRecord
from fa_linear.delta.kernels.warpgroup_mma import WarpgroupChunkMma
from fa_linear.streaming.vectors import values_of, zeros


@dataclass(frozen=True)
class DeltaSolvingScan(SolvingScan):
    @property
    def _channel(self) -> Channel:
        return self._ring("stages", SLICES)

    @property
    def _channels(self) -> tuple[Channel, ...]:
        return self._channel, self._products, self._solved

    def _scan_chunks(self, state: cute.Tensor) -> None:
        self._consume(state)

    def _load_chunk(self, mma: WarpgroupChunkMma, key_head: Int32, item: Int32) -> None:
        channel, chunk = self._channel, self._chunk(item)
        channel.expect(item, channel.stage_bytes - ChunkRecord.SCAN_BYTES)
        self._load_keys(mma.k, mma.q, key_head, chunk, channel.full(item))
        self._load_values(mma.values, chunk, channel.full(item))

    @cute.jit
    def _advance(self, state: cute.Tensor, key_head: Int32, done: Int32) -> None:
        end = select(done + 1 < self.segment.end - self.segment.first, done + 2, done + 1)
        for item in cutlass.range(select(done == 0, done, done + 1), end, unroll=1):
            self._multiply_keys(item)
        SolvingScan._advance(self, state, key_head, done)

    def _wait_for(self, item: Int32) -> None:
        self._solved.wait(item)

    def _multiply_keys(self, item: Int32) -> None:
        subchunk, side = warp_index() & (SUBCHUNKS - 1), warp_index() >> 2
        k = self._mma(None, self._channel.wait(item)).k
        own = Tile(k.address + side * TILE_BYTES, CHUNK, k.dtype)
        squares, products = zeros(8), fragment.accumulator(CHUNK)
        self._square(own, subchunk, squares)
        wgmma.multiply(products, k, own, DIM)
        buffer = self._products.acquire(item)
        factors = self._solver(item).factors
        norms = select(side == 0, factors.key_norm, factors.query_norm)
        scale = select(side == 0, Float32(1), self.problem.scale)
        store_norms(self.problem, norms, subchunk, values_of(squares), scale)
        wgmma.wait()
        KeyProducts(buffer).store_row(subchunk, products, side)
        self._products.publish(item)

    @cute.jit
    def _square(self, tile: Constexpr[Tile], subchunk: Int32, result: cute.Tensor) -> None:
        """A subchunk's rows of the tile times themselves, if their norms are needed.

        A branch would become predicates, and the skipped products would still wait for their turn.
        """
        panels = select(self.problem.normalize != 0, Int32(DIM // PANEL_COLUMNS), 0)
        for panel in cutlass.range(panels, unroll=1):
            self._add_square(tile.view(SUBTILE * subchunk, panel), result)

    def _add_square(self, rows: Tile, result: cute.Tensor) -> None:
        for first in range(0, PANEL_COLUMNS, SUBTILE):
            words = subtiles.left(rows.from_column(first))
            self.problem.arithmetic.multiply(result, 0, words, subtiles.as_right(words))

    def _read_gates(self, item: Int32) -> Floats:
        problem, span = self.problem, self._chunk(item).inputs
        g, beta = (read_pair(problem, x, span, self.head) for x in (problem.g, problem.beta))
        return g + beta

    def _write_system(self, solver: Solver, item: Int32) -> None:
        products = KeyProducts(self._products.wait(item))
        solver.write_system(
            lambda own: products.load(own, own), lambda pair: products.load(*subchunks_of(pair))
        )

    def _record(self, item: Int32) -> Int32:
        return self._mma(None, self._channel.buffer(item)).record

    @property
    def _saves_triangles(self) -> bool:
        return True
