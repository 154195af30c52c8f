"""The conv on a GPU: lays the inputs out, allocates the results and launches."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_linear import checks, host
from fa_linear._toolkit.primitives.layout import is_readable, readable, trimmed
from fa_linear.conv.call import ConvCall, ConvGradients, ConvStepCall, ConvStepsCall
from fa_linear.conv.variants import (
    MAX_WIDTH,
    ConvStepsVariant,
    ConvStepVariant,
    ConvVariant,
    ConvVectorStepVariant,
)
from fa_linear.host import address
from fa_linear.streaming import tuning

_SHORTEST_TILE = MAX_WIDTH  # a tile's history then lies all in x, or all in the state


class _ConvSchedule(NamedTuple):
    workers: int
    tiles: int
    tile_rows: int


def check_accepted(x: Tensor, weight: Tensor) -> None:
    checks.check_kernels_accept("x", x, host.DTYPES)
    if weight.shape[1] > MAX_WIDTH:
        raise ValueError(
            f"weight must have a width of at most {MAX_WIDTH} on a GPU, got {weight.shape[1]}"
        )


def forward(call: ConvCall, return_final_state: bool) -> tuple[Tensor, Tensor | None]:
    variant, dim = _variant("forward", call), call.x.shape[2]
    out = call.x.new_empty((*call.x.shape[:2], host.padded(dim)))
    final_state = _new_state_rows(call) if return_final_state else None
    _launch(variant, call, _schedule(variant, call), out, address(final_state))
    return trimmed(out, dim), None if final_state is None else _states_of(final_state, call)


def backward(call: ConvCall, dout: Tensor, dfinal_state: Tensor | None) -> ConvGradients:
    variant, dim = _variant("backward", call), call.x.shape[2]
    schedule = _schedule(variant, call)
    dout = readable(dout, host.padded(dim))
    dx = dout.new_empty(dout.shape)
    dfinal_rows = _state_rows(dfinal_state)
    dinitial_rows = None if call.initial_state is None else _new_state_rows(call)
    parts = dx.new_empty((schedule.workers, variant.width + 1, dx.shape[2]), dtype=torch.float32)
    _launch(variant, call, schedule, dout, dx, *map(address, (dfinal_rows, dinitial_rows, parts)))
    dfilter = parts.sum(0)[:, :dim]
    return ConvGradients(
        trimmed(dx, dim),
        host.dense_copy(dfilter[:-1].T, call.weight.dtype),
        None if call.bias is None else host.dense_copy(dfilter[-1], call.bias.dtype),
        None if dinitial_rows is None else _states_of(dinitial_rows, call),
    )


def step(call: ConvStepCall) -> Tensor:
    x, state, weight, bias, state_indices, _ = call
    dtype = host.common_dtype(x, weight, bias)
    variant = _step_variant(call, dtype)
    if not state.shape[2]:  # a filter of width 1 needs none, but the launcher needs an address
        state = state.new_empty((*state.shape[:2], 1))
    weight = host.dense_parameter(weight, dtype, x.shape[1])
    bias = None if bias is None else host.dense_parameter(bias, dtype, x.shape[1])
    slots = checks.as_int32(state_indices)
    out = x.new_empty(x.shape)
    host.launcher(variant, x.device)(x, state, weight, out, address(bias), address(slots))
    return out


def _step_variant(call: ConvStepCall, weight_dtype: torch.dtype) -> ConvStepVariant:
    x, state, (dim, width) = call.x, call.state, call.weight.shape
    common, length = (x.dtype, state.dtype, weight_dtype, width, call.activation), state.shape[2]
    if 0 < length <= MAX_WIDTH and dim == host.padded(dim) and is_readable(x, dim):
        slot_stride, *strides = state.stride()
        is_aligned = not (
            slot_stride % host.CHANNEL_MULTIPLE or state.data_ptr() % host.VECTOR_BYTES
        )
        if is_aligned and strides == [length, 1]:
            return ConvVectorStepVariant(*common, length, by_token=False)
        if is_readable(state.mT, dim):
            return ConvVectorStepVariant(*common, length, by_token=True)
    return ConvStepVariant(*common)


def steps(call: ConvStepsCall) -> Tensor:
    x, state, (dim, width) = call.x, call.state.mT, call.weight.shape
    length = state.shape[1]
    if not length:  # as in `step`
        state = state.new_empty((state.shape[0], 1, dim))
    dtype = host.common_dtype(x, call.weight, call.bias)
    vectorised = dim == host.padded(dim) and is_readable(x, dim) and is_readable(state, dim)
    variant = ConvStepsVariant.choose(
        (x.dtype, state.dtype, dtype), width, call.activation, vectorised
    )
    weight = host.dense_parameter(call.weight, dtype, dim)
    bias = None if call.bias is None else host.dense_parameter(call.bias, dtype, dim)
    positions = call.positions
    if positions is not None and positions.dtype == torch.int64:  # clamping would move them
        positions = positions % max(length, 1)
    indices = (call.state_indices, call.cu_seqlens, call.accepted, positions)
    arrays = [weight, bias, *(checks.as_int32(values) for values in indices)]
    # No thread takes the rows outside `cu_seqlens`.
    out = x.new_empty(x.shape) if call.cu_seqlens is None else x.new_zeros(x.shape)
    host.launcher(variant, x.device)(x, state, out, *map(address, arrays), call.sequences, length)
    return out


def _variant(direction: str, call: ConvCall) -> ConvVariant:
    dtype = host.common_dtype(call.x, call.weight, call.bias)
    return ConvVariant.choose(direction, call.x.dtype, dtype, call.weight.shape[1], call.activation)


def _schedule(variant: ConvVariant, call: ConvCall) -> _ConvSchedule:
    batch, rows, dim = call.x.shape
    blocks = tuning.resident_blocks(variant.tuning, variant.shared_bytes, call.x.device)
    columns = host.padded(dim) // variant.channels
    resident_workers = max(1, blocks * variant.tuning.threads // columns)
    tile_rows = tuning.CONV[variant.direction].tile_rows
    while tile_rows > _SHORTEST_TILE and batch * rows < 2 * resident_workers * tile_rows:
        tile_rows //= 2
    if call.cu_seqlens is None:
        tiles = batch * host.ceil_div(rows, tile_rows)
    else:
        tiles = rows // tile_rows + call.sequences + 2
    return _ConvSchedule(min(tiles, resident_workers * variant.tuning.waves), tiles, tile_rows)


def _launch(variant: ConvVariant, call: ConvCall, schedule: _ConvSchedule, *results: Any) -> None:
    _, rows, dim = call.x.shape
    channels = host.padded(dim)
    weight = host.dense_parameter(call.weight, variant.weight_dtype, channels)
    bias = boundaries = None
    if call.bias is not None:
        bias = host.dense_parameter(call.bias, variant.weight_dtype, channels)
    if call.cu_seqlens is not None:
        boundaries = call.cu_seqlens.clamp(0, rows).cummax(0).values
    initial_state = _state_rows(call.initial_state)
    host.launcher(variant, call.x.device)(
        readable(call.x, channels),
        *map(address, (weight, bias, initial_state)),
        schedule.workers,
        *(address(boundaries), call.sequences, schedule.tiles, schedule.tile_rows.bit_length() - 1),
        *results,
    )


def _new_state_rows(call: ConvCall) -> Tensor:
    sequences, dim, history = call.state_shape
    return call.x.new_empty((sequences, history, host.padded(dim)), dtype=torch.float32)


def _state_rows(states: Tensor | None) -> Tensor | None:
    """States as the kernels read them: fp32 `(sequences, width - 1, padded dim)`."""
    if states is None:
        return None
    sequences, dim, history = states.shape
    allocate = states.new_empty if dim == host.padded(dim) else states.new_zeros
    rows = allocate((sequences, history, host.padded(dim)), dtype=torch.float32)
    rows[..., :dim] = states.mT
    return rows


def _states_of(rows: Tensor, call: ConvCall) -> Tensor:
    return host.dense_copy(rows[..., : call.x.shape[2]].mT, call.state_dtype)
