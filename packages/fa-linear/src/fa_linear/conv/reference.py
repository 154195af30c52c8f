"""The conv in plain PyTorch, which is what CPU tensors run."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fa_core.backend.sequences import boundaries
from fa_linear.checks import state_dtype
from fa_linear.conv.call import ConvCall, ConvGradients, ConvStepCall, ConvStepsCall
from fa_linear.host import dense_copy
from fa_linear.streaming.pool import PooledSequences, live_rows, write


class _ConvTape(NamedTuple):
    """Every sequence, preceded by its initial state, laid end to end."""

    values: Tensor  # (entries, dim)
    rows: slice  # of the flattened x that lie in a sequence
    windows: Tensor  # for each of those rows, the first entry that its output depends on
    initial: Tensor  # (sequences, width - 1): the entries of each initial state
    final: Tensor

    def sums(self, call: ConvCall) -> Tensor:
        """The outputs before the activation."""
        sums = self.values.new_zeros((len(self.windows), self.values.shape[1]))
        if call.bias is not None:
            sums += call.bias
        for position, tap in enumerate(call.weight.to(sums.dtype).T):
            sums += tap * self.values[self.windows + position]
        return sums

    def scattered(self, values: Tensor, x: Tensor) -> Tensor:
        """One value for each of `rows`, in the shape of x."""
        result = x.new_zeros(x.shape)
        result.flatten(0, 1)[self.rows] = values
        return result


def forward(call: ConvCall, return_final_state: bool) -> tuple[Tensor, Tensor | None]:
    tape = _lay_out(call)
    out = tape.scattered(_activate(tape.sums(call), call.activation), call.x)
    if not return_final_state:
        return out, None
    return out, dense_copy(tape.values[tape.final].mT, call.state_dtype)


def backward(call: ConvCall, dout: Tensor, dfinal_state: Tensor | None) -> ConvGradients:
    tape = _lay_out(call)
    dsums = dout.flatten(0, 1)[tape.rows].to(tape.values.dtype)
    if call.activation is not None:
        dsums = torch.ops.aten.silu_backward(dsums, tape.sums(call))
    dvalues = torch.zeros_like(tape.values)
    dweight = call.weight.new_empty(call.weight.shape)
    for position, tap in enumerate(call.weight.to(dsums.dtype).T):
        dvalues[tape.windows + position] += tap * dsums
        dweight[:, position] = (dsums * tape.values[tape.windows + position]).sum(0)
    if dfinal_state is not None:
        dvalues[tape.final] += dfinal_state.mT
    dinitial_state = dense_copy(dvalues[tape.initial].mT, call.state_dtype)
    return ConvGradients(
        tape.scattered(dvalues[tape.windows + call.state_shape[2]], call.x),
        dweight,
        None if call.bias is None else dsums.sum(0).to(call.bias.dtype),
        None if call.initial_state is None else dinitial_state,
    )


def step(call: ConvStepCall) -> Tensor:
    x, state, weight, bias, state_indices, activation = call
    dtype = state_dtype(x.dtype)
    rows, slots = live_rows(state, state_indices)
    older, newest = state[slots], x[rows].unsqueeze(2)
    window = torch.cat([older.to(dtype), newest.to(dtype)], dim=2)[..., -weight.shape[1] :]
    sums = (window * weight.to(dtype)).sum(2)
    if bias is not None:
        sums += bias
    state[slots] = torch.cat([older, newest.to(state.dtype)], dim=2)[..., 1:]
    out = x.new_zeros(x.shape)
    out[rows] = _activate(sums, activation).to(x.dtype)
    return out


def steps(call: ConvStepsCall) -> Tensor:
    sequences = PooledSequences.of(call.x, call.state, call.state_indices, call.cu_seqlens)
    if call.accepted is not None:
        accepted, counts = call.accepted.long(), sequences.is_token.sum(1)
        fits = (accepted >= 1) & (accepted.maximum(counts) <= call.most_drafts)
        sequences = sequences._replace(is_token=sequences.is_token & fits[:, None])
    dtype, length = state_dtype(call.x.dtype), call.state.shape[2]
    older, tokens = call.state[sequences.slots], sequences.gathered(call.x).mT
    history, kept = _columns(call, sequences.is_token.sum(1, keepdim=True))

    def pick(values: Tensor, columns: Tensor) -> Tensor:
        columns = columns.clamp(0, values.shape[2] - 1)
        return values.gather(2, columns[:, None].expand(*values.shape[:2], -1))

    tape = torch.cat([pick(older, history).to(dtype), tokens.to(dtype)], 2)
    sums = (tape.unfold(2, call.weight.shape[1], 1) * call.weight.to(dtype)[:, None]).sum(3).mT
    if call.bias is not None:
        sums += call.bias
    if length:
        newer = pick(torch.cat([older, tokens.to(older.dtype)], 2), kept)
        write(call.state, sequences.slots, newer, sequences.is_token[:, 0])
    return sequences.scattered(_activate(sums, call.activation), call.x)


def _columns(call: ConvStepsCall, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Of each state followed by its tokens: those before the first token, and the next state's."""
    length, width = call.state.shape[2], call.weight.shape[1]
    column, age = (torch.arange(size, device=counts.device) for size in (length, width - 1))
    if call.accepted is not None:
        accepted, token = call.accepted.long()[:, None], column - (width - 2)
        newer = torch.where(token < counts, length + token, column)
        return accepted - 1 + age, torch.where(token < 0, accepted + column, newer)
    if call.positions is not None:
        period = max(length, 1)
        position = call.positions.long()[:, None] % period
        last_token = counts - 1 - (position + counts - 1 - column) % period
        kept = torch.where(last_token >= 0, length + last_token, column)
        return (position - (width - 1) + age) % period, kept
    return (length - (width - 1) + age).expand(len(counts), -1), column + counts


def _activate(sums: Tensor, activation: str | None) -> Tensor:
    return sums if activation is None else functional.silu(sums)


def _lay_out(call: ConvCall) -> _ConvTape:
    (batch, length, dim), (count, _, history) = call.x.shape, call.state_shape
    if call.cu_seqlens is None:
        bounds = torch.arange(batch + 1) * length
    else:
        bounds = boundaries(call.cu_seqlens, length)
    first, last = int(bounds[0]), int(bounds[-1])
    offsets = torch.arange(count) * history
    windows = torch.arange(first, last) + offsets.repeat_interleave(bounds.diff())
    initial, final = (
        (at + offsets)[:, None] + torch.arange(history) for at in (bounds[:-1], bounds[1:])
    )

    dtype = state_dtype(call.x.dtype)
    values = call.x.new_zeros((last + count * history, dim), dtype=dtype)
    values[windows + history] = call.x.flatten(0, 1)[first:last].to(dtype)
    if call.initial_state is not None:
        values[initial] = call.initial_state.mT.to(dtype)
    return _ConvTape(values, slice(first, last), windows, initial, final)
