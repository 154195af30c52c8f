"""What the two decode steps share: a pool of states that is updated in place."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.backend import sequences
from fa_linear import checks


def check_pool(state: Tensor, state_indices: Tensor | None, batch: int) -> None:
    if state_indices is not None:
        checks.check_indices("state_indices", state_indices, state.device)
        checks.check_shape("state_indices", state_indices, (batch,), "(batch,)")
    elif state.shape[0] != batch:
        raise ValueError(
            f"state must have one entry for each of the {batch} rows unless state_indices is "
            f"given, got {state.shape[0]}"
        )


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


def live_rows(state: Tensor, state_indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """For the references: the rows that have a state, and where in the pool each state is."""
    if state_indices is None:
        rows = torch.arange(state.shape[0], device=state.device)
        return rows, rows
    slots = state_indices.long()
    rows = ((slots >= 0) & (slots < state.shape[0])).nonzero().flatten()
    return rows, slots[rows]
