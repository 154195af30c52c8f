"""Two ways to bring a query tile's keys and values into shared memory, behind one interface.

Tiles of K and of V alternate. `take` waits for one and starts the load of a later one, and
`release` says that this warp has finished with it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm120._toolkit.attention.forward_pass import ForwardPass, ForwardWork
from fa_sm120._toolkit.attention.kv_sources import GatheringSource, KeyRun
from fa_sm120._toolkit.attention.mask import Interval
from fa_sm120._toolkit.primitives import async_copy
from fa_sm120._toolkit.primitives.channel import Channel, open_channels
from fa_sm120._toolkit.primitives.scalar import warp_index
from fa_sm120._toolkit.primitives.tile import Tile
from fa_sm120.variants import THREADS, WARPS, Sm120ForwardVariant

K, V = 0, 1


@dataclass(frozen=True)
class KvLoader(ABC):
    variant: Sm120ForwardVariant
    sources: tuple[Any, Any]
    forward: ForwardPass
    work: ForwardWork
    dtype: Any

    def open(self) -> None:
        for tile in range(self._ahead):
            self._start(tile % 2, Int32(tile // 2))

    def take(self, which: int, step: Int32) -> Tile:
        self._wait(which, step)
        later = which + self._ahead
        self._start(later % 2, step + later // 2)
        return self.tile(which, step)

    def own_steps(self) -> Interval:
        """Those in which this warp computes."""
        return Interval(Int32(0), self.work.steps)

    @cute.jit
    def pass_over(self, first: Int32, end: Int32) -> None:
        """The others. The warp may still have loads to start."""
        for step in cutlass.range(first, end, unroll=1):
            for which in cutlass.range_constexpr(2):
                self.take(which, step)
                self.release(which, step)

    def tile(self, which: int, step: Int32) -> Tile:
        return Tile(self._channel(which).buffer(step), self.variant.keys, self.dtype)

    @abstractmethod
    def release(self, which: int, step: Int32) -> None: ...

    @property
    def _ahead(self) -> int:
        """How many tiles are on their way. The buffer just read can be filled again."""
        return 2 * self.variant.stages - 1

    def _channel(self, which: int) -> Channel:
        return Channel.of(self.variant.memory, "kv"[which], readers=WARPS)

    def _run(self, step: Int32) -> KeyRun:
        return self.forward.key_run(self.work, step)

    @abstractmethod
    def _start(self, which: int, step: Int32) -> None: ...

    @abstractmethod
    def _wait(self, which: int, step: Int32) -> None: ...


@dataclass(frozen=True)
class TmaKvLoader(KvLoader):
    """The first warp issues the loads. No barrier holds the block together."""

    def open(self) -> None:
        open_channels((self._channel(K), self._channel(V)))
        KvLoader.open(self)

    def own_steps(self) -> Interval:
        return self.forward.steps_of_fragments(self.work, warp_index(), 1)

    def release(self, which: int, step: Int32) -> None:
        self._channel(which).release(step)

    @property
    def _ahead(self) -> int:
        """One fewer, so that the first warp does not wait for the slowest at every tile."""
        return 2 * self.variant.stages - 2

    @cute.jit
    def _start(self, which: Constexpr[int], step: Int32) -> None:
        if (warp_index() == 0) & (step < self.work.steps):
            tile = self.tile(which, step)
            self.sources[which].fill(self._channel(which), step, tile, self._run(step))

    def _wait(self, which: int, step: Int32) -> None:
        self._channel(which).wait(step)


@dataclass(frozen=True)
class AsyncCopyKvLoader(KvLoader):
    """Every thread copies, and the block meets at each tile."""

    def release(self, which: int, step: Int32) -> None:
        """The barrier in the next `take` says as much."""

    @cute.jit
    def _start(self, which: Constexpr[int], step: Int32) -> None:
        if step < self.work.steps:
            self._copy(self.sources[which], self.tile(which, step), self._run(step))
        async_copy.commit()

    def _copy(self, source: Any, tile: Tile, run: KeyRun) -> None:
        if isinstance(source, GatheringSource):
            rows = tile.rows // WARPS
            assert rows % 4 == 0
            source.gather(tile, run, rows * warp_index(), rows)
        else:
            async_copy.load_rows(tile, source, *run, THREADS)

    def _wait(self, which: int, step: Int32) -> None:
        async_copy.wait(pending=self._ahead - 1)
