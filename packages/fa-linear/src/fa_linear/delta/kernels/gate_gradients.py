"""From the partial sums that the gradient pass leaves in shared memory to dg and dbeta.

A token's decay acts on every term that goes from before it to it or beyond. So dg adds up only
terms that carry a decay, and nothing large has to cancel where the gates are strong.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Float32, Int32, cute

from fa_linear._toolkit.primitives.memory import load
from fa_linear._toolkit.primitives.scalar import exp2, lane_index
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.config import GRADIENT_WARPS
from fa_linear.delta.kernels.layouts import SUBCHUNKS, VECTOR_BYTES, ChunkRecord
from fa_linear.lanes import sum_of_higher_lanes, sum_of_lower_lanes


class GateGradients(NamedTuple):
    """Of this lane's two tokens."""

    dg: list[Float32]
    dbeta: list[Float32]


def gate_gradients(shared: Callable[[str], Int32]) -> GateGradients:
    """One warp calls this. Of the sums by token, only `arriving` includes a beta.

    - `arriving`: from the state before the chunk and from earlier tokens
    - `leaving`: to later tokens
    - `written`: to the state after the chunk
    - `diagonal`: to the token's own output
    - `carried`: from the state before the chunk to the state after it, undecayed
    """
    own = 8 * lane_index()

    def total(name: str, parts: int) -> list[Float32]:
        pairs = [load(shared(name) + own + i * VECTOR_BYTES, Float32, 2) for i in range(parts)]
        return [sum(values[1:], values[0]) for values in zip(*pairs, strict=True)]

    arriving, written, diagonal = (total(name, 2) for name in ("arriving", "written", "diagonal"))
    leaving = total("leaving", SUBCHUNKS)
    beta, gate = (
        load(shared("vectors") + ChunkRecord.vector(name) + own, Float32, 2)
        for name in ("beta", "gate")
    )
    carried = sum(load(shared("carried") + 4 * i, Float32)[0] for i in range(GRADIENT_WARPS))
    carried *= exp2(Float32(cute.arch.shuffle_sync(gate[1], 31)))

    net = [arriving[i] - beta[i] * leaving[i] for i in range(2)]
    from_second = sum_of_higher_lanes(net[0] + net[1]) + net[1]
    kept = subtiles.times(beta, written)
    before_first = sum_of_lower_lanes(kept[0] + kept[1]) + carried
    return GateGradients(
        [from_second + net[0] + before_first, from_second + (before_first + kept[0])],
        [leaving[i] + written[i] + diagonal[i] for i in range(2)],
    )
