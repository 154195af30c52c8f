"""The pass that writes each chunk's `KdaRecord`. A block takes one chunk of one head.

A warp has a subchunk, and a lane two channels of the current panel. Decays differ by channel, so
they go into the operands of the products: once for each level of `decays.py` within a subchunk,
and once for each later subchunk. In the matrices, the row is the earlier token of each pair.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import async_copy, fragment
from fa_linear._toolkit.primitives.memory import load, registers, shared_base, store, store_if
from fa_linear._toolkit.primitives.scalar import (
    divide,
    lane_index,
    select,
    thread_index,
    warp_index,
)
from fa_linear._toolkit.primitives.shared_memory import PANEL_COLUMNS, PANEL_ROW_BYTES
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.call import NORM_EPSILON
from fa_linear.delta.kda.config import DK, KdaRecord
from fa_linear.delta.kda.decays import LEVELS, TOKENS, halves, since_start, until_end
from fa_linear.delta.kda.problem import (
    ByChannel,
    KdaProblem,
    decayed,
    decays_of,
    load_words,
    store_words,
)
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.factors import causal
from fa_linear.delta.kernels.inversion import System
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    ChunkRecord,
    triangle_offset,
)
from fa_linear.delta.kernels.predicated import load_or_zero
from fa_linear.delta.kernels.problem import DeltaChunk
from fa_linear.delta.kernels.stash import stash, unstash
from fa_linear.delta.kernels.subtiles import Words, subtile_of, times
from fa_linear.streaming.vectors import assign, values_of

_THREADS = 32 * SUBCHUNKS
_TERMS = range(PANEL_COLUMNS // SUBTILE)


def prepare(problem: KdaProblem, stream: Any) -> None:
    kda_prepare(problem).launch(
        grid=problem.chunks * problem.v_heads,
        block=_THREADS,
        smem=problem.config.prepare_memory.size,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,  # or the DSL asks a GPU for it while compiling
        stream=stream,
    )


@cute.kernel
def kda_prepare(problem: KdaProblem) -> None:
    number, head = divide(cute.arch.block_idx()[0], problem.v_heads)
    chunk = problem.holding(number).chunk(number)
    _KdaPrepareBlock(problem, chunk, head, warp_index(), shared_base()).run()


def _pair(element: int) -> tuple[Int32, Int32]:
    """The row and the column of an element of a subtile."""
    row = fragment.own_row(fragment.half(element))
    return row, fragment.own_column() + fragment.column(element)


def _scaled(factors: ByChannel, scales: list[Float32]) -> ByChannel:
    return [[x * scale for x in values] for values, scale in zip(factors, scales, strict=True)]


@dataclass(frozen=True)
class _KdaPrepareBlock:
    problem: KdaProblem
    chunk: DeltaChunk
    head: Int32
    warp: Int32
    memory: Int32

    @cute.jit
    def run(self) -> None:
        self._load()
        zeros, query_squares = (fragment.accumulator(SUBTILE, 0.0) for _ in range(2))
        for later in cutlass.range(self.warp, SUBCHUNKS, unroll=1):
            self._put_products(later, [zeros, zeros])
        stash(self._shared("stash"), (self.warp, self.memory))
        for panel in cutlass.range(DK // PANEL_COLUMNS, unroll=1):
            self._unstashed()._add_panel(query_squares, panel)
        self._share_norms(query_squares)
        cute.arch.sync_threads()
        if thread_index() < CHUNK:
            self._write_vectors()
        cute.arch.sync_threads()
        for later in cutlass.range(self.warp, SUBCHUNKS, unroll=1):
            self._write_pairs(later)
        cute.arch.sync_threads()
        if self.warp < 2:
            self._system.invert_diagonal(thread_index() >> 4)
        cute.arch.sync_threads()
        self._system.invert_row(self.warp, self._write_inverse)

    def _unstashed(self) -> "_KdaPrepareBlock":
        warp, memory = unstash(self._shared("stash"), 2)
        return replace(self, warp=warp, memory=memory)

    def _load(self) -> None:
        for name, tensor in (("k", self.problem.k), ("q", self.problem.q)):
            rows = (tensor, self.chunk.inputs, self.head, Int32(0))
            async_copy.load_rows(self._tile(name), *rows, _THREADS)
        async_copy.commit()

    def _add_panel(self, query_squares: cute.Tensor, panel: Int32) -> None:
        channel = PANEL_COLUMNS * panel + 2 * lane_index()
        decays = decays_of(self.problem.gates(self.chunk.inputs, self.head, self.warp, channel, 2))
        async_copy.wait()  # also keeps this panel's tiles from the last one's readers
        k, q = (self._own_rows(name).view(panel=panel) for name in ("k", "q"))
        sums = self._products(self.warp)
        self._add_within(sums, k, q, [row == column for row, column in map(_pair, range(8))])
        self._multiply([query_squares], q, [q])
        for level in LEVELS:
            self._add_level(sums, k, q, decays, level)
        self._put_products(self.warp, sums)

        since = [since_start(own) for own in decays]
        for name, tile in (("since_k", k), ("since_q", q)):
            store_words(self._own_rows(name), self._decayed(tile, since))
        store(self._total(self.warp), [factors[-1] for factors in since])
        cute.arch.sync_threads()

        totals = [load(self._total(i), Float32, 2) for i in range(SUBCHUNKS)]
        before = [Float32(1), Float32(1)]
        for i, total in enumerate(totals[:-1]):
            before = times(before, [select(self.warp > i, x, 1.0) for x in total])
        for offset, tile in ((KdaRecord.READ_KEYS, k), (KdaRecord.QUERIES, q)):
            self._write_rows(offset, panel, self._decayed(tile, _scaled(since, before)))
        address = self._record + KdaRecord.DECAY + Int64(4 * channel)
        store_if(self.warp == SUBCHUNKS - 1, address, times(before, totals[-1]))

        self._add_later_subchunks(k, decays, panel)

    def _add_level(
        self, sums: list[cute.Tensor], k: Tile, q: Tile, decays: ByChannel, level: int
    ) -> None:
        """The earlier tokens' rows of own_q are not set. Their products lie below the diagonal."""
        own_k, own_q = self._own_rows("own_k"), self._own_rows("own_q")
        for earlier, later in halves(level):
            until = [until_end(own, earlier) for own in decays]
            since = [since_start(own, later) for own in decays]
            store_words(own_k, self._decayed(k, until, earlier), earlier)
            store_words(own_k, self._decayed(k, since, later), later)
            store_words(own_q, self._decayed(q, since, later), later)
        pairs = map(_pair, range(8))
        wanted = [((row ^ column) >> level == 1) & (row < column) for row, column in pairs]
        self._add_within(sums, own_k, own_q, wanted)

    def _add_within(self, sums: list[cute.Tensor], k: Tile, q: Tile, wanted: list[Boolean]) -> None:
        products = [fragment.accumulator(SUBTILE, 0.0) for _ in range(2)]
        self._multiply(products, k, [k, q])
        for total, product in zip(sums, products, strict=True):
            for i in range(8):
                total[i] = select(wanted[i], total[i] + product[i], total[i])

    @cute.jit
    def _add_later_subchunks(self, k: Tile, decays: ByChannel, panel: Int32) -> None:
        until = [until_end(own) for own in decays]
        passed = registers(2, Float32, 1.0)  # the decay of the subchunks in between
        for later in cutlass.range(self.warp + 1, SUBCHUNKS, unroll=1):
            self._add_later(self._decayed(k, _scaled(until, values_of(passed))), later)
            assign(passed, times(values_of(passed), load(self._total(later), Float32, 2)))
        written = self._decayed(k, _scaled(until, values_of(passed)))
        self._write_rows(KdaRecord.WRITTEN_KEYS, panel, written)

    def _add_later(self, keys: Words, later: Int32) -> None:
        """`keys` are decayed until that subchunk starts."""
        tiles = [self._tile(name).view(row=SUBTILE * later) for name in ("since_k", "since_q")]
        store_words(self._own_rows("own_k"), keys)
        products = self._products(later)
        self._multiply(products, self._own_rows("own_k"), tiles)
        self._put_products(later, products)

    def _multiply(self, results: list[cute.Tensor], left: Tile, tiles: list[Tile]) -> None:
        """Add the products of 16 rows with 16 of each tile, which the lanes may have written."""
        cute.arch.sync_warp()
        for term in _TERMS:
            own = subtiles.left(subtile_of(left, 0, term))
            for result, tile in zip(results, tiles, strict=True):
                others = subtiles.right_transposed(subtile_of(tile, 0, term))
                self.problem.arithmetic.multiply(result, 0, own, others)
        cute.arch.sync_warp()

    def _products(self, later: Int32) -> list[cute.Tensor]:
        """This warp's keys times a subchunk's keys and queries, as this thread last put them."""
        products = [fragment.accumulator(SUBTILE) for _ in range(2)]
        for product, places in zip(products, self._product_places(later), strict=True):
            subtiles.assign(product, 0, [x for at in places for x in load(at, Float32, 4)])
        return products

    def _put_products(self, later: Int32, products: list[cute.Tensor]) -> None:
        for product, places in zip(products, self._product_places(later), strict=True):
            for i, address in enumerate(places):
                store(address, subtiles.elements(product, 0)[4 * i : 4 * i + 4])

    def _product_places(self, later: Int32) -> list[tuple[Int32, Int32]]:
        own = 2 * triangle_offset(self.warp, later) + 16 * lane_index()
        starts = (self._shared(name) + own for name in ("with_keys", "with_queries"))
        return [(start, start + SUBTILE_BYTES) for start in starts]

    def _decayed(self, tile: Tile, factors: ByChannel, tokens: range = TOKENS) -> Words:
        return decayed(self.problem.arithmetic, load_words(tile, tokens), factors)

    def _write_rows(self, offset: int, panel: Int32, words: Words) -> None:
        first = PANEL_ROW_BYTES * (CHUNK * panel + SUBTILE * self.warp) + 4 * lane_index()
        own = self._record + Int64(first)
        for t, word in enumerate(words):
            store(own + (offset + t * PANEL_ROW_BYTES), [word])

    def _share_norms(self, query_squares: cute.Tensor) -> None:
        for name, squares, scale in (
            ("key_norm", self._products(self.warp)[0], Float32(1)),
            ("query_norm", query_squares, self.problem.scale),
        ):
            for i in (0, 1, 6, 7):  # the elements that can lie on the diagonal
                row, column = _pair(i)
                factor = Float32(cute.math.rsqrt(squares[i] + NORM_EPSILON))
                factor = select(self.problem.normalize != 0, factor, 1.0) * scale
                address = self._shared(name) + 4 * (SUBTILE * self.warp + row)
                store_if(row == column, address, [factor])

    def _write_vectors(self) -> None:
        """Each thread takes a token."""
        problem, span, row = self.problem, self.chunk.inputs, thread_index()
        address = problem.token_float(problem.beta, span, row, self.head)
        (beta,) = load_or_zero(row < span.length, address, Float32)
        key_norm, query_norm = (
            load(self._shared(name) + 4 * row, Float32)[0] for name in ("key_norm", "query_norm")
        )
        vectors = {
            "read": key_norm,
            "write": beta * key_norm,
            "query": query_norm,
            "gate": Float32(0),
            "beta": beta,
            "key_norm": key_norm,
            "query_norm": query_norm,
        }
        store(self._shared("write") + 4 * row, [vectors["write"]])
        own = self._record + Int64(ChunkRecord.VECTORS + 4 * row)
        for name, value in vectors.items():
            store(own + ChunkRecord.vector(name), [value])

    def _write_pairs(self, later: Int32) -> None:
        """Write a subtile of the system to shared memory, and one of the scores to the record."""
        write = subtiles.by_row(self._shared("write"), self.warp)

        def scaled(products: cute.Tensor, norm: str) -> list[Float32]:
            norms = subtiles.by_column(self._shared(norm), later)
            values = times(subtiles.elements(products, 0), norms)
            return [value * write[fragment.half(i)] for i, value in enumerate(values)]

        system, scores = map(scaled, self._products(later), ("key_norm", "query_norm"))
        self._system.store(self.warp, later, system)
        scores = causal(scores, later - self.warp)
        address = self._record + Int64(ChunkRecord.SCORES + triangle_offset(self.warp, later))
        subtiles.store_subtile(address, self.problem.arithmetic.narrow(scores))

    def _write_inverse(self, later: Int32, values: list[Float32]) -> None:
        address = self._record + Int64(ChunkRecord.INVERSE + triangle_offset(self.warp, later))
        subtiles.store_subtile(address, self.problem.arithmetic.narrow(values))

    @property
    def _record(self) -> Int64:
        return self.problem.record(self.chunk.number, self.head)

    @property
    def _system(self) -> System:
        return System(self.memory)

    @property
    def _dtype(self) -> Any:
        return self.problem.k.element_type

    def _total(self, subchunk: Int32 | int) -> Int32:
        """Where a whole subchunk's decay of this lane's channels is."""
        return self._shared("totals") + 4 * PANEL_COLUMNS * subchunk + 8 * lane_index()

    def _own_rows(self, name: str) -> Tile:
        return self._tile(name).view(row=SUBTILE * self.warp)

    def _tile(self, name: str) -> Tile:
        return Tile(self._shared(name), CHUNK, self._dtype)

    def _shared(self, name: str) -> Int32:
        return self.memory + self.problem.config.prepare_memory.offsets[name]
