"""The warps that send a backward block's results from shared to global memory.

Each step's sums of dQ have a gate, which is open if the sums were cleared. If not, it holds the
number of the first key tile that the step's rows reach. That tile stores its block and opens the
gate, and the others wait and add. It was claimed before them, so waiting cannot deadlock.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from fa_sm90._toolkit.attention.backward_pass import BackwardWork
from fa_sm90._toolkit.attention.gradient_workspace import octets_within
from fa_sm90._toolkit.attention.workspace import OCTET_BYTES, RowRecord
from fa_sm90._toolkit.primitives import tma
from fa_sm90._toolkit.primitives.memory import load_acquire, store_release
from fa_sm90._toolkit.primitives.scalar import divide, lane_index, smaller
from fa_sm90.backward_block import Sm90BackwardBlock


@dataclass(frozen=True)
class GradientWriter:
    """Sends one warpgroup's blocks of dQ. The first also stores dK and dV, if they are staged."""

    block: Sm90BackwardBlock
    warpgroup: int

    def write_tile(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        if self.block.variant.sums_dq:
            self._send_dq(work, first)
        if self.block.variant.staged and self.warpgroup == 0:
            self._store_staged(work, tile_index)

    def _store_staged(self, work: BackwardWork, tile_index: Int32) -> None:
        block = self.block
        block.results.wait(tile_index)
        tma.make_visible_to_async_readers()
        for channel, target in zip((block.k, block.v), block.targets, strict=True):
            tile = block.key_tile(channel.buffer(tile_index))
            target.store(tile, work.keys, work.head_split, work.first_key)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        block.k.release(tile_index)
        block.v.release(tile_index)

    @cute.jit
    def _send_dq(self, work: BackwardWork, first: Int32) -> None:
        """A gate is opened a step late, so that the wait for its store is hidden."""
        own = divide(work.first_key, self.block.variant.keys)[0]
        gates, has_stored = Int32(0), Boolean(False)
        for index in cutlass.range(work.steps, unroll=1):
            if index & 31 == 0:
                gates = self._read_gates(work, index)
            gate = Int32(cute.arch.shuffle_sync(gates, index & 31))
            while (gate != RowRecord.OPEN) & (gate < own):
                gates = self._read_gates(work, index)
                gate = Int32(cute.arch.shuffle_sync(gates, index & 31))
            self._start(work, index, first + index, gate == own, gate == RowRecord.OPEN)
            if has_stored:
                self._open(work, index - 1, 1)
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            self.block.dq(self.warpgroup).release(first + index)
            has_stored = gate == own
        if has_stored:
            self._open(work, work.steps - 1, 0)

    @cute.jit
    def _start(
        self, work: BackwardWork, index: Int32, item: Int32, stores: Boolean, adds: Boolean
    ) -> None:
        """A key tile before the first one has only zeros, and does neither."""
        variant, backward = self.block.variant, self.block.backward
        step, (panel, offset) = backward.step(work, index), variant.dq_block(self.warpgroup)
        row = step.first_row + offset
        size = OCTET_BYTES * octets_within(work.queries.length, row, variant.dq_rows)
        target = backward.workspace.sums_of(step.head, panel, work.first_octet + (row >> 3))
        source = self.block.dq(self.warpgroup).wait(item)
        if (lane_index() == 0) & (size > 0):
            tma.make_visible_to_async_readers()
            if stores:
                tma.store_bytes(target, source, size)
            if adds:
                tma.add_floats(target, source, size)
        cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def _open(self, work: BackwardWork, index: Int32, later_groups: Constexpr[int]) -> None:
        if lane_index() == 0:
            cute.arch.cp_async_bulk_wait_group(later_groups)
            cute.arch.fence_proxy("async.global")
            store_release(self._gate(work, index), Int32(RowRecord.OPEN))

    def _read_gates(self, work: BackwardWork, index: Int32) -> Int32:
        """Each lane reads that of one of the 32 steps around this one."""
        step = smaller((index & -32) + lane_index(), work.steps - 1)
        gates = load_acquire(self._gate(work, step))
        cute.arch.sync_warp()
        cute.arch.fence_proxy("async.global")
        return gates

    def _gate(self, work: BackwardWork, index: Int32) -> Int64:
        offset = self.block.variant.record.semaphores + 4 * self.warpgroup
        return self.block.backward.step(work, index).record + offset
