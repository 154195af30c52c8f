"""A second `fa_sm100.tcgen05.TensorCore`, which runs on Hopper. It is slow and unforgiving.

Tensor memory is a scratch buffer that starts as NaN, and an access out of bounds traps. A product
is loops of mma.sync over the kernel's own swizzled tiles, and happens only when it is committed.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from fa_sm100._toolkit.primitives import fragment, mma
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.memory import load, registers, store
from fa_sm100._toolkit.primitives.scalar import lane_index, rounded_product, select, warp_index
from fa_sm100._toolkit.primitives.tile import PRODUCT_STEP, Tile, Transposed
from fa_sm100.tcgen05 import LANE_STRIDE, TensorCore, TmemRegion
from fa_sm100.variants import COLUMNS, LANES

BLOCK_BYTES = 4 * LANES * COLUMNS
_NAN = -1  # in fp32, and in both halves as bf16 or fp16

# Filled while a kernel is traced. A product and its commit are in one basic block.
_uncommitted = []


@dataclass(frozen=True)
class TwinCore(TensorCore):
    scratch: Int64

    @cute.jit
    def allocate(self, slot):
        for offset in cutlass.range(16 * lane_index(), BLOCK_BYTES, 16 * 32, unroll=1):
            store(self._memory() + Int64(offset), [Int32(_NAN)] * 4)
        store(slot, [Int32(0)])

    def free(self, address):
        assert not _uncommitted
        _trap_unless(address == 0)

    def load(self, source, values):
        _trap_unless(_is_in_own_quarter(source))
        self._read(source, values)

    def store(self, target, values):
        _trap_unless(_is_in_own_quarter(target))
        self._write(target, values)

    def multiply(self, result, left, right, depth, accumulate=False):
        assert result.columns % 16 == 0 and result.columns <= 256
        _uncommitted.append((result, left, right, depth, Boolean(accumulate)))

    def commit(self, barrier):
        while _uncommitted:
            _product(self, *_uncommitted.pop(0))
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(barrier)

    def add_pairs(self, a, b):
        return a[0] + b[0], a[1] + b[1]

    def subtract_pairs(self, a, b):
        return a[0] - b[0], a[1] - b[1]

    def multiply_pairs(self, a, b):
        return tuple(map(rounded_product, a, b))

    def fma_pairs(self, a, b, c):
        return tuple(Float32(cute.math.fma(*each)) for each in zip(a, b, c, strict=True))

    def _read(self, region, values):
        words = cute.recast_tensor(values, Int32)
        for i, address in enumerate(self._addresses(region, values)):
            (words[i],) = load(address, Int32)

    def _write(self, region, values):
        words = cute.recast_tensor(values, Int32)
        for i, address in enumerate(self._addresses(region, values)):
            store(address, [words[i]])

    def _addresses(self, region, values):
        count = cute.size(values) * values.element_type.width // 32
        assert 2 * count <= region.columns
        lane, column = region.address >> 16, region.address & 0xFFFF
        _trap_unless((Uint32(lane) <= LANES - FRAGMENT_ROWS) & (column + 2 * count <= COLUMNS))
        is_result = values.element_type is Float32
        down, across = cell_of(lane_index(), 0, is_result)
        first = self._memory() + Int64(4 * ((lane + down) * COLUMNS + column + across))
        places = (cell_of(0, word, is_result) for word in range(count))
        return [first + 4 * (down * COLUMNS + across) for down, across in places]

    def _memory(self):
        return self.scratch + Int64(cute.arch.block_idx()[0]) * BLOCK_BYTES


def cell_of(thread, word, is_result):
    """The lane and column of a thread's word in a fragment of a result or of a left operand."""
    if is_result:
        return (thread >> 2) + 8 * fragment.half(word), 2 * (thread & 3) + fragment.column(word)
    return (thread >> 2) + 8 * (word & 1), (thread & 3) + 4 * (word >> 1)


def block_of(operand, kept, summed):
    """The view of a shared operand from a row or column of the result, and a term of the sum."""
    if isinstance(operand, Transposed):
        return Transposed(operand.tile.view(row=summed).from_column(kept))
    return operand.view(row=kept).from_column(summed)


def _product(core, result, left, right, depth, accumulate):
    dtype = (right if isinstance(right, Tile) else right.tile).dtype

    def place(row, column):
        return TmemRegion(result.address + row * LANE_STRIDE + column, 16)

    def start(total, row, column):
        core._read(place(row, column), total)
        for i in range(cute.size(total)):
            total[i] = select(accumulate, total[i], 0.0)

    def add(total, row, column, term):
        if isinstance(left, TmemRegion):
            assert depth <= 2 * left.columns
            a = registers(8, dtype)
            core._read(TmemRegion(left.address + row * LANE_STRIDE + (term >> 1), 8), a)
        else:
            a = block_of(left, row, term)
        mma.multiply([total], [a], block_of(right, column, term), PRODUCT_STEP, accumulate=True)

    def finish(total, row, column):
        core._write(place(row, column), total)

    _by_blocks(result.columns, depth, start, add, finish)


@cute.jit
def _by_blocks(columns, depth, start, add, finish):
    total = fragment.accumulator(16)
    for row in cutlass.range(0, LANES, FRAGMENT_ROWS, unroll=1):
        for column in cutlass.range(0, columns, 16, unroll=1):
            start(total, row, column)
            for term in cutlass.range(0, depth, PRODUCT_STEP, unroll=1):
                add(total, row, column, term)
            finish(total, row, column)


def _is_in_own_quarter(region):
    lane = region.address >> 16
    return ((lane >> 5) == (warp_index() & 3)) & ((lane & 15) == 0)


@cute.jit
def _trap_unless(condition):
    if not condition:
        cute.arch.inline_ptx("trap;")
