"""The ring's formulas for `FlopCounterMode`: this rank's queries meet every rank's keys."""

from __future__ import annotations

import torch

from fa_core.backend.flops import register
from fa_core.ops import flops

register(torch.ops.fa_core.ring_attend, lambda call: call["size"] * flops.forward(call))
register(torch.ops.fa_core.ring_attend_backward, lambda call: call["size"] * flops.backward(call))
