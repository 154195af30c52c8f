"""The 16-bit forward kernel on FP8 keys and values. One more warp widens K, and another V."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm90._toolkit.attention.forward_loads import ForwardSources, kv_channel
from fa_sm90._toolkit.attention.forward_pass import ForwardPass, ForwardWork
from fa_sm90._toolkit.attention.inputs import AttentionInputs
from fa_sm90._toolkit.primitives import fp8
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.scalar import lane_index, select
from fa_sm90._toolkit.primitives.tma import make_visible_to_async_readers
from fa_sm90.forward import Sm90ForwardBlock
from fa_sm90.query_block import FIRST_CONVERTER_WARP, launch_blocks
from fa_sm90.variants import QueryTiles, WideningForwardVariant

_SIGNS = 0x80808080 - 2**32


def launch(
    variant: WideningForwardVariant,
    inputs: AttentionInputs,
    forward: ForwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    kernel = attention_forward_widening(variant, ForwardSources.of(variant, inputs), forward)
    launch_blocks(kernel, variant, blocks, stream)


@cute.kernel
def attention_forward_widening(
    variant: Constexpr[WideningForwardVariant], sources: ForwardSources, forward: ForwardPass
) -> None:
    fp8_k, fp8_v = kv_channel(variant, "fp8_k", 1), kv_channel(variant, "fp8_v", 1)
    WideningForwardBlock.of(variant, sources, forward, fp8_k, fp8_v).run()


@dataclass(frozen=True)
class WideningForwardBlock(Sm90ForwardBlock):
    fp8_k: Channel
    fp8_v: Channel

    @staticmethod
    def operand_channel(variant: QueryTiles, name: str, readers: int) -> Channel:
        return Channel.of(variant.memory, name, readers)

    @property
    def loaded(self) -> tuple[Channel, Channel]:
        return self.fp8_k, self.fp8_v

    @cute.jit
    def run_producers(self, warp: Int32) -> None:
        Sm90ForwardBlock.run_producers(self, warp)
        if warp == FIRST_CONVERTER_WARP:
            self.queue.drain(self._widen_keys)
        if warp == FIRST_CONVERTER_WARP + 1:
            self.queue.drain(self._widen_values)

    def _widen_keys(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        """The keys take the sign of their scale, and the softmax its size."""
        flip = select(self.forward.score_factor(work) < 0.0, Int32(_SIGNS), 0)
        self._widen(self.fp8_k, self.k, self.variant.features.head_dim, first, work.steps, flip)

    def _widen_values(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        dim = self.variant.features.head_dim_v
        self._widen(self.fp8_v, self.v, dim, first, work.steps, Int32(0))

    @cute.jit
    def _widen(
        self,
        source: Channel,
        target: Channel,
        dim: Constexpr[int],
        first: Int32,
        steps: Int32,
        flip: Int32,
    ) -> None:
        keys = self.variant.keys
        for item in cutlass.range(first, first + steps, unroll=1):
            wide = self.tile(target.acquire(item), keys)
            narrow = self.tile(source.wait(item), keys)
            for row in cutlass.range(0, keys, 64, unroll=1):
                rows = [row + lane_index(), row + lane_index() + 32]
                for chunk in cutlass.range(dim // 16, unroll=1):
                    fp8.widen_chunk(narrow, wide, rows, chunk, flip)
            make_visible_to_async_readers()
            target.publish(item)
            source.release(item)
