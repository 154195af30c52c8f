"""After the backward: scales and rounds the sums of dQ. A block takes a query tile of one head."""

import itertools
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from ..primitives.dependent_launch import follow_previous_kernel
from ..primitives.memory import address_of, load, store_if
from ..primitives.scalar import divide, thread_index
from ..primitives.sequences import QUERIES
from ..primitives.shared_memory import PANEL_COLUMNS, panel_count
from .gradient_workspace import GradientWorkspace, QueryTileCoords, octets_within
from .workspace import OCTET_ROWS

_THREADS = 128


def launch(
    workspace: GradientWorkspace,
    dq: cute.Tensor,
    scale: Float32,
    most_tiles: Int32,
    overlaps_launches: bool,
    stream: Any,
) -> None:
    _finish_kernel(workspace, dq, scale, overlaps_launches).launch(
        grid=most_tiles * workspace.heads, block=_THREADS, use_pdl=overlaps_launches, stream=stream
    )


@cute.kernel
def _finish_kernel(
    workspace: GradientWorkspace,
    dq: cute.Tensor,
    scale: Float32,
    overlaps_launches: Constexpr[bool],
) -> None:
    follow_previous_kernel(overlaps_launches)
    tile, head = workspace.tile_and_head()
    if tile < workspace.sequences.total_tiles(QUERIES):
        coords = workspace.locate(tile, head)
        panels = panel_count(dq.shape[3])
        octets = octets_within(
            coords.sequence.queries.length, coords.first_row, workspace.record.rows
        )
        for piece in cutlass.range(thread_index(), 16 * panels * octets, _THREADS, unroll=1):
            octet, panel = divide(piece >> 4, panels)
            _round_piece(workspace, dq, scale, coords, octet, panel)


def _round_piece(
    workspace: GradientWorkspace,
    dq: cute.Tensor,
    scale: Float32,
    coords: QueryTileCoords,
    octet: Int32,
    panel: Int32,
) -> None:
    """Gather two tokens by 16 columns from the eight threads that held them."""
    queries = coords.sequence.queries
    warp, pair = (thread_index() >> 2) & 3, thread_index() & 3
    first = workspace.first_octet(coords.sequence) + (coords.first_row >> 3)
    start, layout = workspace.sums_of(coords.head, panel, first + octet), workspace.sums_layout
    held: list[list[Float32]] = [[] for _ in range(8)]
    for i, element in itertools.product(range(8), range(0, 4, layout.floats_at_once)):
        offset = Int64(layout.in_octet(warp, 4 * i + pair, element))
        held[i] += load(start + offset, Float32, layout.floats_at_once)
    for token in range(2):
        row = coords.first_row + OCTET_ROWS * octet + 2 * pair + token
        address = address_of(dq, queries.batch, queries.start + row, coords.head)
        for half in range(2):
            column = panel * PANEL_COLUMNS + 16 * warp + 8 * half
            values = [(held[i][2 * half + token] * scale).to(dq.element_type) for i in range(8)]
            wanted = (row < queries.length) & (column < dq.shape[3])
            store_if(wanted, address + Int64(2 * column), values)
