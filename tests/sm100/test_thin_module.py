"""Holds the twin to the real `TensorCore`: what the twin reads is what Blackwell is told to read.

The real module is compiled with constant addresses, and its descriptors are decoded by the PTX
manual's rules (9.7.16.3.3 and 9.7.16.4).
"""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from cutlass import BFloat16, Float16, Float32, Int32, cute
from cutlass.cute.nvgpu import tcgen05

from fa_core.backend.compiler import Kernel
from fa_sm100._toolkit.primitives import symbolic
from fa_sm100._toolkit.primitives.memory import registers
from fa_sm100._toolkit.primitives.tile import Tile, Transposed
from fa_sm100.tcgen05 import LANE_STRIDE, TensorCore, TmemRegion

from .twin import TwinCore, block_of, cell_of

RESULT, LEFT_TMEM, LEFT_TILE, RIGHT_TILE = 256, 128, 0x4000, 0x20400


class Product(NamedTuple):
    dtype: type
    left: str
    left_rows: int
    right: str
    right_rows: int
    columns: int
    depth: int

    def operands(self, number):
        def operand(kind, address, rows):
            tile = Tile(number(address), rows, self.dtype)
            return Transposed(tile) if kind == "transposed" else tile

        left = operand(self.left, LEFT_TILE, self.left_rows)
        if self.left == "tmem":
            left = TmemRegion(number(LEFT_TMEM), self.depth // 2)
        return left, operand(self.right, RIGHT_TILE, self.right_rows)


PRODUCTS = {
    "scores": Product(BFloat16, "tile", 256, "tile", 128, 128, 104),
    "scores at dim 256": Product(Float16, "tile", 128, "tile", 80, 80, 256),
    "output": Product(BFloat16, "tmem", 0, "transposed", 128, 128, 128),
    "output at dim 256": Product(Float16, "tmem", 0, "transposed", 80, 256, 80),
    "output at dim 192": Product(BFloat16, "tmem", 0, "transposed", 96, 192, 96),
    "transposed scores": Product(BFloat16, "tile", 128, "tile", 64, 64, 8),
    "dk": Product(BFloat16, "tmem", 0, "transposed", 64, 64, 64),
    "dq": Product(BFloat16, "transposed", 128, "tile", 64, 64, 128),
}
# The lane, the column, how many columns, and the type of a fragment's values.
FRAGMENTS = [(48, 64, 104, Float32), (112, 128, 40, BFloat16)]


@dataclass(frozen=True)
class Probe:
    name = "probe"

    def program(self):
        def use_the_core():
            core = TensorCore()
            for p in PRODUCTS.values():
                core.multiply(TmemRegion(Int32(RESULT), p.columns), *p.operands(Int32), p.depth)
            for lane, column, columns, dtype in FRAGMENTS:
                values = registers(columns * 16 // dtype.width, dtype, 1.0)
                core.store(TmemRegion(Int32(lane * LANE_STRIDE + column), columns), values)

        @cute.kernel
        def probe():
            use_the_core()

        @cute.jit
        def launch(tensor, stream):
            probe().launch(grid=1, block=32, stream=stream)

        return launch, (symbolic.scratch_bytes(), symbolic.current_stream())


@pytest.fixture(scope="module")
def instructions(tmp_path_factory):
    """Each tcgen05.mma and tcgen05.st, as its opcode and the constants in its operands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        ptx = Kernel(Probe(), "sm_100a").compile().ptx
    constants = {name: int(n) for name, n in re.findall(r"mov\.\w+\s+(%\w+), (-?\d+);", ptx)}
    return [
        (opcode, [constants.get(name) for name in re.findall(r"%\w+", operands)])
        for opcode, operands in re.findall(r"(tcgen05\.(?:mma|st)\S+)\s+([^;]+);", ptx)
    ]


def bits(value, first, count):
    return (value >> first) & ((1 << count) - 1)


def address_by_manual(descriptor, transposed, kept, summed):
    start, leading, stride = (bits(descriptor, first, 14) << 4 for first in (0, 16, 32))
    assert bits(descriptor, 46, 18) == 1 | 2 << 15  # no base offset, and the 128-byte swizzle
    if transposed:
        offset = 2 * (kept % 64) + leading * (kept // 64) + 128 * (summed % 8)
        offset += stride * (summed // 8)
    else:
        offset = 128 * (kept % 8) + stride * (kept // 8) + 2 * summed
    return (start + offset) ^ (bits(start + offset, 7, 3) << 4)


def address_in_twin(operand, kept, summed):
    block = block_of(operand, kept & ~15, summed & ~15)
    tile, row, column = block, kept & 15, summed & 15
    if isinstance(block, Transposed):
        tile, row, column = block.tile, column, row
    return tile.chunk(row, column >> 3) + 2 * (column & 7)


def test_products_read_what_the_twin_reads(instructions):
    issued = (operands for opcode, operands in instructions if ".mma" in opcode)
    for name, p in PRODUCTS.items():
        left, right = p.operands(int)
        for term in range(0, p.depth, 16):
            result, a, b, shape, *disabled_lanes, accumulates = next(issued)
            assert (result, bool(accumulates), disabled_lanes) == (RESULT, term > 0, [0] * 4), name
            fields = {4: 1, 7: p.dtype is BFloat16, 10: p.dtype is BFloat16, 17: p.columns >> 3}
            fields |= {15: p.left == "transposed", 16: p.right == "transposed", 24: 128 >> 4}
            assert shape == sum(value << first for first, value in fields.items()), name
            shared = [(right, b, p.columns)]
            if isinstance(left, TmemRegion):
                assert a == LEFT_TMEM + term // 2, name
            else:
                shared.append((left, a, 128))
            for operand, descriptor, extent in shared:
                for kept, summed in itertools.product(range(extent), range(16)):
                    is_transposed = isinstance(operand, Transposed)
                    told = address_by_manual(descriptor, is_transposed, kept, summed)
                    assert told == address_in_twin(operand, kept, term + summed), name
    assert next(issued, None) is None


def test_a_fragment_is_cut_into_adjacent_pieces(instructions):
    stores = [(opcode, operands[0]) for opcode, operands in instructions if ".st." in opcode]
    assert [(op.split(".")[4:6], *divmod(address, LANE_STRIDE)) for op, address in stores] == [
        (["16x256b", "x8"], 48, 64),
        (["16x256b", "x4"], 48, 128),
        (["16x256b", "x1"], 48, 160),
        (["16x128b", "x8"], 112, 128),
        (["16x128b", "x2"], 112, 160),
    ]


@pytest.mark.parametrize(
    ("op", "is_result"),
    [(tcgen05.Ld16x256bOp, True), (tcgen05.St16x256bOp, True), (tcgen05.St16x128bOp, False)],
)
def test_the_twin_spreads_a_fragment_over_threads_as_the_atoms_do(op, is_result):
    columns, found = 32 if is_result else 16, {}

    def read_layout():
        atom = cute.make_copy_atom(op(tcgen05.Repetition(4)), Float32)
        layout = atom.layout_dst_tv if op is tcgen05.Ld16x256bOp else atom.layout_src_tv
        for place in itertools.product(range(32), range(columns // 2)):
            found[place] = divmod(cute.crd2idx(place, layout), columns)

    @cute.jit
    def trace():
        read_layout()

    cute.compile(trace, options="--gpu-arch sm_100a")
    assert found
    assert found == {place: cell_of(*place, is_result) for place in found}


def test_the_twin_replaces_every_method():
    assert {name for name in vars(TensorCore) if name[0] != "_"} <= vars(TwinCore).keys()
