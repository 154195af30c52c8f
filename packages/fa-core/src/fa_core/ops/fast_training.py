"""The fast path of a call that needs gradients."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call, Plan, PreparedBackward, PreparedForward, Results
from fa_core.backend.call import FIELDS
from fa_core.backend.repeats import Repeats, signature_of
from fa_core.backend.watching import are_plain, is_watching
from fa_core.ops.library import DifferentiableOp


class PreparedTraining:
    """Both passes of calls like this one, which is as a plan gets it and has no modifiers."""

    def __init__(
        self, op: DifferentiableOp, plan: Plan, call: Call, forward: PreparedForward
    ) -> None:
        self.op, self.plan, self.forward = op, plan, forward
        self.positions = [
            x.position for x in FIELDS if x.is_tensor and call[x.position] is not None
        ]
        self.tensors_of = itemgetter(*self.positions)
        self.options: list[Any] = [None if x.is_tensor else call[x.position] for x in FIELDS]
        # Hooks may give the saved tensors back in other layouts, so those are recognised anew.
        self.backwards: Repeats[tuple[PreparedBackward | None]] = Repeats()

    def run(self, call: Call) -> tuple[Tensor, Tensor]:
        return _apply((self, call), call.q, call.k, call.v, call.sinks)

    def backward(self, saved: tuple[Tensor, ...], dout: Tensor, dlse: Tensor | None) -> list[Any]:
        """The gradients of q, k, v and the sinks."""
        out, lse, *tensors = saved
        fields = self.options.copy()
        for position, tensor in zip(self.positions, tensors, strict=True):
            fields[position] = tensor
        call, results = Call._make(fields), Results(out, lse)
        if not (is_watching() or torch.is_grad_enabled()):
            given = (*saved, dout, dlse)
            if signature := signature_of(None, given):
                known = self.backwards.recall(signature)
                if known is None and are_plain(given):
                    known = (self.plan.prepare_backward(call, results, dout, dlse),)
                    self.backwards.remember(signature, known)
                if known and known[0]:
                    return list(known[0](call, results, dout, dlse)[:4])
        return [*self.op.differentiate(call, (), *results, dout, dlse), None][:4]


class _RepeatedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: tuple[PreparedTraining, Call], *_: Any) -> tuple[Tensor, Tensor]:
        training, call = step
        out, lse, _statistics = training.forward(call, None)
        # In the order of the long way, which a checkpoint may take to compute them again.
        ctx.save_for_backward(out, lse, *training.tensors_of(call))
        ctx.training = training
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        dout = torch.zeros_like(saved[0]) if dout is None else dout
        return (None, *ctx.training.backward(saved, dout, dlse))


# `Function.apply` only adds what `torch.func` needs, and no transform is active here.
_apply: Any = super(torch.autograd.Function, _RepeatedAttention).apply
