"""Before the backward: writes each query row's record. A block takes a token, and a warp a head."""

import operator
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ..attention.mask import Interval
from ..primitives.memory import address_of, load, store_if
from ..primitives.scalar import (
    LOG2_E,
    across_lanes,
    divide,
    exp2,
    lane_index,
    select,
    smaller,
    warp_index,
)
from ..primitives.sequences import QUERIES
from .backward_pass import GradientTensors, WideBackwardPass

_WARPS = 8


def launch(backward: WideBackwardPass, stream: Any) -> None:
    batch, seq = backward.inputs.q.shape[:2]
    _record_kernel(backward).launch(grid=batch * seq, block=32 * _WARPS, stream=stream)


@cute.kernel
def _record_kernel(backward: WideBackwardPass) -> None:
    _, seq, heads, _ = backward.inputs.q.shape
    batch, token = divide(cute.arch.block_idx()[0], seq)
    sequence = backward.sequences.holding_row(QUERIES, batch, token)
    queries = sequence.queries
    seen = backward.mask.keys_of(token - queries.start, queries, sequence.visible_keys)
    for head in cutlass.range(warp_index(), heads, _WARPS, unroll=1):
        _write_record(backward, batch, token, head, seen)


def _write_record(
    backward: WideBackwardPass, batch: Int32, token: Int32, head: Int32, seen: Interval
) -> None:
    tensors, sinks, is_first = backward.tensors, backward.inputs.sinks, lane_index() == 0
    at = (batch, head, token)
    (lse,), (dlse,) = (load(address_of(x, *at), Float32) for x in (tensors.lse, tensors.dlse))
    delta = _row_product(tensors, batch, token, head) - select(tensors.has_dlse != 0, dlse, 0.0)
    record = backward.records.of_row(batch, token, head)
    store_if(is_first, record, list(seen))
    store_if(is_first, record + 8, [lse * LOG2_E, delta])
    if sinks is not None:
        dsink = select(lse == -Float32.inf, Float32(0), -exp2((sinks[head] - lse) * LOG2_E) * delta)
        store_if(is_first, address_of(tensors.dsinks_by_row, *at), [dsink])


def _row_product(tensors: GradientTensors, *row: Int32) -> Float32:
    """out . dout"""
    dim, dtype, total = tensors.out.shape[3], tensors.out.element_type, Float32(0)
    for first in range(0, dim, 8 * 32):
        column = first + 8 * lane_index()
        offset = Int64(2 * smaller(column, dim - 8))
        out, dout = (load(address_of(x, *row) + offset, dtype, 8) for x in tensors[:2])
        product = sum(Float32(a) * Float32(b) for a, b in zip(out, dout, strict=True))
        total += select(column < dim, product, 0.0)
    return across_lanes(total, operator.add, (1, 2, 4, 8, 16))
