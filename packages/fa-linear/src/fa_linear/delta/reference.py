"""The delta rule in plain PyTorch, a chunk of tokens at a time. CPU tensors run it.

Within a chunk, the values that the tokens write to the state (`v_new`, which here includes beta)
solve one triangular system. The backward is written out, because autograd does not reach inside an
op. It recomputes each chunk from the state at its start, so only those states are kept.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fa_core.backend.sequences import boundaries
from fa_linear.delta.call import NORM_EPSILON, DeltaCall, DeltaGradients


class _EqualSequences(NamedTuple):
    """Sequences of one length: a whole dense batch, or one packed sequence."""

    states: slice
    chunks: list[slice]


def _spans(call: DeltaCall, tokens: int) -> Iterator[_EqualSequences]:
    def chunks(start: int, end: int) -> list[slice]:
        return [slice(row, min(row + tokens, end)) for row in range(start, end, tokens)]

    rows = call.q.shape[1]
    if call.cu_seqlens is None:
        yield _EqualSequences(slice(None), chunks(0, rows))
        return
    for index, (start, end) in enumerate(pairwise(boundaries(call.cu_seqlens, rows).tolist())):
        yield _EqualSequences(slice(index, index + 1), chunks(start, end))


def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _inverse_norm(x: Tensor) -> Tensor:
    return (dot(x, x) + NORM_EPSILON).rsqrt()


def sum_from_here_on(x: Tensor, axis: int = -2) -> Tensor:
    return x.flip(axis).cumsum(axis).flip(axis)


class ReferenceChunk(ABC):
    """Some tokens and the state before them. Tensors are `(batch, v_heads, token, ...)`."""

    TOKENS: ClassVar[int]

    def __init__(self, call: DeltaCall, rows: slice, state: Tensor) -> None:
        self.call, self.rows, self.state = call, rows, state
        self.q = call.scale * self._load_grouped(call.q)
        self.k = self._load_grouped(call.k)
        self.beta = self.load(call.beta[..., None])

    @abstractmethod
    def scores(self) -> Tensor: ...

    @abstractmethod
    def output(self) -> Tensor: ...

    @abstractmethod
    def next_state(self) -> Tensor: ...

    @abstractmethod
    def backward(self, dout: Tensor, dnext: Tensor, gradients: DeltaGradients) -> Tensor:
        """Fill these rows of the gradients, and return the gradient of the state before them."""

    def solve(self, overlaps: Tensor, k_state: Tensor) -> None:
        """Find `v_new` from the keys' decayed products with earlier keys and with the state."""
        self.overlaps, self.k_state = overlaps, k_state
        self.residual = self.load(self.call.v) - k_state
        self.v_new = torch.linalg.solve_triangular(
            self.beta * overlaps, self.beta * self.residual, upper=False, unitriangular=True
        )

    def solve_backward(self, dv_new: Tensor, gradients: DeltaGradients) -> Tensor:
        """Store dv and dbeta, and return the residual's gradient."""
        _, _, dv, _, dbeta, _ = gradients
        dsolved = torch.linalg.solve_triangular(
            (self.beta * self.overlaps).mT, dv_new, upper=True, unitriangular=True
        )
        dresidual = self.beta * dsolved
        self.store(dv, dresidual)
        self.store(dbeta[..., None], dot(dsolved, self.residual - self.overlaps @ self.v_new))
        return dresidual

    def output_within_chunk(self) -> Tensor:
        # A score of 0 would not hide a later NaN, so it is put back only from its own token on.
        spoiled = (~self.v_new.isfinite()).cumsum(-2) > 0
        recent = self.scores() @ self.v_new.masked_fill(spoiled, 0)
        return recent.masked_fill_(spoiled, torch.nan)

    def load(self, x: Tensor) -> Tensor:
        return x[:, self.rows].transpose(1, 2).to(self.state.dtype)

    def store(self, target: Tensor, x: Tensor) -> None:
        target[:, self.rows] = x.transpose(1, 2)

    def _load_grouped(self, x: Tensor) -> Tensor:
        x = self.load(x)
        if self.call.normalize_qk:
            x = x * _inverse_norm(x)
        return x.repeat_interleave(self.state.shape[1] // x.shape[1], dim=1)

    def store_grouped(self, target: Tensor, x: Tensor, gradient: Tensor) -> None:
        """Store the gradient of `x`, given that of `_load_grouped(x)`."""
        gradient = gradient.unflatten(1, (x.shape[2], -1)).sum(2)
        if self.call.normalize_qk:
            x = self.load(x)
            factor = _inverse_norm(x)
            unit = factor * x
            gradient = factor * (gradient - unit * dot(unit, gradient))
        self.store(target, gradient)


class ScalarDecayChunk(ReferenceChunk):
    TOKENS = 64

    def __init__(self, call: DeltaCall, rows: slice, state: Tensor) -> None:
        super().__init__(call, rows, state)
        g = self.load(call.g[..., None])
        # Each pair sums its own stretch of g. A difference of running sums would lose digits.
        self.decay = g.expand(-1, -1, -1, g.shape[2]).tril(-1).cumsum(-2).exp().tril()
        self.decay_since_start = g.cumsum(-2).exp()
        self.decay_until_end = self.decay[..., -1, :, None]
        self.total_decay = self.decay_since_start[..., -1:, :]
        overlaps = (self.k @ self.k.mT * self.decay).tril(-1)
        self.solve(overlaps, self.decay_since_start * (self.k @ state))

    def scores(self) -> Tensor:
        return (self.q @ self.k.mT * self.decay).tril()

    def output(self) -> Tensor:
        return self.decay_since_start * (self.q @ self.state) + self.output_within_chunk()

    def next_state(self) -> Tensor:
        return self.total_decay * self.state + self.k.mT @ (self.decay_until_end * self.v_new)

    def backward(self, dout: Tensor, dnext: Tensor, gradients: DeltaGradients) -> Tensor:
        q, k, state, v_new, scores = self.q, self.k, self.state, self.v_new, self.scores()
        dq, dk, _, dg, _, _ = gradients
        dout = self.load(dout)
        dv_new_by_state = self.decay_until_end * (k @ dnext)
        dresidual = self.solve_backward(scores.mT @ dout + dv_new_by_state, gradients)

        dscores, doverlaps = (dout @ v_new.mT).tril(), -(dresidual @ v_new.mT).tril(-1)
        dqk, dkk = dscores * self.decay, doverlaps * self.decay
        dq_by_state = self.decay_since_start * (dout @ state.mT)
        dk_by_states = self.decay_until_end * (v_new @ dnext.mT)
        dk_by_states -= self.decay_since_start * (dresidual @ state.mT)
        self.store_grouped(dq, self.call.q, self.call.scale * (dq_by_state + dqk @ k))
        self.store_grouped(dk, self.call.k, dk_by_states + dqk.mT @ q + (dkk + dkk.mT) @ k)

        # g[t] is in the decay from token j to token i if j < t <= i, and from the start if t <= i.
        dpairs = dscores * scores + doverlaps * self.overlaps
        dpairs[..., -1, :] += dot(dv_new_by_state, v_new)[..., 0]
        dstart = dot(dq_by_state, q) - dot(dresidual, self.k_state)
        dstart[..., -1:, :] += self.total_decay * (state * dnext).sum((-2, -1), keepdim=True)
        dg_by_pairs = sum_from_here_on(dpairs).tril(-1).sum(-1, keepdim=True)
        self.store(dg[..., None], dg_by_pairs + sum_from_here_on(dstart))

        return (
            self.total_decay * dnext
            + q.mT @ (self.decay_since_start * dout)
            - k.mT @ (self.decay_since_start * dresidual)
        )


def _state_or_zeros(call: DeltaCall, states: Tensor | None, span: _EqualSequences) -> Tensor:
    if states is None:
        return call.g.new_zeros((call.q.shape[0], *call.state_shape[1:]))
    return states[span.states]


def forward(kind: type[ReferenceChunk], call: DeltaCall) -> tuple[Tensor, Tensor | None]:
    out = call.v.new_zeros(call.v.shape)
    final_state = call.g.new_empty(call.state_shape) if call.return_final_state else None
    with torch.autocast(call.q.device.type, enabled=False):
        for span in _spans(call, kind.TOKENS):
            state = _state_or_zeros(call, call.initial_state, span)
            for rows in span.chunks:
                chunk = kind(call, rows, state)
                chunk.store(out, chunk.output())
                state = chunk.next_state()
            if final_state is not None:
                final_state[span.states] = state
    return out, final_state


def backward(
    kind: type[ReferenceChunk], call: DeltaCall, dout: Tensor, dfinal_state: Tensor | None
) -> DeltaGradients:
    dq, dk, dv, dg, dbeta = (x.new_zeros(x.shape) for x in call[:5])
    dinitial_state = None if call.initial_state is None else call.g.new_empty(call.state_shape)
    gradients = (dq, dk, dv, dg, dbeta, dinitial_state)
    with torch.autocast(call.q.device.type, enabled=False):
        for span in _spans(call, kind.TOKENS):
            states = [_state_or_zeros(call, call.initial_state, span)]
            for rows in span.chunks[:-1]:
                states.append(kind(call, rows, states[-1]).next_state())
            dstate = _state_or_zeros(call, dfinal_state, span)
            for rows in reversed(span.chunks):
                dstate = kind(call, rows, states.pop()).backward(dout, dstate, gradients)
            if dinitial_state is not None:
                dinitial_state[span.states] = dstate
    return gradients
