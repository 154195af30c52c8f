"""A scan that makes its own records: a third warpgroup solves each chunk ahead of the other two."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, cute

from fa_linear._toolkit.primitives.channel import Channel, open_channels
from fa_linear._toolkit.primitives.scalar import warp_index
from fa_linear.delta.fused.config import SCAN_THREADS, SLICES, SOLVER_THREADS
from fa_linear.delta.fused.scan import FusedScan
from fa_linear.delta.fused.solver import GATE_WARP, Solver
from fa_linear.delta.kernels.branches import only_if
from fa_linear.delta.kernels.chunk_scan import BoundaryStates
from fa_linear.delta.kernels.factors import Floats
from fa_linear.delta.kernels.layouts import SUBCHUNKS
from fa_linear.delta.kernels.problem import GatedProblem
from fa_linear.streaming.vectors import assign, values_of, zeros

_SAVING_WARP = GATE_WARP - 1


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
            cute.arch.setmaxregister_increase(self._registers[0])
            scan()
        else:
            cute.arch.setmaxregister_decrease(self._registers[1])
            self._solve_chunks()

    @property
    def _registers(self) -> tuple[int, int]:
        """Of a thread of the scan, and of the solver."""
        return 200, 104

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
            self._solve(gates, item)
        cute.arch.cp_async_bulk_wait_group(0)

    def _solve(self, gates: cute.Tensor, item: Int32) -> None:
        solver = self._solver(item)
        self._write_system(solver, item)
        self._products.release(item)
        solver.write_inverse()
        # The copy of the last chunk's record must end before its place is written again.
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        self._solved.publish(item)
        self._store_gates(gates, item + 1)
        if self._saves_triangles:
            only_if(solver.warp == _SAVING_WARP, partial(self._save, solver, item))

    def _save(self, solver: Solver, item: Int32) -> None:
        self._solved.wait(item)
        solver.save_triangles()

    @cute.jit
    def _store_gates(self, gates: cute.Tensor, item: Int32) -> None:
        """And start reading the next chunk's."""
        if warp_index() == SLICES + GATE_WARP:
            factors = self._solver(item).factors
            factors.store_gates(values_of(gates)[:2], values_of(gates)[2:])
            assign(gates, self._read_gates(item + 1))

    def _solver(self, item: Int32) -> Solver:
        saved = self.problem.record(self._chunk(item).number, self.head)
        warp = warp_index() - SLICES
        return Solver(self.problem, warp, self._record(item), saved, not self.summary)

    def _ring(self, name: str, readers: int, writers: int = 1) -> Channel:
        return Channel.of(self.problem.config.solving_memory, name, readers, writers)

    @property
    def _products(self) -> Channel:
        return self._ring("products", SUBCHUNKS, SLICES)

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

    def _write_system(self, solver: Solver, item: Int32) -> None:
        raise NotImplementedError

    def _record(self, item: Int32) -> Int32:
        raise NotImplementedError

    @property
    def _saves_triangles(self) -> bool:
        raise NotImplementedError
