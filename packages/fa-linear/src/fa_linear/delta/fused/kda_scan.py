"""KDA's scan with its own records. The scan's warps decay one chunk and then scan the one before.

The solver works on a chunk in between, so the scan does not wait for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment, tma, wgmma
from fa_linear._toolkit.primitives.channel import Channel
from fa_linear._toolkit.primitives.memory import shared_base, slice_of, store
from fa_linear._toolkit.primitives.scalar import warp_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.fused.config import DIM, SCAN_THREADS, SLICES, SUBCHUNK_PAIRS
from fa_linear.delta.fused.kda_pairs import PairProducts
from fa_linear.delta.fused.kda_tiles import (
    KdaChunkMma,
    KdaTiles,
    LaneTokens,
    own_channel,
    own_panel,
    own_rows,
    own_subchunk,
    prefetch_gates,
    store_own_rows,
)
from fa_linear.delta.fused.solver import Solver
from fa_linear.delta.fused.solving_scan import SolvingScan
from fa_linear.delta.kda.config import CHANNELS_BYTES, TILE_BYTES
from fa_linear.delta.kda.decays import LEVELS
from fa_linear.delta.kda.problem import KdaProblem, decays_of, load_words
from fa_linear.delta.kda.scan import KdaTokenByToken
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.factors import Floats, diagonal_of, read_pair, store_diagonal
from fa_linear.delta.kernels.layouts import CHUNK, SUBCHUNKS, SUBTILE
from fa_linear.delta.kernels.token_by_token import TokenByToken
from fa_linear.streaming.vectors import assign, values_of, zeros

_LOADING_WARP = SLICES - 1  # it has no pair of subchunks
_BARRIER = 1


@dataclass(frozen=True)
class KdaSolvingScan(SolvingScan):
    problem: KdaProblem

    @cute.jit
    def _scan_chunks(self, state: cute.Tensor) -> None:
        count = self.segment.end - self.segment.first
        self._load_inputs(Int32(0))
        store(self._totals + SUBCHUNKS * CHANNELS_BYTES + 4 * own_channel(), 2 * [Float32(1)])
        gates = zeros(2 * SUBTILE)
        self._fetch_gates(gates, Int32(0))
        self._park(fragment.to_shared)
        for item in cutlass.range(count + 1, unroll=1):
            _synchronize()  # one stage of tiles has been written, and the other has been read
            if (item > 0) & (warp_index() == _LOADING_WARP):
                self._load_chunk_values(item - 1)
            if item < count:
                self._decay_chunk(gates, item)
            if item > 0:
                self._scan_chunk(state, gates, item - 1)
            else:
                self._fetch_gates(gates, item + 1)
        self._park(fragment.from_shared)

    def _park(self, move: Callable[[cute.Tensor, Int32], None]) -> None:
        """A map needs no queries. Most of its constant waits in their tiles, to save registers."""
        if self.maps:
            tiles = self._input_tiles[1], *(self._tiles(Int32(stage)).q for stage in range(2))
            for i, tile in enumerate(tiles):
                move(slice_of(self.constant, 16 * i, 16), tile.view(panel=own_panel()).address)

    def _constant_in_registers(self) -> cute.Tensor:
        self._park(fragment.from_shared)
        return self.constant

    def _fetch_gates(self, gates: cute.Tensor, item: Int32) -> None:
        span = self._chunk(item).inputs
        assign(gates, self.problem.gates(span, self.head, own_subchunk(), own_channel(), 2))

    def _decay_chunk(self, gates: cute.Tensor, item: Int32) -> None:
        problem, tiles = self.problem, self._tiles(item)
        prefetch_gates(problem, self._chunk(item + 1), self.head)
        self._inputs.wait(item)
        keys, queries = map(own_rows, self._input_tiles)
        k, q = load_words(keys), [] if self.maps else load_words(queries)
        self._inputs.release(item)
        tokens = LaneTokens(problem.arithmetic, q, k, decays_of(values_of(gates)))

        products = PairProducts(problem.arithmetic, self._products.acquire(item))
        for level in LEVELS:
            products.write_level(tokens, tiles, level)
        store_own_rows(tiles, tokens.within_subchunk())
        store(self._totals + own_subchunk() * CHANNELS_BYTES + 4 * own_channel(), tokens.totals())
        _synchronize()
        self._load_inputs(item + 1)
        self._multiply_between(products, item)
        self._products.publish(item)

        rows = tokens.within_chunk(self._totals, self._solved.buffer(item))
        _synchronize()
        store_own_rows(tiles, rows)
        tma.make_visible_to_async_readers()

    @cute.jit
    def _multiply_between(self, products: PairProducts, item: Int32) -> None:
        if warp_index() < SUBCHUNK_PAIRS:
            products.write_between(self._tiles(item), self._totals, warp_index())

    def _scan_chunk(self, state: cute.Tensor, gates: cute.Tensor, item: Int32) -> None:
        (k, q, written), record = self._tiles(item), self._solved.buffer(item)
        mma = KdaChunkMma(self.problem.arithmetic, state, k, q, record, self._value_tile, written)
        rounded = mma.rounded_state()
        self._values.wait(item)
        self._solved.wait(item)
        advance = self._advance_gradient if self.reverse else self._advance_state
        # The next gates are read as early as there are registers for them.
        chunk, fetch = self._chunk(item), partial(self._fetch_gates, gates, item + 2)
        is_early = not (self._needs_queries or self.maps)
        results = advance(mma, rounded, chunk, fetch if is_early else lambda: None)
        if not is_early:
            fetch()
        if results:
            self._store_results(mma, chunk, results)
        wgmma.wait()
        self._park(fragment.to_shared)

    @cute.jit
    def _load_inputs(self, item: Int32) -> None:
        if (warp_index() == _LOADING_WARP) & (item < self.segment.end - self.segment.first):
            self._load_chunk_inputs(item)

    def _load_chunk_inputs(self, item: Int32) -> None:
        channel, chunk = self._inputs, self._chunk(item)
        channel.acquire(item)
        k, q = self._input_tiles
        channel.expect(item, TILE_BYTES if self.maps else channel.stage_bytes)
        self._load_keys(k, None if self.maps else q, self.head, chunk, channel.full(item))

    def _load_chunk_values(self, item: Int32) -> None:
        self._values.expect(item)
        self._load_values(self._value_tile, self._chunk(item), self._values.full(item))

    def _read_gates(self, item: Int32) -> Floats:
        """The decay is in the tiles, so the record has none."""
        beta = read_pair(self.problem, self.problem.beta, self._chunk(item).inputs, self.head)
        return 2 * [Float32(0)] + beta

    def _write_system(self, solver: Solver, item: Int32) -> None:
        own = fragment.accumulator(3 * SUBTILE, 0.0)
        self._inputs.wait(item)
        self._multiply_undecayed(own, solver.warp)
        self._inputs.release(item)
        *squares, undecayed = (subtiles.elements(own, i) for i in range(3))
        solver.factors.store_norms(self.problem, solver.warp, *squares)
        store_diagonal(solver.shared("own_scores"), solver.warp, diagonal_of(undecayed))
        products = PairProducts(self.problem.arithmetic, self._products.wait(item))
        within = partial(products.read_within, solver.shared("own_scores"))
        solver.write_system(within, products.read_between)

    def _multiply_undecayed(self, products: cute.Tensor, subchunk: Int32) -> None:
        """A subchunk's k with k, q with q, and k with q."""
        for term in range(DIM // SUBTILE):
            k, q = (
                subtiles.left(subtiles.subtile_of(x, subchunk, term)) for x in self._input_tiles
            )
            for i, (left, right) in enumerate(((k, k), (q, q), (k, q))):
                self.problem.arithmetic.multiply(products, i, left, subtiles.as_right(right))

    @property
    def _registers(self) -> tuple[int, int]:
        return 216, 72

    def _record(self, item: Int32) -> Int32:
        return self._solved.buffer(item)

    @property
    def _saves_triangles(self) -> bool:
        """For the reverse scan. The forward saves only the vectors, for `TokenByToken`."""
        return self.problem.config.backward and not self.summary

    @property
    def _token_by_token(self) -> type[TokenByToken]:
        return KdaTokenByToken

    @property
    def _channels(self) -> tuple[Channel, ...]:
        return self._inputs, self._values, self._products, self._solved

    @property
    def _inputs(self) -> Channel:
        return self._ring("inputs", SLICES + SUBCHUNKS)

    @property
    def _values(self) -> Channel:
        return self._ring("values", SLICES)

    @property
    def _input_tiles(self) -> list[Tile]:
        """k and q."""
        return [self._tile(self._inputs.buffers + i * TILE_BYTES) for i in range(2)]

    @property
    def _value_tile(self) -> Tile:
        return self._tile(self._values.buffers)

    def _tile(self, address: Int32) -> Tile:
        return Tile(address, CHUNK, self.problem.k.element_type)

    def _tiles(self, item: Int32) -> KdaTiles:
        return KdaTiles.at(self._ring("tiles", SLICES).buffer(item), self.problem.k.element_type)

    @property
    def _totals(self) -> Int32:
        return shared_base() + self.problem.config.solving_memory.buffers["totals"]


def _synchronize() -> None:
    cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=SCAN_THREADS)
