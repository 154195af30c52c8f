"""KDA's decay from its raw gate, for the layer and the drop-ins."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import softplus


def log_decay(raw: Tensor, rate: Tensor | float, lower_bound: float | None) -> Tensor:
    return -rate * softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()
