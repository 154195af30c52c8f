"""The memory-bound kernels around the backward. A block takes one query tile of one head.

`prepare` writes the tile's record and starts its dQ sums. `finish` scales and rounds those sums.
"""

import itertools
from typing import Any, NamedTuple

import cutlass
from cutlass import BFloat16, Float32, Float64, Int32, Int64, cute

from ..primitives.memory import address_of, load, store, store_if
from ..primitives.scalar import LOG2_E, divide, exp2, larger, select, smaller, thread_index
from ..primitives.sequences import KEYS, QUERIES, Sequence
from ..primitives.shared_memory import PANEL_COLUMNS, panel_count
from .gradient_workspace import GradientWorkspace, octets_within
from .mask import Interval, Mask, warp_hull, warp_intersection
from .workspace import OCTET_BYTES, OCTET_ROWS

_THREADS = 128
_LANES_PER_ROW = 8
_LARGEST_TERM = 3e38


class Results(NamedTuple):
    """The forward's results and their gradients."""

    out: cute.Tensor
    dout: cute.Tensor
    lse: cute.Tensor
    dlse: cute.Tensor
    has_dlse: Int32  # if not, `dlse` is a stand-in
    sinks: Any
    dsinks_by_row: Any  # shaped like lse
    to_exponent: Float32  # from q . k to the units of the lse, in base 2


class Start(NamedTuple):
    """How key tiles will come to the sums of dQ."""

    in_turns: Int32
    gated: Int32  # the first one stores, so the sums need no clearing


class _Place(NamedTuple):
    sequence: Sequence
    head: Int32
    tile: Int32
    first_row: Int32


def prepare(
    workspace: GradientWorkspace,
    results: Results,
    mask: Mask,
    start: Start | None,
    most_tiles: Int32,
    stream: Any,
) -> None:
    """Without `start` there are no sums, and the pass for dQ has run."""
    _prepare_kernel(workspace, results, mask, start).launch(
        grid=most_tiles * workspace.heads, block=_THREADS, stream=stream
    )


def finish(
    workspace: GradientWorkspace, dq: cute.Tensor, scale: Float32, most_tiles: Int32, stream: Any
) -> None:
    _finish_kernel(workspace, dq, scale).launch(
        grid=most_tiles * workspace.heads, block=_THREADS, stream=stream
    )


@cute.kernel
def _prepare_kernel(workspace: GradientWorkspace, results: Results, mask: Mask, start: Any) -> None:
    tile, head = _tile_and_head(workspace)
    if tile < workspace.sequences.total_tiles(QUERIES):
        place = _locate(workspace, tile, head)
        if cutlass.const_expr(start is None):
            _write_rows(workspace, results, mask, place, *_known_products(workspace, place))
            _write_summary(workspace, mask, place, Int32(0))
        else:
            products = _row_products(results, place, workspace.record.rows)
            _write_rows(workspace, results, mask, place, *products)
            reached = _write_summary(workspace, mask, place, start.in_turns | start.gated)
            if (start.gated == 0) | reached.is_empty:
                _clear_sums(workspace, place)


@cute.kernel
def _finish_kernel(workspace: GradientWorkspace, dq: cute.Tensor, scale: Float32) -> None:
    tile, head = _tile_and_head(workspace)
    if tile < workspace.sequences.total_tiles(QUERIES):
        place = _locate(workspace, tile, head)
        panels = panel_count(dq.shape[3])
        octets = octets_within(
            place.sequence.queries.length, place.first_row, workspace.record.rows
        )
        for piece in cutlass.range(thread_index(), 16 * panels * octets, _THREADS, unroll=1):
            octet, panel = divide(piece >> 4, panels)
            _round_piece(workspace, dq, scale, place, octet, panel)


def _tile_and_head(workspace: GradientWorkspace) -> tuple[Int32, Int32]:
    """Against the order of the main kernel, so that each kernel starts on what is still in L2."""
    return divide(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], workspace.heads)


def _locate(workspace: GradientWorkspace, tile: Int32, head: Int32) -> _Place:
    sequence = workspace.sequences.holding(QUERIES, tile)
    first_row = (tile - sequence.first_tiles[QUERIES]) * workspace.record.rows
    return _Place(sequence, head, tile, first_row)


def _write_rows(
    workspace: GradientWorkspace,
    results: Results,
    mask: Mask,
    place: _Place,
    index: Int32,
    delta: Float32,
) -> None:
    record, queries = workspace.record, place.sequence.queries
    row = place.first_row + index
    at = (queries.batch, place.head, queries.token(row))
    (lse,), (dlse,) = (load(address_of(t, *at), Float32) for t in (results.lse, results.dlse))
    delta -= select(results.has_dlse != 0, dlse, 0.0)
    keys = mask.keys_of(row, queries, place.sequence.visible_keys)
    # An lse of +inf makes every weight of the row 0.
    values = {
        "lse": select(keys.is_empty, Float32(Float32.inf), lse * LOG2_E),
        "delta": select(keys.is_empty, Float32(0), delta),
        "lo": keys.lo,
        "count": larger(keys.hi - keys.lo, 0),
    }
    address, wanted = workspace.record_of(place.head, place.tile), index < record.rows
    if record.folded:
        # With one rounding, the lse of a row that one key dominates is mostly that key's q . k.
        unscaled = Float32(Float64(lse) * LOG2_E / Float64(results.to_exponent))
        del values["lse"]
        terms = _terms(select(keys.is_empty, Float32(Float32.inf), unscaled))
        terms += _terms(values.pop("delta"))
        own = Int64(record.FOLDED_BYTES * index)
        store_if(wanted, address + own + record.array("folded"), terms)
    for name, value in values.items():
        store_if(wanted, address + Int64(4 * index) + record.array(name), [value])
    if results.sinks is not None:
        share = exp2((results.sinks[place.head] - lse) * LOG2_E)
        dsink = select(lse == -Float32.inf, Float32(0), -share * delta)
        store_if(wanted & (row < queries.length), address_of(results.dsinks_by_row, *at), [dsink])


def _terms(value: Float32) -> list[BFloat16]:
    """An infinite value becomes a finite one, because a product also multiplies it by 0."""
    rest = select(value > _LARGEST_TERM, Float32(_LARGEST_TERM), value)
    rest = select(rest < -_LARGEST_TERM, Float32(-_LARGEST_TERM), rest)
    terms = []
    for _ in range(3):
        terms.append(rest.to(BFloat16))
        rest -= Float32(terms[-1])
    return [*terms, BFloat16(0)]


def _row_products(results: Results, place: _Place, rows: int) -> tuple[Int32, Float32]:
    """Give each thread one row of the tile, and that row's out . dout."""
    queries, dim = place.sequence.queries, results.out.shape[3]
    rows_at_once = _THREADS // _LANES_PER_ROW
    assert rows <= _THREADS
    first, lane = divide(thread_index(), _LANES_PER_ROW)
    own = Float32(0)
    for sweep in range(rows // rows_at_once):
        token = queries.token(place.first_row + sweep * rows_at_once + first)
        starts = [address_of(t, queries.batch, token, place.head) for t in results[:2]]
        total = Float32(0)
        for panel in range(panel_count(dim)):
            column = panel * PANEL_COLUMNS + 8 * lane
            offset = Int64(2 * smaller(column, dim - 8))
            out, dout = (load(start + offset, results.out.element_type, 8) for start in starts)
            product = sum(Float32(a) * Float32(b) for a, b in zip(out, dout, strict=True))
            total += select(column < dim, product, 0.0)
        for distance in (1, 2, 4):
            total += cute.arch.shuffle_sync_bfly(total, distance)
        own = select(lane == sweep, total, own)
    return lane * rows_at_once + first, own


def _known_products(workspace: GradientWorkspace, place: _Place) -> tuple[Int32, Float32]:
    """The same, from what the pass for dQ has left."""
    queries = place.sequence.queries
    token = queries.token(place.first_row + thread_index())
    return thread_index(), load(workspace.product_of(queries.batch, place.head, token), Float32)[0]


def _write_summary(
    workspace: GradientWorkspace, mask: Mask, place: _Place, is_ordered: Int32
) -> Interval:
    """Every warp finds the keys that the tile reaches, and returns them."""
    record, sequence = workspace.record, place.sequence
    rows = Interval(place.first_row, place.first_row + record.rows)
    seen = mask.keys_of_run(rows, record.rows, sequence.queries, sequence.visible_keys)
    common, reached = warp_intersection(seen), warp_hull(seen)
    first_turn = divide(reached.lo, workspace.sequences.tile_rows[KEYS])[0]
    first_turn = select(is_ordered != 0, first_turn, record.OPEN)
    address = workspace.record_of(place.head, place.tile)
    store_if(thread_index() == 0, address + record.common_keys, [*common, *reached])
    store_if(thread_index() == 0, address + record.turns, [first_turn] * record.TURNS)
    return reached


@cute.jit
def _clear_sums(workspace: GradientWorkspace, place: _Place) -> None:
    first = workspace.first_octet(place.sequence) + (place.first_row >> 3)
    octets = octets_within(place.sequence.queries.length, place.first_row, workspace.record.rows)
    for panel in cutlass.range_constexpr(panel_count(workspace.sums_layout.head_dim)):
        start = workspace.sums_of(place.head, panel, first) + Int64(16 * thread_index())
        for octet in cutlass.range(octets, unroll=1):
            store(start + Int64(octet * OCTET_BYTES), [Float32(0)] * 4)


def _round_piece(
    workspace: GradientWorkspace,
    dq: cute.Tensor,
    scale: Float32,
    place: _Place,
    octet: Int32,
    panel: Int32,
) -> None:
    """Gather two tokens by 16 columns from the eight threads that held them."""
    queries = place.sequence.queries
    warp, pair = (thread_index() >> 2) & 3, thread_index() & 3
    first = workspace.first_octet(place.sequence) + (place.first_row >> 3)
    start, layout = workspace.sums_of(place.head, panel, first + octet), workspace.sums_layout
    held: list[list[Float32]] = [[] for _ in range(8)]
    for i, element in itertools.product(range(8), range(0, 4, layout.floats_at_once)):
        offset = Int64(layout.in_octet(warp, 4 * i + pair, element))
        held[i] += load(start + offset, Float32, layout.floats_at_once)
    for token in range(2):
        row = place.first_row + OCTET_ROWS * octet + 2 * pair + token
        address = address_of(dq, queries.batch, queries.start + row, place.head)
        for half in range(2):
            column = panel * PANEL_COLUMNS + 16 * warp + 8 * half
            values = [(held[i][2 * half + token] * scale).to(dq.element_type) for i in range(8)]
            wanted = (row < queries.length) & (column < dq.shape[3])
            store_if(wanted, address + Int64(2 * column), values)
