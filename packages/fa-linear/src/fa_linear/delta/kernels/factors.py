"""A chunk's gates and norms in shared memory, and what follows from them for its record."""

from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store, store_if
from fa_linear._toolkit.primitives.scalar import LOG2_E, exp2, lane_index, select
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear.delta.call import NORM_EPSILON
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.layouts import SUBCHUNKS, SUBTILE, SUBTILE_BYTES, triangle_offset
from fa_linear.delta.kernels.predicated import load_or_zero
from fa_linear.delta.kernels.problem import GatedProblem
from fa_linear.delta.kernels.subtiles import times
from fa_linear.lanes import sum_of_lower_lanes

_LOWEST_GATE = -104.0  # its exponential is 0 in fp32, and differences of such gates stay finite

Floats = list[Float32]


def read_pair(problem: GatedProblem, base: Int64, span: Span, head: Int32) -> Floats:
    """g or beta of this lane's two tokens."""
    rows = [2 * lane_index() + i for i in range(2)]
    places = [(row < span.length, problem.token_float(base, span, row, head)) for row in rows]
    return [load_or_zero(*place, Float32)[0] for place in places]


def store_norms(
    problem: GatedProblem, vector: Int32, subchunk: Int32, squares: Floats, scale: Float32
) -> None:
    norms = (Float32(cute.math.rsqrt(total + NORM_EPSILON)) for total in diagonal_of(squares))
    factors = [select(problem.normalize != 0, norm, 1.0) * scale for norm in norms]
    store_diagonal(vector, subchunk, factors)


def diagonal_of(subtile: Floats) -> Floats:
    """For each of its two rows, this thread's element that may lie on the diagonal."""
    return [select((lane_index() & 4) == 0, subtile[i], subtile[i + 1]) for i in (0, 6)]


def store_diagonal(vector: Int32, subchunk: Int32, diagonal: Floats) -> None:
    for half, value in enumerate(diagonal):
        row = SUBTILE * subchunk + fragment.own_row(half)
        store_if((lane_index() & 3) == (lane_index() >> 3), vector + 4 * row, [value])


@dataclass(frozen=True)
class ChunkFactors:
    """The addresses of vectors that have a float for each token."""

    gate: Int32  # the running sum of g, in powers of 2
    beta: Int32
    key_norm: Int32
    query_norm: Int32  # with the scale

    def store_norms(self, problem: GatedProblem, subchunk: Int32, *squares: Floats) -> None:
        """Given the subtiles of a subchunk's keys, and of its queries, times themselves."""
        store_norms(problem, self.key_norm, subchunk, squares[0], Float32(1))
        store_norms(problem, self.query_norm, subchunk, squares[1], problem.scale)

    def store_gates(self, g: Floats, beta: Floats) -> None:
        """One warp calls this, and each lane has two tokens."""
        steps = [select(x < _LOWEST_GATE, Float32(_LOWEST_GATE), x) * LOG2_E for x in g]
        first = sum_of_lower_lanes(steps[0] + steps[1]) + steps[0]
        store(self.gate + 8 * lane_index(), [first, first + steps[1]])
        store(self.beta + 8 * lane_index(), beta)

    def vectors(self) -> dict[str, Floats]:
        """Those of the record, for this lane's two tokens."""
        gate, beta, key_norm, query_norm = (
            load(vector + 8 * lane_index(), Float32, 2)
            for vector in (self.gate, self.beta, self.key_norm, self.query_norm)
        )
        total = Float32(cute.arch.shuffle_sync(gate[1], 31))
        since_start, until_end = [exp2(x) for x in gate], [exp2(total - x) for x in gate]
        return {
            "read": times(since_start, key_norm),
            "write": times(until_end, times(beta, key_norm)),
            "query": times(since_start, query_norm),
            "gate": gate,
            "beta": beta,
            "key_norm": key_norm,
            "query_norm": query_norm,
        }

    def system_and_scores(
        self, earlier: Int32, later: Int32 | int, with_keys: Floats, with_queries: Floats
    ) -> tuple[Floats, Floats]:
        """A subtile of each, from the earlier keys' products with the later keys and queries."""
        row_gate, beta, key_norm = (
            subtiles.by_row(vector, earlier) for vector in (self.gate, self.beta, self.key_norm)
        )
        gate, row_factor = subtiles.by_column(self.gate, later), times(beta, key_norm)
        decay = [exp2(gate[i] - row_gate[fragment.half(i)]) for i in range(8)]
        decay = [value * row_factor[fragment.half(i)] for i, value in enumerate(decay)]
        system, scores = (
            times(products, times(decay, subtiles.by_column(norm, later)))
            for products, norm in ((with_keys, self.key_norm), (with_queries, self.query_norm))
        )
        return system, scores


def causal(scores: Floats, subchunks_apart: Int32 | int) -> Floats:
    """The system needs no such mask: the substitution reads only what lies above the diagonal."""
    gap = fragment.own_row(0) - fragment.own_column() - SUBTILE * subchunks_apart
    return [
        select(gap <= fragment.column(i) - 8 * fragment.half(i), score, 0.0)
        for i, score in enumerate(scores)
    ]


@dataclass(frozen=True)
class KeyProducts:
    """Two triangles of floats in shared memory: earlier keys times later keys, and queries."""

    address: Int32

    def store_row(self, earlier: Int32, products: cute.Tensor, of_queries: Int32 | int) -> None:
        for later in range(SUBCHUNKS):
            values = subtiles.elements(products, later)
            for i, address in enumerate(self._quartets(earlier, later)[:2]):
                address += 2 * SUBTILE_BYTES * of_queries
                store_if(earlier <= later, address, values[4 * i : 4 * i + 4])

    def load(self, earlier: Int32, later: Int32) -> tuple[Floats, Floats]:
        values = [x for at in self._quartets(earlier, later) for x in load(at, Float32, 4)]
        return values[:8], values[8:]

    def _quartets(self, earlier: Int32, later: Int32 | int) -> list[Int32]:
        own = self.address + 4 * triangle_offset(earlier, later) + 16 * lane_index()
        return [own + i * SUBTILE_BYTES for i in range(4)]
