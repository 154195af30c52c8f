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
        """One warpgroup's softmax runs while the other multiplies."""
        keys, factor = self.variant.keys, self.forward.score_factor(work)
        rows = self.rows(work, warp)
        rows = replace(rows, softmax=Fp8Softmax(**vars(rows.softmax)))
        scores, probs = fragment.accumulator(keys), registers(keys // 8, Int32)
        output = fragment.accumulator(self.variant.features.head_dim_v, 0.0)
        q = self.tile(self.q.wait(tile_index), self.variant.rows).view(row=(warp >> 2) * wgmma.ROWS)

        self._start_scores(scores, q, first)
        wgmma.wait()
        first_key, last = work.first_key, first + work.steps - 1
        if cutlass.const_expr(self.variant.late):
            self.k.release(first)
            self._softmax_step(rows, scores, factor, first_key)
            fp8.narrow(scores, probs)
            part = fragment.accumulator(self.variant.features.head_dim_v)
            self.v.wait(first)
            for item in cutlass.range(first + 1, last + 1, unroll=1):
                first_key += keys
                self._take_turn()
                self._start_scores(scores, q, item)
                values = self.tile(self.v.buffer(item - 1), self.variant.features.head_dim_v)
                wgmma.multiply_fp8(part, probs, values, keys)
                self._pass_turn()
                before = [rows.softmax.correction[0], rows.softmax.correction[1]]
                wgmma.wait(pending=1)
                self.k.release(item)
                self._softmax_step(rows, scores, factor, first_key)
                self.v.wait(item)
                wgmma.wait()
                self.v.release(item - 1)
                _accumulate(output, before, part, 0)
                fp8.narrow(scores, probs)
            self.q.release(tile_index)
        else:
            for item in cutlass.range(first, last, unroll=1):
                self.k.release(item)
                self._softmax_step(rows, scores, factor, first_key)
                fp8.narrow(scores, probs)
                self._add_values(rows, output, probs, item, (scores, q, item + 1))
                wgmma.wait()
                first_key += keys

            self.k.release(last)
            self.q.release(tile_index)
            self._softmax_step(rows, scores, factor, first_key)
            fp8.narrow(scores, probs)
        self._add_values(rows, output, probs, last, None)
        self.forward.store_out(work, rows, output, self.forward.store_lse(work, rows))

    def _start_scores(self, scores: cute.Tensor, q: Tile, item: Int32) -> None:
        k = self.tile(self.k.wait(item), self.variant.keys)
        wgmma.multiply_fp8(scores, q, k, self.variant.features.head_dim)

    @cute.jit
    def _softmax_step(
        self,
        rows: QueryFragment,
        scores: cute.Tensor,
        factor: Float32,
        first_key: Int32,
    ) -> None:
        if factor < 0.0:  # the softmax has only its size
            fragment.scale_rows(scores, [Float32(-1), Float32(-1)])
        rows.softmax_step(scores, first_key)

    def _take_turn(self) -> None:
        if self.variant.ping_pong:
            cute.arch.barrier(barrier_id=warp_index() >> 2, number_of_threads=256)

    def _pass_turn(self) -> None:
        if self.variant.ping_pong:
            cute.arch.barrier_arrive(barrier_id=3 - (warp_index() >> 2), number_of_threads=256)

    @cute.jit
    def _take_tile(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        if cutlass.const_expr(self.variant.ping_pong):
            if (tile_index == 0) & (warp_index() >= 8):
                self._pass_turn()
        self.attend(work, tile_index, first, warp_index() - 4)

    def _add_values(
        self, rows: QueryFragment, output: cute.Tensor, probs: cute.Tensor, item: Int32, then: Any
    ) -> None:
        """`then` has the arguments of the next step's scores, which are started on the way."""
        dim = self.variant.features.head_dim_v
        values, overlaps = self.tile(self.v.wait(item), dim), dim <= _COLUMNS_AT_ONCE
        if then:
            self._take_turn()
        for column in range(0, dim, _COLUMNS_AT_ONCE):
            part = fragment.accumulator(min(dim - column, _COLUMNS_AT_ONCE))
            wgmma.multiply_fp8(part, probs, values.view(row=column), self.variant.keys)
            if then and overlaps:
                self._start_scores(*then)
                self._pass_turn()
            wgmma.wait(pending=int(bool(then) and overlaps))
            _accumulate(output, rows.softmax.correction, part, column)
        self.v.release(item)
        if then and not overlaps:
            self._start_scores(*then)
            self._pass_turn()

    @cute.jit
    def _transpose(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        """Each of the warps takes half of the keys."""
        dim, own = self.variant.features.head_dim_v, 2 * (warp_index() - FIRST_CONVERTER_WARP)
        for item in cutlass.range(first, first + work.steps, unroll=1):
            target = self.tile(self.v.acquire(item), dim)
            source = self.tile(self.fp8_v.wait(item), self.variant.keys)
            for chunk in cutlass.range(dim // 16, unroll=2):
                fp8.transpose_blocks(source, target, [own, own + 1], chunk)
            make_visible_to_async_readers()
            self.v.publish(item)
            self.fp8_v.release(item)


def _accumulate(output: cute.Tensor, correction: Any, part: cute.Tensor, column: int) -> None:
    for i in range(cute.size(part)):
        own = column // 2 + i
        output[own] = pinned(cute.math.fma(output[own], correction[fragment.half(i)], part[i]))
