"""Plans that choose among kernels for each call: by its sizes, or by its block mask."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace

from fa_core.backend import OPEN_SIDE, Call, PreparedBackward, PreparedForward, cells
from fa_sm90._toolkit.attention.arguments import sequence_count
from fa_sm90._toolkit.attention.forward_choice import tile_count
from fa_sm90._toolkit.attention.plan import KernelPlan
from fa_sm90._toolkit.attention.variants import Gating
from fa_sm90._toolkit.primitives.sizes import multiprocessors, round_up
from fa_sm90.tiles import MAX_GATED_KEYS, MAX_SHORT_KEYS, MIN_DQ_FILL


@dataclass(frozen=True)
class ChoosingPlan(KernelPlan):
    """Calls that suit the `other` plan are handed to it."""

    other: KernelPlan

    @classmethod
    def of(cls, own: KernelPlan, other: KernelPlan) -> KernelPlan:
        """Whichever a first call takes, the kernels of the second are compiled too."""
        return cls(**vars(_beside(own, other)), other=_beside(other, own))

    @abstractmethod
    def suits_other(self, call: Call) -> bool: ...

    def _launcher_for(self, call: Call) -> PreparedForward:
        if self.suits_other(call):
            return self.other._launcher_for(call)
        return super()._launcher_for(call)

    def _backward_for(self, call: Call) -> PreparedBackward:
        if self.suits_other(call):
            return self.other._backward_for(call)
        return super()._backward_for(call)


def _beside(plan: KernelPlan, other: KernelPlan) -> KernelPlan:
    lacking = (x.variant for x in other.kernels() if x not in plan.kernels())
    return replace(plan, alternatives=(*lacking, *plan.alternatives))


class TwoWayPlan(ChoosingPlan):
    """Its own backward sums dQ. The other spends two more products to spare the sums."""

    def describe(self) -> str:
        return f"{super().describe()}; for few keys a query, {self.other.backward_variant.name}"

    def suits_other(self, call: Call) -> bool:
        return typical_keys(call) <= MAX_SHORT_KEYS and self._fills_dq_tiles(call)

    def _fills_dq_tiles(self, call: Call) -> bool:
        """The kernel for dQ has tall tiles. They must be mostly rows, and enough for the GPU."""
        if call.cu_seqlens_q is not None:
            return True
        apart = self.other.backward_variant.dq_variant
        assert apart is not None
        (batch, rows, heads, _), tiles = call.q.shape, tile_count(call, apart.rows)
        summed_rows = batch * heads * round_up(rows, self.backward_variant.rows)
        is_dense = summed_rows >= MIN_DQ_FILL * tiles * apart.rows
        return is_dense and tiles >= multiprocessors(call.q.get_device())

    def gating(self, call: Call) -> Gating:
        gated = typical_keys(call) <= MAX_GATED_KEYS
        # Along a window, or with a group's steps in each, key tiles are far enough apart anyway.
        are_close = call.window_left >= OPEN_SIDE and call.q.shape[-2] == call.k.shape[-2]
        return Gating(gated, gated and are_close)


class BlockMaskPlan(ChoosingPlan):
    """Its own tiles are tall. The other's follow blocks of 128 rows."""

    def describe(self) -> str:
        return f"{super().describe()}; for a scattered mask, {self.other.describe()}"

    def suits_other(self, call: Call) -> bool:
        assert call.mask_cells is not None and call.mask_bits is not None
        return cells.is_scattered(call.mask_cells, call.mask_bits)


def typical_keys(call: Call) -> int:
    """How many keys the middle query of a typical sequence sees. `key_range` may leave fewer."""
    queries, keys = call.q.shape[-3], call.k.shape[-3]
    if call.cu_seqlens_q is not None:
        # Among uneven lengths, the typical token is in a sequence of about twice their mean.
        parts = max(sequence_count(call) / 2, 1)
        queries, keys = int(queries / parts), int(keys / parts)
    position = keys - queries // 2
    return max(min(position + call.window_right, keys) - max(position - call.window_left, 0), 0)
