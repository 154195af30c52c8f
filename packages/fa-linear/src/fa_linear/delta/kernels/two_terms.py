"""Products of subtiles that keep 16 bits: each operand is the sum of two bf16."""

from collections.abc import Callable, Sequence

from cutlass import BFloat16, Float32, Int32, cute

from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.layouts import SUBTILE_BYTES
from fa_linear.delta.kernels.subtiles import SharedSubtile, SubtileMath, Words

_TERMS = SubtileMath(BFloat16)

Operand = Sequence[Words]  # the rounded values, and what the rounding left


def split(values: list[Float32]) -> Operand:
    rounded = _TERMS.narrow(values)
    rests = [value - near for value, near in zip(values, _TERMS.widen(rounded), strict=True)]
    return rounded, _TERMS.narrow(rests)


def joined(operand: Operand) -> list[Float32]:
    return [near + rest for near, rest in zip(*map(_TERMS.widen, operand), strict=True)]


def store(address: Int32, operand: Operand) -> None:
    subtiles.store_subtiles(address, list(operand))


def load(address: Int32, side: Callable[[SharedSubtile], Words]) -> Operand:
    return [side(SharedSubtile(address + i * SUBTILE_BYTES)) for i in range(2)]


def add_product(sums: cute.Tensor, left: Operand, right: Operand) -> None:
    """Its three parts are spread over the subtiles of `sums`. With more, they wait less."""
    for i, (left_part, right_part) in enumerate(((1, 0), (0, 1), (0, 0))):
        _TERMS.multiply(sums, i % (cute.size(sums) // 8), left[left_part], right[right_part])
