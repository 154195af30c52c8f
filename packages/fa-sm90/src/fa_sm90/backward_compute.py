"""The two computing warpgroups of the backward.

dS goes to shared memory, where both read it for their blocks of dQ, which they compute transposed.
The reader makes the proxy fence: by then the writes are long done, and it costs least.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute

from fa_core.device import strip, tma, wgmma
from fa_core.device.backward_pass import Patch, Work
from fa_core.device.strip import STRIP_ROWS
from fa_core.device.tile import Tile, Transposed
from fa_sm90.backward_block import Block


@dataclass(frozen=True)
class KeyTile:
    """A block's resident operands, and the gradients that this warpgroup keeps for them."""

    work: Work
    k: Tile
    v: Tile
    first_key: Int32  # of this warp's strip
    dk: Any
    dv: Any


@dataclass(frozen=True)
class Warp:
    block: Block
    index: Int32
    keeps_dk: bool
    keeps_dv: bool

    @cute.jit
    def compute(self, work: Work, turn: Int32, first: Int32) -> None:
        keys = self._take_keys(work, turn)
        for step in cutlass.range(work.steps, unroll=1):
            self._step(keys, step, first + step)
        self.block.v.release(turn)
        if cutlass.const_expr(self.block.variant.splits_keys):
            if work.steps > 0:
                last, warpgroup = first + work.steps - 1, self.index >> 2
                self._finish_dq(self._start_dq(keys.k, warpgroup, last), warpgroup, last)
        self.block.k.release(turn)
        self.block.backward.store(work, keys.first_key, keys.dk, keys.dv)

    def _step(self, keys: KeyTile, step: Int32, item: Int32) -> None:
        if self.keeps_dk and self.keeps_dv:
            self._step_for_both(keys, step, item)
        elif self.keeps_dv:
            self._step_for_dv(keys, step, item)
        else:
            self._step_for_dk(keys, step, item)

    def _step_for_both(self, keys: KeyTile, step: Int32, item: Int32) -> None:
        """Head dims to 128: each warpgroup does all the work for its 64 keys."""
        block, rows, features = self.block, self.block.variant.rows, self.block.variant.features
        scores, dweights = strip.accumulator(rows), strip.accumulator(rows)
        warpgroup, patch = self.index >> 2, self._patch(keys, step, item)
        k, v = (tile.view(row=warpgroup * wgmma.ROWS) for tile in (keys.k, keys.v))

        q = block.query_tile(block.q.wait(item))
        patch = block.backward.fetch(patch, scores, "common_keys")
        if block.variant.reads_ahead:
            patch = block.backward.fetch(patch, scores, "lse")
        wgmma.multiply(scores, k, q, features.head_dim)
        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dweights, v, dout, features.head_dim_v)
        wgmma.wait(pending=1)
        weights = block.backward.weights(scores, patch)
        if block.variant.reads_ahead:
            patch = block.backward.fetch(patch, scores, "delta")
        shared = block.query_tile(block.dscores.acquire(item))
        wgmma.wait()
        dscores = block.backward.dscores(scores, dweights, patch)
        wgmma.multiply(keys.dv, weights, Transposed(dout), rows, accumulate=True)
        self._share_dscores(dscores, shared.view(panel=warpgroup), item)
        self._end_step(keys, dscores, q, step, item)

    @cute.jit
    def _end_step(
        self, keys: KeyTile, dscores: cute.Tensor, q: Tile, step: Int32, item: Int32
    ) -> None:
        """dK, and the dQ of the step before, so that neither warpgroup waits for the other's dS."""
        block, rows, warpgroup = self.block, self.block.variant.rows, self.index >> 2
        dk = keys.dk
        if step > 0:
            dq = self._start_dq(keys.k, warpgroup, item - 1)
            wgmma.wait(pending=1)
            block.dout.release(item)
            wgmma.multiply(dk, dscores, Transposed(q), rows, accumulate=True)
            self._finish_dq(dq, warpgroup, item - 1, later=1)
            wgmma.wait()
        else:
            wgmma.multiply(dk, dscores, Transposed(q), rows, accumulate=True)
            wgmma.wait()
            block.dout.release(item)
        block.q.release(item)

    def _step_for_dv(self, keys: KeyTile, step: Int32, item: Int32) -> None:
        """Larger head dims, first warpgroup: S, P and dV. It passes P on to the second."""
        block, rows = self.block, self.block.variant.rows
        scores = strip.accumulator(rows)

        q = block.query_tile(block.q.wait(item))
        wgmma.multiply(scores, keys.k, q, block.variant.features.head_dim)
        slopes = block.slopes.acquire(item)
        wgmma.wait()
        weights = block.backward.weights(scores, self._patch(keys, step, item))
        strip.spill(scores, slopes)
        block.slopes.publish(item)
        block.q.release(item)
        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(keys.dv, weights, Transposed(dout), rows, accumulate=True)
        wgmma.wait()
        block.dout.release(item)
        self._finish_dq(self._start_dq(keys.k, 0, item), 0, item)

    def _step_for_dk(self, keys: KeyTile, step: Int32, item: Int32) -> None:
        """Larger head dims, second warpgroup: dP, dS and dK."""
        block, rows = self.block, self.block.variant.rows
        slopes, dweights = strip.accumulator(rows), strip.accumulator(rows)

        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dweights, keys.v, dout, block.variant.features.head_dim_v)
        q = block.query_tile(block.q.wait(item))
        shared = block.query_tile(block.dscores.acquire(item))
        wgmma.wait()
        block.dout.release(item)
        strip.unspill(slopes, block.slopes.wait(item))
        block.slopes.release(item)
        dscores = block.backward.dscores(slopes, dweights, self._patch(keys, step, item))
        self._share_dscores(dscores, shared, item)
        wgmma.multiply(keys.dk, dscores, Transposed(q), rows, accumulate=True)
        dq = self._start_dq(keys.k, 1, item)
        wgmma.wait(pending=len(dq))
        block.q.release(item)
        self._finish_dq(dq, 1, item)

    def _patch(self, keys: KeyTile, step: Int32, item: Int32) -> Patch:
        return Patch(keys.work, step, self.block.record.buffer(item), keys.first_key)

    def _share_dscores(self, dscores: cute.Tensor, target: Tile, item: Int32) -> None:
        target.from_column(STRIP_ROWS * (self.index & 3)).store_transposed(dscores)
        self.block.dscores.publish(item)

    def _start_dq(self, k: Tile, warpgroup: Int32 | int, item: Int32) -> list[cute.Tensor]:
        variant = self.block.variant
        dscores = self.block.query_tile(self.block.dscores.wait(item))
        tma.make_visible_to_async_readers()
        started = []
        for panel, row in variant.dq_blocks(warpgroup):
            started.append(strip.accumulator(variant.dq_rows))
            columns = Transposed(k.view(panel=panel))
            wgmma.multiply(started[-1], columns, dscores.view(row=row), variant.keys)
        return started

    def _finish_dq(
        self, started: list[cute.Tensor], warpgroup: Int32 | int, item: Int32, later: int = 0
    ) -> None:
        """`later` counts the products that were started after these."""
        channel = self.block.dq(warpgroup)
        for index, dq in enumerate(started):
            wgmma.wait(pending=len(started) - 1 - index + later)
            strip.spill(dq, channel.acquire(item * len(started) + index))
            channel.publish(item * len(started) + index)
        self.block.dscores.release(item)

    def _take_keys(self, work: Work, turn: Int32) -> KeyTile:
        block, features = self.block, self.block.variant.features
        dk = strip.accumulator(features.head_dim, 0.0) if self.keeps_dk else None
        dv = strip.accumulator(features.head_dim_v, 0.0) if self.keeps_dv else None
        strips = block.variant.keys // STRIP_ROWS
        first_key = work.first_key + STRIP_ROWS * (self.index & (strips - 1))
        k, v = (block.key_tile(channel.wait(turn)) for channel in (block.k, block.v))
        return KeyTile(work, k, v, first_key, dk, dv)
