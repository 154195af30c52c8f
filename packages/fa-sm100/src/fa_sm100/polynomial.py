"""2 ** x by multiply-adds, which run beside the unit that computes exponentials."""

from fa_sm100.pairs import Pair

# Of all cubics that are 1 at 0, this has the least relative error against 2 ** x on [-0.5, 0.5]:
# 1.02e-4, a fifth of what rounding to fp16 may add.
LINEAR, QUADRATIC, CUBIC = 0.6932829, 0.24221046, 0.05500872

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# A sum with this is rounded to a whole number, and its low bits are that power of 2's exponent.
_ROUNDER = 2.0**_MANTISSA_BITS + _EXPONENT_BIAS


def polynomial_exp2(exponents: Pair) -> Pair:
    """For exponents up to 127. Exact for whole ones, NaN for NaN, and 0 below -126.5."""
    clamped = exponents.at_least(-_EXPONENT_BIAS)  # an exponent field of 0 makes the power 0
    rounded = clamped + _ROUNDER
    rest = clamped - (rounded - _ROUNDER)
    power_of_rest = rest.fma(CUBIC, QUADRATIC).fma(rest, LINEAR).fma(rest, 1.0)
    # Adding to its exponent field would save this product, but turn NaN into a number.
    return power_of_rest * rounded.bits_shifted_left(_MANTISSA_BITS)
