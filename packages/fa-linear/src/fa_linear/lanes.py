"""Sums across the lanes of a warp."""

from collections.abc import Iterable

from cutlass import Float32, cute

from fa_linear._toolkit.primitives.scalar import lane_index, select

ALONG_ROW = (1, 2)
ALONG_COLUMN = (4, 8, 16)
WHOLE_WARP = ALONG_ROW + ALONG_COLUMN


def among(lanes: int) -> list[int]:
    """The distances that join each aligned group of this many lanes, a power of two."""
    return [distance for distance in WHOLE_WARP if distance < lanes]


def sums_across(values: list[Float32], distances: Iterable[int]) -> list[Float32]:
    """The values' shuffles alternate, so that their latencies overlap."""
    for distance in distances:
        values = [value + cute.arch.shuffle_sync_bfly(value, distance) for value in values]
    return values


def sum_across(value: Float32, distances: Iterable[int]) -> Float32:
    return sums_across([value], distances)[0]


def scattered_sums(values: list[Float32]) -> Float32:
    """Of 16 values across the warp. Lanes `2 * i` and `2 * i + 1` get that of value `i`."""
    while (kept := len(values) // 2) > 0:
        is_upper = (lane_index() & (2 * kept)) != 0
        values = [
            select(is_upper, high, low)
            + cute.arch.shuffle_sync_bfly(select(is_upper, low, high), 2 * kept)
            for low, high in zip(values[:kept], values[kept:], strict=True)
        ]
    return sum_across(values[0], (1,))


def sum_of_lower_lanes(value: Float32) -> Float32:
    return _exclusive_sum(value, -1)


def sum_of_higher_lanes(value: Float32) -> Float32:
    return _exclusive_sum(value, 1)


def _exclusive_sum(value: Float32, direction: int) -> Float32:
    def from_lane(own: Float32, distance: int) -> Float32:
        other = lane_index() + direction * distance
        exists = (other >= 0) & (other < 32)
        return select(exists, Float32(cute.arch.shuffle_sync(own, other & 31)), 0.0)

    for distance in WHOLE_WARP:
        value += from_lane(value, distance)
    return from_lane(value, 1)
