"""What all the warps of a backward block do together: the loads, and dQ."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm120._toolkit.attention.backward_pass import BackwardPass, BackwardStep, BackwardWork
from fa_sm120._toolkit.primitives import async_copy, fragment, mma
from fa_sm120._toolkit.primitives.channel import Channel
from fa_sm120._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm120._toolkit.primitives.scalar import divide, thread_index, warp_index
from fa_sm120._toolkit.primitives.shared_memory import panel_count
from fa_sm120._toolkit.primitives.tile import Tile, Transposed
from fa_sm120.variants import THREADS, WARPS, Sm120BackwardVariant


class BackwardTensors(NamedTuple):
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    dout: cute.Tensor


class DqBlock(NamedTuple):
    """A warp's part of a step's dQ, which it computes transposed."""

    rows: int
    first_row: Int32
    columns: list[Int32]  # the first of each fragment
    last_start: int  # the first column of the last warp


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

    def dscores(self, step: Int32) -> Tile:
        return self._tile("dscores", self.variant.keys, step)

    def rows(self, name: str, step: Int32) -> Tile:
        return self._tile(name, self.variant.rows, step)

    @cute.jit
    def open(self) -> None:
        work = self.work
        if work.steps > 0:
            place = (work.keys, self.kv_head, work.first_key)
            async_copy.load_rows(self.keys, self.sources.k, *place, THREADS)
        self._load(("q", "dout"), Int32(0))
        async_copy.wait()
        if cutlass.const_expr(self.variant.dout_stages == 2):
            self._load(("q", "dout"), Int32(1))

    def begin_step(self, index: Int32) -> None:
        if self.variant.dout_stages == 1:
            async_copy.wait()
            if self.variant.stages == 2:
                self._load(("q",), index + 1)

    @cute.jit
    def end_step(self, index: Int32, k_for_dq: Any) -> None:
        """dQ needs neither q nor dout, so their buffers are filled again meanwhile."""
        variant, step = self.variant, self.backward.step(self.work, index)
        if cutlass.const_expr(variant.deterministic):
            semaphore = self.backward.semaphore(self.work, index, 0)
            keeps_order = semaphore.exists & (thread_index() == 0)
            if keeps_order:
                semaphore.wait()
        if cutlass.const_expr(variant.dout_stages == 2):
            async_copy.wait()
            self._load(("q", "dout"), index + 2)
        else:
            cute.arch.sync_threads()
            self._load(("q", "dout")[variant.stages - 1 :], index + 1)
        self._add_dq(step, index, k_for_dq)
        if cutlass.const_expr(variant.deterministic):
            cute.arch.sync_threads()
            if keeps_order:
                semaphore.release()

    @cute.jit
    def _load(self, names: Constexpr[tuple[str, ...]], index: Int32) -> None:
        if index < self.work.steps:
            self._start_copies(names, index)
        async_copy.commit()

    def _start_copies(self, names: tuple[str, ...], index: Int32) -> None:
        step, size = self.backward.step(self.work, index), self.backward.workspace.record.size
        place = (self.work.queries, step.head, step.first_row)
        for name in names:
            source = getattr(self.sources, name)
            async_copy.load_rows(self.rows(name, index), source, *place, THREADS)
        if "q" in names:
            async_copy.load_bytes(buffer(self.variant, "record", index), step.record, size, THREADS)

    @property
    def dq(self) -> DqBlock:
        """Square blocks read least, but K is read only once where it stays in registers."""
        variant, panels = self.variant, panel_count(self.variant.features.head_dim)
        width, across = FRAGMENT_ROWS * min(panels, 2), WARPS // 2 if panels <= 2 else WARPS
        rows, (down, own) = variant.rows * across // WARPS, divide(warp_index(), across)
        columns = [own * width + i for i in range(0, width, FRAGMENT_ROWS)]
        return DqBlock(rows, down * rows, columns, (across - 1) * width)

    @cute.jit
    def _add_dq(self, step: BackwardStep, index: Int32, keys: Any) -> None:
        """`keys` has the transposed K for each of this warp's fragments."""
        dim = self.variant.features.head_dim
        if cutlass.const_expr(self.dq.last_start < dim) or self.dq.columns[0] < dim:
            self._add_block_of_dq(step, index, keys)

    def _add_block_of_dq(self, step: BackwardStep, index: Int32, keys: Any) -> None:
        own = self.dq
        dqs = [fragment.accumulator(own.rows) for _ in own.columns]
        dscores = Transposed(self.dscores(index).from_column(own.first_row))
        mma.multiply(dqs, keys, dscores, self.variant.keys)
        for dq, column in zip(dqs, own.columns, strict=True):
            self.backward.add_dq(self.work, dq, step.head, step.first_row + own.first_row, column)

    def _tile(self, name: str, rows: int, step: Int32 | int = 0) -> Tile:
        return Tile(buffer(self.variant, name, step), rows, self.sources.q.element_type)
