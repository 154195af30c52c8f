"""What a block mask adds to a `QueryBlock`: the steps come from a list, and bits travel with K."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Int32, cute

from fa_sm90._toolkit.attention.forward_pass import ForwardWork, QueryFragment
from fa_sm90._toolkit.attention.listed_passes import ListedForwardPass
from fa_sm90._toolkit.attention.tile_lists import ListEntry
from fa_sm90._toolkit.primitives import warp_roles
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.scalar import select, smaller, warp_index
from fa_sm90.mask_stage import FetchedStep, MaskStage
from fa_sm90.query_block import QueryBlock, Rows


@dataclass(frozen=True)
class MaskedQueryBlock(QueryBlock):
    forward: ListedForwardPass

    def at_item(
        self, rows: QueryFragment, item: Int32, first_key: Int32
    ) -> tuple[QueryFragment, Int32]:
        return self.at_entry(rows, item, self.stage(item).entry())

    def at_entry(self, rows: Rows, item: Int32, entry: ListEntry) -> tuple[Rows, Int32]:
        first_key, row, key = self.forward.origin(rows, entry)
        return replace(rows, bits=self.stage(item).bits(entry, self.band, row, key)), first_key

    def stage(self, item: Int32) -> MaskStage:
        return MaskStage.of(self.forward.lists, Channel.of(self.variant.memory, "mask", 0), item)

    @property
    def band(self) -> Int32:
        return (warp_index() >> 2) - 1

    def fragments_in_use(self, work: ForwardWork) -> int:
        return self.fragments

    def _take_tile(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        self.attend(work, tile_index, first, warp_index() - warp_roles.WARPS)

    @cute.jit
    def _produce(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        """The next step is looked up while V waits for its buffer."""
        fetched = self._fetch(work, Int32(0))
        for step in cutlass.range(work.steps, unroll=1):
            item, run = first + step, self.forward.key_run_of(work, fetched.entry)
            self.queue.report_progress(tile_index, step, work.steps)
            self.k.acquire(item)
            self.stage(item).fill(fetched, self.k, item)
            self._fill(0, run, item)
            fetched = self._fetch(work, smaller(step + 1, work.steps - 1))
            self._fill(1, run, item)

    def _fetch(self, work: ForwardWork, step: Int32) -> FetchedStep:
        lists, tile = self.forward.lists, self.forward.tile(work)
        entry, following = (lists.entry(tile, smaller(step + n, work.steps - 1)) for n in range(2))
        fetched = FetchedStep.of(lists, tile, entry, *lists.head_and_start(tile, entry.candidate))
        return fetched._replace(note=select(step + 1 < work.steps, following.word, 0))
