"""The reverse scan with all gradients, for one decay a token."""

from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment, tma, wgmma
from fa_linear._toolkit.primitives.channel import Channel
from fa_linear._toolkit.primitives.memory import registers, store
from fa_linear._toolkit.primitives.scalar import divide, thread_index, warp_index
from fa_linear._toolkit.primitives.tile import Tile, Transposed
from fa_linear.delta.fused.config import DIM, OPERANDS, PAIRS_BYTES, SCAN_THREADS
from fa_linear.delta.fused.key_gradients import KeyGradients
from fa_linear.delta.fused.reverse_scan import ResidentSlices, ReverseScan
from fa_linear.delta.fused.scan import FusedChunkMma
from fa_linear.delta.kda.config import TILE_BYTES
from fa_linear.delta.kernels.gradients import GradientBlock
from fa_linear.delta.kernels.head_gradients import HeadGradients
from fa_linear.delta.kernels.layouts import CHUNK, SUBTILE, ChunkRecord
from fa_linear.delta.kernels.problem import DeltaChunk
from fa_linear.delta.kernels.subtiles import subtile_of

_GATE_WARP = 1
_IN_OPERANDS = OPERANDS.offsets | {"vectors": OPERANDS.offsets["record"] + ChunkRecord.VECTORS}


@dataclass(frozen=True)
class _ResidentHead(ResidentSlices, HeadGradients):
    operands: Int32

    def shared(self, name: str) -> Int32:
        return self.operands + _IN_OPERANDS[name] if name in _IN_OPERANDS else super().shared(name)

    def add_pair_terms(self) -> None:
        """They are there after a wait."""
        dscores, dsystem = self.tile("dscores"), self.tile("dsystem")
        q, k = (Transposed(self.tile(name).view(panel=self.side)) for name in ("q", "k"))
        for result, left, right in (
            (self.dq, dscores, k),
            (self.dk, dsystem, k),
            (self.dk, Transposed(dscores), q),
            (self.dk, Transposed(dsystem), k),
        ):
            wgmma.multiply(result, left, right, CHUNK, accumulate=True)

    def _multiply_with_keys(self) -> tuple[cute.Tensor, cute.Tensor]:
        cute.arch.sync_warp()  # or ptxas starts on these while the terms still hold registers
        keys = self.tile("k").view(row=CHUNK // 2 * self.side)
        results = [fragment.accumulator(CHUNK // 2) for _ in range(2)]
        for result, name in zip(results, ("q", "k"), strict=True):
            wgmma.multiply(result, self.tile(name), keys, DIM)
        wgmma.wait()
        return results[0], results[1]

    def _store_pairs(self, earlier: Int32, *gradients: list[Float32]) -> None:
        for name, values in zip(("dscores", "dsystem"), gradients, strict=True):
            words = self.arithmetic.operand([self.arithmetic.narrow(values)])
            subtile_of(self.tile(name), self.rows, earlier).store_fragment(words)


@dataclass(frozen=True)
class DeltaReverseScan(ReverseScan):
    def _scan_chunks(self, state: cute.Tensor) -> None:
        # The subtiles above the diagonal of dscores and dsystem stay 0.
        for offset in range(0, 2 * PAIRS_BYTES, 16 * SCAN_THREADS):
            store(self._shared("dscores") + offset + 16 * thread_index(), 4 * [Int32(0)])
        super()._scan_chunks(state)
        cute.arch.sync_threads()
        self._keys.publish(self.segment.end - self.segment.first)

    def _differentiate(self, state: cute.Tensor, item: Int32) -> None:
        problem, chunk, keys, warp = self.problem, self._chunk(item), self._keys, warp_index()
        operands = self._channel.buffer(item)
        mma = self._mma(state, operands)
        rounded = mma.rounded_state()
        cute.arch.sync_threads()
        self._step(mma, rounded, item)

        dq, dk = (fragment.accumulator(DIM // 2, 0.0) for _ in range(2))
        own = _ResidentHead(
            problem.config, problem.arithmetic, warp & 3, warp >> 2, dq, dk, operands
        )
        products = own.start_products(registers(1, Float32, 0.0))
        keys.publish(item)
        own.add_carried(products)
        wgmma.wait(pending=2)
        own.apply_decay(products)
        tma.make_visible_to_async_readers()
        keys.await_earlier_heads(item + 1)
        self._free_slices()

        own.add_pair_terms()
        earlier = keys.of_earlier_heads(chunk.results)
        self._as_loader(self._load_slices, item + 1)
        self._store_gate_gradients(own, chunk)
        wgmma.wait()
        parts = self._shared("state_gradient")
        for i, gradient in enumerate((own.dk, own.dq)):
            words = registers(cute.size(gradient), problem.k.element_type)
            fragment.narrow(gradient, words)
            tile = Tile(parts + i * TILE_BYTES, CHUNK, problem.k.element_type)
            tile.view(SUBTILE * own.rows, own.side).store_fragment(words)
        cute.arch.sync_threads()
        keys.store(chunk.results, parts, operands, earlier)

    @cute.jit
    def _store_gate_gradients(self, own: HeadGradients, chunk: DeltaChunk) -> None:
        if warp_index() == _GATE_WARP:
            head, member = divide(self.head, self.problem.group)
            block = GradientBlock(self.problem, self.tensors, self.sources.results, chunk, head)
            block.add_gate_gradients(own, Int32(0), member)

    @property
    def _keys(self) -> KeyGradients:
        place = divide(self.head, self.problem.group)
        return KeyGradients(self.problem, self.sources.results, self._progress, *place)

    @property
    def _channel(self) -> Channel:
        return self._ring("operands")

    def _mma(self, state: cute.Tensor, stage: Int32) -> FusedChunkMma:
        k, q, record = (stage + offset for offset in OPERANDS.offsets.values())
        k, q = (Tile(address, CHUNK, self.problem.k.element_type) for address in (k, q))
        return FusedChunkMma(self.problem.arithmetic, state, k, q, record, self._tile("dout"), k)

    def _load_ahead(self, item: Int32) -> None:
        self._load_operands(item)

    def _load_operands(self, item: Int32) -> None:
        channel, chunk = self._channel, self._chunk(item)
        mma, record = self._mma(None, channel.buffer(item)), self.problem.record
        channel.expect(item, 2 * TILE_BYTES + ChunkRecord.BYTES)
        barrier = channel.full(item)
        self._load_keys(mma.k, mma.q, self._key_head, chunk, barrier)
        tma.load_bytes(mma.record, record(chunk.number, self.head), ChunkRecord.BYTES, barrier)
