"""The pass that writes each chunk's `ChunkRecord`. A block takes one chunk of one key head.

It multiplies keys with keys and queries once, then serves the group's value heads two at a time.
In its matrices, the row is the earlier token of each pair.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import async_copy, fragment
from fa_linear._toolkit.primitives.memory import address_of, shared_base, store
from fa_linear._toolkit.primitives.scalar import (
    divide,
    lane_index,
    select,
    smaller,
    thread_index,
    warp_index,
)
from fa_linear._toolkit.primitives.shared_memory import tile_bytes
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.factors import ChunkFactors, KeyProducts, causal, read_pair
from fa_linear.delta.kernels.inversion import System
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SUBCHUNKS,
    SUBTILE,
    VECTOR_BYTES,
    ChunkRecord,
    SystemLayout,
    triangle_offset,
)
from fa_linear.delta.kernels.problem import DeltaChunk, GatedProblem
from fa_linear.delta.kernels.subtiles import subtile_of
from fa_linear.streaming.vectors import prefetch

_THREADS = 32 * SUBCHUNKS
_PREFETCH_AHEAD = 256  # blocks: about half a wave


def prepare(problem: GatedProblem, stream: Any) -> None:
    config = problem.config
    delta_prepare(problem).launch(
        grid=problem.chunks * problem.heads,
        block=_THREADS,
        smem=config.prepare_memory.size,
        min_blocks_per_mp=4 if config.tuning.warpgroups else 3 if config.dk <= 128 else 2,
        preferred_smem_carveout=100,  # or the DSL asks a GPU for it while compiling
        stream=stream,
    )


@cute.kernel
def delta_prepare(problem: GatedProblem) -> None:
    number, head = divide(cute.arch.block_idx()[0], problem.heads)
    _PrepareBlock(problem, problem.holding(number).chunk(number), warp_index()).run(head)


@cute.jit
def _repeat(count: Constexpr[int], body: Callable[[Int32], None]) -> None:
    """Unrolled, the loop would load so far ahead that the blocks no longer fit the registers."""
    for i in cutlass.range(count, unroll=1):
        body(i)


@dataclass(frozen=True)
class _PrepareBlock:
    problem: GatedProblem
    chunk: DeltaChunk
    warp: Int32

    @cute.jit
    def run(self, head: Int32) -> None:
        self._multiply(head)
        cute.arch.sync_threads()
        group, slot = self.problem.group, self.warp & 1
        last = head * group + group - 1
        for first in cutlass.range(head * group, last + 1, 2, unroll=1):
            own = smaller(first + slot, last)  # an odd group does its last head twice
            if self.warp < 2:
                self._write_vectors(own, slot)
            cute.arch.sync_threads()
            self._apply_decay(own, slot)
            cute.arch.sync_threads()
            self._system(slot).invert_diagonal((self.warp & 2) + (lane_index() >> 4))
            cute.arch.sync_threads()
            upper = self.warp >> 1
            for i in cutlass.range(2, unroll=1):
                self._write_inverse(own, slot, select(i == 0, upper, SUBCHUNKS - 1 - upper))

    def _multiply(self, head: Int32) -> None:
        """Put this warp's norms, and its keys times all keys and queries, in shared memory."""
        problem, multiply = self.problem, self.problem.arithmetic.multiply
        dk, dtype = problem.config.dk, problem.k.element_type
        k, q = (Tile(shared_base() + i * tile_bytes(CHUNK, dk), CHUNK, dtype) for i in range(2))
        for tile, tensor in ((k, problem.k), (q, problem.q)):
            async_copy.load_rows(tile, tensor, self.chunk.inputs, head, Int32(0), _THREADS)
        async_copy.commit()
        self._prefetch_gates(head)
        async_copy.wait()
        self._prefetch_later_block()

        with_keys, with_queries = (fragment.accumulator(CHUNK, 0.0) for _ in range(2))
        with_self = fragment.accumulator(2 * SUBTILE, 0.0)

        def add(term: Int32) -> None:
            own = [subtiles.left(subtile_of(tile, self.warp, term)) for tile in (k, q)]
            for i, words in enumerate(own):
                multiply(with_self, i, words, subtiles.as_right(words))
            for later in range(SUBCHUNKS):
                for result, tile in ((with_keys, k), (with_queries, q)):
                    other = subtiles.right_transposed(subtile_of(tile, later, term))
                    multiply(result, later, own[0], other)

        _repeat(dk // SUBTILE, add)
        squares = (subtiles.elements(with_self, i) for i in range(2))
        self._factors(0).store_norms(problem, self.warp, *squares)
        for i, products in enumerate((with_keys, with_queries)):
            KeyProducts(self._shared("products")).store_row(self.warp, products, i)

    def _prefetch_later_block(self) -> None:
        """The blocks of a wave would otherwise all wait for memory, and then all leave it idle."""
        problem, (is_q, row) = self.problem, divide(thread_index(), CHUNK)
        block, last = cute.arch.block_idx()[0] + _PREFETCH_AHEAD, cute.arch.grid_dim()[0] - 1
        number, head = divide(smaller(block, last), problem.heads)
        span = problem.holding(number).chunk(number).inputs
        q, k = (address_of(x, span.batch, span.start + row, head) for x in (problem.q, problem.k))
        for line in range(0, 2 * problem.config.dk, 128):
            prefetch((block <= last) & (row < span.length), select(is_q != 0, q, k) + line)

    def _prefetch_gates(self, head: Int32) -> None:
        problem, (is_beta, row) = self.problem, divide(thread_index(), CHUNK)
        base, span = select(is_beta != 0, problem.beta, problem.g), self.chunk.inputs
        prefetch(row < span.length, problem.token_float(base, span, row, head * problem.group))

    def _write_vectors(self, head: Int32, slot: Int32) -> None:
        problem, factors = self.problem, self._factors(slot)
        gates = (read_pair(problem, x, self.chunk.inputs, head) for x in (problem.g, problem.beta))
        factors.store_gates(*gates)
        own = ChunkRecord.VECTORS + 8 * lane_index()
        address = problem.record(self.chunk.number, head) + Int64(own)
        for name, values in factors.vectors().items():
            store(address + ChunkRecord.vector(name), values)

    @cute.jit
    def _apply_decay(self, head: Int32, slot: Int32) -> None:
        """Two warps share a head's ten subtiles: the outer two rows of them, and the inner two."""
        upper = self.warp >> 1
        for i in cutlass.range(SUBCHUNKS + 1, unroll=1):
            in_upper = i + upper < SUBCHUNKS
            earlier = select(in_upper, upper, SUBCHUNKS - 1 - upper)
            self._decay_subtile(head, slot, earlier, select(in_upper, upper + i, i - 1))

    def _decay_subtile(self, head: Int32, slot: Int32, earlier: Int32, later: Int32) -> None:
        """Write a subtile of the system to shared memory, and one of the scores to the record."""
        products = KeyProducts(self._shared("products")).load(earlier, later)
        system, scores = self._factors(slot).system_and_scores(earlier, later, *products)
        self._system(slot).store(earlier, later, system)
        address = self.problem.record(self.chunk.number, head) + ChunkRecord.SCORES
        address += Int64(triangle_offset(earlier, later))
        subtiles.store_subtile(
            address, self.problem.arithmetic.narrow(causal(scores, later - earlier))
        )

    def _write_inverse(self, head: Int32, slot: Int32, earlier: Int32) -> None:
        address = self.problem.record(self.chunk.number, head) + ChunkRecord.INVERSE

        def write(later: Int32, values: list[Float32]) -> None:
            words = self.problem.arithmetic.narrow(values)
            subtiles.store_subtile(address + Int64(triangle_offset(earlier, later)), words)

        self._system(slot).invert_row(earlier, write)

    def _factors(self, slot: Int32 | int) -> ChunkFactors:
        gate, beta = (self._shared(name, slot) for name in ("gate", "beta"))
        return ChunkFactors(gate, beta, self._shared("key_norm"), self._shared("query_norm"))

    def _system(self, slot: Int32 | int) -> System:
        return System(self._shared("operands") + slot * SystemLayout.BYTES)

    def _shared(self, name: str, slot: Int32 | int = 0) -> Int32:
        offset = self.problem.config.prepare_memory.offsets[name]
        return shared_base() + offset + slot * VECTOR_BYTES
