"""The pass that writes each chunk's `ChunkRecord`. A block takes one chunk of one key head.

It multiplies keys with keys and queries once, then serves the group's value heads two at a time.
In its matrices, the row is the earlier token of each pair.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import async_copy, fragment
from fa_linear._toolkit.primitives.memory import load, shared_base, store, store_if
from fa_linear._toolkit.primitives.scalar import (
    LOG2_E,
    divide,
    exp2,
    lane_index,
    select,
    smaller,
    warp_index,
)
from fa_linear._toolkit.primitives.shared_memory import tile_bytes
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.call import NORM_EPSILON
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.config import SOLVE_PITCH
from fa_linear.delta.kernels.inversion import invert_diagonal, row_of_inverse
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    VECTOR_BYTES,
    ChunkRecord,
    triangle_offset,
)
from fa_linear.delta.kernels.predicated import load_or_zero
from fa_linear.delta.kernels.problem import DeltaChunk, DeltaProblem
from fa_linear.delta.kernels.subtiles import subtile_of
from fa_linear.lanes import sum_of_lower_lanes

_THREADS = 32 * SUBCHUNKS
_LOWEST_GATE = -104.0  # its exponential is 0 in fp32, and differences of such gates stay finite


class GateInputs(NamedTuple):
    g: Int64
    beta: Int64
    scale: Float32


def prepare(problem: DeltaProblem, gates: GateInputs, stream: Any) -> None:
    delta_prepare(problem, gates).launch(
        grid=problem.chunks * problem.heads,
        block=_THREADS,
        smem=problem.config.prepare_memory.size,
        min_blocks_per_mp=3 if problem.config.dk <= 128 else 2,
        preferred_smem_carveout=100,  # or the DSL asks a GPU for it while compiling
        stream=stream,
    )


@cute.kernel
def delta_prepare(problem: DeltaProblem, gates: GateInputs) -> None:
    number, head = divide(cute.arch.block_idx()[0], problem.heads)
    block = _PrepareBlock(problem, gates, problem.holding(number).chunk(number), warp_index())
    block.run(head)


@cute.jit
def _repeat(count: Constexpr[int], body: Callable[[Int32], None]) -> None:
    """Unrolled, the loop would load so far ahead that three blocks no longer fit the registers."""
    for i in cutlass.range(count, unroll=1):
        body(i)


@dataclass(frozen=True)
class _PrepareBlock:
    problem: DeltaProblem
    gates: GateInputs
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
            invert_diagonal(self._system(slot), self.warp & 2)
            cute.arch.sync_threads()
            if self.warp < 2:
                self._write_inverse(own, slot, (0, 3))
            else:
                self._write_inverse(own, slot, (1, 2))

    def _multiply(self, head: Int32) -> None:
        """Put this warp's norms, and its keys times all keys and queries, in shared memory."""
        problem, multiply = self.problem, self.problem.arithmetic.multiply
        dk, dtype = problem.config.dk, problem.k.element_type
        k, q = (Tile(shared_base() + i * tile_bytes(CHUNK, dk), CHUNK, dtype) for i in range(2))
        for tile, tensor in ((k, problem.k), (q, problem.q)):
            async_copy.load_rows(tile, tensor, self.chunk.inputs, head, Int32(0), _THREADS)
        async_copy.commit()
        async_copy.wait()

        with_keys, with_queries = (fragment.accumulator(CHUNK, 0.0) for _ in range(2))
        with_self = fragment.accumulator(2 * SUBTILE, 0.0)

        def add(term: Int32) -> None:
            own = [subtiles.left(subtile_of(tile, self.warp, term)) for tile in (k, q)]
            for i, words in enumerate(own):
                multiply(with_self, i, words, [words[j] for j in (0, 2, 1, 3)])
            for later in range(SUBCHUNKS):
                for result, tile in ((with_keys, k), (with_queries, q)):
                    other = subtiles.right_transposed(subtile_of(tile, later, term))
                    multiply(result, later, own[0], other)

        _repeat(dk // SUBTILE, add)
        self._store_norms("key_norm", subtiles.elements(with_self, 0), Float32(1))
        self._store_norms("query_norm", subtiles.elements(with_self, 1), self.gates.scale)
        for name, products in (("with_keys", with_keys), ("with_queries", with_queries)):
            for later in range(SUBCHUNKS):
                values = subtiles.elements(products, later)
                for i, address in enumerate(self._products(name, self.warp, Int32(later))):
                    store_if(self.warp <= later, address, values[4 * i : 4 * i + 4])

    def _products(self, name: str, earlier: Int32, later: Int32) -> list[Int32]:
        """Where this thread's elements of a subtile of floats are, four at a time."""
        own = self._shared(name) + 2 * triangle_offset(earlier, later) + 16 * lane_index()
        return [own, own + SUBTILE_BYTES]

    def _store_norms(self, name: str, products: list[Float32], scale: Float32) -> None:
        lane = lane_index()
        on_diagonal = (lane & 3) == (lane >> 3)
        for half in range(2):
            total = select((lane & 4) == 0, products[6 * half], products[6 * half + 1])
            factor = Float32(cute.math.rsqrt(total + NORM_EPSILON))
            factor = select(self.problem.normalize != 0, factor, 1.0) * scale
            row = SUBTILE * self.warp + fragment.own_row(half)
            store_if(on_diagonal, self._shared(name) + 4 * row, [factor])

    def _write_vectors(self, head: Int32, slot: Int32) -> None:
        """Each lane takes two tokens."""
        own = 8 * lane_index()
        g, beta = (self._read_pair(base, head) for base in (self.gates.g, self.gates.beta))
        steps = [select(x < _LOWEST_GATE, Float32(_LOWEST_GATE), x) * LOG2_E for x in g]
        first = sum_of_lower_lanes(steps[0] + steps[1]) + steps[0]
        gate = [first, first + steps[1]]
        total = Float32(cute.arch.shuffle_sync(gate[1], 31))
        store(self._shared("gate", slot) + own, gate)
        store(self._shared("beta", slot) + own, beta)

        key_norm = load(self._shared("key_norm") + own, Float32, 2)
        query_norm = load(self._shared("query_norm") + own, Float32, 2)
        since_start, until_end = [exp2(x) for x in gate], [exp2(total - x) for x in gate]
        vectors = {
            "read": subtiles.times(since_start, key_norm),
            "write": subtiles.times(until_end, subtiles.times(beta, key_norm)),
            "query": subtiles.times(since_start, query_norm),
            "gate": gate,
            "beta": beta,
            "key_norm": key_norm,
            "query_norm": query_norm,
        }
        address = self.problem.record(self.chunk.number, head) + Int64(ChunkRecord.VECTORS + own)
        for name, values in vectors.items():
            store(address + ChunkRecord.vector(name), values)

    def _read_pair(self, base: Int64, head: Int32) -> list[Float32]:
        span, rows = self.chunk.inputs, [2 * lane_index() + i for i in range(2)]
        places = [
            (row < span.length, self.problem.token_float(base, span, row, head)) for row in rows
        ]
        return [load_or_zero(*place, Float32)[0] for place in places]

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
        row_gate = subtiles.by_row(self._shared("gate", slot), earlier)
        row_factor = subtiles.times(
            subtiles.by_row(self._shared("beta", slot), earlier),
            subtiles.by_row(self._shared("key_norm"), earlier),
        )
        gate = subtiles.by_column(self._shared("gate", slot), later)
        decay = [exp2(gate[i] - row_gate[fragment.half(i)]) for i in range(8)]
        decay = [value * row_factor[fragment.half(i)] for i, value in enumerate(decay)]

        def decayed(name: str, norm: str) -> list[Float32]:
            factors = subtiles.times(decay, subtiles.by_column(self._shared(norm), later))
            places = self._products(name, earlier, later)
            return subtiles.times([x for at in places for x in load(at, Float32, 4)], factors)

        row = SUBTILE * earlier + fragment.own_row(0)
        column = SUBTILE * later + fragment.own_column()
        # The substitution reads only what lies above the diagonal, so the system needs no mask.
        system = decayed("with_keys", "key_norm")
        corner = self._system(slot) + row * SOLVE_PITCH + 4 * column
        for i in range(0, 8, 2):
            offset = 8 * fragment.half(i) * SOLVE_PITCH + 4 * fragment.column(i)
            store(corner + offset, system[i : i + 2])

        scores = [
            select(row - column <= fragment.column(i) - 8 * fragment.half(i), score, 0.0)
            for i, score in enumerate(decayed("with_queries", "query_norm"))
        ]
        address = self.problem.record(self.chunk.number, head) + ChunkRecord.SCORES
        address += Int64(triangle_offset(earlier, later))
        subtiles.store_subtile(address, self.problem.arithmetic.narrow(scores))

    def _write_inverse(self, head: Int32, slot: Int32, rows: tuple[int, int]) -> None:
        address = self.problem.record(self.chunk.number, head) + ChunkRecord.INVERSE
        for earlier in rows:
            for later, values in row_of_inverse(self._system(slot), earlier):
                words = self.problem.arithmetic.narrow(values)
                subtiles.store_subtile(address + triangle_offset(earlier, later), words)

    def _system(self, slot: Int32 | int) -> Int32:
        return self._shared("operands") + slot * (CHUNK * SOLVE_PITCH)

    def _shared(self, name: str, slot: Int32 | int = 0) -> Int32:
        offset = self.problem.config.prepare_memory.offsets[name]
        return shared_base() + offset + slot * VECTOR_BYTES
