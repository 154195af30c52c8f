"""A block merges the splits of one token, a head at a time. A token of no request becomes 0.

Nothing hides this kernel's latency, so it has all of a head's splits in flight at once. A warp
takes 32 columns, and each quarter of it every fourth split.
"""

import functools
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

from ..attention.softmax import LOWEST_SHIFT
from ..primitives.memory import address_of, load, registers, store
from ..primitives.scalar import (
    LOG2_E,
    ceil_div,
    clamp,
    divide,
    exp2,
    lane_index,
    log2,
    select,
    smaller,
    thread_index,
)
from .call import Requests, Results

_QUARTERS = 4
_LOADS_AT_ONCE = 10
_ENOUGH_BLOCKS = 4096  # heads get blocks of their own up to this many


def launch(requests: Requests, results: Results, overlaps_launches: bool, stream: Any) -> None:
    batch, tokens, heads, dim = results.out.shape
    _merge_kernel(requests, results, overlaps_launches).launch(
        grid=(batch * tokens, clamp(ceil_div(Int32(_ENOUGH_BLOCKS), batch * tokens), 1, heads), 1),
        block=32 * -(-dim // 32),
        use_pdl=overlaps_launches,
        stream=stream,
    )


@cute.kernel
def _merge_kernel(requests: Requests, results: Results, overlaps_launches: Constexpr[bool]) -> None:
    # The table is complete: `attend` waited for it before it let this kernel start.
    token, first_head, _ = cute.arch.block_idx()
    request = requests.read(requests.holding_token(token))
    index = token - request.first_token
    splits = select(results.is_in_round(request), request.splits, 1)  # 1 leaves nothing to do
    splits = select(Uint32(index) < Uint32(request.tokens), splits, 0)
    if cutlass.const_expr(overlaps_launches):
        if (splits != 1) | (token == 0):  # this kernel must not end before `attend` does
            cute.arch.griddepcontrol_wait()
    if splits != 1:
        heads, stride = results.out.shape[2], cute.arch.grid_dim()[1]
        for head in cutlass.range(first_head, heads, stride, unroll=1):
            _merge(results, results.partial(request, index, head, 0), splits, token, head)


@cute.jit
def _merge(results: Results, rows: Int64, splits: Int32, token: Int32, head: Int32) -> None:
    sums = registers(5, Float32, 0.0)  # four columns, and the weights
    top = Float32(LOWEST_SHIFT)
    for first in cutlass.range(0, splits, _QUARTERS * _LOADS_AT_ONCE, unroll=1):
        top = _add(results, rows, first + (lane_index() >> 3), splits, sums, top)
    for i in cutlass.range_constexpr(5):
        sums[i] = _across_quarters(sums[i], lambda a, b: a + b)
    if (lane_index() < 8) & (_own_column() < results.out.shape[3]):
        _store(results, token, head, sums, top)


def _add(
    results: Results, rows: Int64, first: Int32, splits: Int32, sums: cute.Tensor, top: Float32
) -> Float32:
    column = Int64(4 * smaller(_own_column(), results.out.shape[3] - 4))
    shifts, totals, values = [], [], []
    for ahead in range(0, _QUARTERS * _LOADS_AT_ONCE, _QUARTERS):
        row = rows + Int64(results.layout.offset(smaller(first + ahead, splits - 1)))
        shift, total = load(row + results.layout.sums, Float32, 2)
        shifts.append(select(first + ahead < splits, shift, -Float32.inf))
        totals.append(total)
        values.append([*load(row + column, Float32, 4), 1.0])
    raised = _across_quarters(functools.reduce(cute.arch.fmax, shifts, top), cute.arch.fmax)
    decay = exp2(top - raised)
    weights = [total * exp2(shift - raised) for shift, total in zip(shifts, totals, strict=True)]
    for i in range(5):
        terms = (weight * own[i] for weight, own in zip(weights, values, strict=True))
        sums[i] = sum(terms, sums[i] * decay)
    return raised


@cute.jit
def _store(results: Results, token: Int32, head: Int32, sums: cute.Tensor, top: Float32) -> None:
    out, total = results.out, sums[4]
    batch, row = divide(token, out.shape[1])
    factor = select(total == 0.0, Float32(0), cute.arch.rcp_approx(total))
    values = [(sums[i] * factor).to(out.element_type) for i in range(4)]
    store(address_of(out, batch, row, head) + Int64(2 * _own_column()), values)
    if thread_index() == 0:
        lse = (top + log2(total)) * (1 / LOG2_E)
        store(address_of(results.lse, batch, head, row), [lse])


def _own_column() -> Int32:
    return (thread_index() & ~31) + 4 * (lane_index() & 7)


def _across_quarters(value: Float32, combine: Any) -> Float32:
    for distance in (8, 16):
        value = combine(value, Float32(cute.arch.shuffle_sync_bfly(value, distance)))
    return value
