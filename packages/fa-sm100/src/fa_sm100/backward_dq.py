"""The warps that add dQ to its sums in global memory, by bulk reductions."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_sm100._toolkit.attention.backward_pass import BackwardWork
from fa_sm100._toolkit.attention.gradient_workspace import octets_within
from fa_sm100._toolkit.attention.workspace import OCTET_BYTES, OCTET_ROWS
from fa_sm100._toolkit.primitives import fragment, tma
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.memory import shared_base, store
from fa_sm100._toolkit.primitives.scalar import lane_index, warp_index
from fa_sm100._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_sm100.backward_block import Sm100BackwardBlock
from fa_sm100.tmem import TmemAllocation, own_fragment
from fa_sm100.variants import DQ_PIECE_BYTES, DQ_PIECE_OCTETS, DQ_PIECES, LANES

_OWN_BYTES = DQ_PIECE_BYTES // DQ_PIECE_OCTETS  # of an octet


@dataclass(frozen=True)
class DqReduceWarp:
    """It has 32 head dims of each product, which are a contiguous half of each octet of sums."""

    block: Sm100BackwardBlock
    tmem: TmemAllocation

    def run(self) -> None:
        self.block.queue.drain(self._add_tile)
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def _add_tile(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        for index in cutlass.range(work.steps, unroll=1):
            self._add_step(work, index, first + index)

    @cute.jit
    def _add_step(self, work: BackwardWork, index: Int32, item: Int32) -> None:
        backward, variant = self.block.backward, self.block.variant
        step = backward.step(work, index)
        products = self._take(item)
        octets = octets_within(work.queries.length, step.first_row, variant.rows)
        first_octet = work.first_octet + (step.first_row >> 3)
        if cutlass.const_expr(variant.deterministic):
            semaphore = backward.semaphore(work, index, warp_index() & 3)
            if semaphore.exists:
                semaphore.wait()
            else:
                octets = Int32(0)
            cute.arch.fence_proxy("async.global")
        for i in cutlass.range_constexpr(variant.dq_products):
            column = i * LANES + FRAGMENT_ROWS * own_fragment(0)
            if column < variant.features.head_dim:
                start = backward.workspace.sums_of(step.head, column // PANEL_COLUMNS, first_octet)
                self._send(products[i], start + Int64(_OWN_BYTES * (warp_index() & 1)), octets)
        if cutlass.const_expr(variant.deterministic):
            cute.arch.cp_async_bulk_wait_group(0)
            cute.arch.fence_proxy("async.global")
            cute.arch.sync_warp()
            if semaphore.exists & (lane_index() == 0):
                semaphore.release()

    def _take(self, item: Int32) -> list[list[cute.Tensor]]:
        """All at once, since the next dP may be waiting for these columns."""
        variant = self.block.variant
        products = [
            [fragment.accumulator(variant.rows) for _ in range(2)]
            for _ in range(variant.dq_products)
        ]
        self.block.dq.wait(item)
        for i, halves in enumerate(products):
            region = self.tmem.region("dq").part(i * variant.rows, variant.rows)
            for half, dq in enumerate(halves):
                self.tmem.core.load(region.moved(lanes=FRAGMENT_ROWS * own_fragment(half)), dq)
        self.block.dq.release(item)
        return products

    def _send(self, halves: list[cute.Tensor], target: Int64, octets: Int32) -> None:
        variant = self.block.variant
        ring = shared_base() + variant.memory.buffers["staged_dq"]
        ring += (warp_index() & 3) * (DQ_PIECES * DQ_PIECE_BYTES)
        for piece in range(variant.rows // (OCTET_ROWS * DQ_PIECE_OCTETS)):
            # Each product starts the ring anew, so that its addresses are constants.
            if piece == 0 or piece >= DQ_PIECES:
                cute.arch.cp_async_bulk_wait_group(DQ_PIECES - 1 if piece else 0, read=True)
                cute.arch.sync_warp()
            buffer, first = ring + piece % DQ_PIECES * DQ_PIECE_BYTES, piece * DQ_PIECE_OCTETS
            for octet in range(DQ_PIECE_OCTETS):
                for half, dq in enumerate(halves):
                    place = octet * _OWN_BYTES + half * _OWN_BYTES // 2 + 16 * lane_index()
                    store(buffer + place, [dq[4 * (first + octet) + i] for i in range(4)])
            tma.make_visible_to_async_readers()
            cute.arch.sync_warp()
            _start_piece(target, buffer, first, octets)
            cute.arch.cp_async_bulk_commit_group()


@cute.jit
def _start_piece(target: Int64, buffer: Int32, first: Constexpr[int], octets: Int32) -> None:
    for i in cutlass.range_constexpr(DQ_PIECE_OCTETS):
        if first + i < octets:
            with cute.arch.elect_one():
                place = target + (first + i) * OCTET_BYTES
                tma.add_floats(place, buffer + i * _OWN_BYTES, Int32(_OWN_BYTES))
