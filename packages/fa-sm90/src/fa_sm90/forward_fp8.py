"""The forward kernel for FP8 queries, keys and values.

FP8 wgmma reads V only with its keys contiguous, so two more warps transpose it. It also sums too
coarsely for a long row, so each step's product with V starts from 0 and is added in fp32.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_sm90._toolkit.attention.forward_loads import ForwardSources, kv_channel
from fa_sm90._toolkit.attention.forward_pass import ForwardPass, ForwardWork, QueryFragment
from fa_sm90._toolkit.attention.inputs import AttentionInputs
from fa_sm90._toolkit.attention.softmax import Fp8Softmax
from fa_sm90._toolkit.primitives import fp8, fragment, wgmma
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.scalar import pinned, warp_index
from fa_sm90._toolkit.primitives.tile import Tile
from fa_sm90._toolkit.primitives.tma import make_visible_to_async_readers
from fa_sm90.query_block import FIRST_CONVERTER_WARP, QueryBlock, launch_blocks
from fa_sm90.variants import Fp8ForwardVariant, QueryTiles

_COLUMNS_AT_ONCE = 128  # of a product with V, for which there are registers beside the output


def launch(
    variant: Fp8ForwardVariant,
    inputs: AttentionInputs,
    forward: ForwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    kernel = attention_forward_fp8(variant, ForwardSources.of(variant, inputs), forward)
    launch_blocks(kernel, variant, blocks, stream)


@cute.kernel
def attention_forward_fp8(
    variant: Constexpr[Fp8ForwardVariant], sources: ForwardSources, forward: ForwardPass
) -> None:
    fp8_v = kv_channel(variant, "fp8_v", variant.converters)
    Fp8ForwardBlock.of(variant, sources, forward, fp8_v).run()


@dataclass(frozen=True)
class Fp8ForwardBlock(QueryBlock):
    fp8_v: Channel  # as it arrives; `v` is transposed

    @staticmethod
    def operand_channel(variant: QueryTiles, name: str, readers: int) -> Channel:
        if name == "k":
            return kv_channel(variant, name, readers)
        return Channel.of(variant.memory, name, readers, writers=variant.converters)

    @property
    def loaded(self) -> tuple[Channel, Channel]:
        return self.k, self.fp8_v

    @cute.jit
    def run_producers(self, warp: Int32) -> None:
        QueryBlock.run_producers(self, warp)
        if warp >= FIRST_CONVERTER_WARP:
            self.queue.drain(self._transpose)

    @cute.jit
    def attend(self, work: ForwardWork, tile_index: Int32, first: Int32, warp: Int32) -> None:
        """No registers are left for a product beside a softmax. Other warpgroups fill the gaps."""
        rows = self.rows(work, warp)
        rows = replace(rows, softmax=Fp8Softmax(**vars(rows.softmax)))
        scores = fragment.accumulator(self.variant.keys)
        output = fragment.accumulator(self.variant.features.head_dim_v, 0.0)
        q = self.tile(self.q.wait(tile_index), self.variant.rows).view(row=(warp >> 2) * wgmma.ROWS)

        factor, first_key = self.forward.score_factor(work), work.first_key
        last = first + work.steps - 1
        self._score(scores, q, first)
        for item in cutlass.range(first, last, unroll=1):
            to_exponent = self._take_scores(rows, scores, factor, item, first_key)
            self._add_values(rows, output, self._probs(rows, scores, to_exponent), item)
            self._score(scores, q, item + 1)
            first_key += self.variant.keys
        to_exponent = self._take_scores(rows, scores, factor, last, first_key)
        self.q.release(tile_index)
        self._add_values(rows, output, self._probs(rows, scores, to_exponent), last)
        work, rows = self.recalled(work, rows, warp)
        self.forward.store_out(work, rows, output, self.forward.store_lse(work, rows))

    def _score(self, scores: cute.Tensor, q: Tile, item: Int32) -> None:
        k = self.tile(self.k.wait(item), self.variant.keys)
        wgmma.multiply_fp8(scores, q, k, self.variant.features.head_dim)
        wgmma.wait()

    @cute.jit
    def _take_scores(
        self,
        rows: QueryFragment,
        scores: cute.Tensor,
        factor: Float32,
        item: Int32,
        first_key: Int32,
    ) -> Float32:
        """Up to `update_row_max`, whose result this returns."""
        self.k.release(item)
        if factor < 0.0:  # the softmax has only its size
            fragment.scale_rows(scores, [Float32(-1), Float32(-1)])
        rows.cap_and_mask(scores, first_key)
        return rows.softmax.update_row_max(scores)

    def _probs(self, rows: QueryFragment, scores: cute.Tensor, to_exponent: Float32) -> cute.Tensor:
        probs = registers(self.variant.keys // 8, Int32)
        assert isinstance(rows.softmax, Fp8Softmax)
        fp8.narrow(rows.softmax.exponentials(scores, to_exponent), probs)
        return probs

    def _add_values(
        self, rows: QueryFragment, output: cute.Tensor, probs: cute.Tensor, item: Int32
    ) -> None:
        dim = self.variant.features.head_dim_v
        values = self.tile(self.v.wait(item), dim)
        for column in range(0, dim, _COLUMNS_AT_ONCE):
            part = fragment.accumulator(min(dim - column, _COLUMNS_AT_ONCE))
            wgmma.multiply_fp8(part, probs, values.view(row=column), self.variant.keys)
            wgmma.wait()
            _accumulate(output, rows.softmax.correction, part, column)
        self.v.release(item)

    @cute.jit
    def _transpose(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        """Each of the warps takes half of the keys."""
        dim, own = self.variant.features.head_dim_v, 2 * (warp_index() - FIRST_CONVERTER_WARP)
        has_registers = self.variant.warpgroups == 2
        at_once = 2 if cutlass.const_expr(has_registers and dim % 32 == 0) else 1
        for item in cutlass.range(first, first + work.steps, unroll=1):
            target = self.tile(self.v.acquire(item), dim)
            source = self.tile(self.fp8_v.wait(item), self.variant.keys)
            for chunk in cutlass.range(0, dim // 16, at_once, unroll=1):
                places = [(own + i, chunk + j) for j in range(at_once) for i in range(2)]
                fp8.transpose_blocks(source, target, places)
            make_visible_to_async_readers()
            self.v.publish(item)
            self.fp8_v.release(item)


def _accumulate(output: cute.Tensor, correction: Any, part: cute.Tensor, column: int) -> None:
    for i in range(cute.size(part)):
        own = column // 2 + i
        output[own] = pinned(cute.math.fma(output[own], correction[fragment.half(i)], part[i]))
