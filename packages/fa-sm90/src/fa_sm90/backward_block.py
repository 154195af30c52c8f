"""What the warps of a backward block share."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Int32

from fa_core.backend.cells import CELL
from fa_sm90._toolkit.attention.backward_loads import BackwardLoads, BackwardSources
from fa_sm90._toolkit.attention.backward_pass import (
    BackwardPass,
    BackwardStep,
    BackwardWork,
    FragmentCoords,
)
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.shared_memory import PANEL_COLUMNS, panel_count
from fa_sm90._toolkit.primitives.tma import RowTarget
from fa_sm90._toolkit.primitives.warp_roles import WARPS, WorkQueue
from fa_sm90.mask_stage import FetchedStep, MaskStage
from fa_sm90.variants import Sm90BackwardVariant


class GradientTargets(NamedTuple):
    dk: RowTarget
    dv: RowTarget

    @staticmethod
    def of(variant: Sm90BackwardVariant, backward: BackwardPass) -> "GradientTargets":
        keys, packed = variant.keys, variant.features.packed
        return GradientTargets._make(
            RowTarget.of(t, keys, packed) for t in (backward.dk, backward.dv)
        )


@dataclass(frozen=True)
class Sm90BackwardBlock(BackwardLoads):
    variant: Sm90BackwardVariant
    bias_source: Any  # if the variant has stages for it
    targets: Any  # if the variant is staged
    scaled_probs: Channel
    dscores: Channel
    results: Channel  # has no buffers: it says that those of k and v hold their gradients

    @staticmethod
    def of(
        variant: Sm90BackwardVariant,
        sources: BackwardSources,
        bias: Any,
        targets: Any,
        backward: BackwardPass,
    ) -> "Sm90BackwardBlock":
        memory, both = variant.memory, 2 * WARPS
        key_readers = 1 if variant.staged else both if variant.splits_keys else WARPS
        return Sm90BackwardBlock(
            variant,
            sources,
            backward,
            WorkQueue.of(memory, readers=both + 1 + variant.writers, stop=BackwardWork.stop()),
            bias_source=bias,
            targets=targets,
            scaled_probs=Channel.of(memory, "scaled_probs", readers=WARPS, writers=WARPS),
            dscores=Channel.of(memory, "dscores", both, both),
            results=Channel.of(memory, "results", readers=1, writers=both),
            **{name: Channel.of(memory, name, key_readers) for name in ("k", "v")},
            **{name: Channel.of(memory, name, both) for name in ("q", "record", "dout")},
        )

    @property
    def channels(self) -> tuple[Channel, ...]:
        operands = (
            self.k,
            self.v,
            self.q,
            self.dout,
            self.scaled_probs,
            self.dscores,
            self.results,
        )
        bias = (self.bias,) if self.variant.bias_stages else ()
        return (*operands, *bias, self.dq(0), self.dq(1), *self.queue.channels)

    @property
    def bias(self) -> Channel:
        return Channel.of(self.variant.memory, "bias", 2 * WARPS)

    def dq(self, warpgroup: Int32 | int) -> Channel:
        return Channel.of(self.variant.memory, "dq", readers=1, writers=WARPS).part(warpgroup, 2)

    def load_keys(self, work: BackwardWork, tile_index: Int32) -> None:
        """Single buffers are still in use, so their next tiles wait in L2. V's is free first."""
        if self.variant.staged:
            super().load_keys(work, tile_index)
            return
        for source in (self.sources.v, self.sources.k):
            tile, head = self.key_tile(self.k.buffers), self.backward.kv_head(work)
            source.prefetch(tile, work.keys, head, work.first_key)
        self.load_key_tile(self.v, self.sources.v, work, tile_index)
        self.load_key_tile(self.k, self.sources.k, work, tile_index)

    def coords(
        self, work: BackwardWork, fragment: Int32, step: Int32, item: Int32
    ) -> FragmentCoords:
        """Once q has arrived."""
        first_key = work.first_key + FRAGMENT_ROWS * fragment
        coords = FragmentCoords(work, step, self.record.buffer(item), first_key)
        if not self.variant.features.block_mask:
            return coords
        stage, key = self._stage(item), FRAGMENT_ROWS * fragment
        row = stage.note() & CELL - 1 if self.variant.rows % CELL else Int32(0)
        bits = stage.bits(stage.entry(), fragment >> 2, row, key)
        return coords._replace(bits=replace(bits, has_one_row=stage.lists.has_one_row))

    def load_queries(self, work: BackwardWork, index: Int32, item: Int32) -> None:
        if self.variant.features.block_mask:
            listed: Any = self.backward
            step, entry = listed.step(work, index), listed.entry(work, index)
            place = (listed.tile(work), entry, step.head, step.first_row)
            fetched = FetchedStep.of(listed.lists, *place)
            self.q.acquire(item)
            self._stage(item).fill(fetched, self.q, item)
            self.load_step(work, step, item)
        else:
            super().load_queries(work, index, item)

    def load_step(self, work: BackwardWork, step: BackwardStep, item: Int32) -> None:
        super().load_step(work, step, item)
        if self.variant.bias_stages:
            tile = self.query_tile(self.bias.acquire(item))
            self.bias.expect(item)
            for panel in range(panel_count(self.variant.keys)):
                key = work.first_key + panel * PANEL_COLUMNS
                origin = (work.queries.batch, step.head, step.first_row, key)
                self.bias_source.load(tile.view(panel=panel), origin, self.bias.full(item))

    def _stage(self, item: Int32) -> MaskStage:
        listed: Any = self.backward
        return MaskStage.of(listed.lists, Channel.of(self.variant.memory, "mask", 0), item)
