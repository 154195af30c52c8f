"""Choosing kernels for each call: by its sizes, or by its block mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fa_core.backend import OPEN_SIDE, Call, cells
from fa_sm90._toolkit.attention.arguments import sequence_count
from fa_sm90._toolkit.attention.plan import KernelPlan
from fa_sm90._toolkit.attention.variants import Gating, TiledBackwardVariant
from fa_sm90._toolkit.primitives.sizes import multiprocessors, round_up
from fa_sm90.forward_choice import RatedForward, fastest, tile_count
from fa_sm90.tiles import MAX_GATED_KEYS, MAX_SHORT_KEYS, MIN_DQ_FILL
from fa_sm90.variants import Sm90ForwardVariant

Kernels = tuple[Sm90ForwardVariant, TiledBackwardVariant]


@dataclass(frozen=True)
class ChosenPlan(KernelPlan):
    """One of those among which a choice is made."""

    forward_variant: Sm90ForwardVariant
    may_gate: bool

    @property
    def forward_blocks(self) -> int:
        return self.forward_variant.blocks

    def gating(self, call: Call) -> Gating:
        has_gates = self.may_gate and self.backward_variant.sums_dq
        gated = has_gates and typical_keys(call) <= MAX_GATED_KEYS
        # Along a window, or with a group's steps in each, key tiles are far enough apart anyway.
        are_close = call.window_left >= OPEN_SIDE and call.q.shape[-2] == call.k.shape[-2]
        return Gating(gated, gated and are_close)


def _plans(own: KernelPlan, pairs: Sequence[Kernels], may_gate: bool) -> list[ChosenPlan]:
    """Whichever a first call takes, the kernels of the others are compiled too."""
    plans = [ChosenPlan(*x, own.arch, own.needs_grad, own.packs_bias, may_gate) for x in pairs]
    every = dict.fromkeys(kernel for plan in (own, *plans) for kernel in plan.kernels())
    return [
        replace(plan, alternatives=tuple(x.variant for x in every if x not in plan.kernels()))
        for plan in plans
    ]


@dataclass(frozen=True)
class ChoiceBySize:
    """Any forward goes with either backward. The second spends two more products to spare sums."""

    forwards: Sequence[RatedForward]
    backwards: Sequence[TiledBackwardVariant]
    plans: Sequence[ChosenPlan]

    @staticmethod
    def added_to(
        own: KernelPlan, forwards: Sequence[RatedForward], backwards: Sequence[TiledBackwardVariant]
    ) -> KernelPlan:
        """The first of each is the plan's own."""
        pairs = [(forward.variant, backward) for backward in backwards for forward in forwards]
        plans = _plans(own, pairs, may_gate=len(backwards) > 1)
        choice = ChoiceBySize(forwards, backwards, plans)
        return replace(own, alternatives=plans[0].alternatives, choice=choice)

    def describe(self) -> str:
        others = " or ".join(x.variant.name for x in self.forwards[1:])
        parts = [f"where its tiles fit better, {others}"] * bool(others)
        return "; ".join([*parts, *(f"for few keys a query, {x.name}" for x in self.backwards[1:])])

    def plan_for(self, call: Call) -> KernelPlan:
        forwards = len(self.forwards)
        has_few_keys = len(self.backwards) > 1 and typical_keys(call) <= MAX_SHORT_KEYS
        backward = int(has_few_keys and self._fills_dq_tiles(call))
        forward = 0
        if forwards > 1:
            forward = fastest(call, self.forwards, multiprocessors(call.q.get_device()))
        return self.plans[backward * forwards + forward]

    def _fills_dq_tiles(self, call: Call) -> bool:
        """The kernel for dQ has tall tiles. They must be mostly rows, and enough for the GPU."""
        if call.cu_seqlens_q is not None:
            return True
        summing, apart = self.backwards[0], self.backwards[1].dq_variant
        assert apart is not None
        (batch, rows, heads, _), tiles = call.q.shape, tile_count(call, apart.rows)
        summed_rows = batch * heads * round_up(rows, summing.rows)
        is_dense = summed_rows >= MIN_DQ_FILL * tiles * apart.rows
        return is_dense and tiles >= multiprocessors(call.q.get_device())


@dataclass(frozen=True)
class ChoiceByMask:
    tall: KernelPlan
    scattered: KernelPlan  # its tiles follow blocks of 128 rows

    @staticmethod
    def added_to(own: KernelPlan, tall: Kernels, scattered: Kernels) -> KernelPlan:
        choice = ChoiceByMask(*_plans(own, (tall, scattered), may_gate=False))
        return replace(own, alternatives=choice.tall.alternatives, choice=choice)

    def describe(self) -> str:
        return f"for a scattered mask, {self.scattered.describe()}"

    def plan_for(self, call: Call) -> KernelPlan:
        assert call.mask_cells is not None and call.mask_bits is not None
        return self.scattered if cells.is_scattered(call.mask_cells, call.mask_bits) else self.tall


def typical_keys(call: Call) -> int:
    """How many keys the middle query of a typical sequence sees. `key_range` may leave fewer."""
    queries, keys = call.q.shape[-3], call.k.shape[-3]
    if call.cu_seqlens_q is not None:
        # Among uneven lengths, the typical token is in a sequence of about twice their mean.
        parts = max(sequence_count(call) / 2, 1)
        queries, keys = int(queries / parts), int(keys / parts)
    position = keys - queries // 2
    return max(min(position + call.window_right, keys) - max(position - call.window_left, 0), 0)
