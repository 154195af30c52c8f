"""What the two decode steps share: a pool of states that is updated in place."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import sequences
from fa_linear import checks


def check_pool(state: Tensor, state_indices: Tensor | None, count: int) -> None:
    """`count` is the number of sequences."""
    if state_indices is not None:
        check_by_sequence("state_indices", state_indices, count, state.device)
    elif state.shape[0] != count:
        raise ValueError(
            f"state must have one entry for each of the {count} sequences unless state_indices is "
            f"given, got {state.shape[0]}"
        )


def check_by_sequence(name: str, values: Tensor, count: int, device: torch.device) -> None:
    checks.check_indices(name, values, device)
    checks.check_shape(name, values, (count,), "(sequences,)")


def check_values(state: Tensor, state_indices: Tensor | None) -> None:
    """Under `FA_CHECK_INPUTS=1`, wait for the device and raise if two rows share a state."""
    if state_indices is None or not sequences.checks_requested(state_indices):
        return
    rows: dict[int, int] = {}
    for row, slot in enumerate(state_indices.tolist()):
        if 0 <= slot < state.shape[0] and rows.setdefault(slot, row) != row:
            raise ValueError(
                f"state_indices must give each row a place of its own, but rows {rows[slot]} and "
                f"{row} both have place {slot}"
            )


def check_saves(
    state: Tensor, state_indices: Tensor | None, save_indices: Tensor, cu_seqlens: Tensor | None
) -> None:
    """The same if a sequence saves to a place that another reads or saves to."""
    if not sequences.checks_requested(save_indices):
        return
    saves, pool = save_indices.tolist(), range(state.shape[0])
    if cu_seqlens is not None:
        saves = [saves[0][start:end] for start, end in pairwise(cu_seqlens.tolist())]
    sources = pool if state_indices is None else state_indices.tolist()
    live = [number for number, source in enumerate(sources) if source in pool and saves[number]]
    writers = {slot: number for number in live for slot in saves[number] if slot in pool}
    for number in live:
        for slot in (sources[number], *saves[number]):
            if writers.get(slot, number) != number:
                raise ValueError(
                    f"save_indices must not name a place that another sequence uses, but sequence "
                    f"{writers[slot]} saves to place {slot}, which sequence {number} uses"
                )


class PooledSequences(NamedTuple):
    """For the references: a step's sequences side by side, padded to the longest."""

    slots: Tensor  # (sequences,), clamped to the pool
    rows: Tensor  # (sequences, longest): each token's row in the flattened inputs, or else 0
    is_token: Tensor  # the same shape; false throughout for a sequence without a state

    @staticmethod
    def of(
        x: Tensor, state: Tensor, state_indices: Tensor | None, cu_seqlens: Tensor | None
    ) -> PooledSequences:
        """With `cu_seqlens`, this waits for the device."""
        batch, longest = x.shape[:2]
        if cu_seqlens is None:
            bounds = torch.arange(batch + 1, device=x.device) * longest
        else:
            bounds = sequences.boundaries(cu_seqlens, longest)
            longest = max(1, int(bounds.diff().max()))
        if state_indices is None:
            state_indices = torch.arange(state.shape[0], device=x.device)
        slots = state_indices.long()
        rows = bounds[:-1, None] + torch.arange(longest, device=x.device)
        is_token = (rows < bounds[1:, None]) & is_in_pool(state, slots)[:, None]
        return PooledSequences(slots.clamp(0, state.shape[0] - 1), rows * is_token, is_token)

    def gathered(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[self.rows]

    def scattered(self, values: Tensor, like: Tensor) -> Tensor:
        """The reverse of `gathered`, with 0 in the rows that hold no token."""
        result = like.new_zeros(like.shape)
        tokens = (x.flatten(0, 1) for x in (self.rows, values, self.is_token))
        write(result.flatten(0, 1), *tokens)
        return result


def is_in_pool(state: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots < state.shape[0])


def write(target: Tensor, places: Tensor, values: Tensor, wanted: Tensor) -> None:
    """`target[places[wanted]] = values[wanted]`, without waiting for the device.

    An unwanted entry repeats a wanted one. If there is none, it writes back what it finds.
    """
    stand_in = wanted.int().argmax()
    entries = torch.where(wanted, torch.arange(len(wanted), device=wanted.device), stand_in)
    places = places[entries].clamp(0, target.shape[0] - 1)
    target[places] = torch.where(wanted.any(), values[entries].to(target.dtype), target[places])


def live_rows(state: Tensor, state_indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """For the references: the rows that have a state, and where in the pool each state is."""
    if state_indices is None:
        rows = torch.arange(state.shape[0], device=state.device)
        return rows, rows
    slots = state_indices.long()
    rows = ((slots >= 0) & (slots < state.shape[0])).nonzero().flatten()
    return rows, slots[rows]
