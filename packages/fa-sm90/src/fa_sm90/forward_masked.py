"""The forward kernel under a block mask. A warpgroup passes over the steps that its rows skip."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from fa_sm90._toolkit.attention.forward_loads import ForwardSources
from fa_sm90._toolkit.attention.forward_pass import ForwardPass, ForwardWork
from fa_sm90._toolkit.attention.inputs import AttentionInputs
from fa_sm90._toolkit.attention.tile_lists import ListEntry
from fa_sm90._toolkit.primitives import fragment, wgmma
from fa_sm90._toolkit.primitives.channel import pass_over
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.tile import Tile
from fa_sm90.forward import Sm90ForwardBlock
from fa_sm90.query_block import launch_blocks
from fa_sm90.query_block_masked import MaskedQueryBlock
from fa_sm90.speculation import SpeculatingFragment
from fa_sm90.variants import Sm90ForwardVariant


def launch(
    variant: Sm90ForwardVariant,
    inputs: AttentionInputs,
    forward: ForwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    kernel = attention_forward_masked(variant, ForwardSources.of(variant, inputs), forward)
    launch_blocks(kernel, variant, blocks, stream)


@cute.kernel
def attention_forward_masked(
    variant: Constexpr[Sm90ForwardVariant], sources: ForwardSources, forward: ForwardPass
) -> None:
    MaskedForwardBlock.of(variant, sources, forward).run()


@dataclass(frozen=True)
class MaskedForwardBlock(MaskedQueryBlock, Sm90ForwardBlock):
    @cute.jit
    def attend(self, work: ForwardWork, tile_index: Int32, first: Int32, warp: Int32) -> None:
        rows = self.rows(work, warp)
        output = fragment.accumulator(self.variant.features.head_dim_v, 0.0)
        q = self.tile(self.q.wait(tile_index), self.variant.rows).view(row=(warp >> 2) * wgmma.ROWS)
        item, end = first, first + work.steps
        while item < end:
            self.k.wait(item)
            entry = self.stage(item).entry()
            if entry.keeps(self.band):
                item = self._attend_to_run(rows, q, output, entry, item)
            else:
                pass_over((self.k, self.v), item, item + 1)
                item += 1
        self.q.release(tile_index)
        self.forward.store_out(work, rows, output, self.forward.store_lse(work, rows))

    @cute.jit
    def _attend_to_run(
        self,
        all_rows: SpeculatingFragment,
        q: Tile,
        output: cute.Tensor,
        entry: ListEntry,
        item: Int32,
    ) -> Int32:
        """The unmasked kernel's pipeline, up to the next skipped step. Returns that step's item.

        It cannot reach across one: the V that it held would keep the producer from the next K.
        """
        features, keys = self.variant.features, self.variant.keys
        scores = fragment.accumulator(keys)
        probs = registers(keys // 2, self.forward.out.element_type)

        wgmma.multiply(scores, q, self.tile(self.k.buffer(item), keys), features.head_dim)
        wgmma.wait()
        may_speculate = self._masked_step(all_rows, scores, item, entry)
        all_rows.drop(scores, self.at_entry(all_rows, item, entry)[1])
        entry = self._next_entry(item)
        self.k.release(item)
        all_rows.softmax.rescale(output)
        fragment.narrow(scores, probs)
        self.v.wait(item)

        item += 1
        while entry.keeps(self.band):
            k = self.tile(self.k.wait(item), keys)
            wgmma.multiply(scores, q, k, features.head_dim)
            wgmma.multiply(output, probs, self._values(item - 1), keys, accumulate=True)
            rows, first_key = self.at_entry(all_rows, item, entry)
            rows = replace(rows, entry=entry)
            may_speculate = self._softmax_step(rows, may_speculate, scores, first_key, q, k, output)
            entry = self._next_entry(item)
            self.k.release(item)
            all_rows.drop(scores, first_key)
            self.v.wait(item)
            wgmma.wait()
            self.v.release(item - 1)
            fragment.narrow(scores, probs)
            item += 1

        wgmma.multiply(output, probs, self._values(item - 1), keys, accumulate=True)
        wgmma.wait()
        self.v.release(item - 1)
        # Or ptxas would take the warp for divergent, and use no uniform registers.
        return cute.arch.make_warp_uniform(item)

    @cute.jit
    def _speculate_if(
        self,
        wanted: Boolean,
        rows: SpeculatingFragment,
        scores: cute.Tensor,
        first_key: Int32,
        sums: cute.Tensor,
    ) -> None:
        """The scores are still on their way. Each branch waits, so choosing it takes no time."""
        step, entry = (rows, scores, first_key, sums), rows.entry
        if wanted:
            if rows.bits.is_partial:
                if cutlass.const_expr(len(rows.bits.cells) == 1):
                    _wait_and_speculate(*step, [0])
                elif entry.is_partial_at(0) & entry.is_partial_at(1):
                    _wait_and_speculate(*step, [0, 1])
                elif entry.is_partial_at(0):
                    _wait_and_speculate(*step, [0])
                else:
                    _wait_and_speculate(*step, [1])
            else:
                _wait_and_speculate(*step, [])
        else:
            wgmma.wait(pending=1)  # before the branches join, or ptxas would serialise the products

    def _masked_step(
        self, all_rows: SpeculatingFragment, scores: cute.Tensor, item: Int32, entry: ListEntry
    ) -> Boolean:
        rows, first_key = self.at_entry(all_rows, item, entry)
        return rows.exact_step(scores, first_key)

    def _next_entry(self, item: Int32) -> ListEntry:
        """Past the tile's end, it keeps nothing."""
        return ListEntry(cute.arch.make_warp_uniform(self.stage(item).note()))


def _wait_and_speculate(
    rows: SpeculatingFragment,
    scores: cute.Tensor,
    first_key: Int32,
    sums: cute.Tensor,
    partial_cells: list[int],
) -> None:
    assert len(rows.bits.cells) <= 2, "an entry tells two cells apart"
    wgmma.wait(pending=1)
    rows.speculate(scores, first_key, sums, partial_cells)
