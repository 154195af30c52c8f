"""The forward and the backward under a block mask: their steps come from `TileLists`."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Boolean, Int32, cute

from fa_core.backend.cells import CELL

from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.memory import load
from ..primitives.scalar import ceil_div, divide
from ..primitives.sequences import QUERIES
from .backward_pass import BackwardPass, BackwardStep, BackwardWork, FragmentCoords, Semaphore
from .block_mask import StepBits
from .forward_pass import ForwardPass, ForwardWork, QueryFragment
from .kv_sources import KeyRun
from .mask import Interval
from .tile_lists import ListEntry, ListScheduler, ResidentTile, TileLists


@dataclass(frozen=True)
class ListedForwardPass(ForwardPass):
    """Heads may differ in their masks, so they share no tile, and `kv_head` is a query head."""

    scheduler: ListScheduler
    group: Any = None

    @property
    def lists(self) -> TileLists:
        return self.scheduler.lists

    def describe(self, number: Int32) -> ForwardWork:
        sequence, head, tile, _ = self.scheduler.tile_coords(number)
        steps, zero = self.lists.steps(ResidentTile(sequence.number, head, tile)), Int32(0)
        first_fragment = tile * (self.lists.resident_rows // FRAGMENT_ROWS)
        return ForwardWork(steps, zero, first_fragment, head, sequence.queries, sequence.keys, zero)

    def tile(self, work: ForwardWork) -> ResidentTile:
        number = divide(work.first_fragment, self.lists.resident_rows // FRAGMENT_ROWS)[0]
        return ResidentTile(work.queries.batch, work.kv_head, number)

    def key_run(self, work: ForwardWork, step: Int32) -> KeyRun:
        return self.key_run_of(work, self.lists.entry(self.tile(work), step))

    def key_run_of(self, work: ForwardWork, entry: ListEntry) -> KeyRun:
        kv_head = divide(work.kv_head, self.group)[0]
        return KeyRun(work.keys, kv_head, entry.candidate * self.lists.streaming_rows)

    def steps_of_fragments(self, work: ForwardWork, first: Int32, count: int) -> Interval:
        return Interval(Int32(0), work.steps)

    def at_step(
        self, work: ForwardWork, rows: QueryFragment, step: Int32
    ) -> tuple[QueryFragment, Int32]:
        lists, tile = self.lists, self.tile(work)
        entry = lists.entry(tile, step)
        band = divide(rows.first - FRAGMENT_ROWS * work.first_fragment, CELL)[0]
        cells = lists.bits_of_band(tile, *lists.head_and_start(tile, entry.candidate), band)
        first_key, *corner = self.origin(rows, entry)
        return replace(rows, bits=StepBits(entry.is_partial(band), cells, *corner)), first_key

    def origin(self, rows: QueryFragment, entry: ListEntry) -> tuple[Int32, Int32, Int32]:
        """The step's first key, and the `row` and `key` of its `StepBits`."""
        keys = self.lists.streaming_rows
        assert keys % CELL == 0 or CELL % keys == 0
        first_key = entry.candidate * keys
        return first_key, rows.first & CELL - 1, first_key if keys < CELL else Int32(0)


@dataclass(frozen=True)
class ListedBackwardPass(BackwardPass):
    scheduler: ListScheduler

    @property
    def lists(self) -> TileLists:
        return self.scheduler.lists

    def describe(self, number: Int32) -> BackwardWork:
        sequence, head_split, tile, _ = self.scheduler.tile_coords(number)
        return BackwardWork(
            steps=self.lists.steps(ResidentTile(sequence.number, head_split, tile)),
            first_key=tile * self._keys,
            head_split=head_split,
            last_tile=ceil_div(sequence.queries.length, self.workspace.record.rows) - 1,
            first_tile=sequence.first_tiles[QUERIES],
            first_octet=self.workspace.first_octet(sequence),
            queries=sequence.queries,
            keys=sequence.keys,
        )

    def tile(self, work: BackwardWork) -> ResidentTile:
        number = divide(work.first_key, self._keys)[0]
        return ResidentTile(work.keys.batch, work.head_split, number)

    def entry(self, work: BackwardWork, index: Int32) -> ListEntry:
        return self.lists.entry(self.tile(work), divide(index, self.lists.repeats)[0])

    def step(self, work: BackwardWork, index: Int32) -> BackwardStep:
        repeats = self.lists.repeats
        unlisted = self.entry(work, index).candidate * repeats + divide(index, repeats)[1]
        return BackwardPass.step(self, work, unlisted)

    def steps_of_keys(self, work: BackwardWork, first_key: Int32, count: int) -> Interval:
        return Interval(Int32(0), work.steps)

    def semaphore(self, work: BackwardWork, index: Int32, queue: Int32 | int) -> Semaphore:
        slot = self.lists.slot(self.tile(work), divide(index, self.lists.repeats)[0])
        own = BackwardPass.semaphore(self, work, index, queue)
        return replace(own, turn=load(slot + 4, Int32)[0], exists=Boolean(True))

    def bits(self, coords: FragmentCoords) -> StepBits:
        """Read from global memory."""
        assert self.lists.streaming_rows % CELL == 0 or CELL % self.lists.streaming_rows == 0
        work, step = coords.work, self.step(coords.work, coords.index)
        band = divide(coords.first_key - work.first_key, CELL)[0]
        cells = self.lists.bits_of_band(self.tile(work), step.head, step.first_row, band)
        row = (step.first_row & CELL - 1) + coords.first_row
        return StepBits(
            self.entry(work, coords.index).is_partial(band), cells, row, coords.first_key
        )

    def _mask(self, scores: cute.Tensor, coords: FragmentCoords) -> None:
        BackwardPass._mask(self, scores, coords)
        (coords.bits or self.bits(coords)).hide_queries(scores)
