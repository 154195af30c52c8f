"""The forward kernel with a 16-bit bias, whose tiles one more warp loads by TMA."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm90._toolkit.attention.forward_loads import ForwardSources
from fa_sm90._toolkit.attention.forward_pass import ForwardPass, ForwardWork
from fa_sm90._toolkit.attention.inputs import AttentionInputs
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.scalar import lane_index, warp_index
from fa_sm90._toolkit.primitives.shared_memory import PANEL_COLUMNS, panel_count
from fa_sm90._toolkit.primitives.tile import Tile
from fa_sm90._toolkit.primitives.tma import MatrixSource
from fa_sm90._toolkit.primitives.warp_roles import WARPS
from fa_sm90.forward import Sm90ForwardBlock
from fa_sm90.query_block import launch_blocks
from fa_sm90.speculation import SpeculatingFragment
from fa_sm90.variants import Sm90ForwardVariant

_BIAS_WARP = 2


def launch(
    variant: Sm90ForwardVariant,
    inputs: AttentionInputs,
    forward: ForwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    bias = MatrixSource.of(forward.modifiers.given.bias, FRAGMENT_ROWS)
    kernel = attention_forward_biased(variant, ForwardSources.of(variant, inputs), bias, forward)
    launch_blocks(kernel, variant, blocks, stream)


@cute.kernel
def attention_forward_biased(
    variant: Constexpr[Sm90ForwardVariant],
    sources: ForwardSources,
    bias_source: MatrixSource,
    forward: ForwardPass,
) -> None:
    bias = Channel.of(variant.memory, "bias", WARPS * variant.warpgroups)
    BiasedForwardBlock.of(variant, sources, forward, bias_source, bias).run()


@dataclass(frozen=True)
class BiasedForwardBlock(Sm90ForwardBlock):
    bias_source: MatrixSource
    bias: Channel

    @property
    def streams(self) -> tuple[Channel, ...]:
        return self.k, self.v, self.bias

    @cute.jit
    def run_producers(self, warp: Int32) -> None:
        Sm90ForwardBlock.run_producers(self, warp)
        if warp == _BIAS_WARP:
            self.queue.drain(self._produce_bias)

    def biased(self, rows: SpeculatingFragment, item: Int32) -> SpeculatingFragment:
        tile = self.tile(self.bias.wait(item), self.variant.rows)
        return replace(rows, bias=tile.view(row=FRAGMENT_ROWS * (warp_index() - WARPS)))

    def release_bias(self, item: Int32) -> None:
        self.bias.release(item)

    @cute.jit
    def _produce_bias(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        """Each lane knows the place of one fragment."""
        rows, heads = self.forward.place_of_fragment(work, lane_index())
        for step in cutlass.range(work.steps, unroll=1):
            tile = self.tile(self.bias.acquire(first + step), self.variant.rows)
            self.bias.expect(first + step)
            for index in cutlass.range(self.variant.rows // FRAGMENT_ROWS, unroll=1):
                head, row = (
                    Int32(cute.arch.shuffle_sync(heads, index)),
                    Int32(cute.arch.shuffle_sync(rows, index)),
                )
                origin = (work.queries.batch, head, row, self.forward.key_run(work, step).first)
                self._load_fragment_of_bias(
                    tile.view(row=index * FRAGMENT_ROWS), origin, first + step
                )

    def _load_fragment_of_bias(self, target: Tile, origin: tuple[Int32, ...], item: Int32) -> None:
        for panel in range(panel_count(self.variant.keys)):
            place = (*origin[:3], origin[3] + panel * PANEL_COLUMNS)
            self.bias_source.load(target.view(panel=panel), place, self.bias.full(item))
