"""The delta rule in plain PyTorch, a chunk of tokens at a time. CPU tensors run it.

Within a chunk, the values that the tokens write to the state (`v_new`, which here includes beta)
solve one triangular system. The backward is written out, because autograd does not reach inside an
op. It recomputes each chunk from the state at its start, so only those states are kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend.sequences import boundaries
from fa_linear.delta.call import NORM_EPSILON, DeltaCall, DeltaGradients

CHUNK = 64


class _EqualSequences(NamedTuple):
    """Sequences of one length: a whole dense batch, or one packed sequence."""

    states: slice
    chunks: list[slice]


def _spans(call: DeltaCall) -> Iterator[_EqualSequences]:
    def chunks(start: int, end: int) -> list[slice]:
        return [slice(row, min(row + CHUNK, end)) for row in range(start, end, CHUNK)]

    rows = call.q.shape[1]
    if call.cu_seqlens is None:
        yield _EqualSequences(slice(None), chunks(0, rows))
        return
    for index, (start, end) in enumerate(pairwise(boundaries(call.cu_seqlens, rows).tolist())):
        yield _EqualSequences(slice(index, index + 1), chunks(start, end))


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _inverse_norm(x: Tensor) -> Tensor:
    return (_dot(x, x) + NORM_EPSILON).rsqrt()


def _sum_from_here_on(x: Tensor) -> Tensor:
    return x.flip(-2).cumsum(-2).flip(-2)


class _ReferenceChunk:
    """Some tokens and the state before them. Tensors are `(batch, v_heads, token, ...)`."""

    def __init__(self, call: DeltaCall, rows: slice, state: Tensor) -> None:
        self.call, self.rows, self.state = call, rows, state
        self.q = call.scale * self._load_grouped(call.q)
        self.k = self._load_grouped(call.k)
        self.beta = self.load(call.beta[..., None])
        g = self.load(call.g[..., None])

        # Each pair sums its own stretch of g. A difference of running sums would lose digits.
        self.decay = g.expand(-1, -1, -1, g.shape[2]).tril(-1).cumsum(-2).exp().tril()
        self.decay_since_start = g.cumsum(-2).exp()
        self.decay_until_end = self.decay[..., -1, :, None]
        self.total_decay = self.decay_since_start[..., -1:, :]

        self.overlaps = (self.k @ self.k.mT * self.decay).tril(-1)
        self.k_state = self.decay_since_start * (self.k @ state)
        self.residual = self.load(call.v) - self.k_state
        self.v_new = torch.linalg.solve_triangular(
            self.beta * self.overlaps, self.beta * self.residual, upper=False, unitriangular=True
        )

    def load(self, x: Tensor) -> Tensor:
        return x[:, self.rows].transpose(1, 2).to(self.state.dtype)

    def store(self, target: Tensor, x: Tensor) -> None:
        target[:, self.rows] = x.transpose(1, 2)

    def _load_grouped(self, x: Tensor) -> Tensor:
        x = self.load(x)
        if self.call.normalize_qk:
            x = x * _inverse_norm(x)
        return x.repeat_interleave(self.state.shape[1] // x.shape[1], dim=1)

    def _store_grouped(self, target: Tensor, x: Tensor, gradient: Tensor) -> None:
        """Store the gradient of `x`, given that of `_load_grouped(x)`."""
        gradient = gradient.unflatten(1, (x.shape[2], -1)).sum(2)
        if self.call.normalize_qk:
            x = self.load(x)
            factor = _inverse_norm(x)
            unit = factor * x
            gradient = factor * (gradient - unit * _dot(unit, gradient))
        self.store(target, gradient)

    def scores(self) -> Tensor:
        return (self.q @ self.k.mT * self.decay).tril()

    def output(self) -> Tensor:
        # A score of 0 would not hide a later NaN, so it is put back only from its own token on.
        spoiled = (~self.v_new.isfinite()).cumsum(-2) > 0
        recent = self.scores() @ self.v_new.masked_fill(spoiled, 0)
        recent.masked_fill_(spoiled, torch.nan)
        return self.decay_since_start * (self.q @ self.state) + recent

    def next_state(self) -> Tensor:
        return self.total_decay * self.state + self.k.mT @ (self.decay_until_end * self.v_new)

    def backward(self, dout: Tensor, dnext: Tensor, gradients: DeltaGradients) -> Tensor:
        """Fill these rows of the gradients, and return the gradient of the state before them."""
        q, k, state, v_new, scores = self.q, self.k, self.state, self.v_new, self.scores()
        dq, dk, dv, dg, dbeta, _ = gradients
        dout = self.load(dout)

        dv_new_by_state = self.decay_until_end * (k @ dnext)
        dsolved = torch.linalg.solve_triangular(
            (self.beta * self.overlaps).mT,
            scores.mT @ dout + dv_new_by_state,
            upper=True,
            unitriangular=True,
        )
        dresidual = self.beta * dsolved
        self.store(dv, dresidual)
        self.store(dbeta[..., None], _dot(dsolved, self.residual - self.overlaps @ v_new))

        dscores, doverlaps = (dout @ v_new.mT).tril(), -(dresidual @ v_new.mT).tril(-1)
        dqk, dkk = dscores * self.decay, doverlaps * self.decay
        dq_by_state = self.decay_since_start * (dout @ state.mT)
        dk_by_states = self.decay_until_end * (v_new @ dnext.mT)
        dk_by_states -= self.decay_since_start * (dresidual @ state.mT)
        self._store_grouped(dq, self.call.q, self.call.scale * (dq_by_state + dqk @ k))
        self._store_grouped(dk, self.call.k, dk_by_states + dqk.mT @ q + (dkk + dkk.mT) @ k)

        # g[t] is in the decay from token j to token i if j < t <= i, and from the start if t <= i.
        dpairs = dscores * scores + doverlaps * self.overlaps
        dpairs[..., -1, :] += _dot(dv_new_by_state, v_new)[..., 0]
        dstart = _dot(dq_by_state, q) - _dot(dresidual, self.k_state)
        dstart[..., -1:, :] += self.total_decay * (state * dnext).sum((-2, -1), keepdim=True)
        dg_by_pairs = _sum_from_here_on(dpairs).tril(-1).sum(-1, keepdim=True)
        self.store(dg[..., None], dg_by_pairs + _sum_from_here_on(dstart))

        return (
            self.total_decay * dnext
            + q.mT @ (self.decay_since_start * dout)
            - k.mT @ (self.decay_since_start * dresidual)
        )


def _state_or_zeros(call: DeltaCall, states: Tensor | None, span: _EqualSequences) -> Tensor:
    if states is None:
        return call.g.new_zeros((call.q.shape[0], *call.state_shape[1:]))
    return states[span.states]


def forward(call: DeltaCall) -> tuple[Tensor, Tensor | None]:
    out = call.v.new_zeros(call.v.shape)
    final_state = call.g.new_empty(call.state_shape) if call.return_final_state else None
    with torch.autocast("cpu", enabled=False):
        for span in _spans(call):
            state = _state_or_zeros(call, call.initial_state, span)
            for rows in span.chunks:
                chunk = _ReferenceChunk(call, rows, state)
                chunk.store(out, chunk.output())
                state = chunk.next_state()
            if final_state is not None:
                final_state[span.states] = state
    return out, final_state


def backward(call: DeltaCall, dout: Tensor, dfinal_state: Tensor | None) -> DeltaGradients:
    dq, dk, dv, dg, dbeta = (x.new_zeros(x.shape) for x in call[:5])
    dinitial_state = None if call.initial_state is None else call.g.new_empty(call.state_shape)
    gradients = (dq, dk, dv, dg, dbeta, dinitial_state)
    with torch.autocast("cpu", enabled=False):
        for span in _spans(call):
            states = [_state_or_zeros(call, call.initial_state, span)]
            for rows in span.chunks[:-1]:
                states.append(_ReferenceChunk(call, rows, states[-1]).next_state())
            dstate = _state_or_zeros(call, dfinal_state, span)
            for rows in reversed(span.chunks):
                dstate = _ReferenceChunk(call, rows, states.pop()).backward(dout, dstate, gradients)
            if dinitial_state is not None:
                dinitial_state[span.states] = dstate
    return gradients
