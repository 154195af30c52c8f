"""Sums across the lanes of a warp, and loads that some lanes skip."""

from collections.abc import Iterable
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.scalar import lane_index, ptx, select

ALONG_ROW = (1, 2)
ALONG_COLUMN = (4, 8, 16)
WHOLE_WARP = ALONG_ROW + ALONG_COLUMN

NORM_EPSILON = 1e-6


def sum_across(value: Float32, distances: Iterable[int]) -> Float32:
    for distance in distances:
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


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


def load_or_zero(wanted: Boolean, address: Int64, dtype: Any, count: int = 1) -> list[Any]:
    """Read 32-bit values from global memory in one access, unless the address is not wanted."""
    targets = [f"{{$w{i}}}" for i in range(count)]
    form = f"v{count}.b32 {{{', '.join(targets)}}}" if count > 1 else f"b32 {targets[0]}"
    zeros = "".join(f"mov.b32 {target}, 0; " for target in targets)
    code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r1}}, 0; {zeros}@p ld.global.{form}, [{{$r0}}]; }}"
    loaded = ptx(code, address, select(wanted, Int32(1), 0), results=(dtype,) * count)
    return list(loaded) if count > 1 else [loaded]


def copy_if(target: Int32, source: Int64, wanted: Boolean, size: Int32 | int = 16) -> None:
    """Start copying `size` of 16 bytes and zero the rest. L2 fetches the whole line."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[target, source, Int32(size)],
        predicate=wanted,
    )
