"""The forward, one token at a time, for the rare segment whose state ends up not finite.

A chunk's triangular products multiply later tokens by 0, so a NaN would also reach the outputs of
earlier ones. Every such NaN ends in the state. The warp then redoes its segment.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store
from fa_linear._toolkit.primitives.scalar import exp2, lane_index, select
from fa_linear.delta.kernels.chunk_mma import value_column
from fa_linear.delta.kernels.layouts import ChunkRecord
from fa_linear.delta.kernels.problem import DeltaChunk, DeltaProblem, row_address
from fa_linear.lanes import ALONG_ROW, sum_across


def finite_rows(state: cute.Tensor) -> list[Boolean]:
    """For each of this thread's two rows of the fragment."""
    zeros = [Float32(0), Float32(0)]
    for i in range(cute.size(state)):
        zeros[fragment.half(i)] = cute.math.fma(state[i], Float32(0), zeros[fragment.half(i)])
    return [sum_across(zero, ALONG_ROW) == 0.0 for zero in zeros]


@dataclass(frozen=True)
class TokenByToken:
    problem: DeltaProblem
    out: cute.Tensor
    head: Int32
    key_head: Int32
    column: Int32  # this warp's first
    state: cute.Tensor

    @cute.jit
    def redo(self, chunk: DeltaChunk) -> None:
        """Once all of the state is NaN, the outputs that the chunks gave are right."""
        first, second = finite_rows(self.state)
        if cute.arch.vote_any_sync(first | second):
            vectors = self.problem.record(chunk.number, self.head) + ChunkRecord.VECTORS
            gate = Float32(0)
            for row in cutlass.range(chunk.inputs.length, unroll=1):
                gate = self._token(chunk, row, vectors + Int64(4 * row), gate)

    def _token(self, chunk: DeltaChunk, row: Int32, vectors: Int64, last_gate: Float32) -> Float32:
        problem, state, dtype = self.problem, self.state, self.out.element_type
        gate, beta, key_norm, query_norm = (
            load(vectors + ChunkRecord.vector(name), Float32)[0]
            for name in ("gate", "beta", "key_norm", "query_norm")
        )
        q, k = (row_address(t, chunk.inputs, row, self.key_head) for t in (problem.q, problem.k))
        v, out = (row_address(t, chunk.inputs, row, self.head) for t in (problem.v, self.out))
        columns = [
            Int64(2 * (self.column + value_column(problem.config, half))) for half in range(2)
        ]

        self._decay(exp2(gate - last_gate))
        v_new = [
            (Float32(load(v + column, dtype)[0]) - key_norm * k_state) * beta * key_norm
            for column, k_state in zip(columns, self._project(k), strict=True)
        ]
        for i in range(cute.size(state)):
            state[i] += v_new[fragment.half(i)] * self._element(k, i)
        half = lane_index() & 1  # each value is stored by two lanes of its quad
        results = self._project(q)
        result = select(half == 0, *results) * query_norm
        store(out + select(half == 0, *columns), [result.to(dtype)])
        return gate

    @cute.jit
    def _decay(self, factor: Float32) -> None:
        """Behind a branch, ptxas scales in place. Otherwise a wide state is copied, and spills."""
        if factor != 1.0:
            fragment.scale_rows(self.state, [factor, factor])

    def _project(self, token: Int64) -> list[Float32]:
        sums = [Float32(0), Float32(0)]
        for i in range(cute.size(self.state)):
            sums[fragment.half(i)] += self.state[i] * self._element(token, i)
        return [sum_across(total, ALONG_ROW) for total in sums]

    def _element(self, token: Int64, i: int) -> Float32:
        """The entry of a key or a query that meets element `i` of the state."""
        pair = token + Int64(2 * fragment.own_column()) + 2 * fragment.column(i & ~1)
        return Float32(load(pair, self.out.element_type, 2)[i & 1])
