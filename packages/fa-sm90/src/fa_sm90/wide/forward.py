"""The wide forward: four warpgroups on 64 rows.

The producer copies rows. The scorer takes S and the softmax, and passes P on. Two accumulators
each multiply it by half of the values' columns, while the scorer is on the next step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_sm90._toolkit.attention.forward_pass import QueryFragment
from fa_sm90._toolkit.decode.attend import DecodePass
from fa_sm90._toolkit.decode.split_planner import SplitPlanner
from fa_sm90._toolkit.primitives import async_copy, fragment, wgmma
from fa_sm90._toolkit.primitives.channel import Channel, open_channels
from fa_sm90._toolkit.primitives.dependent_launch import follow_previous_kernel
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import registers, slice_of
from fa_sm90._toolkit.primitives.scalar import lane_index, select, smaller, warp_index
from fa_sm90._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_sm90._toolkit.primitives.tile import Tile, Transposed
from fa_sm90._toolkit.primitives.warp_roles import THREADS, WARPS
from fa_sm90._toolkit.wide.columns import ColumnShare
from fa_sm90._toolkit.wide.forward_pass import Claim, WideForwardPass, WideWork
from fa_sm90.wide.handover import Handover
from fa_sm90.wide.variants import KEYS, Part, Sm90WideVariant


def launch(
    variant: Sm90WideVariant, attention: DecodePass, planner: SplitPlanner, stream: Any
) -> None:
    attention_wide_forward(variant, WideForwardPass(attention, variant.keys)).launch(
        grid=smaller(planner.limits.blocks, planner.limits.resident_blocks),
        block=4 * THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def attention_wide_forward(variant: Constexpr[Sm90WideVariant], forward: WideForwardPass) -> None:
    block = WideBlock(variant, forward)
    open_channels(block.channels)
    follow_previous_kernel(True)
    warpgroup = warp_index() >> 2
    if warpgroup == 0:
        cute.arch.setmaxregister_decrease(variant.registers[0])
        block.for_each_item(block.produce, claims=True)
    elif warpgroup == 1:
        cute.arch.setmaxregister_decrease(variant.registers[1])
        block.for_each_item(block.score)
    elif warpgroup == 2:
        cute.arch.setmaxregister_increase(variant.registers[2])
        block.for_each_item(partial(block.accumulate, 0))
    else:
        cute.arch.setmaxregister_increase(variant.registers[2])
        block.for_each_item(partial(block.accumulate, 1))


@dataclass(frozen=True)
class WideBlock:
    """A `tile_index` counts this block's items, and `first` the steps of those before.

    Each step is one message of the handover, and so is the end of each item.
    """

    variant: Sm90WideVariant
    forward: WideForwardPass

    @property
    def channels(self) -> tuple[Channel, ...]:
        return self._q, self._items, self._handover.channel, *map(self._channel, self.variant.parts)

    @cute.jit
    def for_each_item(
        self, handle: Callable[[Claim, Int32, Int32], None], claims: Constexpr[bool] = False
    ) -> None:
        """One role `claims` the items for all, when it has done its part of the one before."""
        tile_index = Int32(0)
        first = Int32(0)
        claim = Claim(Int32(-1), Int32(0))
        if cutlass.const_expr(claims):
            self._claim(claim, tile_index)
        claim = self._items.receive(tile_index, claim)
        while claim.steps >= 0:
            handle(claim, tile_index, first)
            tile_index += 1
            first += claim.steps
            if cutlass.const_expr(claims):
                self._claim(claim, tile_index)
            claim = self._items.receive(tile_index, claim)

    @cute.jit
    def _claim(self, last: Claim, tile_index: Int32) -> None:
        if warp_index() == 0:
            self._items.send(tile_index, self.forward.claim(last.number))

    @cute.jit
    def produce(self, claim: Claim, tile_index: Int32, first: Int32) -> None:
        """Each warp copies 16 rows of every tile, and each of its first lanes looks one up."""
        work = self.forward.describe(claim.number, _warp_in_group())
        own = self.forward.query_row(work, lane_index() & 15)
        queries = async_copy.spread_rows(own, FRAGMENT_ROWS)
        self._fill(self._q, tile_index, queries, 0, self.variant.features.head_dim)
        for step in cutlass.range(work.steps, unroll=1):
            self._fill_parts(work, step, first + step)

    @cute.jit
    def score(self, claim: Claim, tile_index: Int32, first: Int32) -> None:
        work = self.forward.describe(claim.number, _warp_in_group())
        rows = self.forward.attention.rows(work.item)
        self._q.wait(tile_index)
        paired = Int32(0)
        if cutlass.const_expr(self.variant.stages > 1):
            paired = work.steps & -2
            for step in cutlass.range(0, paired, 2, unroll=1):
                self._score_pair(work, rows, step, first + step, tile_index)
        for step in cutlass.range(paired, work.steps, unroll=1):
            self._score_step(work, rows, step, first + step, tile_index)
        self._q.release(tile_index)
        factors, lses = rows.softmax.finish()
        self._handover.send_end(
            first + work.steps + tile_index, factors, self.forward.targets(work)
        )
        self.forward.store_lse(work, rows.softmax, lses)

    @cute.jit
    def accumulate(
        self, index: Constexpr[int], claim: Claim, tile_index: Int32, first: Int32
    ) -> None:
        part = self.variant.accumulated[index]
        share, channel = (
            ColumnShare(0, PANEL_COLUMNS, part.first // PANEL_COLUMNS),
            self._channel(part),
        )
        output = share.accumulator(part.columns)
        for item in cutlass.range(first, first + claim.steps, unroll=1):
            probs = registers(KEYS // 2, self._dtype)
            corrections = self._handover.receive_step(item + tile_index, probs)
            if cute.arch.vote_any_sync((corrections[0] < 1.0) | (corrections[1] < 1.0)):
                fragment.scale_rows(output, corrections)
            # The scorer has waited for latent values.
            buffer = (
                channel.wait(item) if cutlass.const_expr(part.of_values) else channel.buffer(item)
            )
            _start_product(output, probs, self._tile(buffer))
            wgmma.wait()
            channel.release(item)
        factors, targets = self._handover.receive_end(first + claim.steps + tile_index)
        fragment.scale_rows(output, factors)
        self.forward.store_out(targets, share, output)

    def _fill_parts(self, work: WideWork, step: Int32, item: Int32) -> None:
        cache, keys = self.forward.attention.cache, work.keys
        offset = KEYS * step + FRAGMENT_ROWS * _warp_in_group() + (lane_index() & 15)
        keys.prefetch(offset + 2 * KEYS)
        tensors = (cache.k, cache.v)[: 2 - self.variant.features.latent]
        addresses = keys.addresses(keys.row(offset), tensors)
        sources = [async_copy.spread_rows(x, FRAGMENT_ROWS) for x in addresses]
        for part in self.variant.parts:
            self._fill(self._channel(part), item, sources[part.of_values], part.first, part.columns)

    def _fill(
        self, channel: Channel, item: Int32, rows: list[Int64], first_column: int, columns: int
    ) -> None:
        tile = self._tile(channel.acquire(item)).view(row=FRAGMENT_ROWS * _warp_in_group())
        for i, row in enumerate(rows):
            source = select(row != 0, row + 2 * first_column, 0)
            async_copy.load_row(tile, 4 * i + (lane_index() >> 3), source, columns)
        channel.publish_copies(item)

    def _score_step(
        self, work: WideWork, rows: QueryFragment, step: Int32, item: Int32, tile_index: Int32
    ) -> None:
        rows, first_key = self.forward.at_step(work, rows, step)
        scores = self._start_scores(item)
        for index, part in enumerate(self.variant.scored):
            wgmma.wait(pending=len(self.variant.scored) - 1 - index)
            self._channel(part).release(item)
        self._hand_over(rows, scores, first_key, item + tile_index)

    def _score_pair(
        self, work: WideWork, rows: QueryFragment, step: Int32, item: Int32, tile_index: Int32
    ) -> None:
        """The first softmax runs beside the second S, and the second beside the first PV."""
        for ahead, scores in enumerate([self._start_scores(item), self._start_scores(item + 1)]):
            own, first_key = self.forward.at_step(work, rows, step + ahead)
            wgmma.wait(pending=len(self.variant.scored) * (1 - ahead))
            for part in self.variant.scored:
                self._channel(part).release(item + ahead)
            self._hand_over(own, scores, first_key, item + ahead + tile_index)

    def _start_scores(self, item: Int32) -> cute.Tensor:
        """One product for each part."""
        # From the item, or ptxas would keep the descriptors of all Q's columns in registers.
        q = self._tile(cute.arch.make_warp_uniform(self._q.buffers + (item >> 31)))
        scores = fragment.accumulator(KEYS)
        for index, part in enumerate(self.variant.scored):
            keys = self._tile(self._channel(part).wait(item))
            queries = q.view(panel=part.first // PANEL_COLUMNS)
            wgmma.multiply(scores, queries, keys, part.columns, accumulate=index > 0)
        return scores

    def _hand_over(
        self, rows: QueryFragment, scores: cute.Tensor, first_key: Int32, message: Int32
    ) -> None:
        probs = registers(KEYS // 2, self._dtype)
        rows.softmax_step(scores, first_key)
        fragment.narrow(scores, probs)
        self._handover.send_step(message, rows.softmax.correction, probs)

    @property
    def _q(self) -> Channel:
        return replace(Channel.of(self.variant.memory, "q", WARPS, WARPS), fenced=True)

    @property
    def _items(self) -> Channel:
        return Channel.of(self.variant.memory, "items", 4 * WARPS)

    @property
    def _handover(self) -> Handover:
        return Handover(Channel.of(self.variant.memory, "handover", 2 * WARPS, WARPS))

    def _channel(self, part: Part) -> Channel:
        readers = WARPS * ((not part.of_values) + part.is_accumulated)
        return replace(Channel.of(self.variant.memory, part.name, readers, WARPS), fenced=True)

    def _tile(self, address: Int32) -> Tile:
        """Of queries or of keys, which have as many rows."""
        return Tile(address, KEYS, self._dtype)

    @property
    def _dtype(self) -> Any:
        return self.forward.attention.q.element_type


def _start_product(output: cute.Tensor, probs: cute.Tensor, values: Tile) -> None:
    """128 columns at a time: ptxas fits each instruction into the registers of the launch."""
    for first in range(0, cute.size(output), 64):
        own = slice_of(output, first, min(cute.size(output) - first, 64))
        right = Transposed(values.view(panel=2 * first // PANEL_COLUMNS))
        wgmma.multiply(own, probs, right, KEYS, accumulate=True)


def _warp_in_group() -> Int32:
    return warp_index() & (WARPS - 1)
