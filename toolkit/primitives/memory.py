"""Typed and vectorised access to shared and global memory by byte address."""

from collections.abc import Sequence
from typing import Any

from cutlass import AddressSpace, Boolean, Int32, Int64, cute

from .scalar import as_predicate, ptx


def registers(count: int, dtype: Any, fill: Any = None) -> cute.Tensor:
    tensor = cute.make_rmem_tensor(count, dtype)
    if fill is not None:
        tensor.fill(fill)
    return tensor


def slice_of(tensor: cute.Tensor, first: int, count: int) -> cute.Tensor:
    """A view of some of its registers."""
    return cute.make_tensor(tensor.iterator + first, cute.make_layout(count))


def pointer(address: Int32 | Int64, dtype: Any, alignment: int | None = None) -> cute.Pointer:
    """A 32-bit address is in shared memory, and a 64-bit one in global memory."""
    space = AddressSpace.gmem if address.width == 64 else AddressSpace.smem
    return cute.make_ptr(dtype, address, space, assumed_align=alignment)


def shared_base() -> Int32:
    return Int32(cute.arch.get_dyn_smem(Int32, alignment=1024).toint())


def offset_of(tensor: cute.Tensor, *index: Int32 | int) -> Int64:
    """Of the element or row with these leading indices, in elements, computed in 64 bits."""
    strides = tensor.stride[: len(index)]
    return sum(Int64(i) * Int64(stride) for i, stride in zip(index, strides, strict=True))


def address_of(tensor: cute.Tensor, *index: Int32 | int) -> Int64:
    offset = offset_of(tensor, *index)
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


def load(address: Int32 | Int64, dtype: Any, count: int = 1) -> list[Any]:
    """Read `count` values in one access. The address is a multiple of their size."""
    values = registers(count, dtype)
    cute.autovec_copy(_vector(address, dtype, count), values)
    return [values[i] for i in range(count)]


@cute.jit
def load_or(default: Any, array: Int64, index: Int32 | Int64) -> Any:
    """An element of an array of `default`'s type, or `default` if the array's address is 0."""
    value = default
    if array != 0:
        value = load(array + Int64(index) * (default.width // 8), type(default))[0]
    return value


def store(address: Int32 | Int64, values: Sequence[Any]) -> None:
    """Write values of one type in one access. The address is a multiple of their size."""
    cute.autovec_copy(_gather(values), _vector(address, type(values[0]), len(values)))


def store_if(condition: Boolean, address: Int32 | Int64, values: Sequence[Any]) -> None:
    """A predicated `store`. Behind a branch, the compiler would redo the address for each one."""
    words = cute.recast_tensor(_gather(values), Int32)
    count = cute.size(words)
    space = "global" if address.width == 64 else "shared"
    operands = ", ".join(f"{{$r{i + 1}}}" for i in range(count))
    form = f"v{count}.b32 [{{$r0}}], {{{operands}}}" if count > 1 else f"b32 [{{$r0}}], {operands}"
    arguments = [address, *(words[i] for i in range(count))]
    cute.arch.inline_ptx(
        f"st.{space}.{form};", read_only_args=arguments, predicate=as_predicate(condition)
    )


def _gather(values: Sequence[Any]) -> cute.Tensor:
    tensor = registers(len(values), type(values[0]))
    for i, value in enumerate(values):
        tensor[i] = value
    return tensor


def _vector(address: Int32 | Int64, dtype: Any, count: int) -> cute.Tensor:
    start = pointer(address, dtype, count * dtype.width // 8)
    return cute.make_tensor(start, cute.make_layout(count))


def load_acquire(address: Int64) -> Int32:
    """A word that another block writes with `store_release`."""
    return ptx("ld.acquire.gpu.global.b32 {$w0}, [{$r0}];", address, results=(Int32,))


def store_release(address: Int64, value: Int32) -> None:
    ptx("st.release.gpu.global.b32 [{$r0}], {$r1};", address, value)
