"""A chunk of KDA in plain PyTorch.

Each pair of tokens has a decay for each channel, so chunks are short. No decay is ever divided by
another, which makes any `g <= 0` exact.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear.delta.call import DeltaCall, DeltaGradients
from fa_linear.delta.reference import ReferenceChunk, dot, sum_from_here_on


class KdaReferenceChunk(ReferenceChunk):
    """Tensors over pairs are `(batch, v_heads, later token, earlier token, dk)`."""

    TOKENS = 16

    def __init__(self, call: DeltaCall, rows: slice, state: Tensor) -> None:
        super().__init__(call, rows, state)
        g = self.load(call.g)
        tokens = torch.arange(g.shape[2], device=g.device)
        self.is_earlier = (tokens < tokens[:, None])[..., None]

        self.decay = torch.where(self.is_earlier, g[..., None, :], 0).cumsum(-3).exp()
        self.decay_since_start = g.cumsum(-2).exp()
        self.decay_until_end = self.decay[..., -1, :, :]
        self.total_decay = self.decay_since_start[..., -1, :, None]
        self.decayed_keys = self.decay * self.k[..., None, :, :]
        self.solve(self._with_keys(self.k).tril(-1), (self.decay_since_start * self.k) @ state)

    def _with_keys(self, x: Tensor) -> Tensor:
        return (self.decayed_keys @ x[..., None])[..., 0]

    def _sum_of_keys(self, weights: Tensor) -> Tensor:
        return (weights[..., None, :] @ self.decayed_keys)[..., 0, :]

    def scores(self) -> Tensor:
        return self._with_keys(self.q).tril()

    def output(self) -> Tensor:
        return (self.decay_since_start * self.q) @ self.state + self.output_within_chunk()

    def next_state(self) -> Tensor:
        return self.total_decay * self.state + (self.decay_until_end * self.k).mT @ self.v_new

    def backward(self, dout: Tensor, dnext: Tensor, gradients: DeltaGradients) -> Tensor:
        q, k, state, v_new = self.q, self.k, self.state, self.v_new
        dq, dk, _, dg, _, _ = gradients
        dout = self.load(dout)
        dv_new = self.scores().mT @ dout + (self.decay_until_end * k) @ dnext
        dresidual = self.solve_backward(dv_new, gradients)

        dscores, doverlaps = (dout @ v_new.mT).tril(), -(dresidual @ v_new.mT).tril(-1)
        dq_by_state = self.decay_since_start * (dout @ state.mT)
        dk_by_state = -self.decay_since_start * (dresidual @ state.mT)
        # What a key gains from each later token, and with the last one from the next state.
        dwritten = dscores[..., None] * q[..., None, :] + doverlaps[..., None] * k[..., None, :]
        dwritten[..., -1, :, :] += v_new @ dnext.mT
        dwritten *= self.decay
        dq_by_pairs, dk_by_pairs = self._sum_of_keys(dscores), self._sum_of_keys(doverlaps)
        self.store_grouped(dq, self.call.q, self.call.scale * (dq_by_state + dq_by_pairs))
        self.store_grouped(dk, self.call.k, dk_by_state + dk_by_pairs + dwritten.sum(-3))

        # g[t] is in the decay from token j to token i if j < t <= i, and from the start if t <= i.
        dpairs = sum_from_here_on(dwritten * k[..., None, :, :], -3)
        dstart = dq_by_state * q + dk_by_state * k
        dstart[..., -1:, :] += (self.total_decay * dot(state, dnext)).mT
        self.store(dg, torch.where(self.is_earlier, dpairs, 0).sum(-2) + sum_from_here_on(dstart))

        return (
            self.total_decay * dnext
            + (self.decay_since_start * q).mT @ dout
            - (self.decay_since_start * k).mT @ dresidual
        )
