"""What the fused scans share. A warp's rows are its value columns in their natural order.

So values pass between shared memory and registers by ldmatrix and stmatrix, and wgmma can sum
over them where they lie.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment, tma, wgmma
from fa_linear._toolkit.primitives.memory import load, store, store_if
from fa_linear._toolkit.primitives.scalar import lane_index, select, thread_index
from fa_linear._toolkit.primitives.tile import Tile, Transposed
from fa_linear._toolkit.primitives.tma import RowSource
from fa_linear.delta.fused.combine import matrix_place
from fa_linear.delta.fused.config import DIM, SLICES, SPLIT_POINT
from fa_linear.delta.kernels import subtiles, two_terms
from fa_linear.delta.kernels.branches import if_present
from fa_linear.delta.kernels.chunk_scan import BoundaryStates
from fa_linear.delta.kernels.layouts import CHUNK, SUBCHUNKS, SUBTILE, ChunkRecord
from fa_linear.delta.kernels.problem import DeltaChunk, DeltaSegment
from fa_linear.delta.kernels.subtiles import Words, subtile_of
from fa_linear.delta.kernels.warpgroup_mma import WarpgroupChunkMma
from fa_linear.delta.kernels.warpgroup_scan import WarpgroupScan, by_subtile, negated


@dataclass(frozen=True)
class FusedChunkMma(WarpgroupChunkMma):
    def own_values(self) -> list[Words]:
        blocks = (subtile_of(self.values, t, thread_index() >> 5) for t in range(SUBCHUNKS))
        return [subtiles.left_transposed(block) for block in blocks]

    def put_values(self, target: Tile, results: list[Words]) -> None:
        own = target.from_column(SUBTILE * (thread_index() >> 5))
        own.store_transposed(self.arithmetic.operand(results))


@dataclass(frozen=True)
class FusedScan(WarpgroupScan):
    maps: Constexpr[bool] = False  # whether it is `find_map`'s
    constant: Any = None  # that one's second accumulator

    _mma_kind = FusedChunkMma

    def find_map(self) -> None:
        """Of the segment: the state after it is `matrix @ state + constant`.

        In reverse, the identity becomes the matrix as a state's gradient would. That scan's dv says
        what each token's value adds to the constant, so one scan finds both.
        """
        replace(self, reverse=True, maps=True)._run(FusedScan._find_map)

    def summarize_gradient(self, states: BoundaryStates) -> None:
        """The constant of the reverse map, or for a sequence's last segment the gradient itself."""
        replace(self, reverse=True)._run(partial(FusedScan._summarize_gradient, states=states))

    def scan(self, states: BoundaryStates) -> None:
        if self.problem.config.backward and not self.reverse:  # for the reverse scan that follows
            store(self._progress, [Int32(0)])
        super().scan(states)

    @property
    def _progress(self) -> Int64:
        """This block's counter for `key_gradients.py`. The counters follow the checkpoints."""
        zero = Int32(0)
        first = self.problem.checkpoint(self.tensors.checkpoints, self.problem.chunks, zero, zero)
        return first + 4 * Int64(cute.arch.block_idx()[0])

    def _run(self, action: Callable[["FusedScan"], None]) -> None:
        action(self)

    def _find_map(self) -> None:
        matrix, constant = fragment.accumulator(DIM), fragment.accumulator(DIM, 0.0)
        for i in range(DIM // 2):
            one_at = self.column + fragment.own_row(fragment.half(i)) - fragment.own_column()
            matrix[i] = select(one_at == fragment.column(i), Float32(1), 0.0)
        replace(self, constant=constant)._scan_chunks(matrix)

        split = self.problem.split(self.segment.end, self.head, 0)
        own = (self.column + fragment.own_row(0)) * DIM + fragment.own_column()
        target = split + SPLIT_POINT.constant + Int64(4 * own)
        for i in range(0, DIM // 2, 2):
            offset = 8 * fragment.half(i) * DIM + fragment.column(i)
            store(target + 4 * offset, [constant[i], constant[i + 1]])
        self._store_matrix(matrix, False, split)
        if self.problem.config.backward:
            follows_split = DeltaSegment.whole(self.segment.sequence).is_split_at(self._stop)
            reverse_split = select(follows_split, self._split(self._stop), 0)
            if_present(reverse_split, partial(self._store_matrix, matrix, True))

    def _store_matrix(self, matrix: cute.Tensor, transposed: bool, split: Int64) -> None:
        own = self.column >> 4
        for other in range(SLICES):
            row, column = (other, own) if transposed else (own, other)
            for part, words in enumerate(two_terms.split(subtiles.elements(matrix, other))):
                if transposed:
                    words = [subtiles.transposed_quarter(words[i]) for i in (0, 2, 1, 3)]
                store(matrix_place(split, row, column, part), words)

    def _summarize_gradient(self, states: BoundaryStates) -> None:
        state = fragment.accumulator(DIM, 0.0)
        given = self._state_at(self._start, states.dfinal, Int64(0))
        if_present(given, partial(self._load_state, state))
        self._scan_chunks(state)
        is_inner = DeltaSegment.whole(self.segment.sequence).is_split_at(self._start)
        offset = select(is_inner, Int64(SPLIT_POINT.constant), SPLIT_POINT.STATE)
        self._store_state(state, self._split(self._stop) + offset)

    def _advance_gradient(
        self,
        mma: WarpgroupChunkMma,
        state: list[Words],
        chunk: DeltaChunk,
        load_ahead: Callable[[], None],
    ) -> list[Words]:
        if not self.maps:
            return super()._advance_gradient(mma, state, chunk, load_ahead)
        k_matrix = mma.start_projection(state, mma.written)
        write = self._factors(mma, "write")
        load_ahead()
        wgmma.wait()
        mma.decay()
        written = mma.scaled_operand(by_subtile(k_matrix), write())
        shares = mma.start_triangle(written, ChunkRecord.INVERSE, to_later=False)
        read = self._factors(mma, "read")
        wgmma.wait()
        constant = self._constant_in_registers()
        mma.start_adding(mma.scaled_operand(by_subtile(shares), negated(read())), mma.k)
        left = mma.arithmetic.operand(mma.rounded(shares))
        wgmma.multiply(constant, left, Transposed(mma.values), CHUNK, accumulate=True)
        return []

    def _constant_in_registers(self) -> cute.Tensor:
        return self.constant

    def _store_results(self, mma: Any, chunk: DeltaChunk, results: list[Words]) -> None:
        """They take the place of this warp's values, and leave 16 bytes to a lane."""
        mma.put_values(mma.values, results)
        cute.arch.sync_warp()
        lane, target = lane_index(), self._result(chunk)
        # In this order, 8 neighbouring lanes read from different banks.
        row, side = (lane & 6) + ((lane >> 3) & 1) + ((lane >> 4) << 3), lane & 1
        blocks = (subtile_of(mma.values, t, thread_index() >> 5) for t in range(SUBCHUNKS))
        pieces = [load(block.chunk(row, side), Int32, 4) for block in blocks]
        own = target.address + Int64(row) * target.pitch + Int64(16 * side)
        for t, words in enumerate(pieces):
            store_if(target.length - row > SUBTILE * t, own + SUBTILE * t * target.pitch, words)

    def _load_values(self, target: Tile, chunk: DeltaChunk, barrier: cute.Pointer) -> None:
        if self._needs_queries and not self.reverse:
            tma.make_visible_to_async_readers()  # they must not overtake the results there
        super()._load_values(target, chunk, barrier)

    @property
    def _needs_queries(self) -> bool:
        return super()._needs_queries and not self.maps

    @property
    def _value_source(self) -> RowSource:
        return self.sources.v if self.maps else super()._value_source
