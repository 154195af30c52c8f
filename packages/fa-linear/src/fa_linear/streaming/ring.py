"""Prefetching through shared memory, which keeps many loads in flight at no cost in registers.

A thread reads only what it has fetched itself, so no barrier is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import shared_base
from fa_linear._toolkit.primitives.scalar import divide, ptx, select, thread_index
from fa_linear.streaming.tuning import StreamingTuning
from fa_linear.streaming.vectors import Floats, load_floats, size_of


@dataclass(frozen=True)
class PrefetchRing:
    """At each step a thread needs `slots` vectors of `count` elements.

    Fetch steps `0 .. stages - 1` first. Then, for each step, `take` it and fetch `step + stages`.
    """

    start: Int32
    tuning: Constexpr[StreamingTuning]
    slots: Constexpr[int]
    dtype: Constexpr[Any]
    count: Constexpr[int]

    @staticmethod
    def of(tuning: StreamingTuning, slots: int, dtype: Any, count: int) -> "PrefetchRing":
        start = shared_base() + thread_index() * (count * size_of(dtype))
        return PrefetchRing(start, tuning, slots, dtype, count)

    def fetch(self, step: Int32, sources: Sequence[tuple[Int64, Boolean]]) -> None:
        """Start a copy for each slot. An address that is not wanted gives zeros, unread."""
        size = self.count * size_of(self.dtype)
        cache = "cg" if size == 16 else "ca"  # only whole vectors may bypass L1
        copy = f"cp.async.{cache}.shared.global [{{$r0}}], [{{$r1}}], {size}, {{$r2}};"
        for target, (address, wanted) in zip(self._places(step), sources, strict=True):
            ptx(copy, target, address, select(wanted, Int32(size), 0))
        cute.arch.cp_async_commit_group()

    def take(self, step: Int32) -> list[Floats]:
        cute.arch.cp_async_wait_group(self.tuning.stages - 1)
        return [load_floats(place, self.dtype, self.count) for place in self._places(step)]

    def drain(self) -> None:
        """Wait for the zeros that were fetched past the last step, lest they land on new data."""
        cute.arch.cp_async_wait_group(0)

    def _places(self, step: Int32) -> list[Int32]:
        slot_bytes = self.tuning.threads * self.count * size_of(self.dtype)
        stage = divide(step, self.tuning.stages)[1]
        first = self.start + stage * (self.slots * slot_bytes)
        return [first + slot * slot_bytes for slot in range(self.slots)]
