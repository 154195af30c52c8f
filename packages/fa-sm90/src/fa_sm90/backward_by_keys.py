"""The backward's consumers to head dim 128: each warpgroup finds dK and dV of 64 keys."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from fa_sm90._toolkit.attention.backward_pass import BackwardWork, FragmentCoords
from fa_sm90._toolkit.attention.mask import Interval
from fa_sm90._toolkit.primitives import fragment, wgmma
from fa_sm90._toolkit.primitives.channel import Channel, pass_over
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.tile import Tile, Transposed
from fa_sm90.backward_block import Sm90BackwardBlock

_MAX_OVERLAPPED_ROWS = 112  # beyond, the registers cannot hold all of P beside S and dP


@dataclass(frozen=True)
class KvTile:
    """A block's resident operands, and the gradients that this warpgroup keeps for them."""

    work: BackwardWork
    tile_index: Int32
    k: Tile
    v: Tile
    dk: cute.Tensor
    dv: cute.Tensor


@dataclass(frozen=True)
class KeySplitConsumer:
    block: Sm90BackwardBlock
    index: Int32  # of this warp, and of its fragment of keys

    @cute.jit
    def compute(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        keys, own = self._take_keys(work, tile_index), self._own_steps(work)
        self._pass_over(first, first + own.lo)
        for step in cutlass.range(own.lo, own.hi, unroll=1):
            self._step(keys, step, first + step)
        self._end(keys)
        self._pass_over(first + own.hi, first + work.steps)

    def _own_steps(self, work: BackwardWork) -> Interval:
        """Along a diagonal or past the last key, a warpgroup needs only some steps."""
        first_key = work.first_key + wgmma.ROWS * self._warpgroup
        return self.block.backward.steps_of_keys(work, first_key, wgmma.ROWS)

    def _step(self, keys: KvTile, step: Int32, item: Int32) -> None:
        block = self.block
        scores, dprobs, coords = self._start_products(keys, step, item)
        if block.variant.rows > _MAX_OVERLAPPED_ROWS:
            wgmma.wait()
            probs = self._probs(scores, coords, item)
            dscores = block.backward.dscores(scores, dprobs, coords)
            self._add(keys.dv, probs, block.dout, item)
        else:
            dscores = self._differentiate(keys, scores, dprobs, coords, item, block.dout.wait)
        self._add(keys.dk, dscores, block.q, item)
        wgmma.wait(pending=1)
        block.dout.release(item)
        wgmma.wait()
        block.q.release(item)

    def _start_products(
        self, keys: KvTile, step: Int32, item: Int32
    ) -> tuple[cute.Tensor, cute.Tensor, FragmentCoords]:
        """S and dP."""
        block, rows, features = self.block, self.block.variant.rows, self.block.variant.features
        scores, dprobs = fragment.accumulator(rows), fragment.accumulator(rows)
        k, v = (tile.view(row=self._warpgroup * wgmma.ROWS) for tile in (keys.k, keys.v))

        q = block.query_tile(block.q.wait(item))
        coords = block.coords(keys.work, self.index, step, item)
        coords = block.backward.fetch(coords, scores, "common_keys")
        if block.variant.reads_ahead:
            coords = block.backward.fetch(coords, scores, "lse")
        wgmma.multiply(scores, k, q, features.head_dim, less=self._folded(coords, 0))
        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dprobs, v, dout, features.head_dim_v, less=self._folded(coords, 1))
        return scores, dprobs, coords

    def _differentiate(
        self,
        keys: KvTile,
        scores: cute.Tensor,
        dprobs: cute.Tensor,
        coords: FragmentCoords,
        item: Int32,
        wait: Callable[[Int32], Int32],
    ) -> cute.Tensor:
        """P while dP is running, and dS while dV is.

        `wait` waits at a barrier. That ends a basic block, or ptxas would wait for dP before P.
        """
        block = self.block
        wgmma.wait(pending=1)
        probs = self._probs(scores, coords, item)
        if block.variant.reads_ahead:
            coords = block.backward.fetch(coords, scores, "delta")
        wait(item)
        self._add(keys.dv, probs, block.dout, item)
        wgmma.wait(pending=1)
        self._used_values(keys, coords.index)
        return block.backward.dscores(scores, dprobs, coords)

    def _probs(self, scores: cute.Tensor, coords: FragmentCoords, item: Int32) -> cute.Tensor:
        block = self.block
        if not block.variant.bias_stages:
            return block.backward.probs(scores, coords)
        bias = block.query_tile(block.bias.wait(item)).from_column(FRAGMENT_ROWS * self.index)
        probs = block.backward.probs(scores, coords._replace(bias=Transposed(bias)))
        block.bias.release(item)
        return probs

    def _add(self, gradient: cute.Tensor, left: cute.Tensor, right: Channel, item: Int32) -> None:
        tile = Transposed(self.block.query_tile(right.buffer(item)))
        wgmma.multiply(gradient, left, tile, self.block.variant.rows, accumulate=True)

    def _folded(self, coords: FragmentCoords, half: int) -> wgmma.Subtrahend | None:
        record = self.block.variant.record
        if not record.folded:
            return None
        return wgmma.Subtrahend(coords.record + record.array("folded"), half)

    def _pass_over(self, first: Int32, end: Int32) -> None:
        bias = (self.block.bias,) if self.block.variant.bias_stages else ()
        pass_over((self.block.q, self.block.dout, *bias), first, end)

    def _used_values(self, keys: KvTile, step: Int32) -> None:
        """Called when a step's dP is done."""

    def _end(self, keys: KvTile) -> None:
        if not self.block.variant.staged:
            self.block.v.release(keys.tile_index)
            self.block.k.release(keys.tile_index)
        self._store(keys)

    def _store(self, keys: KvTile) -> None:
        block = self.block
        if not block.variant.staged:
            first_key = keys.work.first_key + FRAGMENT_ROWS * self.index
            block.backward.store(keys.work, first_key, keys.dk, keys.dv)
            return
        fragment.scale_rows(keys.dk, 2 * [block.backward.scale])
        for gradient, operand in ((keys.dv, keys.v), (keys.dk, keys.k)):
            rounded = registers(cute.size(gradient), operand.dtype)
            fragment.narrow(gradient, rounded)
            operand.view(row=FRAGMENT_ROWS * self.index).store_fragment(rounded)
        block.results.publish(keys.tile_index)

    def _take_keys(self, work: BackwardWork, tile_index: Int32) -> KvTile:
        block, features = self.block, self.block.variant.features
        dk, dv = (
            fragment.accumulator(dim, 0.0) for dim in (features.head_dim, features.head_dim_v)
        )
        k, v = (block.key_tile(channel.wait(tile_index)) for channel in (block.k, block.v))
        return KvTile(work, tile_index, k, v, dk, dv)

    @property
    def _warpgroup(self) -> Int32:
        return self.index >> 2
