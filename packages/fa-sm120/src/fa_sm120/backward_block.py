"""What all the warps of a backward block do together: the loads, and dQ."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from fa_sm120._toolkit.attention.backward_pass import BackwardPass, BackwardStep, BackwardWork
from fa_sm120._toolkit.primitives import async_copy, fragment, mma
from fa_sm120._toolkit.primitives.channel import Channel
from fa_sm120._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm120._toolkit.primitives.scalar import thread_index, warp_index
from fa_sm120._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_sm120._toolkit.primitives.tile import Tile, Transposed
from fa_sm120.variants import THREADS, WARPS, Sm120BackwardVariant


class BackwardTensors(NamedTuple):
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    dout: cute.Tensor


def buffer(variant: Sm120BackwardVariant, name: str, step: Int32 | int = 0) -> Int32:
    return Channel.of(variant.memory, name, readers=0).buffer(Int32(step))


@dataclass(frozen=True)
class Sm120BackwardBlock:
    variant: Sm120BackwardVariant
    sources: BackwardTensors
    backward: BackwardPass
    work: BackwardWork

    @property
    def kv_head(self) -> Int32:
        return self.backward.kv_head(self.work)

    @property
    def keys(self) -> Tile:
        return self._tile("k", self.variant.keys)

    @property
    def dscores(self) -> Tile:
        return self._tile("dscores", self.variant.keys)

    def rows(self, name: str, step: Int32) -> Tile:
        return self._tile(name, self.variant.rows, step)

    @cute.jit
    def open(self) -> None:
        work = self.work
        if work.steps > 0:
            place = (work.keys, self.kv_head, work.first_key)
            async_copy.load_rows(self.keys, self.sources.k, *place, THREADS)
        self._load_queries(Int32(0))

    def begin_step(self, index: Int32) -> None:
        async_copy.wait()
        if self.variant.stages == 2:
            self._load_queries(index + 1)

    @cute.jit
    def end_step(self, index: Int32) -> None:
        """With one stage, the next queries arrive while dQ is computed, which needs none."""
        step = self.backward.step(self.work, index)
        if cutlass.const_expr(self.variant.deterministic):
            semaphore = self.backward.semaphore(self.work, index, 0)
            keeps_order = semaphore.exists & (thread_index() == 0)
            if keeps_order:
                semaphore.wait()
        cute.arch.sync_threads()
        if cutlass.const_expr(self.variant.stages == 1):
            self._load_queries(index + 1)
        self._add_dq(step)
        if cutlass.const_expr(self.variant.deterministic):
            cute.arch.sync_threads()
            if keeps_order:
                semaphore.release()

    @cute.jit
    def _load_queries(self, index: Int32) -> None:
        if index < self.work.steps:
            step, size = self.backward.step(self.work, index), self.backward.workspace.record.size
            place = (self.work.queries, step.head, step.first_row)
            async_copy.load_rows(self.rows("q", index), self.sources.q, *place, THREADS)
            async_copy.load_rows(self.rows("dout", index), self.sources.dout, *place, THREADS)
            async_copy.load_bytes(buffer(self.variant, "record", index), step.record, size, THREADS)
        async_copy.commit()

    @cute.jit
    def _add_dq(self, step: BackwardStep) -> None:
        """Warps take fragments of 16 dims. With only four of those, they also halve the rows."""
        variant, dim = self.variant, self.variant.features.head_dim
        parts = 2 if cutlass.const_expr(dim <= PANEL_COLUMNS) else 1
        rows, warps = variant.rows // parts, WARPS // parts
        first_row = (warp_index() >> 2) * rows * (parts - 1)
        first_column = FRAGMENT_ROWS * (warp_index() & (warps - 1))
        for column in cutlass.range(first_column, dim, FRAGMENT_ROWS * warps, unroll=1):
            dq, keys = fragment.accumulator(rows), Transposed(self.keys.from_column(column))
            dscores = Transposed(self.dscores.from_column(first_row))
            mma.multiply([dq], [keys], dscores, variant.keys)
            self.backward.add_dq(self.work, dq, step.head, step.first_row + first_row, column)

    def _tile(self, name: str, rows: int, step: Int32 | int = 0) -> Tile:
        return Tile(buffer(self.variant, name, step), rows, self.sources.q.element_type)
