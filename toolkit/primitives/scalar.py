"""Arithmetic on one thread's values, and across the lanes of a warp."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir.dialects import llvm

LOG2_E = math.log2(math.e)
INT_MAX = 2**31 - 1


def ptx(code: str, *operands: Any, results: tuple[Any, ...] = ()) -> Any:
    """Inline PTX, where `{$r0}` is the first operand and `{$w0}` the first result."""
    return cute.arch.inline_ptx(code, read_only_args=list(operands), write_only_types=list(results))


def as_predicate(condition: Boolean) -> Boolean:
    """For inline PTX. DSL 4.9 prints a predicate that it can prove as `@-1`, which ptxas rejects.

    The hint hides the value from the DSL, and LLVM drops it before it optimises.
    """
    return Boolean(llvm.intr_expect(Boolean(condition).ir_value(), Boolean(True).ir_value()))


def pinned(value: Float32) -> Float32:
    """Stop LLVM from deferring the computation of a value to where it is used."""
    return ptx("mov.b32 {$w0}, {$r0};", value, results=(Float32,))


def rounded_product(a: Float32, b: Float32 | float) -> Float32:
    """A product that no compiler fuses into a sum, so that it is the same wherever it is taken."""
    return ptx("mul.rn.f32 {$w0}, {$r0}, {$r1};", a, Float32(b), results=(Float32,))


def select(condition: Boolean, if_true: Any, if_false: Any) -> Any:
    """Choose without a branch. The result has the type of `if_true`."""
    kind = type(cutlass.as_numeric(if_true))
    return kind(cutlass.select_(condition, kind(if_true).ir_value(), kind(if_false).ir_value()))


def smaller(a: Int32 | int, b: Int32 | int) -> Int32:
    return Int32(cutlass.min(Int32(a), Int32(b)))


def larger(a: Int32 | int, b: Int32 | int) -> Int32:
    return Int32(cutlass.max(Int32(a), Int32(b)))


def clamp(value: Int32, low: Int32 | int, high: Int32 | int) -> Int32:
    return smaller(larger(value, low), high)


def divide(value: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative integers, without the sign fix-ups of `//`."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def ceil_div(value: Int32, divisor: Int32 | int) -> Int32:
    return divide(value + (divisor - 1), divisor)[0]


class Divisor(NamedTuple):
    """Made on the host, so that a kernel divides numbers below 2 ** 30 by one multiplication."""

    value: Int32
    factor: Uint32
    shift: Int32

    @staticmethod
    def of(value: Int32) -> "Divisor":
        shift = sum((Int32(value > 1 << bit) for bit in range(30)), Int32(30))
        factor = ((Int64(1) << Int64(shift)) + Int64(value - 1)) // Int64(larger(value, 1))
        return Divisor(Int32(value), Uint32(factor), shift)

    def divide(self, number: Int32) -> tuple[Int32, Int32]:
        code = "{ .reg .b64 wide; mul.wide.u32 wide, {$r0}, {$r1}; shr.u64 wide, wide, {$r2}; "
        code += "cvt.u32.u64 {$w0}, wide; }"
        quotient = ptx(code, number, self.factor, self.shift, results=(Int32,))
        return quotient, number - quotient * self.value


def exp2(value: Float32) -> Float32:
    return Float32(cute.math.exp2(value, approx=True, ftz=True))


def log2(value: Float32) -> Float32:
    return Float32(cute.math.log2(value, approx=True, ftz=True))


def thread_index() -> Int32:
    return cute.arch.thread_idx()[0]


def lane_index() -> Int32:
    return thread_index() & 31


def warp_index() -> Int32:
    return cute.arch.make_warp_uniform(thread_index() >> 5)


def warp_min(value: Int32) -> Int32:
    return Int32(cute.arch.warp_redux_sync(value, "min"))


def warp_max(value: Int32) -> Int32:
    return Int32(cute.arch.warp_redux_sync(value, "max"))


def holds_in_block(condition: Boolean) -> Boolean:
    """Whether it does for every thread. They all wait here."""
    code = "{ .reg .pred own, all; setp.ne.s32 own, {$r0}, 0; bar.red.and.pred all, 0, own; "
    code += "selp.s32 {$w0}, 1, 0, all; }"
    return ptx(code, Int32(condition), results=(Int32,)) != 0


def across_lanes(
    value: Float32, combine: Callable[[Float32, Float32], Float32], distances: tuple[int, ...]
) -> Float32:
    """A butterfly reduction over the lanes whose indices differ in these bits."""
    for distance in distances:
        value = combine(value, Float32(cute.arch.shuffle_sync_bfly(value, distance)))
    return value
