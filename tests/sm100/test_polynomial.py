"""The kernels' own polynomial for 2 ** x, evaluated in NumPy's fp32."""

from dataclasses import dataclass

import numpy as np
import pytest

from fa_sm100.polynomial import polynomial_exp2
from fa_sm100.softmax import _BY_POLYNOMIAL


@dataclass(frozen=True)
class Floats:
    """What the polynomial needs of a `Pair`, for any number of values."""

    values: np.ndarray

    def __add__(self, other):
        return Floats(self.values + fp32(other))

    def __sub__(self, other):
        return Floats(self.values - fp32(other))

    def __mul__(self, other):
        return Floats(self.values * fp32(other))

    def fma(self, factor, term):
        return Floats(fp32(self.values.astype(np.float64) * fp32(factor) + fp32(term)))

    def at_least(self, lowest):
        return Floats(np.maximum(self.values, fp32(lowest)))

    def bits_shifted_left(self, places):
        return Floats((self.values.view(np.uint32) << np.uint32(places)).view(np.float32))


def fp32(values):
    return values.values if isinstance(values, Floats) else np.array(values, np.float32, ndmin=1)


def exp2(exponents):
    with np.errstate(invalid="ignore"):
        return polynomial_exp2(Floats(fp32(exponents))).values


def with_neighbours(values):
    return np.concatenate([np.nextafter(fp32(values), fp32(way)) for way in (-1e9, values, 1e9)])


@pytest.mark.parametrize(
    "exponents",
    [
        np.linspace(-1, 1, 200_001),
        np.linspace(-126, 127, 500_001),  # the softmax lets through 8, or 16 beside a huge row_max
        with_neighbours(np.arange(-125.5, 127, 0.5)),  # where the rounding turns
    ],
    ids=["near 0", "every normal result", "halves"],
)
def test_the_relative_error_is_well_below_the_rounding_of_fp16(exponents):
    error = exp2(exponents) / np.exp2(fp32(exponents).astype(np.float64)) - 1
    assert np.abs(error).max() < 1.02e-4


def test_its_share_of_the_keys_barely_moves_a_row_sum():
    exponents = fp32(np.linspace(-4, 0, 100_001))
    exact = np.exp2(exponents.astype(np.float64))
    mixed = np.where(np.isin(np.arange(len(exact)) % 16, _BY_POLYNOMIAL), exp2(exponents), exact)
    assert abs(mixed.sum() / exact.sum() - 1) < 1e-5


def test_whole_exponents_are_exact():
    whole = np.arange(-126, 128)
    assert np.array_equal(exp2(whole), np.exp2(whole))
    assert exp2([0.0, -0.0, 1e-45, -1e-45]).tolist() == [1, 1, 1, 1]


def test_a_dominant_key_still_rounds_to_1():
    """Its exponent is the rounding of `row_max`, which is at most this."""
    assert exp2([-(2.0**-14), 2.0**-14]).astype(np.float16).tolist() == [1, 1]


def test_masked_and_tiny_scores_give_exactly_0():
    lowest = np.finfo(np.float32).min
    exponents = [-np.inf, lowest, -1e10, -(2.0**23), -384, -256, -128, -127, -126.51]
    assert not exp2(exponents).view(np.uint32).any()


def test_results_below_the_normal_range_stay_there():
    results = exp2(np.linspace(-127, -126, 10_001))
    assert results.min() == 0 and results.max() == np.finfo(np.float32).tiny


def test_nan_stays_nan():
    patterns = np.array([0x7FFFFFFF, 0x7FC00000, 0xFFC00000, 0x7FC0007F], np.uint32)
    assert np.isnan(exp2(patterns.view(np.float32))).all()
