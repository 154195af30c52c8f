"""The kernel that turns a boolean bias into a block mask. A block takes one cell.

Every cell has a place for its bits, so that nothing is counted on the host.
"""

from typing import Any

from cutlass import Int32, Int64, Uint8, cute

from fa_core.backend.cells import CELL, EMPTY, FIRST_MIXED, FULL

from ..primitives.memory import address_of, load, store, store_if
from ..primitives.scalar import (
    divide,
    holds_in_block,
    lane_index,
    select,
    smaller,
    thread_index,
    warp_index,
)
from ..primitives.symbolic import current_stream
from . import symbolic
from .block_mask import MaskCells

_WARPS = 4  # each takes a quarter, of 32 rows and 32 keys


def program() -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def pack(bias: cute.Tensor, cells: cute.Tensor, bits: cute.Tensor, stream: Any) -> None:
        _pack_kernel(bias, MaskCells(cells, bits)).launch(
            grid=bits.shape[0], block=32 * _WARPS, stream=stream
        )

    return pack, (symbolic.scores(Uint8), *symbolic.block_mask(), current_stream())


@cute.kernel
def _pack_kernel(bias: cute.Tensor, mask: MaskCells) -> None:
    place = Int32(cute.arch.block_idx()[0])
    if place < FIRST_MIXED:
        store(mask.bits_at(place) + Int64(4 * thread_index()), [Int32(0) - place])
    else:
        _pack_cell(bias, mask, place)


def _pack_cell(bias: cute.Tensor, mask: MaskCells, place: Int32) -> None:
    rest, column = divide(place - FIRST_MIXED, mask.cells.shape[3])
    rest, row = divide(rest, mask.cells.shape[2])
    batch, head = divide(rest, mask.cells.shape[1])
    key_half, row_half = divide(warp_index(), 2)
    word = _pack_square(
        bias, batch, head, CELL * row + 32 * row_half, CELL * column + 32 * key_half
    )
    store(mask.bits_at(place) + Int64(4 * thread_index()), [word])
    own = select(holds_in_block(word == -1), Int32(FULL), place)
    own = select(holds_in_block(word == 0), Int32(EMPTY), own)
    store_if(thread_index() == 0, address_of(mask.cells, batch, head, row, column), [own])


def _pack_square(
    bias: cute.Tensor, batch: Int32, head: Int32, first_row: Int32, first_key: Int32
) -> Int32:
    """Each lane gets the bits of one row. The last row and key stand in for those after them."""
    start = address_of(bias, batch, head, 0, smaller(first_key + lane_index(), bias.shape[3] - 1))
    rows = (Int64(smaller(first_row + i, bias.shape[2] - 1)) for i in range(32))
    flags, word = [load(start + row * bias.stride[2], Uint8)[0] for row in rows], Int32(0)
    for i, flag in enumerate(flags):
        word = select(lane_index() == i, Int32(cute.arch.vote_ballot_sync(flag != 0)), word)
    return word
