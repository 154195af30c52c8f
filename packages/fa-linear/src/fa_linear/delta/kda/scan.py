"""KDA's scan: the delta rule's products, on tiles that already carry their decay.

Two stages of three tiles would not fit in 99 KB. Instead, a chunk has two phases, and each loads
the operands of the other: first the state is projected, and then it is updated.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import async_copy, fragment
from fa_linear._toolkit.primitives.memory import load, registers, shared_base
from fa_linear._toolkit.primitives.scalar import LOG2_E, exp2, thread_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kda.config import DK, TILE_BYTES, KdaRecord
from fa_linear.delta.kda.problem import KdaProblem
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.chunk_mma import ChunkMma, operands
from fa_linear.delta.kernels.layouts import CHUNK, SUBCHUNKS, ChunkCheckpoint
from fa_linear.delta.kernels.problem import DeltaChunk
from fa_linear.delta.kernels.subtiles import Words
from fa_linear.delta.kernels.token_by_token import TokenByToken
from fa_linear.delta.kernels.warp_scan import WarpScan

_IN_RECORD = {
    "read_keys": KdaRecord.READ_KEYS,
    "queries": KdaRecord.QUERIES,
    "written_keys": KdaRecord.WRITTEN_KEYS,
}


@dataclass(frozen=True)
class KdaScan(WarpScan):
    @cute.jit
    def _scan_chunks(self, state: cute.Tensor) -> None:
        fetched = registers(4 * SUBCHUNKS, Int32, 0)
        self._load_for_projection(self._chunk(Int32(0)), fetched)
        for done in cutlass.range(self.segment.end - self.segment.first, unroll=1):
            self._scan_chunk(state, fetched, done)
        cute.arch.cp_async_wait_group(0)

    def _scan_chunk(self, state: cute.Tensor, fetched: cute.Tensor, done: Int32) -> None:
        chunk, layout = self._chunk(done), ChunkCheckpoint(DK)
        tiles = self._tile("read_keys"), self._tile("queries")
        mma = ChunkMma(self.problem.arithmetic, state, *tiles, self._shared("record"))
        checkpoint = self._checkpoint(
            chunk, layout.state_gradient if self.reverse else layout.STATE
        )

        async_copy.wait()
        self._load_for_update(chunk)
        projections = mma.project([self._tile(name) for name in self._projected], checkpoint)

        async_copy.wait()
        values = operands(fetched)
        self._load_for_projection(self._chunk(done + 1), fetched)
        if self.reverse:
            self._update_gradient(mma, chunk, values, *projections)
        else:
            self._update_state(mma, chunk, values, projections, checkpoint)

    def _update_state(
        self,
        mma: ChunkMma,
        chunk: DeltaChunk,
        v: list[Words],
        projections: list[cute.Tensor],
        checkpoint: Int64 | None,
    ) -> None:
        k_state, *q_state = projections
        v_new = mma.v_new(v, k_state)
        if q_state:
            self._store(self._result(chunk), mma.output(q_state[0], mma.rounded(v_new)))
        if checkpoint is not None:
            subtiles.store_subtiles(checkpoint + ChunkCheckpoint(DK).v_new, mma.rounded(v_new))
        mma.decay_channels(mma.record + KdaRecord.DECAY)
        written = [subtiles.elements(v_new, t) for t in range(SUBCHUNKS)]
        mma.add(mma.scaled_operand(written, mma.factors("write")), self._tile("written_keys"))

    def _update_gradient(
        self, mma: ChunkMma, chunk: DeltaChunk, dout: list[Words], k_dstate: cute.Tensor
    ) -> None:
        dv = mma.value_gradients(dout, k_dstate)
        if not self.summary:
            self._store(self._result(chunk), mma.rounded(dv))
        mma.decay_channels(mma.record + KdaRecord.DECAY)
        mma.add_read_gradients(dv, dout)

    @property
    def _projected(self) -> list[str]:
        if self.reverse:
            return ["written_keys"]
        return ["read_keys", "queries"] if self._needs_queries else ["read_keys"]

    def _load_for_projection(self, chunk: DeltaChunk, fetched: cute.Tensor) -> None:
        self._load_tiles(chunk, self._projected)
        self._values(chunk).fetch(fetched)
        async_copy.commit()

    def _load_for_update(self, chunk: DeltaChunk) -> None:
        record, threads = (
            self.problem.record(chunk.number, self.head),
            self.problem.config.scan_threads,
        )
        async_copy.load_bytes(self._shared("record"), record, KdaRecord.READ_KEYS, threads)
        self._load_tiles(chunk, ["read_keys", "queries"] if self.reverse else ["written_keys"])
        async_copy.commit()

    def _load_tiles(self, chunk: DeltaChunk, names: list[str]) -> None:
        """A thread's pieces are a multiple of 8 rows apart, so they are all swizzled alike."""
        source = self.problem.record(chunk.number, self.head) + Int64(16 * thread_index())
        for name in names:
            target = self._tile(name).chunk(thread_index() >> 3, thread_index() & 7)
            for ahead in range(0, TILE_BYTES, 16 * self.problem.config.scan_threads):
                async_copy.copy_chunk(
                    target + ahead, source + (_IN_RECORD[name] + ahead), Int32(16)
                )

    def _tile(self, name: str) -> Tile:
        return Tile(self._shared(name), CHUNK, self.problem.k.element_type)

    def _shared(self, name: str) -> Int32:
        return shared_base() + self.problem.config.scan_memory.offsets[name]

    @property
    def _token_by_token(self) -> type[TokenByToken]:
        return KdaTokenByToken


@dataclass(frozen=True)
class KdaTokenByToken(TokenByToken):
    problem: KdaProblem

    def _token(self, chunk: DeltaChunk, row: Int32, vectors: Int64, last_gate: Float32) -> Float32:
        """The record's gates are 0, so the base class adds no decay to this."""
        problem, state = self.problem, self.state
        g = problem.channel_float(problem.g, chunk.inputs, row, self.head, fragment.own_column())
        for i in range(0, cute.size(state), 4):
            gates = load(g + 4 * fragment.column(i), Float32, 2)
            for j, gate in enumerate(2 * gates):
                state[i + j] *= exp2(gate * LOG2_E)
        return super()._token(chunk, row, vectors, last_gate)
