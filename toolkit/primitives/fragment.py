"""A fragment is the 16 rows of an accumulator that one warp holds, under wgmma and mma.sync alike.

Element `i` of a thread is in row `lane // 4 + 8 * half(i)` and in column
`2 * (lane % 4) + column(i)`. So the four lanes of a quad share two rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import BFloat16, Boolean, Float32, Int32, Int64, cute

from .memory import address_of, load, registers, store, store_if
from .scalar import lane_index, ptx, select, smaller, thread_index

FRAGMENT_ROWS = 16


def accumulator(columns: int, fill: float | None = None) -> cute.Tensor:
    return registers(columns // 2, Float32, fill)


def half(element: int) -> int:
    return (element >> 1) & 1


def column(element: int) -> int:
    return 8 * (element >> 2) + (element & 1)


def row_elements(fragment: cute.Tensor, which_half: int) -> list[int]:
    """This thread's elements in one of its two rows, from left to right."""
    return [i for i in range(cute.size(fragment)) if half(i) == which_half]


def own_row(which_half: int) -> Int32:
    return (lane_index() >> 2) + 8 * which_half


def own_column() -> Int32:
    return 2 * (lane_index() & 3)


def scale_rows(fragment: cute.Tensor, factors: Sequence[Float32]) -> None:
    for i in range(cute.size(fragment)):
        fragment[i] = fragment[i] * factors[half(i)]


def narrow(fragment: cute.Tensor, target: cute.Tensor, *, clamps_negative: bool = False) -> None:
    """Round into a 16-bit tensor, which is then laid out as the left operand of a product."""
    # As PTX it stays in place. LLVM would defer it, and keep twice the registers alive.
    kind = "bf16x2" if target.element_type is BFloat16 else "f16x2"
    kind = f"relu.{kind}" if clamps_negative else kind
    pairs = cute.recast_tensor(target, Int32)
    for i in range(cute.size(pairs)):
        code = f"cvt.rn.{kind}.f32 {{$w0}}, {{$r1}}, {{$r0}};"
        pairs[i] = ptx(code, fragment[2 * i], fragment[2 * i + 1], results=(Int32,))


def store_rows(
    fragment: cute.Tensor,
    tensor: cute.Tensor,
    batch: Int32,
    row: Int32,
    head: Int32,
    end: Int32,
    first_column: int = 0,
) -> None:
    """Write to the rows of a (batch, seq, heads, dim) tensor from `row` on that precede `end`."""

    def place(which_half: int) -> tuple[Int64, Boolean]:
        token = row + own_row(which_half)
        return address_of(tensor, batch, token, head) + 2 * first_column, token < end

    scatter_rows(fragment, tensor.element_type, place)


def scatter_rows(
    fragment: cute.Tensor, dtype: Any, place: Callable[[int], tuple[Int64, Boolean]]
) -> None:
    """`place` gives the address of each of this thread's two rows, and whether to write it."""
    rounded = registers(cute.size(fragment), dtype)
    narrow(fragment, rounded)
    pairs = cute.recast_tensor(rounded, Int32)
    chunks = cute.size(pairs) // 2
    quad_lane = lane_index() & 3
    for which_half in range(2):
        start, exists = place(which_half)
        address = start + Int64(16 * quad_lane)
        for first in range(0, chunks, 4):
            words = [pairs[2 * min(first + i, chunks - 1) + which_half] for i in range(4)]
            wanted = exists
            if first + 4 > chunks:
                wanted = wanted & (quad_lane < chunks - first)
            store_if(wanted, address + 16 * first, _transpose_in_quad(words))


def load_rows(
    tensor: cute.Tensor, batch: Int32, row: Int32, head: Int32, end: Int32
) -> cute.Tensor:
    """Read 16 rows as a left operand, padded with 0 to whole blocks of 16 columns.

    The row before `end` stands in for those after it.
    """

    def start(which_half: int) -> Int64:
        return address_of(tensor, batch, smaller(row + own_row(which_half), end - 1), head)

    return gather_rows(tensor, start)


def gather_rows(tensor: cute.Tensor, start: Callable[[int], Int64]) -> cute.Tensor:
    """The same, where `start` gives the address of each of this thread's two rows."""
    chunks = tensor.shape[3] // 8
    pairs = registers(4 * -(-chunks // 2), Int32, 0)
    for which_half in range(2):
        address = start(which_half)
        for first in range(0, chunks, 4):
            chunk = first + (lane_index() & 3)
            chunk = smaller(chunk, chunks - 1) if first + 4 > chunks else chunk
            words = _transpose_in_quad(load(address + Int64(16 * chunk), Int32, 4))
            for i, word in enumerate(words[: chunks - first]):
                pairs[2 * (first + i) + which_half] = word
    return cute.recast_tensor(pairs, tensor.element_type)


def to_shared(fragment: cute.Tensor, buffer: Int32) -> None:
    """Write four warps' fragments to shared memory, four elements of each thread at a time."""
    for first, address in _quartets(fragment, buffer):
        store(address, [fragment[first + i] for i in range(4)])


def from_shared(fragment: cute.Tensor, buffer: Int32) -> None:
    for first, address in _quartets(fragment, buffer):
        for i, value in enumerate(load(address, Float32, 4)):
            fragment[first + i] = value


def _quartets(fragment: cute.Tensor, buffer: Int32) -> list[tuple[int, Int32]]:
    own = buffer + 16 * (thread_index() & 127)
    return [(first, own + 4 * 128 * first) for first in range(0, cute.size(fragment), 4)]


def _transpose_in_quad(words: list[Int32]) -> list[Int32]:
    """Trade four bytes of four chunks for one whole chunk or back, for 16-byte accesses."""
    for distance in (1, 2):
        upper = (lane_index() & distance) != 0
        for low in (i for i in range(4) if not i & distance):
            high = low + distance
            traded = select(upper, words[low], words[high])
            traded = Int32(cute.arch.shuffle_sync_bfly(traded, distance))
            words[low] = select(upper, traded, words[low])
            words[high] = select(upper, words[high], traded)
    return words
