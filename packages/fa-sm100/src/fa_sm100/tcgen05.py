"""All that only Blackwell has: tensor memory, the products that accumulate in it, and packed fp32.

Section numbers are those of the PTX manual. Every method is called by a whole warp. Each carries
its own waits and fences (9.7.16.6.4), so a kernel needs only mbarriers to order them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from cutlass import AddressSpace, Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05

from fa_sm100._toolkit.primitives.memory import pointer, registers
from fa_sm100._toolkit.primitives.scalar import ptx
from fa_sm100._toolkit.primitives.tile import PRODUCT_STEP, Tile, Transposed, by_step
from fa_sm100.variants import COLUMNS, LANES

LANE_STRIDE = 1 << 16  # an address is a lane and a column, 16 bits each (9.7.16.1.1)


class TmemRegion(NamedTuple):
    """A run of 32-bit columns of tensor memory, from some lane down.

    A column holds one fp32 value of a result, or two 16-bit values of a left operand.
    """

    address: Int32
    columns: int

    def moved(self, lanes: Int32 | int) -> "TmemRegion":
        return TmemRegion(self.address + lanes * LANE_STRIDE, self.columns)

    def part(self, first: int, columns: int) -> "TmemRegion":
        assert first + columns <= self.columns
        return TmemRegion(self.address + first, columns)


Left: TypeAlias = TmemRegion | Tile | Transposed
TwoFloats: TypeAlias = tuple[Float32, Float32]


@dataclass(frozen=True)
class TensorCore:
    def allocate(self, slot: Int32) -> None:
        """Take all the columns, and write their address to shared memory."""
        cute.arch.alloc_tmem(COLUMNS, pointer(slot, Int32))
        cute.arch.relinquish_tmem_alloc_permit()
        _fence_before_sync()

    def free(self, address: Int32) -> None:
        _fence_after_sync()
        cute.arch.dealloc_tmem(_pointer(address, Float32), COLUMNS)

    def load(self, source: TmemRegion, fragment: cute.Tensor) -> None:
        """Read 16 lanes, which must be among the 32 of this warp (9.7.16.8.1), as a fragment."""
        loaded = registers(cute.size(fragment), fragment.element_type)
        _fence_after_sync()
        for atom, region, values in _pieces(tcgen05.Ld16x256bOp, 8, source, loaded):
            cute.copy(atom, region, values)
        cute.arch.fence_view_async_tmem_load()
        _fence_before_sync()
        # This copy is free. A fragment that stayed a vector would be moved at the mask's branch.
        for i in range(cute.size(fragment)):
            fragment[i] = loaded[i]

    def store(self, target: TmemRegion, fragment: cute.Tensor) -> None:
        """Write a fragment of an fp32 result, or of a 16-bit left operand."""
        is_result = fragment.element_type is Float32
        shape = (tcgen05.St16x256bOp, 8) if is_result else (tcgen05.St16x128bOp, 4)
        _fence_after_sync()
        for atom, region, values in _pieces(*shape, target, cute.recast_tensor(fragment, Float32)):
            cute.copy(atom, values, region)
        cute.arch.fence_view_async_tmem_store()
        _fence_before_sync()

    def multiply(
        self,
        result: TmemRegion,
        left: Left,
        right: Tile | Transposed,
        depth: int,
        accumulate: Boolean | bool = False,
    ) -> None:
        """Start `result (+)= left @ right.T` over `depth` terms, for all 128 lanes."""
        steps = -(-depth // PRODUCT_STEP)
        dtype = (right.tile if isinstance(right, Transposed) else right).dtype
        atom = _product_atom(dtype, left, right, result.columns)
        if isinstance(left, TmemRegion):
            a = _tmem_tensor(left.address, dtype, PRODUCT_STEP, steps)
        else:
            a = atom.make_fragment_A(by_step(left, LANES, steps))
        b = atom.make_fragment_B(by_step(right, result.columns, steps))
        c = _tmem_tensor(result.address, Float32, result.columns, 1)
        _fence_after_sync()
        for step in range(steps):
            atom.set(tcgen05.Field.ACCUMULATE, True if step else accumulate)
            cute.gemm(atom, c, a[None, None, step], b[None, None, step], c)

    def commit(self, barrier: cute.Pointer) -> None:
        """Arrive once, when all the products that this warp has started are complete."""
        # The election picks the same thread each time: the one that `cute.gemm` issues from.
        with cute.arch.elect_one():
            tcgen05.commit(barrier)

    # One instruction for two values. Each is rounded to nearest, as it would be alone.

    def add_pairs(self, a: TwoFloats, b: TwoFloats) -> TwoFloats:
        return cute.arch.add_packed_f32x2(a, b)

    def subtract_pairs(self, a: TwoFloats, b: TwoFloats) -> TwoFloats:
        return cute.arch.sub_packed_f32x2(a, b)

    def multiply_pairs(self, a: TwoFloats, b: TwoFloats) -> TwoFloats:
        return cute.arch.mul_packed_f32x2(a, b)

    def fma_pairs(self, a: TwoFloats, b: TwoFloats, c: TwoFloats) -> TwoFloats:
        return cute.arch.fma_packed_f32x2(a, b, c)


def _product_atom(dtype: Any, left: Left, right: Tile | Transposed, columns: int) -> cute.MmaAtom:
    majors = (
        OperandMajorMode.MN if isinstance(operand, Transposed) else OperandMajorMode.K
        for operand in (left, right)
    )
    source = (
        tcgen05.OperandSource.TMEM if isinstance(left, TmemRegion) else tcgen05.OperandSource.SMEM
    )
    shape = (LANES, columns, PRODUCT_STEP)
    op = tcgen05.MmaF16BF16Op(dtype, Float32, shape, tcgen05.CtaGroup.ONE, source, *majors)
    return cute.make_mma_atom(op)


def _tmem_tensor(address: Int32, dtype: Any, width: int, steps: int) -> cute.Tensor:
    """Row `i` of a product is in lane `i`: layout D of 9.7.16.10.5."""
    lane = LANE_STRIDE * 32 // dtype.width
    layout = cute.make_layout(((LANES, width), 1, steps), stride=((lane, 1), 0, width))
    return cute.make_tensor(_pointer(address, dtype), layout)


def _pieces(
    op: Any, unit: int, region: TmemRegion, words: cute.Tensor
) -> list[tuple[Any, Any, Any]]:
    """Cut a copy of 16 lanes into instructions, which repeat `unit` columns a power of two times.

    Their fragments (9.7.16.2.3.1) are those of an mma.sync result and left operand.
    """
    pieces, done, columns = [], 0, 2 * cute.size(words)
    assert columns <= region.columns and columns % unit == 0
    while done < columns:
        width = 1 << ((columns - done).bit_length() - 1)
        atom = cute.make_copy_atom(op(tcgen05.Repetition(width // unit)), Float32)
        layout = cute.make_layout((((width, 16), 1),), stride=(((1, LANE_STRIDE), 0),))
        there = cute.make_tensor(_pointer(region.address + done, Float32), layout)
        here = cute.make_tensor(words.iterator + done // 2, cute.make_layout(((width // 2, 1),)))
        pieces.append((atom, there, here))
        done += width
    return pieces


def _pointer(address: Int32, dtype: Any) -> cute.Pointer:
    region = cute.make_ptr(Float32, address, AddressSpace.tmem, assumed_align=16)
    return cute.recast_ptr(region, dtype=dtype)


def _fence_before_sync() -> None:
    ptx("tcgen05.fence::before_thread_sync;")


def _fence_after_sync() -> None:
    ptx("tcgen05.fence::after_thread_sync;")
