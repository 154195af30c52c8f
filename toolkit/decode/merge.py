"""A block merges the splits of one token, a head at a time. A token of no request becomes 0.

Nothing hides this kernel's latency, so it has all of a head's splits in flight at once. A warp
takes 32 columns, and each quarter of it every fourth split. Of a prefill's few splits, a quarter
takes all, for a head of its own.
"""

import functools
import operator
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from ..attention.softmax import LOWEST_ROW_MAX, natural_lse, normaliser
from ..primitives.memory import address_of, load, registers, store
from ..primitives.scalar import (
    across_lanes,
    ceil_div,
    clamp,
    divide,
    exp2,
    lane_index,
    select,
    smaller,
    thread_index,
)
from ..primitives.sizes import round_up
from .call import DecodeOutputs, Requests
from .split_kv import PREFILL_MAX_SPLITS

_QUARTERS = 4
_ACROSS_QUARTERS = (8, 16)  # distances between lanes
_LOADS_AT_ONCE = 10
_ENOUGH_THREADS = 1 << 18  # heads get blocks of their own until they fill a large GPU


@cute.jit
def launch_if(
    wanted: Boolean,
    requests: Requests,
    outputs: DecodeOutputs,
    overlaps_launches: Constexpr[bool],
    stream: Any,
) -> None:
    if wanted:
        _launch(requests, outputs, overlaps_launches, stream)


def _launch(
    requests: Requests, outputs: DecodeOutputs, overlaps_launches: bool, stream: Any
) -> None:
    batch, tokens, heads, dim = outputs.out.shape
    threads = round_up(dim, 32)
    blocks_of_token = clamp(ceil_div(Int32(_ENOUGH_THREADS // threads), batch * tokens), 1, heads)
    _merge_kernel(requests, outputs, overlaps_launches).launch(
        grid=(batch * tokens, blocks_of_token, 1),
        block=threads,
        use_pdl=overlaps_launches,
        stream=stream,
    )


@cute.kernel
def _merge_kernel(
    requests: Requests, outputs: DecodeOutputs, overlaps_launches: Constexpr[bool]
) -> None:
    # The table is complete: `attend` waited for it before it let this kernel start.
    token, first_head, _ = cute.arch.block_idx()
    request = requests.read(requests.holding_token(token))
    index = token - request.first_token
    splits = select(outputs.is_in_round(request), request.splits, 1)  # 1 leaves nothing to do
    splits = select(Uint32(index) < Uint32(request.tokens), splits, 0)
    if cutlass.const_expr(overlaps_launches):
        if (splits != 1) | ((token | first_head) == 0):  # or it could end before `attend` does
            cute.arch.griddepcontrol_wait()
    heads, stride = outputs.out.shape[2], cute.arch.grid_dim()[1]
    if splits > PREFILL_MAX_SPLITS:
        for head in cutlass.range(first_head, heads, stride, unroll=1):
            _merge(outputs, outputs.partial(request, index, head, 0), splits, token, head)
    elif splits != 1:
        own = first_head + stride * (lane_index() >> 3)
        for head in cutlass.range(own, heads, _QUARTERS * stride, unroll=1):
            _merge_few(outputs, outputs.partial(request, index, head, 0), splits, token, head)


@cute.jit
def _merge(outputs: DecodeOutputs, rows: Int64, splits: Int32, token: Int32, head: Int32) -> None:
    sums = registers(5, Float32, 0.0)  # four columns, and the row's sum
    running_max = Float32(LOWEST_ROW_MAX)
    for first in cutlass.range(0, splits, _QUARTERS * _LOADS_AT_ONCE, unroll=1):
        own = [first + (lane_index() >> 3) + _QUARTERS * i for i in range(_LOADS_AT_ONCE)]
        running_max = _add(outputs, rows, own, splits, sums, running_max, _ACROSS_QUARTERS)
    for i in cutlass.range_constexpr(5):
        sums[i] = across_lanes(sums[i], operator.add, _ACROSS_QUARTERS)
    if lane_index() < 8:
        _store(outputs, token, head, sums, running_max)


@cute.jit
def _merge_few(
    outputs: DecodeOutputs, rows: Int64, splits: Int32, token: Int32, head: Int32
) -> None:
    sums, row_max = registers(5, Float32, 0.0), Float32(LOWEST_ROW_MAX)
    if splits > 0:
        own = [Int32(split) for split in range(PREFILL_MAX_SPLITS)]
        row_max = _add(outputs, rows, own, splits, sums, row_max, ())
    _store(outputs, token, head, sums, row_max)


def _add(
    outputs: DecodeOutputs,
    rows: Int64,
    own_splits: list[Int32],
    splits: Int32,
    sums: cute.Tensor,
    running_max: Float32,
    distances: tuple[int, ...],
) -> Float32:
    """`distances` lead to the lanes that have the head's other splits."""
    column = Int64(4 * smaller(_own_column(), outputs.out.shape[3] - 4))
    row_maxes, row_sums, values = [], [], []
    for split in own_splits:
        row = rows + Int64(outputs.layout.offset(smaller(split, splits - 1)))
        row_max, row_sum = load(row + outputs.layout.sums, Float32, 2)
        row_maxes.append(select(split < splits, row_max, -Float32.inf))
        row_sums.append(row_sum)
        values.append([*load(row + column, Float32, 4), 1.0])
    own_max = functools.reduce(cute.arch.fmax, row_maxes, running_max)
    new_max = across_lanes(own_max, cute.arch.fmax, distances)
    correction = exp2(running_max - new_max)
    weights = [
        row_sum * exp2(row_max - new_max)
        for row_max, row_sum in zip(row_maxes, row_sums, strict=True)
    ]
    for i in range(5):
        terms = (weight * own[i] for weight, own in zip(weights, values, strict=True))
        sums[i] = sum(terms, sums[i] * correction)
    return new_max


@cute.jit
def _store(
    outputs: DecodeOutputs, token: Int32, head: Int32, sums: cute.Tensor, running_max: Float32
) -> None:
    out, row_sum = outputs.out, sums[4]
    batch, row = divide(token, out.shape[1])
    factor = normaliser(row_sum)
    values = [(sums[i] * factor).to(out.element_type) for i in range(4)]
    if _own_column() < out.shape[3]:
        store(address_of(out, batch, row, head) + Int64(2 * _own_column()), values)
    if _own_column() == 0:
        lse = natural_lse(running_max, row_sum)
        store(address_of(outputs.lse, batch, head, row), [lse])


def _own_column() -> Int32:
    return (thread_index() & ~31) + 4 * (lane_index() & 7)
