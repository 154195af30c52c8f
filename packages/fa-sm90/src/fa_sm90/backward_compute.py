"""The two computing warpgroups of the backward.

Scores are computed transposed, with keys as rows, so that P and dS feed dV and dK from registers.
dS also goes to shared memory, where both warpgroups read it for their blocks of dQ.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_core.device import strip, tma
from fa_core.device.mask import Interval, mask_by_column
from fa_core.device.memory import load, registers, store
from fa_core.device.scalar import thread_index
from fa_core.device.softmax import score_gradients
from fa_core.device.strip import STRIP_ROWS
from fa_core.device.tile import Tile
from fa_sm90 import roles, wgmma
from fa_sm90.backward_block import Block, Work
from fa_sm90.wgmma import Transposed


@dataclass(frozen=True)
class KeyTile:
    """A block's resident operands, and the gradients that this warpgroup keeps for them."""

    k: Tile
    v: Tile
    first_key: Int32  # of this warp's strip
    dk: Any
    dv: Any


@dataclass(frozen=True)
class Warp:
    block: Block
    index: Int32

    @cute.jit
    def compute(self) -> None:
        if cutlass.const_expr(self.block.variant.splits_keys):
            self._run(keeps_dk=True, keeps_dv=True)
        else:
            if self.index < roles.WARPS:
                self._run(keeps_dk=False, keeps_dv=True)
            else:
                self._run(keeps_dk=True, keeps_dv=False)

    @cute.jit
    def _run(self, keeps_dk: Constexpr[bool], keeps_dv: Constexpr[bool]) -> None:
        block = self.block
        turn = Int32(0)
        item = Int32(0)
        work = block.queue.get(turn)
        while work.steps >= 0:
            keys = self._take_keys(work, turn, keeps_dk, keeps_dv)
            for step in cutlass.range(work.steps, unroll=1):
                self._step(keys, item + step)
            block.k.release(turn)
            block.v.release(turn)
            self._store(work, keys)
            item += work.steps
            turn += 1
            work = block.queue.get(turn)

    def _step(self, keys: KeyTile, item: Int32) -> None:
        if keys.dk is None:
            self._step_for_dv(keys, item)
        elif keys.dv is None:
            self._step_for_dk(keys, item)
        else:
            self._step_for_both(keys, item)

    def _step_for_both(self, keys: KeyTile, item: Int32) -> None:
        """Head dims to 128: each warpgroup does all the work for its 64 keys."""
        block, rows, features = self.block, self.block.variant.rows, self.block.variant.features
        knobs = block.variant.knobs
        warpgroup = self.index >> 2
        scores, dweights = strip.accumulator(rows), strip.accumulator(rows)
        own = warpgroup * wgmma.ROWS

        q = block.query_tile(block.q.wait(item))
        wgmma.multiply(scores, keys.k.view(row=own), q, features.head_dim)
        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dweights, keys.v.view(row=own), dout, features.head_dim_v)
        wgmma.wait(pending=1)
        weights = self._weights(scores, keys.first_key, item)
        if "late_dv" not in knobs:
            wgmma.multiply(keys.dv, weights, Transposed(dout), rows, accumulate=True)
        shared = block.query_tile(block.dscores.acquire(item))
        wgmma.wait(pending=0 if "late_dv" in knobs else 1)
        dscores = self._dscores(scores, dweights, item)
        if "late_dv" in knobs:
            wgmma.multiply(keys.dv, weights, Transposed(dout), rows, accumulate=True)
        self._share_dscores(dscores, shared.view(panel=warpgroup), item)
        if "dq_first" in knobs:
            (dq,) = self._start_dq(keys.k, warpgroup, item)
            wgmma.wait(pending=1)
            block.dout.release(item)
            wgmma.multiply(keys.dk, dscores, Transposed(q), rows, accumulate=True)
            wgmma.wait(pending=1)
            block.dscores.release(item)
            self._send_dq(dq, warpgroup, item)
            wgmma.wait()
            block.q.release(item)
        else:
            wgmma.multiply(keys.dk, dscores, Transposed(q), rows, accumulate=True)
            wgmma.wait(pending=1)
            block.dout.release(item)
            (dq,) = self._start_dq(keys.k, warpgroup, item)
            wgmma.wait(pending=1)
            block.q.release(item)
            wgmma.wait()
            block.dscores.release(item)
            self._send_dq(dq, warpgroup, item)

    def _step_for_dv(self, keys: KeyTile, item: Int32) -> None:
        """Larger head dims, first warpgroup: S, P and dV. It passes P on to the second."""
        block, rows = self.block, self.block.variant.rows
        scores = strip.accumulator(rows)

        q = block.query_tile(block.q.wait(item))
        wgmma.multiply(scores, keys.k, q, block.variant.features.head_dim)
        slopes = block.slopes.acquire(item)
        wgmma.wait()
        weights = self._weights(scores, keys.first_key, item)
        _spill(scores, slopes)
        block.slopes.publish(item)
        block.q.release(item)
        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(keys.dv, weights, Transposed(dout), rows, accumulate=True)
        wgmma.wait()
        block.dout.release(item)
        self._finish_dq(self._start_dq(keys.k, 0, item), 0, item)

    def _step_for_dk(self, keys: KeyTile, item: Int32) -> None:
        """Larger head dims, second warpgroup: dP, dS and dK."""
        block, rows = self.block, self.block.variant.rows
        slopes, dweights = strip.accumulator(rows), strip.accumulator(rows)

        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dweights, keys.v, dout, block.variant.features.head_dim_v)
        q = block.query_tile(block.q.wait(item))
        shared = block.query_tile(block.dscores.acquire(item))
        wgmma.wait()
        block.dout.release(item)
        _unspill(slopes, block.slopes.wait(item))
        block.slopes.release(item)
        dscores = self._dscores(slopes, dweights, item)
        self._share_dscores(dscores, shared, item)
        wgmma.multiply(keys.dk, dscores, Transposed(q), rows, accumulate=True)
        dq = self._start_dq(keys.k, 1, item)
        wgmma.wait(pending=len(dq))
        block.q.release(item)
        self._finish_dq(dq, 1, item)

    @cute.jit
    def _weights(self, scores: cute.Tensor, first_key: Int32, item: Int32) -> cute.Tensor:
        score, layout = self.block.args.score, self.block.args.workspace.record
        record = self.block.record.buffer(item)
        score.cap(scores)
        common = Interval(*load(record + layout.common_keys, Int32, 2))
        if cute.arch.vote_any_sync(not common.covers(first_key, STRIP_ROWS)):
            lows, counts = record + layout.array("lo"), record + layout.array("count")
            mask_by_column(scores, lows, counts, first_key)
        weights = registers(cute.size(scores), self.block.args.dk.element_type)
        score.weights_and_slopes(scores, record + layout.array("lse"), weights)
        return weights

    def _dscores(self, slopes: cute.Tensor, dweights: cute.Tensor, item: Int32) -> cute.Tensor:
        block = self.block
        delta = block.record.buffer(item) + block.args.workspace.record.array("delta")
        score_gradients(slopes, dweights, delta)
        dscores = registers(cute.size(dweights), block.args.dk.element_type)
        strip.narrow(dweights, dscores)
        return dscores

    def _share_dscores(self, dscores: cute.Tensor, target: Tile, item: Int32) -> None:
        target.store_transposed(dscores, self.index & 3)
        tma.make_visible_to_async_readers()
        self.block.dscores.publish(item)

    def _start_dq(self, k: Tile, warpgroup: Int32 | int, item: Int32) -> list[cute.Tensor]:
        variant = self.block.variant
        dscores = self.block.query_tile(self.block.dscores.wait(item))
        started = []
        for panel, row in variant.dq_blocks(warpgroup):
            started.append(strip.accumulator(variant.dq_rows))
            columns = Transposed(k.view(panel=panel))
            wgmma.multiply(started[-1], columns, dscores.view(row=row), variant.keys)
        return started

    def _finish_dq(self, started: list[cute.Tensor], warpgroup: int, item: Int32) -> None:
        for index, dq in enumerate(started):
            wgmma.wait(pending=len(started) - 1 - index)
            self._send_dq(dq, warpgroup, item * len(started) + index)
        self.block.dscores.release(item)

    def _send_dq(self, dq: cute.Tensor, warpgroup: Int32 | int, item: Int32) -> None:
        channel = self.block.dq(warpgroup)
        _spill(dq, channel.acquire(item))
        tma.make_visible_to_async_readers()
        channel.publish(item)

    def _take_keys(self, work: Work, turn: Int32, keeps_dk: bool, keeps_dv: bool) -> KeyTile:
        block, features = self.block, self.block.variant.features
        dk = strip.accumulator(features.head_dim, 0.0) if keeps_dk else None
        dv = strip.accumulator(features.head_dim_v, 0.0) if keeps_dv else None
        strips = block.variant.keys // STRIP_ROWS
        first_key = work.first_key + STRIP_ROWS * (self.index & (strips - 1))
        k, v = (block.key_tile(channel.wait(turn)) for channel in (block.k, block.v))
        return KeyTile(k, v, first_key, dk, dv)

    def _store(self, work: Work, keys: KeyTile) -> None:
        args, span = self.block.args, work.keys
        if keys.dk is not None:
            strip.scale_rows(keys.dk, [args.scale, args.scale])
        for gradient, target in ((keys.dv, args.dv), (keys.dk, args.dk)):
            if gradient is not None:
                row = span.start + keys.first_key
                strip.store_rows(gradient, target, span.batch, row, work.share, span.end)


def _spill(values: cute.Tensor, buffer: Int32) -> None:
    """Write a warpgroup's accumulator in register order, which is the order of the dQ sums."""
    for first, address in _quads(values, buffer):
        store(address, [values[first + i] for i in range(4)])


def _unspill(values: cute.Tensor, buffer: Int32) -> None:
    for first, address in _quads(values, buffer):
        for i, value in enumerate(load(address, Float32, 4)):
            values[first + i] = value


def _quads(values: cute.Tensor, buffer: Int32) -> list[tuple[int, Int32]]:
    own = buffer + 16 * (thread_index() & (roles.THREADS - 1))
    return [(first, own + 4 * first * roles.THREADS) for first in range(0, cute.size(values), 4)]
