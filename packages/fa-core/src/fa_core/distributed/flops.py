"""The ring's formulas for `FlopCounterMode`: this rank's queries meet every rank's keys."""

from __future__ import annotations

import torch

from fa_core import flops

flops.register(torch.ops.fa_core.ring_forward, lambda call: call["size"] * flops.forward(call))
flops.register(torch.ops.fa_core.ring_backward, lambda call: call["size"] * flops.backward(call))
