"""A thread's run of neighbouring channels: fp32 in registers, any float type in memory."""

from collections.abc import Sequence
from typing import Any

from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load, registers, store
from fa_linear._toolkit.primitives.scalar import as_predicate, ptx
from fa_linear.host import VECTOR_BYTES

Floats = list[Float32]


def size_of(dtype: Any) -> int:
    return dtype.width // 8


def advanced(address: Int64, distance: Int64) -> Int64:
    """As PTX, or LLVM would work out every multiple of a stride before a loop, and spill them."""
    return ptx("add.s64 {$w0}, {$r0}, {$r1};", address, distance, results=(Int64,))


def prefetch(wanted: Boolean, address: Int64) -> None:
    """Bring a line into L2."""
    code = "prefetch.global.L2 [{$r0}];"
    cute.arch.inline_ptx(code, read_only_args=[address], predicate=as_predicate(wanted))


def values_of(tensor: cute.Tensor) -> Floats:
    return [tensor[i] for i in range(cute.size(tensor))]


def assign(tensor: cute.Tensor, values: Sequence[Float32]) -> None:
    for i, value in enumerate(values):
        tensor[i] = value


def zeros(count: int) -> cute.Tensor:
    """Registers that a run-time loop or branch may change."""
    return registers(count, Float32, 0.0)


def dot(a: Floats, b: Floats) -> Float32:
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = x * y + total
    return total


def load_floats(address: Int32 | Int64, dtype: Any, count: int) -> Floats:
    """`count` is a power of two, and the address a multiple of the run's size or of 16."""
    at_once = min(count, VECTOR_BYTES // size_of(dtype))
    starts = (address + i * size_of(dtype) for i in range(0, count, at_once))
    return [value for start in starts for value in _load_vector(start, dtype, at_once)]


def _load_vector(address: Int32 | Int64, dtype: Any, count: int) -> Floats:
    if dtype is not BFloat16 or count == 1:
        return [Float32(value) for value in load(address, dtype, count)]
    # A conversion would spend two instructions on the upper half of each word.
    words = load(address, Int32, count // 2)
    return [half.bitcast(Float32) for word in words for half in (word << 16, word & -(1 << 16))]


@cute.jit
def load_floats_if(
    condition: Boolean, address: Int64, dtype: Constexpr[Any], count: Constexpr[int]
) -> Floats:
    """Zeros, and no access, unless the condition holds."""
    values = zeros(count)
    if condition:
        assign(values, load_floats(address, dtype, count))
    return values_of(values)


def store_floats(address: Int32 | Int64, dtype: Any, values: Sequence[Float32]) -> None:
    at_once = min(len(values), VECTOR_BYTES // size_of(dtype))
    for i in range(0, len(values), at_once):
        store(address + i * size_of(dtype), [value.to(dtype) for value in values[i : i + at_once]])


@cute.jit
def store_floats_if(
    condition: Boolean, address: Int32 | Int64, dtype: Constexpr[Any], values: Floats
) -> None:
    """A branch, because predicated inline PTX does not assemble if the condition is a constant."""
    if condition:
        store_floats(address, dtype, values)


def load_float(address: Int32 | Int64, dtype: Any) -> Float32:
    return Float32(load(address, dtype)[0])


@cute.jit
def pool_slot(state_indices: Int64, row: Int32) -> Int32:
    """The row's entry of `state_indices`, or the row itself if there are none."""
    slot = row
    if state_indices != 0:
        slot = load(state_indices + 4 * Int64(row), Int32)[0]
    return slot
