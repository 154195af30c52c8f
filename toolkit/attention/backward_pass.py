"""The backward, as far as it does not depend on how a kernel loads and multiplies.

A block owns a tile of keys while the query tiles of a whole GQA group stream past. Scores are
computed transposed, with keys as rows, so that P and dS feed dV and dK from registers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ..primitives import fragment
from ..primitives.branches import keep_branch
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.memory import load, load_acquire, store_release
from ..primitives.scalar import (
    Divisor,
    as_predicate,
    ceil_div,
    clamp,
    divide,
    lane_index,
    larger,
    select,
    smaller,
)
from ..primitives.sequences import KEYS, QUERIES, Sequence, Span
from .gradient_workspace import GradientWorkspace, octets_within
from .mask import Interval, IntervalMask, mask_by_column, no_keys, warp_hull
from .modifiers import ModifierRow, Offset, ScoreIndex
from .scheduler import TileScheduler
from .score_gradients import ScoreGradients
from .softmax import ScoreTransform
from .workspace import OCTET_BYTES

_PROBES_IN_FLIGHT = 4


class BackwardWork(NamedTuple):
    steps: Int32  # query tiles times the heads of the split; 0 if no row sees these keys
    first_key: Int32
    head_split: Int32  # a run of query heads with one KV head, and its index in dK and dV
    last_tile: Int32  # within the sequence
    first_tile: Int32  # of the sequence, within the call
    first_octet: Int32
    queries: Span
    keys: Span

    @staticmethod
    def stop() -> "BackwardWork":
        zero = Int32(0)
        return BackwardWork(Int32(-1), zero, zero, zero, zero, zero, Span.empty(), Span.empty())


class BackwardStep(NamedTuple):
    head: Int32
    first_row: Int32
    record: Int64


class FragmentCoords(NamedTuple):
    """Where a fragment of transposed scores lies."""

    work: BackwardWork
    index: Int32  # of the step
    record: Int32  # the step's, in shared memory
    first_key: Int32
    first_row: Any = 0  # within the step
    fetched: Mapping[str, Any] = {}  # parts of the record that are in registers already
    bits: Any = None  # of a block mask, if the kernel has staged them
    bias: Any = None  # likewise


@dataclass(frozen=True)
class Semaphore:
    """A key tile's place in the order of additions to a tile of dQ. One thread waits for it."""

    counter: Int64
    turn: Int32  # the counter's value when this key tile may add
    number: Int32
    exists: Boolean  # a key tile that the rows do not reach has only zeros to add

    @cute.jit
    def wait(self) -> None:
        current = Int32(-1)
        while current != self.turn:
            current = load_acquire(self.counter)

    def release(self) -> None:
        store_release(self.counter, self.number + 1)


@dataclass(frozen=True)
class BackwardPass:
    dk: cute.Tensor
    dv: cute.Tensor
    workspace: GradientWorkspace
    scheduler: TileScheduler
    mask: IntervalMask
    score: ScoreTransform
    modifiers: Any
    scale: Float32
    group: Int32
    heads_per_split: Divisor

    def describe(self, number: Int32) -> BackwardWork:
        """The key tile with this number in the schedule. A whole warp calls this."""
        tile = self.scheduler.tile_coords(number)
        sequence, first_key = tile.sequence, tile.rank * self._keys
        tiles = self._tiles_that_see(sequence, first_key)
        return BackwardWork(
            steps=larger(tiles.hi - tiles.lo, 0) * self.heads_per_split.value,
            first_key=first_key,
            head_split=tile.head,
            last_tile=tiles.hi - 1,
            first_tile=sequence.first_tiles[QUERIES],
            first_octet=self.workspace.first_octet(sequence),
            queries=sequence.queries,
            keys=sequence.keys,
        )

    def kv_head(self, work: BackwardWork) -> Int32:
        return divide(work.head_split * self.heads_per_split.value, self.group)[0]

    def step(self, work: BackwardWork, index: Int32) -> BackwardStep:
        """Query tiles descend, so that the blocks of a causal head move through L2 together."""
        back, member = self.heads_per_split.divide(index)
        tile, head = work.last_tile - back, work.head_split * self.heads_per_split.value + member
        record = self.workspace.record_of(head, work.first_tile + tile)
        return BackwardStep(head, tile * self.workspace.record.rows, record)

    def steps_of_keys(self, work: BackwardWork, first_key: Int32, count: int) -> Interval:
        """The steps whose window meets a run of the tile's keys."""
        rows, length = self.workspace.record.rows, work.keys.length
        keys = Interval(first_key, smaller(first_key + count, length))
        near = self.mask.rows_near(keys, work.queries.length, length)
        tiles_back = (ceil_div(near.hi, rows), divide(near.lo, rows)[0])
        lo, hi = (
            clamp((work.last_tile + 1 - tile) * self.heads_per_split.value, 0, work.steps)
            for tile in tiles_back
        )
        return Interval(lo, select(keys.is_empty, lo, larger(lo, hi)))

    def semaphore(self, work: BackwardWork, index: Int32, queue: Int32 | int) -> Semaphore:
        layout, step = self.workspace.record, self.step(work, index)
        reached = Interval(*load(step.record + layout.reached_keys, Int32, 2))
        counter = step.record + Int64(layout.semaphores + 4 * queue)
        number = divide(work.first_key, self._keys)[0]
        return Semaphore(counter, number, number, reached.meets(work.first_key, self._keys))

    def fetch(self, coords: FragmentCoords, scores: cute.Tensor, *names: str) -> FragmentCoords:
        """Read parts of the record early. Behind a product's own reads, they would wait long."""
        parts = {name: self._part(coords, scores, name) for name in names}
        return coords._replace(fetched={**coords.fetched, **parts})

    def gradients(self, scores: cute.Tensor, coords: FragmentCoords) -> ScoreGradients:
        mask, indices = partial(self._mask, scores, coords), partial(self._indices, scores, coords)
        of_rows = partial(self._part, coords, scores)
        is_large = partial(self._has_large_lse, coords)
        known = (mask, indices, of_rows, is_large, coords.bias)
        return ScoreGradients(self.score, self.modifiers, self.dk.element_type, *known)

    def probs(self, scores: cute.Tensor, coords: FragmentCoords) -> cute.Tensor:
        """P for a fragment of keys. The scores become scaled probs, for `dscores`."""
        return self.gradients(scores, coords).probs(scores)

    def dscores(
        self, scaled_probs: cute.Tensor, dprobs: cute.Tensor, coords: FragmentCoords
    ) -> cute.Tensor:
        return self.gradients(scaled_probs, coords).dscores(scaled_probs, dprobs)

    def add_dq(
        self, work: BackwardWork, dq: cute.Tensor, head: Int32, row: Int32, column: Int32
    ) -> None:
        """Add a fragment of the transposed dQ to its sums, from this row and column on."""
        workspace, width = self.workspace, self.workspace.sums_layout.floats_at_once
        octets = octets_within(work.queries.length, row, 2 * cute.size(dq))
        start = workspace.sums_of(head, column >> 6, work.first_octet + (row >> 3))
        values = "{{$r1}, {$r2}, {$r3}, {$r4}}" if width == 4 else "{$r1}"
        code = f"red.relaxed.gpu.global.add{'.v4' if width == 4 else ''}.f32 [{{$r0}}], {values};"
        for first in range(0, cute.size(dq), width):
            octet, element = divmod(first, 4)
            within = workspace.sums_layout.in_octet((column >> 4) & 3, lane_index(), element)
            operands = [start + Int64(within) + octet * OCTET_BYTES]
            operands += [dq[first + i] for i in range(width)]
            exists = as_predicate(octet < octets)
            cute.arch.inline_ptx(code, read_only_args=operands, predicate=exists)

    def store(
        self, work: BackwardWork, first_key: Int32, dk: Any, dv: Any, column: int = 0
    ) -> None:
        """Write the gradients of a fragment of keys, from this column on. Either may be None."""
        span = work.keys
        if dk is not None:
            fragment.scale_rows(dk, [self.scale, self.scale])
        for gradient, target in ((dv, self.dv), (dk, self.dk)):
            if gradient is not None:
                place = (span.batch, span.start + first_key, work.head_split)
                fragment.store_rows(gradient, target, *place, span.end, column)

    @property
    def _keys(self) -> int:
        return int(self.scheduler.sequences.tile_rows[KEYS])

    def _has_large_lse(self, coords: FragmentCoords) -> Boolean:
        (flag,) = load(coords.record + self.workspace.record.modifiers, Int32)
        return Boolean(cute.arch.vote_any_sync(flag != 0))

    def _part(self, coords: FragmentCoords, scores: cute.Tensor, name: str) -> Any:
        """The record's `common_keys`, or an array's value for each of this thread's scores."""
        if name in coords.fetched:
            return coords.fetched[name]
        if name == "common_keys":
            return Interval(*load(coords.record + self.workspace.record.common_keys, Int32, 2))
        if self.workspace.record.folded:  # the products have subtracted it
            return [Float32(0)] * cute.size(scores)
        own, values = self._array(coords, name) + 4 * fragment.own_column(), []
        for first in range(0, cute.size(scores), 4):
            values += 2 * load(own + 4 * fragment.column(first), Float32, 2)
        return values

    def _array(self, coords: FragmentCoords, name: str) -> Int32:
        return coords.record + 4 * coords.first_row + self.workspace.record.array(name)

    @cute.jit
    def _mask(self, scores: cute.Tensor, coords: FragmentCoords) -> None:
        common, first_key = self._part(coords, scores, "common_keys"), coords.first_key
        lows, counts = self._array(coords, "lo"), self._array(coords, "count")
        if cute.arch.vote_any_sync(not common.covers(first_key, FRAGMENT_ROWS)):
            keep_branch()
            mask_by_column(scores, lows, counts, first_key)

    def _indices(self, scores: cute.Tensor, coords: FragmentCoords) -> list[ScoreIndex]:
        columns = map(fragment.column, fragment.row_elements(scores, 0))
        queries = {column: self._query(coords, column) for column in columns}
        first = coords.first_key + fragment.own_row(0)
        return [
            ScoreIndex(
                queries[fragment.column(i)], Offset(first, 8 * fragment.half(i)), coords.work.keys
            )
            for i in range(cute.size(scores))
        ]

    def _query(self, coords: FragmentCoords, column: int) -> ModifierRow:
        """What the record holds is not computed again."""
        work, step = coords.work, self.step(coords.work, coords.index)
        layout, own = self.workspace.record, coords.first_row + fragment.own_column()
        place = (work.queries, work.keys.length, step.head, Offset(step.first_row + own, column))
        row = self.modifiers.query(*place)
        if row.slope is not None:
            (slope,) = load(coords.record + layout.modifiers + 4, Float32)
            (position,) = load(coords.record + layout.modifiers + 8, Int32)
            row = row._replace(slope=slope, position=Offset(position + own, column))
        if row.bits is not None:
            pair = load(coords.record + layout.dropout_bits + 4 * (own + (column & -2)), Uint32, 2)
            row = row._replace(bits=pair[column & 1])
        return row

    @cute.jit
    def _tiles_that_see(self, sequence: Sequence, first_key: Int32) -> Interval:
        """The hull of the sequence's query tiles that reach this key tile."""
        rows, keys = self.workspace.record.rows, Interval(first_key, first_key + self._keys)
        near = self.mask.rows_near(keys, sequence.queries.length, sequence.keys.length)
        start, end = divide(near.lo, rows)[0] + lane_index(), ceil_div(near.hi, rows)
        lo, hi = no_keys()
        for first in cutlass.range(start, end, 32 * _PROBES_IN_FLIGHT, unroll=1):
            lo, hi = self._probe(sequence, first_key, Interval(first, end), Interval(lo, hi))
        return warp_hull([Interval(lo, hi)])

    def _probe(
        self, sequence: Sequence, first_key: Int32, tiles: Interval, found: Interval
    ) -> Interval:
        """Widen `found` by this lane's next few tiles, whose records are read at once."""
        lo, hi = found
        own = [smaller(tiles.lo + 32 * i, tiles.hi - 1) for i in range(_PROBES_IN_FLIGHT)]
        reached = [self.workspace.keys_reached(sequence.first_tiles[QUERIES] + t) for t in own]
        for tile, keys in zip(own, reached, strict=True):
            meets = keys.meets(first_key, self._keys)
            lo, hi = select(meets, smaller(lo, tile), lo), select(meets, tile + 1, hi)
        return Interval(lo, hi)
