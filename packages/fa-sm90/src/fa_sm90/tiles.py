"""Tile shapes, tuned offline with benchmarks/sweep_tiles.py.

Tables are indexed by head dim in panels of 64 columns.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fa_core.backend import Problem
from fa_sm90._toolkit.attention.features import Features
from fa_sm90._toolkit.primitives.shared_memory import panel_count
from fa_sm90.forward_choice import RatedForward
from fa_sm90.variants import (
    Fp8ForwardVariant,
    Sm90BackwardVariant,
    Sm90ForwardVariant,
    WideningForwardVariant,
)

_FORWARD: dict[int, dict[str, Any]] = {
    1: {"rows": 192, "keys": 128, "stages": 4, "q_stages": 2},
    2: {"rows": 192, "keys": 64, "stages": 4, "q_stages": 2},
    3: {"rows": 128, "keys": 112},
    4: {"rows": 128, "keys": 80},
}
_FORWARD_BY_PAIR: dict[tuple[int, int], dict[str, Any]] = {(3, 2): {"rows": 128, "keys": 128}}
# For plain dense calls that those tiles would pad or leave too few of. Rows, keys, the stages of k
# and of q and the blocks on a multiprocessor, and then the time of a score.
_OTHER_FORWARDS = {
    1: {(64, 64, 3, 2, 3): 1.2, (256, 64, 4, 2, 1): 1.04},
    2: {(128, 64, 4, 2, 1): 1.15},
    3: {(128, 64, 2, 2, 1): 1.1},
}
# The same for calls of one wave, by head dim. Two blocks start and end sooner than one, but load K
# and V twice, which narrower rows do not repay.
_SMALL_CALL_FORWARDS = {128: {(64, 64, 2, 2, 2): 1.08}}
# For FP8 keys and values. Rows, keys, and the stages of widened k and v, of q, and of FP8.
_WIDENING = {
    1: (192, 128, 3, 2, 2),
    2: (192, 64, 3, 1, 4),
    3: (128, 64, 2, 1, 2),
    4: (128, 64, 2, 1, 1),
}
# For FP8 queries too, by the panels of the larger head dim in FP8. The stages are of k, q and v.
_FP8 = {1: (192, 128, 4, 2, 3), 2: (128, 128, 2, 1, 2)}

# The backward that sums dQ, which only head dims to 128 have.
_SUMMING: dict[int, dict[str, Any]] = {
    1: {"rows": 112, "keys": 128, "staged": True},
    2: {"rows": 64, "keys": 128, "q_stages": 3},
}
# The backward as two kernels.
_TWO_KERNELS: dict[int, dict[str, Any]] = {
    1: {"rows": 128, "keys": 128, "staged": True, "q_stages": 3, "dout_stages": 3},
    2: {"rows": 64, "keys": 128, "staged": True},
    3: {"rows": 64, "keys": 64},
    4: {"rows": 64, "keys": 64},
}
# Rows, keys, and the stages of k, q and v.
_DQ = {1: (192, 96, 3, 2, 3), 2: (192, 64, 4, 1, 4), 3: (128, 64, 2, 1, 2), 4: (128, 64, 2, 1, 1)}

# Up to how many keys a query two kernels are the fastest, and then gated sums.
MAX_SHORT_KEYS = 896
MAX_GATED_KEYS = 4096
# Two kernels lose where one would pad the rows to less than this share of what they do.
MIN_DQ_FILL = 0.75

# The derivative of the cap takes registers of its own.
_SOFTCAP_ROWS = {1: 96, 2: 48, 3: 64, 4: 64}
_SOFTCAP_DQ = {**_DQ, 1: (128, 96, 3, 2, 3), 2: (128, 96, 2, 2, 2)}

# With a bias that TMA brings.
_BIASED_FORWARD = {1: (192, 64, 4, 2), 2: (192, 64, 3, 1), 3: (128, 64, 2, 1), 4: (128, 64, 2, 1)}
_BIASED_BACKWARD: dict[int, dict[str, Any]] = {
    1: {"rows": 64, "q_stages": 3, "dout_stages": 3, "bias_stages": 3},
    2: {"rows": 64, "q_stages": 2, "bias_stages": 1},
}
# With ALiBi or dropout, but no bias.
_MODIFIED_FORWARD = {
    1: (192, 128, 4, 2),
    2: (192, 64, 4, 2),
    3: (128, 64, 3, 1),
    4: (128, 64, 2, 1),
}
_MODIFIED_ROWS = {1: 96, 2: 64, 3: 64, 4: 64}
# Small enough to leave registers for reading a bias from global memory, and for every other option.
_SMALL_ROWS = {1: 64, 2: 32, 3: 32, 4: 32}
_MODIFIED_DQ = {1: (128, 64), 2: (128, 64), 3: (128, 32), 4: (128, 32)}

# Under a block mask, tiles suit its cells.
_MASKED_FORWARD = {1: (192, 128, 4, 2), 2: (192, 64, 3, 2), 3: (128, 64, 3, 1), 4: (128, 64, 2, 1)}
_MASKED_SUMMING = {
    **_SUMMING,
    1: {"rows": 96, "keys": 128, "staged": True, "q_stages": 3, "dout_stages": 3},
}
# Where those would straddle the blocks of a scattered one.
_SCATTERED_FORWARD = {1: (128, 128, 4, 2), 2: (128, 128, 2, 2)}
_SCATTERED_SUMMING: dict[int, dict[str, Any]] = {1: {"rows": 64, "q_stages": 4, "dout_stages": 4}}
_MASKED_DQ = {**_DQ, 1: (128, 128, 3, 2, 3), 2: (128, 64, 4, 1, 4)}
_MASKED_SOFTCAP_ROWS = {1: 64, 2: 32, 3: 64, 4: 64}


def forward_variant(problem: Problem) -> Sm90ForwardVariant:
    features = Features.of(problem)
    if features.aligned_bias:
        return Sm90ForwardVariant(features, *_BIASED_FORWARD[features.panels])
    if features.modified and not _is_crowded(features):
        return _fit_to_registers(Sm90ForwardVariant(features, *_MODIFIED_FORWARD[features.panels]))
    if features.modified:
        fewer = 32 if features.block_mask else 48  # as more would spill
        keys = fewer if features.softcap and features.panels == 4 else 64
        return Sm90ForwardVariant(features, rows=128, keys=keys)
    if features.block_mask:
        return _fit_to_registers(Sm90ForwardVariant(features, *_MASKED_FORWARD[features.panels]))
    panels = panel_count(features.head_dim), panel_count(features.head_dim_v)
    tiles = _FORWARD_BY_PAIR.get(panels, _FORWARD[max(panels)])
    return _fit_to_registers(Sm90ForwardVariant(features, **tiles))


def other_forwards(problem: Problem) -> list[RatedForward]:
    """Not with `deterministic`, as the choice depends on the batch."""
    features = Features.of(problem)
    is_plain = problem.features <= {"backward", "window"}
    if not is_plain or panel_count(features.head_dim) != panel_count(features.head_dim_v):
        return []
    tables = {
        False: _OTHER_FORWARDS.get(features.panels, {}),
        True: _SMALL_CALL_FORWARDS.get(min(features.head_dim, features.head_dim_v), {}),
    }
    return [
        RatedForward(Sm90ForwardVariant(features, *tiles, blocks=blocks), time, for_small_calls)
        for for_small_calls, table in tables.items()
        for (*tiles, blocks), time in table.items()
    ]


def fp8_forward_variant(problem: Problem) -> Fp8ForwardVariant | Sm90ForwardVariant:
    features = Features.of(problem)
    if not features.fp8_q:
        return _fit_to_registers(WideningForwardVariant(features, *_WIDENING[features.panels]))
    return Fp8ForwardVariant(features, *_FP8[panel_count(max(features.columns))])


def backward_variant(problem: Problem) -> Sm90BackwardVariant:
    features = Features.of(problem)
    if problem.has("deterministic") or features.panels not in _SUMMING:
        return _two_kernel_variant(problem)
    table = _MASKED_SUMMING if problem.has("block_mask") else _SUMMING
    return _suited(Sm90BackwardVariant(features, **table[features.panels]))


def other_backwards(problem: Problem) -> list[Sm90BackwardVariant]:
    """For few keys a query. How many a block mask leaves, the host does not know."""
    own = backward_variant(problem)
    # Two kernels would cap or modify every score twice, which costs more than the sums.
    is_plain = own.folded and not (problem.modified or problem.has("block_mask"))
    has_choice = problem.has("backward") and own.sums_dq and is_plain
    return [_two_kernel_variant(problem)] if has_choice else []


def scattered_variants(problem: Problem) -> tuple[Sm90ForwardVariant, Sm90BackwardVariant] | None:
    """For a scattered block mask, if it has tiles of its own."""
    features, backward = Features.of(problem), backward_variant(problem)
    is_plain = problem.has("block_mask") and not (features.modified or features.softcap)
    if not is_plain or features.panels not in _SCATTERED_FORWARD:
        return None
    tiles = _SCATTERED_SUMMING.get(features.panels, {}) if backward.sums_dq else {}
    forward = Sm90ForwardVariant(features, *_SCATTERED_FORWARD[features.panels])
    return forward, replace(backward, **tiles)


def _two_kernel_variant(problem: Problem) -> Sm90BackwardVariant:
    features = Features.of(problem)
    plain = _MASKED_DQ if features.block_mask else _SOFTCAP_DQ if features.softcap else _DQ
    dq = _MODIFIED_DQ if features.modified else plain
    panels, repeats = features.panels, problem.has("deterministic") or not features.dbias
    return _suited(
        Sm90BackwardVariant(
            features, deterministic=repeats, dq_tiles=dq[panels], **_TWO_KERNELS[panels]
        )
    )


def _fit_to_registers(variant: Sm90ForwardVariant) -> Sm90ForwardVariant:
    """At the smallest head dims, a cap or dropout leaves too few registers for the table's keys."""
    features = variant.features
    if features.panels > 1 or not (features.softcap or features.dropout):
        return variant
    return replace(variant, keys=64 if features.block_mask or features.fp8_kv else 96)


def _suited(variant: Sm90BackwardVariant) -> Sm90BackwardVariant:
    """Fit a table's entry to what is done to the scores."""
    features = variant.features
    panels = features.panels
    folds = variant.splits_keys and not (features.softcap or features.dropout)
    if features.aligned_bias and variant.splits_keys and not (features.softcap or features.dbias):
        return replace(variant, folded=folds, **_BIASED_BACKWARD[panels])
    if features.modified:
        rows = _SMALL_ROWS if _is_crowded(features) else _MODIFIED_ROWS
        return replace(variant, folded=folds, rows=rows[panels])
    if features.softcap:
        rows = _MASKED_SOFTCAP_ROWS if features.block_mask else _SOFTCAP_ROWS
        return replace(variant, rows=rows[panels])
    return replace(variant, folded=folds)


def _is_crowded(features: Features) -> bool:
    return bool(features.bias) or features.softcap or features.block_mask
