"""Which calls `torch.vmap` folds into one batch. A tensor that is not named here makes it loop.

Dropout must loop: its mask depends on a row's place in the batch.
"""

from __future__ import annotations

from typing import Any

from fa_core.backend.batching import Folding

_FOLDING = Folding(
    batched=("q", "k", "v", "key_range", "key_indices", "out", "lse", "statistics", "dout", "dlse"),
    broadcast={"bias": 4, "alibi_slopes": 2},
)


def forward(arguments: dict[str, Any]) -> Folding:
    return _FOLDING._replace(shared=("sinks",))


def backward(arguments: dict[str, Any]) -> Folding | None:
    """Each sample needs its own gradient of the sinks and of a bias, in their own shapes."""
    return None if arguments["bias_needs_grad"] else _FOLDING
