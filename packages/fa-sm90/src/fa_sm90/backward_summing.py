"""The consumers of the backward that also sums dQ.

dS goes to shared memory, where both warpgroups read it for their blocks of dQ, which they compute
transposed. The reader makes the proxy fence: by then the writes are long done, and it costs least.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from fa_sm90._toolkit.attention.backward_pass import BackwardWork
from fa_sm90._toolkit.primitives import fragment, tma, warp_roles, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.tile import Tile, Transposed
from fa_sm90.backward_by_keys import KeySplitConsumer, KvTile

_CONSUMER_BARRIER = 1


@dataclass(frozen=True)
class DqSummingConsumer(KeySplitConsumer):
    @cute.jit
    def compute(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        keys, own = self._take_keys(work, tile_index), self._own_steps(work)
        self._idle(keys, first, Int32(0), own.lo)
        for step in cutlass.range(own.lo, own.hi, unroll=1):
            self._step(keys, step, first + step)
        self._idle(keys, first, own.hi, work.steps)
        if work.steps > 0:
            self._end_with_dq(keys, first + work.steps - 1)
        else:
            self._end(keys)

    @cute.jit
    def _idle(self, keys: KvTile, first: Int32, start: Int32, end: Int32) -> None:
        """Steps that see none of this warpgroup's keys, but whose dQ it still has a block of."""
        block = self.block
        for step in cutlass.range(start, end, unroll=1):
            item = first + step
            self._pass_over(item, item + 1)
            self._used_values(keys, step)
            block.dscores.acquire(item)
            self._publish_dscores(registers(block.variant.rows // 2, keys.k.dtype, 0.0), item)
            if step > 0:
                dq = self._start_dq(keys.k, item - 1)
                wgmma.wait()
                self._publish_dq(dq, item - 1)

    def _publish_dscores(self, dscores: cute.Tensor, item: Int32) -> None:
        block = self.block
        shared = block.query_tile(block.dscores.buffer(item)).view(panel=self._warpgroup)
        shared.from_column(FRAGMENT_ROWS * (self.index & 3)).store_transposed(dscores)
        block.dscores.publish(item)

    def _step(self, keys: KvTile, step: Int32, item: Int32) -> None:
        block = self.block
        scores, dprobs, coords = self._start_products(keys, step, item)
        dscores = self._differentiate(keys, scores, dprobs, coords, item, block.dscores.acquire)
        self._publish_dscores(dscores, item)
        self._add_dk_and_dq(keys, dscores, step, item)
        block.q.release(item)

    @cute.jit
    def _add_dk_and_dq(self, keys: KvTile, dscores: cute.Tensor, step: Int32, item: Int32) -> None:
        """dQ is that of the step before, so that neither warpgroup waits for the other's dS."""
        block, dk = self.block, keys.dk
        if step > 0:
            dq = self._start_dq(keys.k, item - 1)
            wgmma.wait(pending=1)
            block.dout.release(item)
            self._add(dk, dscores, block.q, item)
            wgmma.wait(pending=1)
            self._publish_dq(dq, item - 1)
            wgmma.wait()
        else:
            self._add(dk, dscores, block.q, item)
            wgmma.wait()
            block.dout.release(item)

    def _start_dq(self, k: Tile, item: Int32) -> cute.Tensor:
        variant = self.block.variant
        dscores = self.block.query_tile(self.block.dscores.wait(item))
        tma.make_visible_to_async_readers()
        dq, (panel, row) = fragment.accumulator(variant.dq_rows), variant.dq_block(self._warpgroup)
        wgmma.multiply(dq, Transposed(k.view(panel=panel)), dscores.view(row=row), variant.keys)
        return dq

    def _publish_dq(self, dq: cute.Tensor, item: Int32) -> None:
        channel = self.block.dq(self._warpgroup)
        self.block.dscores.release(item)
        fragment.to_shared(dq, channel.acquire(item))
        channel.publish(item)

    def _used_values(self, keys: KvTile, step: Int32) -> None:
        if not self.block.variant.staged:
            self.block.v.release_if(step == keys.work.steps - 1, keys.tile_index)

    def _end_with_dq(self, keys: KvTile, last: Int32) -> None:
        """The next keys are asked for first, or the request would queue behind the stores."""
        dq = self._start_dq(keys.k, last)
        wgmma.wait()
        if self.block.variant.staged:  # dK takes the place of K, all of which every warp reads
            cute.arch.barrier(
                barrier_id=_CONSUMER_BARRIER, number_of_threads=2 * warp_roles.THREADS
            )
        else:
            self.block.k.release(keys.tile_index)
        self._store(keys)
        self._publish_dq(dq, last)
