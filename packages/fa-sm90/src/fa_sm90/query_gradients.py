"""The kernel that finds dQ apart from dK and dV. It is laid out like the forward."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm90._toolkit.attention.forward_loads import ForwardSources
from fa_sm90._toolkit.attention.forward_pass import ForwardWork
from fa_sm90._toolkit.attention.inputs import AttentionInputs
from fa_sm90._toolkit.attention.query_gradient_pass import DqFragment, QueryGradientPass
from fa_sm90._toolkit.primitives import fragment, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.shared_memory import tile_bytes
from fa_sm90._toolkit.primitives.tile import Tile, Transposed
from fa_sm90._toolkit.primitives.tma import RowSource
from fa_sm90.query_block import QueryBlock, launch_blocks
from fa_sm90.query_block_masked import MaskedQueryBlock
from fa_sm90.variants import QueryGradientVariant


def launch(
    variant: QueryGradientVariant,
    inputs: AttentionInputs,
    gradients: QueryGradientPass,
    blocks: Int32,
    stream: Any,
) -> None:
    out, dout = (
        RowSource.of(t, FRAGMENT_ROWS, variant.features.packed) for t in gradients.outputs[:2]
    )
    kernel = query_gradients(variant, ForwardSources.of(variant, inputs), out, dout, gradients)
    launch_blocks(kernel, variant, blocks, stream)


@cute.kernel
def query_gradients(
    variant: Constexpr[QueryGradientVariant],
    sources: ForwardSources,
    out: RowSource,
    dout: RowSource,
    gradients: QueryGradientPass,
) -> None:
    kind = MaskedDqBlock if cutlass.const_expr(variant.features.block_mask) else Sm90DqBlock
    kind.of(variant, sources, gradients.forward, out, dout, gradients).run()


@dataclass(frozen=True)
class Sm90DqBlock(QueryBlock):
    """A tile of dout follows each tile of q, in the same buffer."""

    out: RowSource
    dout: RowSource
    gradients: QueryGradientPass

    def resident(self, buffer: Int32) -> list[tuple[RowSource, Tile]]:
        rows = self.variant.rows
        after_q = buffer + tile_bytes(rows, self.variant.features.head_dim)
        return [*super().resident(buffer), (self.dout, self.tile(after_q, rows))]

    def prefetched(self) -> list[RowSource]:
        return [self.sources.q, self.dout, self.out] if self.prefetches_queries else [self.out]

    @cute.jit
    def attend(self, work: ForwardWork, tile_index: Int32, first: Int32, warp: Int32) -> None:
        """A step's S and dP are started right behind the dQ of the step before."""
        keys, gradients = self.variant.keys, self.gradients
        rows = self.rows(work, warp)
        fetched = gradients.fetch(work, rows)
        q, dout = self._operands(self.q.wait(tile_index), warp)
        dscores = registers(keys // 2, gradients.dq.element_type)

        scores = self._start_scores(q, first)
        dprobs = self._start_dprobs(dout, first)
        queries = gradients.queries(work, rows, fetched, dout.view(row=FRAGMENT_ROWS * (warp & 3)))
        self._differentiate(queries, scores, dprobs, dscores, first, work.first_key)
        dq = fragment.accumulator(self.variant.features.head_dim, 0.0)
        first_key, last = work.first_key, first + work.steps - 1
        for item in cutlass.range(first + 1, last + 1, unroll=1):
            first_key += self.forward.key_stride
            self._step(queries, q, dout, dscores, dq, item, first_key)

        self.q.release(tile_index)
        self._start_dq(dq, dscores, last)
        wgmma.wait()
        self.k.release(last)
        gradients.store(work, rows, dq)

    def _step(
        self,
        queries: DqFragment,
        q: Tile,
        dout: Tile,
        dscores: cute.Tensor,
        dq: cute.Tensor,
        item: Int32,
        first_key: Int32,
    ) -> None:
        """Add the last step's `dscores` to dQ, and replace them."""
        self._start_dq(dq, dscores, item - 1)
        scores = self._start_scores(q, item)
        wgmma.wait(pending=1)
        self.k.release(item - 1)
        dprobs = self._start_dprobs(dout, item)
        self._differentiate(queries, scores, dprobs, dscores, item, first_key)

    def _differentiate(
        self,
        queries: DqFragment,
        scores: cute.Tensor,
        dprobs: cute.Tensor,
        dscores: cute.Tensor,
        item: Int32,
        first_key: Int32,
    ) -> None:
        rows, first_key = self.at_item(queries.rows, item, first_key)
        gradients = self.gradients.gradients(queries._replace(rows=rows), scores, first_key)
        wgmma.wait(pending=1)
        gradients.probs(scores)
        self.v.wait(item)  # ends a basic block, or ptxas would hoist the wait above P
        wgmma.wait()
        self.v.release(item)
        words = cute.recast_tensor(gradients.dscores(scores, dprobs), Int32)
        cute.recast_tensor(dscores, Int32).store(words.load())

    def _start_scores(self, q: Tile, item: Int32) -> cute.Tensor:
        scores, k = fragment.accumulator(self.variant.keys), self.k.wait(item)
        wgmma.multiply(scores, q, self.tile(k, self.variant.keys), self.variant.features.head_dim)
        return scores

    def _start_dprobs(self, dout: Tile, item: Int32) -> cute.Tensor:
        keys, dim_v = self.variant.keys, self.variant.features.head_dim_v
        dprobs = fragment.accumulator(keys)
        wgmma.multiply(dprobs, dout, self.tile(self.v.wait(item), keys), dim_v)
        return dprobs

    def _start_dq(self, dq: cute.Tensor, dscores: cute.Tensor, item: Int32) -> None:
        k = Transposed(self.tile(self.k.buffer(item), self.variant.keys))
        wgmma.multiply(dq, dscores, k, self.variant.keys, accumulate=True)

    def _operands(self, buffer: Int32, warp: Int32) -> list[Tile]:
        return [tile.view(row=(warp >> 2) * wgmma.ROWS) for _, tile in self.resident(buffer)]


@dataclass(frozen=True)
class MaskedDqBlock(Sm90DqBlock, MaskedQueryBlock):
    """Every warpgroup takes every step."""
