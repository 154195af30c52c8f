"""A persistent block that keeps a tile of queries while keys and values stream past."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cutlass import Int32, cute

from fa_sm90._toolkit.attention.forward_loads import (
    ForwardLoads,
    ForwardSources,
    kv_channel,
    producer_warps,
)
from fa_sm90._toolkit.attention.forward_pass import ForwardPass, ForwardWork, QueryFragment
from fa_sm90._toolkit.primitives import warp_roles
from fa_sm90._toolkit.primitives.channel import Channel, open_channels, pass_over
from fa_sm90._toolkit.primitives.memory import load, shared_base, store_if
from fa_sm90._toolkit.primitives.scalar import lane_index, smaller, warp_index
from fa_sm90._toolkit.primitives.sequences import Span
from fa_sm90._toolkit.primitives.warp_roles import WorkQueue
from fa_sm90.variants import QueryTiles

FIRST_CONVERTER_WARP = 2

Subclass = TypeVar("Subclass", bound="QueryBlock")
Rows = TypeVar("Rows", bound=QueryFragment)


def launch_blocks(kernel: Any, variant: QueryTiles, blocks: Int32, stream: Any) -> None:
    kernel.launch(
        grid=blocks,
        block=warp_roles.THREADS * (1 + variant.warpgroups),
        smem=variant.memory.size,
        min_blocks_per_mp=variant.blocks,
        preferred_smem_carveout=100,  # or the DSL would ask a driver for it while compiling
        use_pdl=True,
        stream=stream,
    )


@dataclass(frozen=True)
class QueryBlock(ForwardLoads):
    """A scheduler warp, a producer warp, and a consumer warpgroup for every 64 rows."""

    variant: QueryTiles

    @classmethod
    def of(
        cls: type[Subclass],
        variant: QueryTiles,
        sources: ForwardSources,
        forward: ForwardPass,
        *own: Any,
    ) -> Subclass:
        memory, warps = variant.memory, warp_roles.WARPS * variant.warpgroups
        readers = warps + producer_warps(variant) + variant.converters + variant.stages_bias
        queue = WorkQueue.of(memory, readers, stop=ForwardWork.stop())
        q = Channel.of(memory, "q", warps)
        k, v = (cls.operand_channel(variant, name, warps) for name in "kv")
        return cls(variant, sources, forward, queue, variant.q_stages == 1, q, k, v, *own)

    @staticmethod
    def operand_channel(variant: QueryTiles, name: str, readers: int) -> Channel:
        """The one from which consumers take K or V."""
        return kv_channel(variant, name, readers)

    @property
    def streams(self) -> tuple[Channel, ...]:
        """Those from which a consumer takes an item in every step."""
        return self.k, self.v

    @property
    def channels(self) -> tuple[Channel, ...]:
        unconverted = (x for x in self.loaded if x is not self.k and x is not self.v)
        return self.q, *self.streams, *unconverted, *self.queue.channels

    @cute.jit
    def run(self) -> None:
        open_channels(self.channels)
        producer_registers, consumer_registers = self.variant.registers
        warp = warp_index()
        if warp < warp_roles.WARPS:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == warp_roles.SCHEDULER_WARP:
                cute.arch.griddepcontrol_wait()  # the other warps wait for this one
                self.queue.fill(self.forward, self.load_queries)
            self.run_producers(warp)
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.queue.drain(self._take_tile)

    def attend(self, work: ForwardWork, tile_index: Int32, first: Int32, warp: Int32) -> None:
        """This warpgroup's steps of a tile, from the item `first` on."""
        raise NotImplementedError

    def rows(self, work: ForwardWork, warp: Int32) -> QueryFragment:
        rows = self.forward.rows(work, warp)
        if self.variant.features.kv_source:
            words = [
                *work.queries,
                work.keys.batch,
                work.kv_head,
                work.split,
                rows.first,
                rows.head,
            ]
            for first in (0, 4):
                store_if(lane_index() == 0, self._stash + 32 * warp + 4 * first, words[first:][:4])
        return rows.stashed(self._stash)

    def recalled(self, work: ForwardWork, rows: Rows, warp: Int32) -> tuple[ForwardWork, Rows]:
        """For a tile's end. A request has more to remember than there are registers for."""
        if not self.variant.features.kv_source:
            return work, rows
        words = (word for at in (0, 16) for word in load(self._stash + 32 * warp + at, Int32, 4))
        *queries, request, kv_head, split, first, head = words
        keys = work.keys._replace(batch=request)
        work = work._replace(queries=Span(*queries), keys=keys, kv_head=kv_head, split=split)
        return work, replace(rows, first=first, head=head)

    @property
    def _stash(self) -> Int32:
        """The part that would hold the first warpgroup's intervals is free for `recalled`."""
        return shared_base() + self.variant.memory.buffers["seen"]

    def at_item(
        self, rows: QueryFragment, item: Int32, first_key: Int32
    ) -> tuple[QueryFragment, Int32]:
        """As `ForwardPass.at_step`, once K has arrived. `first_key` is that of unlisted steps."""
        return rows, first_key

    def fragments_in_use(self, work: ForwardWork) -> Int32 | int:
        """Those of the warpgroups that have any row."""
        left = self.forward.fragments_left(work) + (warp_roles.WARPS - 1) & -warp_roles.WARPS
        return smaller(left, self.fragments)

    @cute.jit
    def _take_tile(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        warp = warp_index() - warp_roles.WARPS
        if warp < self.fragments_in_use(work):
            self._take_own_steps(work, tile_index, first, warp)
        else:
            pass_over((self.q,), tile_index, tile_index + 1)
            pass_over(self.streams, first, first + work.steps)

    def _take_own_steps(
        self, work: ForwardWork, tile_index: Int32, first: Int32, warp: Int32
    ) -> None:
        """Along a diagonal, a warpgroup needs only some."""
        own = self.forward.steps_of_fragments(work, warp & -warp_roles.WARPS, warp_roles.WARPS)
        first_key = work.first_key + own.lo * self.forward.key_stride
        pass_over(self.streams, first, first + own.lo)
        self.attend(
            work._replace(steps=own.hi - own.lo, first_key=first_key),
            tile_index,
            first + own.lo,
            warp,
        )
        pass_over(self.streams, first + own.hi, first + work.steps)
