"""Where a tile has one fragment of rows, as in decoding, the warps split every step's keys.

At the end the first warp takes over what the others have summed.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from ..attention.softmax import OnlineSoftmax
from ..primitives import fragment
from ..primitives.memory import load, shared_base, store
from ..primitives.scalar import exp2, lane_index, warp_index

_QUARTET_BYTES = 32 * 16  # four floats of each lane


def keys_of_warp(tile_keys: int) -> int:
    """At least a product's 16, though that leaves warps idle."""
    return max(tile_keys // 4, 16)


@cute.jit
def gather(softmax: OnlineSoftmax, output: cute.Tensor, warps: Constexpr[int]) -> None:
    """The whole block calls this. It overwrites the buffers of K and V."""
    cute.arch.sync_threads()
    warp = warp_index()
    if (warp > 0) & (warp < warps):
        _store_state(softmax, output, _buffer(output, warp))
    cute.arch.sync_threads()
    if warp == 0:
        for other in cutlass.range(1, warps, unroll=1):
            _merge_state(softmax, output, _buffer(output, other))


def _buffer(output: cute.Tensor, warp: Int32) -> Int32:
    size = (1 + cute.size(output) // 4) * _QUARTET_BYTES
    return shared_base() + (warp - 1) * size + 16 * lane_index()


def _store_state(softmax: OnlineSoftmax, output: cute.Tensor, buffer: Int32) -> None:
    parts = (softmax.row_max, softmax.row_sum, output)
    values = [part[i] for part in parts for i in range(cute.size(part))]
    for quartet in range(len(values) // 4):
        store(buffer + quartet * _QUARTET_BYTES, values[4 * quartet :][:4])


def _merge_state(softmax: OnlineSoftmax, output: cute.Tensor, buffer: Int32) -> None:
    quartets = range(1 + cute.size(output) // 4)
    values = [
        x for quartet in quartets for x in load(buffer + quartet * _QUARTET_BYTES, Float32, 4)
    ]
    row_maxes, row_sums, sums = values[:2], values[2:4], values[4:]
    for half in range(2):
        new_max = cute.arch.fmax(softmax.row_max[half], row_maxes[half])
        own, other = exp2(softmax.row_max[half] - new_max), exp2(row_maxes[half] - new_max)
        softmax.row_max[half] = new_max
        softmax.row_sum[half] = own * softmax.row_sum[half] + other * row_sums[half]
        for i in fragment.row_elements(output, half):
            output[i] = own * output[i] + other * sums[i]
