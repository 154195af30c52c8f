"""A warp merges the splits of one token of one head. A token of no request has none, and gets 0."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

from fa_core.device.memory import address_of, load, registers, store, store_if
from fa_core.device.scalar import (
    LOG2_E,
    ceil_div,
    divide,
    exp2,
    lane_index,
    select,
    smaller,
    warp_index,
)
from fa_core.device.serving.call import Requests, Results, follow_previous_kernel
from fa_core.device.softmax import LOWEST_SHIFT

_WARPS = 4
_COLUMNS_AT_ONCE = 32 * 4


def launch(requests: Requests, results: Results, overlaps_launches: bool, stream: Any) -> None:
    batch, tokens, heads, _ = results.out.shape
    _merge_kernel(requests, results, overlaps_launches).launch(
        grid=(batch * tokens, ceil_div(heads, _WARPS), 1),
        block=32 * _WARPS,
        use_pdl=overlaps_launches,
        stream=stream,
    )


@cute.kernel
def _merge_kernel(requests: Requests, results: Results, overlaps_launches: Constexpr[bool]) -> None:
    follow_previous_kernel(overlaps_launches)
    token, heads_before, _ = cute.arch.block_idx()
    head = _WARPS * heads_before + warp_index()
    request = requests.read(requests.holding_token(token))
    index = token - request.first_token
    splits = select(Uint32(index) < Uint32(request.tokens), request.splits, 0)
    if (splits != 1) & (head < results.out.shape[2]):
        _merge(results, results.partial(request, index, head, 0), splits, token, head)


@cute.jit
def _merge(results: Results, first: Int64, splits: Int32, token: Int32, head: Int32) -> None:
    sums = registers(4 * len(_own_columns(results)), Float32, 0.0)
    top = Float32(LOWEST_SHIFT)
    total = Float32(0)
    for split in cutlass.range(splits, unroll=8):
        top, total = _add(results, first + results.layout.offset(Int64(split)), sums, top, total)
    _store(results, token, head, sums, top, total)


def _add(
    results: Results, row: Int64, sums: cute.Tensor, top: Float32, total: Float32
) -> tuple[Float32, Float32]:
    (lse,) = load(row + results.layout.lse, Float32)
    raised = cute.arch.fmax(top, lse)
    decay, weight = exp2((top - raised) * LOG2_E), exp2((lse - raised) * LOG2_E)
    for part, column in enumerate(_own_columns(results)):
        offset = Int64(4 * smaller(column, results.out.shape[3] - 4))
        for i, value in enumerate(load(row + offset, Float32, 4), 4 * part):
            sums[i] = sums[i] * decay + value * weight
    return raised, total * decay + weight


def _store(
    results: Results, token: Int32, head: Int32, sums: cute.Tensor, top: Float32, total: Float32
) -> None:
    out = results.out
    batch, row = divide(token, out.shape[1])
    factor = select(total == 0.0, Float32(0), cute.arch.rcp_approx(total))
    for part, column in enumerate(_own_columns(results)):
        values = [(sums[4 * part + i] * factor).to(out.element_type) for i in range(4)]
        _store_columns(address_of(out, batch, row, head), column, out.shape[3], values)
    lse = top + cute.math.log2(total, approx=True, ftz=True) * (1 / LOG2_E)
    store_if(lane_index() == 0, address_of(results.lse, batch, head, row), [lse])


@cute.jit
def _store_columns(row: Int64, column: Int32, dim: Constexpr[int], values: Any) -> None:
    if column < dim:  # `store_if` cannot take a condition that the compiler proves true
        store(row + Int64(2 * column), values)


def _own_columns(results: Results) -> list[Int32]:
    return [at + 4 * lane_index() for at in range(0, results.out.shape[3], _COLUMNS_AT_ONCE)]
