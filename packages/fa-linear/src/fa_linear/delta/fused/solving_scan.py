"""A scan that makes its own records: a third warpgroup solves each chunk ahead of the other two."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment, wgmma
from fa_linear._toolkit.primitives.channel import Channel, open_channels
from fa_linear._toolkit.primitives.memory import store
from fa_linear._toolkit.primitives.scalar import select, thread_index, warp_index
from fa_linear._toolkit.primitives.sequences import KEYS
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.fused.config import DIM, SCAN_THREADS, SLICES, SOLVER_THREADS
from fa_linear.delta.fused.scan import FusedScan
from fa_linear.delta.fused.solver import GATE_WARP, Solver, subchunks_of
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.chunk_scan import BoundaryStates
from fa_linear.delta.kernels.factors import Floats, KeyProducts, read_pair
from fa_linear.delta.kernels.layouts import CHUNK, SUBCHUNKS, ChunkRecord
from fa_linear.delta.kernels.problem import GatedProblem
from fa_linear.delta.kernels.warpgroup_mma import WarpgroupChunkMma
from fa_linear.streaming.vectors import assign, values_of, zeros


@dataclass(frozen=True)
class SolvingScan(FusedScan):
    """The two roles. A subclass says where the solver's products come from."""

    problem: GatedProblem

    @staticmethod
    def resources(config: Any) -> tuple[int, int]:
        return SCAN_THREADS + SOLVER_THREADS, config.solving_memory.size

    def _run(self, action: Callable[[FusedScan], None]) -> None:
        self._take_role(partial(action, self))

    def scan(self, states: BoundaryStates) -> None:
        self._take_role(partial(super().scan, states))

    @cute.jit
    def _take_role(self, scan: Callable[[], None]) -> None:
        open_channels(self._channels)
        if warp_index() < SLICES:
            cute.arch.setmaxregister_increase(self.problem.config.registers[0])
            scan()
        else:
            cute.arch.setmaxregister_decrease(self.problem.config.registers[1])
            self._solve_chunks()

    def _scan_chunks(self, state: cute.Tensor) -> None:
        self._consume(state)

    @property
    def _is_frugal(self) -> bool:
        return True

    @cute.jit
    def _solve_chunks(self) -> None:
        gates = zeros(4)
        if warp_index() == SLICES + GATE_WARP:
            assign(gates, self._read_gates(Int32(0)))
        self._store_gates(gates, Int32(0))
        for item in cutlass.range(self.segment.end - self.segment.first, unroll=1):
            self._write_system(item).write_inverse()
            self._solved.publish(item)
            self._store_gates(gates, item + 1)

    @cute.jit
    def _store_gates(self, gates: cute.Tensor, item: Int32) -> None:
        """And start reading the next chunk's."""
        if warp_index() == SLICES + GATE_WARP:
            factors = self._solver(Int32(0), item, 0).factors
            factors.store_gates(values_of(gates)[:2], values_of(gates)[2:])
            assign(gates, self._read_gates(item + 1))

    def _solver(self, record: Int32, item: Int32, saved_from: int) -> Solver:
        saved = self.problem.record(self._chunk(item).number, self.head)
        return Solver(self.problem, warp_index() - SLICES, record, saved, saved_from)

    def _ring(self, name: str, readers: int, writers: int = 1) -> Channel:
        return Channel.of(self.problem.config.solving_memory, name, readers, writers)

    @property
    def _solved(self) -> Channel:
        """Nobody acquires it: a chunk's inputs come only after its stage has been read."""
        return self._ring("solved", SLICES, SUBCHUNKS)

    @property
    def _channels(self) -> tuple[Channel, ...]:
        raise NotImplementedError

    def _read_gates(self, item: Int32) -> Floats:
        """g and then beta, of this lane's two tokens."""
        raise NotImplementedError

    def _write_system(self, item: Int32) -> Solver:
        raise NotImplementedError


@dataclass(frozen=True)
class DeltaSolvingScan(SolvingScan):
    """The solver multiplies the tiles that the scan will read, and also saves the records."""

    @property
    def _channel(self) -> Channel:
        return self._ring("stages", SLICES)

    @property
    def _channels(self) -> tuple[Channel, ...]:
        return self._channel, self._solved

    def _load_chunk(self, mma: WarpgroupChunkMma, key_head: Int32, item: Int32) -> None:
        channel, chunk = self._channel, self._chunk(item)
        channel.expect(item, channel.stage_bytes - ChunkRecord.SCAN_BYTES)
        self._load_keys(mma.k, mma.q, key_head, chunk, channel.full(item))
        self._load_values(mma.values, chunk, channel.full(item))

    def _wait_for(self, item: Int32) -> None:
        self._channel.wait(item)
        self._solved.wait(item)

    def _solve_chunks(self) -> None:
        super()._solve_chunks()
        if self.problem.config.packed:
            self._clear_spare_record()

    def _read_gates(self, item: Int32) -> Floats:
        problem, span = self.problem, self._chunk(item).inputs
        g, beta = (read_pair(problem, x, span, self.head) for x in (problem.g, problem.beta))
        return g + beta

    def _write_system(self, item: Int32) -> Solver:
        mma = self._mma(None, self._channel.wait(item))
        solver = self._solver(mma.record, item, saved_from=0)
        query_squares = zeros(8)
        _if(self.problem.normalize != 0, partial(_square, mma.q, solver.warp, query_squares))
        fragments = [fragment.accumulator(CHUNK) for _ in range(2)]
        for result, tile in zip(fragments, (mma.k, mma.q), strict=True):
            wgmma.multiply(result, mma.k, tile, DIM)
        wgmma.wait()
        products, own = KeyProducts(solver.shared("products")), solver.warp
        products.store_row(own, fragments)
        key_squares = products.load(own, own)[0]
        solver.factors.store_norms(self.problem, own, key_squares, values_of(query_squares))
        solver.write_system(
            lambda: products.load(own, own), lambda pair: products.load(*subchunks_of(pair))
        )
        return solver

    @cute.jit
    def _clear_spare_record(self) -> None:
        """The op returns the records, and a packed call has up to one too many for a sequence."""
        number = self.problem.sequences.total_tiles(KEYS) + self.segment.sequence.number
        end = select(number < self.problem.chunks, Int32(ChunkRecord.BYTES), 0)
        first, record = 16 * (thread_index() - SCAN_THREADS), self.problem.record(number, self.head)
        for offset in cutlass.range(first, end, 16 * SOLVER_THREADS, unroll=1):
            store(record + Int64(offset), 4 * [Float32(0)])


def _square(tile: Tile, warp: Int32, result: cute.Tensor) -> None:
    """This warp's rows of the tile times themselves."""
    products = fragment.accumulator(CHUNK)
    wgmma.multiply(products, tile, tile, DIM)
    wgmma.wait()
    for other in range(SUBCHUNKS):
        for i, value in enumerate(subtiles.elements(products, other)):
            result[i] = select(warp == other, value, result[i])


@cute.jit
def _if(condition: Boolean, action: Callable[[], None]) -> None:
    if condition:
        action()
