"""What is compiled into each kernel, and the shared memory that it takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fa_sm90._toolkit.attention.features import Features
from fa_sm90._toolkit.attention.list_layout import CELL_BYTES, cells_across
from fa_sm90._toolkit.attention.variants import TileShape
from fa_sm90._toolkit.attention.workspace import OCTET_BYTES, OCTET_ROWS, RowRecord
from fa_sm90._toolkit.primitives.shared_memory import (
    WORK_QUEUE,
    SharedMemory,
    panel_count,
    tile_bytes,
)

SHARED_MEMORY_LIMIT = 227 * 1024
MASK_HEADER_BYTES = 16
# By consumer warpgroups, and by blocks on a multiprocessor.
_REGISTERS = {
    (1, 2): (32, 224),
    (1, 3): (24, 136),
    (2, 1): (24, 240),
    (3, 1): (32, 160),
    (4, 1): (32, 112),
}


def _bias_ring(tile: TileShape, stages: int) -> dict[str, tuple[int, int]]:
    return {"bias": (stages, tile_bytes(tile.rows, tile.keys))} if stages else {}


def _mask_ring(tile: TileShape, stages: int, has_room: bool) -> dict[str, tuple[int, int]]:
    """That of `MaskStage`."""
    if not tile.features.block_mask:
        return {}
    cells = cells_across(tile.rows) * cells_across(tile.keys)
    return {"mask": (stages, MASK_HEADER_BYTES + cells * (CELL_BYTES if has_room else 16))}


@dataclass(frozen=True)
class QueryTiles:
    """Of a kernel that keeps queries and streams keys."""

    features: Features
    rows: int  # 64 for each consumer warpgroup
    keys: int
    stages: int = 2
    q_stages: int = 1
    blocks: int = field(default=1, kw_only=True)  # on a multiprocessor

    @property
    def warpgroups(self) -> int:
        return self.rows // 64

    @property
    def converters(self) -> int:
        """Warps that bring FP8 tiles into the form that the consumers multiply."""
        return 2 if self.features.fp8_kv else 0

    @property
    def stages_bias(self) -> bool:
        return False

    @property
    def has_room_for_bits(self) -> bool:
        return True

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer's and of a consumer's thread."""
        return _REGISTERS[self.warpgroups, self.blocks]

    @property
    def memory(self) -> SharedMemory:
        return self._memory(tile_bytes(self.rows, self.features.head_dim), self.stages)

    def _memory(self, resident_bytes: int, v_stages: int) -> SharedMemory:
        return SharedMemory(
            q=(self.q_stages, resident_bytes),
            k=(self.stages, tile_bytes(self.keys, self.features.head_dim)),
            v=(v_stages, tile_bytes(self.keys, self.features.head_dim_v)),
            **_bias_ring(self, self.stages * self.stages_bias),
            **self._small_rings,
        )

    @property
    def _small_rings(self) -> dict[str, tuple[int, int]]:
        mask = _mask_ring(self, self.stages, self.has_room_for_bits)
        # `seen` is for `QueryFragment.stashed`: 32 quads a warpgroup.
        return {"seen": (1, 16 * 32 * (1 + self.warpgroups)), **mask, **WORK_QUEUE}


@dataclass(frozen=True)
class Sm90ForwardVariant(QueryTiles):
    @property
    def stages_bias(self) -> bool:
        return self.features.aligned_bias

    @property
    def name(self) -> str:
        return f"forward-{self.features.name}-{self.rows}x{self.keys}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm90 import forward, forward_biased, forward_masked
        from fa_sm90._toolkit.decode.prefill import forward_or_prefill_program

        kernel = forward_biased if self.stages_bias else forward
        launch = (forward_masked if self.features.block_mask else kernel).launch
        return forward_or_prefill_program(self, launch)


@dataclass(frozen=True)
class WideningForwardVariant(Sm90ForwardVariant):
    """For 16-bit queries on FP8 keys and values."""

    fp8_stages: int = 2

    @property
    def memory(self) -> SharedMemory:
        rings = self.features.kv_rings(self.keys, self.fp8_stages)
        return SharedMemory(fp8_k=rings["k"], fp8_v=rings["v"], **super().memory.rings)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm90._toolkit.decode.prefill import forward_or_prefill_program
        from fa_sm90.forward_widening import launch

        return forward_or_prefill_program(self, launch)


@dataclass(frozen=True)
class Fp8ForwardVariant(QueryTiles):
    """Its 128 keys are one panel of the transposed V."""

    v_stages: int = 2  # of V as it arrives, and as many of the transposed V

    @property
    def name(self) -> str:
        return f"forward-{self.features.name}-{self.rows}x{self.keys}"

    @property
    def registers(self) -> tuple[int, int]:
        return (40, 232) if self.warpgroups == 2 else super().registers

    @property
    def memory(self) -> SharedMemory:
        q, k, v = self.features.columns
        return SharedMemory(
            q=(self.q_stages, tile_bytes(self.rows, q)),
            k=(self.stages, tile_bytes(self.keys, k)),
            v=(self.v_stages, self.features.head_dim_v * self.keys),
            fp8_v=(self.v_stages, tile_bytes(self.keys, v)),
            **self._small_rings,
        )

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm90._toolkit.decode.prefill import forward_or_prefill_program
        from fa_sm90.forward_fp8 import launch

        return forward_or_prefill_program(self, launch)


@dataclass(frozen=True)
class QueryGradientVariant(QueryTiles):
    v_stages: int = 2

    @property
    def name(self) -> str:
        return f"dq-{self.features.name}-{self.rows}x{self.keys}"

    @property
    def has_room_for_bits(self) -> bool:
        return self.features.panels < 4

    @property
    def memory(self) -> SharedMemory:
        dims = self.features.head_dim, self.features.head_dim_v
        return self._memory(sum(tile_bytes(self.rows, dim) for dim in dims), self.v_stages)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm90._toolkit.attention.backward_program import query_gradient_program
        from fa_sm90.query_gradients import launch

        return query_gradient_program(self, launch)


@dataclass(frozen=True)
class Sm90BackwardVariant:
    features: Features
    rows: int
    keys: int  # 128: each warpgroup takes 64. 64: one accumulates dV and the other dK.
    deterministic: bool = False
    # The fields of `QueryGradientVariant` from `rows` on, if dQ has a kernel of its own.
    dq_tiles: tuple[int, ...] = ()
    q_stages: int = 2
    dout_stages: int = 2
    # These two need 128 keys.
    staged: bool = False  # K and V have two buffers, and dK and dV leave through the used ones
    folded: bool = False  # see `RowRecord`; not with a cap or with dropout
    bias_stages: int = 0  # with none, the consumers read a bias from global memory

    @property
    def name(self) -> str:
        way = "dq{}x{}".format(*self.dq_tiles) if self.dq_tiles else "summed"
        order = "-deterministic" if self.deterministic else ""
        return f"backward-{self.features.name}{order}-{self.rows}x{self.keys}-{way}"

    @property
    def record(self) -> RowRecord:
        return RowRecord(self.rows, self.folded, self.features.modified)

    @property
    def sums_dq(self) -> bool:
        return not self.dq_tiles

    @property
    def dq_variant(self) -> QueryGradientVariant | None:
        return QueryGradientVariant(self.features, *self.dq_tiles) if self.dq_tiles else None

    @property
    def splits_keys(self) -> bool:
        return self.keys == 128

    @property
    def writers(self) -> int:
        """Warps that send results from shared memory."""
        return 2 if self.sums_dq else int(self.staged)

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer's and of a consumer's thread."""
        return 24, 240

    @property
    def reads_ahead(self) -> bool:
        """Whether there are registers to hold the rows' lse and delta before their use."""
        return self.rows <= 64 and not self.features.modified and not self.folded

    @property
    def dq_rows(self) -> int:
        """A block of dQ is one panel; where there is only one, the warpgroups halve its rows."""
        return self.rows // 2 if panel_count(self.features.head_dim) == 1 else self.rows

    def dq_block(self, warpgroup: Any) -> tuple[Any, Any]:
        """The panel and first row of the block of dQ that a warpgroup computes."""
        if panel_count(self.features.head_dim) == 1:
            return 0, warpgroup * self.dq_rows
        return warpgroup, 0

    @property
    def memory(self) -> SharedMemory:
        dim, dim_v = self.features.head_dim, self.features.head_dim_v
        for_dq = 2 if self.sums_dq else 0
        return SharedMemory(
            k=(1 + self.staged, tile_bytes(self.keys, dim)),
            v=(1 + self.staged, tile_bytes(self.keys, dim_v)),
            q=(self.q_stages, tile_bytes(self.rows, dim)),
            dout=(self.dout_stages, tile_bytes(self.rows, dim_v)),
            **_bias_ring(self, self.bias_stages),
            dscores=(for_dq, tile_bytes(self.rows, self.keys)),
            dq=(for_dq, self.dq_rows // OCTET_ROWS * OCTET_BYTES),
            scaled_probs=(0 if self.splits_keys else 2, 4 * self.rows * self.keys),
            record=(self.q_stages, self.record.size),
            # A product reads the folded array twice. compute-sanitizer takes it for twice as long.
            margin=(int(self.folded), RowRecord.FOLDED_BYTES * self.rows),
            results=(2, 0),
            **_mask_ring(self, self.q_stages, self.features.panels < 4),
            **WORK_QUEUE,
        )

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm90._toolkit.attention.backward_program import backward_program
        from fa_sm90.backward import launch

        return backward_program(self, launch, has_gates=self.sums_dq, overlaps_launches=True)
