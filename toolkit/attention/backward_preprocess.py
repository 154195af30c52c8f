"""Before the backward: finds delta, writes each query tile's record, and clears the sums of dQ.

A block takes one query tile of one head. The first also resets the scheduler's counter.
"""

import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import BFloat16, Boolean, Constexpr, Float32, Float64, Int32, Int64, cute

from ..primitives.dependent_launch import follow_previous_kernel
from ..primitives.memory import address_of, load, store, store_if
from ..primitives.scalar import (
    LOG2_E,
    across_lanes,
    divide,
    exp2,
    lane_index,
    larger,
    select,
    smaller,
    thread_index,
)
from ..primitives.sequence_table import SequenceTable
from ..primitives.sequences import KEYS, QUERIES
from ..primitives.shared_memory import PANEL_COLUMNS, panel_count
from .gradient_workspace import GradientWorkspace, QueryTileCoords, octets_within
from .mask import Interval, IntervalMask, warp_hull, warp_intersection
from .modifiers import Offset
from .softmax import any_is_large
from .workspace import OCTET_BYTES

_THREADS = 128
_LANES_PER_ROW = 8
_LARGEST_TERM = 3e38


class OutputTensors(NamedTuple):
    """The forward's results and their gradients."""

    out: cute.Tensor
    dout: cute.Tensor
    lse: cute.Tensor
    dlse: cute.Tensor
    has_dlse: Int32  # if not, `dlse` is a stand-in
    sinks: Any
    dsinks_by_row: Any  # shaped like lse
    to_exponent: Float32  # from q . k to the units of the lse, in base 2
    modifiers: Any


class DqOrdering(NamedTuple):
    """How key tiles will come to the sums of dQ."""

    ordered: Int32
    gated: Int32  # the first one stores, so the sums need no clearing


def launch(
    workspace: GradientWorkspace,
    outputs: OutputTensors,
    mask: IntervalMask,
    start: DqOrdering | None,
    most_tiles: Int32,
    overlaps_launches: bool,
    stream: Any,
) -> None:
    """Without `start` there are no sums, and the pass for dQ has run."""
    _prepare_kernel(workspace, outputs, mask, start, overlaps_launches).launch(
        grid=most_tiles * workspace.heads, block=_THREADS, use_pdl=overlaps_launches, stream=stream
    )


@cute.kernel
def _prepare_kernel(
    workspace: GradientWorkspace,
    outputs: OutputTensors,
    mask: IntervalMask,
    start: Any,
    overlaps_launches: Constexpr[bool],
) -> None:
    follow_previous_kernel(overlaps_launches)
    tile, head = workspace.tile_and_head()
    is_first = (cute.arch.block_idx()[0] == 0) & (thread_index() == 0)
    store_if(is_first, workspace.sequences.table + SequenceTable.COUNTER, [Int32(0)])
    if tile < workspace.sequences.total_tiles(QUERIES):
        coords = workspace.locate(tile, head)
        if cutlass.const_expr(start is None):
            _write_rows(workspace, outputs, mask, coords, *_known_products(workspace, coords))
            _write_summary(workspace, mask, coords, Int32(0))
        else:
            products = _row_products(outputs, coords, workspace.record.rows)
            _write_rows(workspace, outputs, mask, coords, *products)
            reached = _write_summary(workspace, mask, coords, start.ordered | start.gated)
            if (start.gated == 0) | reached.is_empty:
                _clear_sums(workspace, coords)


def _write_rows(
    workspace: GradientWorkspace,
    outputs: OutputTensors,
    mask: IntervalMask,
    coords: QueryTileCoords,
    index: Int32,
    delta: Float32,
) -> None:
    record, queries = workspace.record, coords.sequence.queries
    row = coords.first_row + index
    at = (queries.batch, coords.head, queries.token(row))
    (lse,), (dlse,) = (load(address_of(t, *at), Float32) for t in (outputs.lse, outputs.dlse))
    delta -= select(outputs.has_dlse != 0, dlse, 0.0)
    keys = mask.keys_of(row, queries, coords.sequence.visible_keys)
    is_blind, true_lse = mask.sees_nothing(keys, lse), lse
    if outputs.modifiers is not None:
        is_large = _write_modifiers(workspace, outputs, coords, index)
        lse = select(is_large, Float32(0), lse)
    # An lse of +inf makes every probability of the row 0.
    values = {
        "lse": select(is_blind, Float32(Float32.inf), lse * LOG2_E),
        "delta": select(is_blind, Float32(0), delta),
        "lo": keys.lo,
        "count": larger(keys.hi - keys.lo, 0),
    }
    address, wanted = workspace.record_of(coords.head, coords.tile), index < record.rows
    if record.folded:
        # With one rounding, the lse of a row that one key dominates is mostly that key's q . k.
        unscaled = Float32(Float64(lse) * LOG2_E / Float64(outputs.to_exponent))
        del values["lse"]
        terms = _terms(select(is_blind, Float32(Float32.inf), unscaled))
        terms += _terms(values.pop("delta"))
        own = Int64(record.FOLDED_BYTES * index)
        store_if(wanted, address + own + record.array("folded"), terms)
    for name, value in values.items():
        store_if(wanted, address + Int64(4 * index) + record.array(name), [value])
    if outputs.sinks is not None:
        sink_prob = exp2((outputs.sinks[coords.head] - true_lse) * LOG2_E)
        dsink = select(true_lse == -Float32.inf, Float32(0), -sink_prob * delta)
        store_if(wanted & (row < queries.length), address_of(outputs.dsinks_by_row, *at), [dsink])


def _write_modifiers(
    workspace: GradientWorkspace, outputs: OutputTensors, coords: QueryTileCoords, index: Int32
) -> Boolean:
    """Every warp finds whether the tile has a large lse, and returns that."""
    record, (_, queries, keys, *_) = workspace.record, coords.sequence
    tokens = (queries.token(coords.first_row + i + lane_index()) for i in range(0, record.rows, 32))
    places = (address_of(outputs.lse, queries.batch, coords.head, token) for token in tokens)
    is_large = any_is_large([load(place, Float32)[0] for place in places])
    row = outputs.modifiers.query(
        queries, keys.length, coords.head, Offset(coords.first_row + index)
    )
    address = workspace.record_of(coords.head, coords.tile)
    words = (Int32(is_large), row.slope, row.position.value)
    for i, word in enumerate(words):
        if word is not None:
            store_if(index == 0, address + record.modifiers + 4 * i, [word])
    if row.bits is not None:
        store_if(index < record.rows, address + Int64(4 * index) + record.dropout_bits, [row.bits])
    return is_large


def _terms(value: Float32) -> list[BFloat16]:
    """An infinite value becomes a finite one, because a product also multiplies it by 0."""
    rest = select(value > _LARGEST_TERM, Float32(_LARGEST_TERM), value)
    rest = select(rest < -_LARGEST_TERM, Float32(-_LARGEST_TERM), rest)
    terms = []
    for _ in range(3):
        terms.append(rest.to(BFloat16))
        rest -= Float32(terms[-1])
    return [*terms, BFloat16(0)]


def _row_products(
    outputs: OutputTensors, coords: QueryTileCoords, rows: int
) -> tuple[Int32, Float32]:
    """Give each thread one row of the tile, and that row's out . dout."""
    queries, dim = coords.sequence.queries, outputs.out.shape[3]
    rows_at_once = _THREADS // _LANES_PER_ROW
    assert rows <= _THREADS
    first, lane = divide(thread_index(), _LANES_PER_ROW)
    own = Float32(0)
    for sweep in range(rows // rows_at_once):
        token = queries.token(coords.first_row + sweep * rows_at_once + first)
        starts = [address_of(t, queries.batch, token, coords.head) for t in outputs[:2]]
        total = Float32(0)
        for panel in range(panel_count(dim)):
            column = panel * PANEL_COLUMNS + 8 * lane
            offset = Int64(2 * smaller(column, dim - 8))
            out, dout = (load(start + offset, outputs.out.element_type, 8) for start in starts)
            product = sum(Float32(a) * Float32(b) for a, b in zip(out, dout, strict=True))
            total += select(column < dim, product, 0.0)
        total = across_lanes(total, operator.add, (1, 2, 4))
        own = select(lane == sweep, total, own)
    return lane * rows_at_once + first, own


def _known_products(workspace: GradientWorkspace, coords: QueryTileCoords) -> tuple[Int32, Float32]:
    """The same, from what the pass for dQ has left."""
    queries = coords.sequence.queries
    token = queries.token(coords.first_row + thread_index())
    return thread_index(), load(
        workspace.products.address(queries.batch, coords.head, token), Float32
    )[0]


def _write_summary(
    workspace: GradientWorkspace, mask: IntervalMask, coords: QueryTileCoords, is_ordered: Int32
) -> Interval:
    """Every warp finds the keys that the tile reaches, and returns them."""
    record, sequence = workspace.record, coords.sequence
    rows = Interval(coords.first_row, coords.first_row + record.rows)
    seen = mask.keys_of_run(rows, record.rows, sequence.queries, sequence.visible_keys)
    common, reached = warp_intersection(seen), warp_hull(seen)
    first_key_tile = divide(reached.lo, workspace.sequences.tile_rows[KEYS])[0]
    first_key_tile = select(is_ordered != 0, first_key_tile, record.OPEN)
    address = workspace.record_of(coords.head, coords.tile)
    store_if(thread_index() == 0, address + record.common_keys, [*common, *reached])
    store_if(thread_index() == 0, address + record.semaphores, [first_key_tile] * record.SEMAPHORES)
    return reached


@cute.jit
def _clear_sums(workspace: GradientWorkspace, coords: QueryTileCoords) -> None:
    first = workspace.first_octet(coords.sequence) + (coords.first_row >> 3)
    octets = octets_within(coords.sequence.queries.length, coords.first_row, workspace.record.rows)
    for panel in cutlass.range_constexpr(panel_count(workspace.sums_layout.head_dim)):
        start = workspace.sums_of(coords.head, panel, first) + Int64(16 * thread_index())
        for octet in cutlass.range(octets, unroll=1):
            store(start + Int64(octet * OCTET_BYTES), [Float32(0)] * 4)
