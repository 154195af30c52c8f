"""Copies to shared memory with cp.async, in which every thread of a block takes part.

After starting some, call `commit`. `wait` then makes all but the latest commits visible.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from .memory import address_of
from .scalar import as_predicate, lane_index, ptx, select, thread_index
from .sequences import Span
from .shared_memory import PANEL_COLUMNS, panel_count
from .tile import Tile

_COPY_WITH_POLICY = "cp.async.cg.shared.global.L2::cache_hint [{$r0}], [{$r1}], 16, {$r2}, {$r3};"
# From SM90 on, CUDA 12's ptxas leaves the descriptor of such a copy unset: an illegal instruction.
_TAKES_POLICIES = cutlass.CUDA_VERSION.major >= 13


def load_rows(
    target: Tile, tensor: cute.Tensor, span: Span, head: Int32, first_row: Int32, threads: int
) -> None:
    """Fill a tile from a (batch, seq, heads, dim) tensor. Past the span or the dim it gets 0."""
    dim, rows_at_once = tensor.shape[3], threads // 8
    row, chunk = thread_index() >> 3, thread_index() & 7
    source = address_of(tensor, span.batch, span.start + first_row + row, head) + Int64(16 * chunk)
    rows_left = span.length - first_row - row
    for ahead in range(0, target.rows, rows_at_once):
        in_tile = None if ahead + rows_at_once <= target.rows else row < target.rows - ahead
        for panel in range(panel_count(dim)):
            exists = ahead < rows_left
            if (panel + 1) * PANEL_COLUMNS > dim:
                exists = exists & (panel * PANEL_COLUMNS + 8 * chunk < dim)
            address = source + 2 * (ahead * Int64(tensor.stride[1]) + panel * PANEL_COLUMNS)
            place = target.view(row=ahead, panel=panel).chunk(row, chunk)
            copy_chunk(place, address, select(exists, Int32(16), 0), in_tile)


def load_row(
    target: Tile, row: Int32, source: Int64, dim: int, policy: Int64 | None = None
) -> None:
    """Eight neighbouring threads fill one row of a tile: with 0 if the source's address is 0."""
    chunk = thread_index() & 7
    for panel in range(panel_count(dim)):
        exists = source != 0
        if (panel + 1) * PANEL_COLUMNS > dim:
            exists = exists & (panel * PANEL_COLUMNS + 8 * chunk < dim)
        own = source + Int64(16 * chunk) + 2 * panel * PANEL_COLUMNS
        operands = (target.view(panel=panel).chunk(row, chunk), own, select(exists, Int32(16), 0))
        if policy is not None and _TAKES_POLICIES:
            ptx(_COPY_WITH_POLICY, *operands, policy)
        else:
            copy_chunk(*operands)


def spread_rows(address: Int64, count: int) -> list[Int64]:
    """From the rows that a warp's first lanes have looked up, to those that this thread copies."""
    lanes = range(0, count, 4)
    return [Int64(cute.arch.shuffle_sync(address, i + (lane_index() >> 3))) for i in lanes]


def load_bytes(target: Int32, source: Int64, size: int, threads: int) -> None:
    """Copy a contiguous block. Both addresses and the size are multiples of 16."""
    for first in range(0, size, 16 * threads):
        offset = first + 16 * thread_index()
        copy_chunk(target + offset, source + Int64(offset), Int32(16), offset < size)


def commit() -> None:
    cute.arch.cp_async_commit_group()


def wait(*, pending: int = 0) -> None:
    """This is a barrier of the whole block as well."""
    cute.arch.cp_async_wait_group(pending)
    cute.arch.sync_threads()


def copy_chunk(target: Int32, source: Int64, size: Int32, wanted: Boolean | None = None) -> None:
    """Start filling 16 bytes. `size` is 16, or 0 for zeros, and then the source is not read."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[target, source, size],
        predicate=None if wanted is None else as_predicate(wanted),
    )
