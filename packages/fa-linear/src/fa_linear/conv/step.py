"""The kernel of the conv's decode step. A thread takes one channel of one row, in any layout."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of, load, store
from fa_linear._toolkit.primitives.scalar import ceil_div, divide, thread_index
from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.conv.config import ConvStepConfig
from fa_linear.streaming import symbolic
from fa_linear.streaming.activation import activate
from fa_linear.streaming.vectors import load_float, load_floats_if, pool_slot, size_of

_THREADS = 256


class ConvStepTensors(NamedTuple):
    x: cute.Tensor
    state: cute.Tensor
    weight: cute.Tensor
    out: cute.Tensor
    bias: Int64
    state_indices: Int64


def program(config: ConvStepConfig) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def step(*arguments: Any) -> None:
        tensors = ConvStepTensors(*arguments[:-1])
        batch, dim = tensors.x.shape
        conv_step(config, tensors).launch(
            grid=batch * ceil_div(dim, _THREADS), block=_THREADS, stream=arguments[-1]
        )

    return step, (
        symbolic.strided(config.dtype, 2),
        symbolic.strided(config.state_dtype, 3),
        symbolic.strided(config.weight_dtype, 2),
        symbolic.strided(config.dtype, 2),
        Int64(0),
        Int64(0),
        current_stream(),
    )


@cute.kernel
def conv_step(config: Constexpr[ConvStepConfig], tensors: ConvStepTensors) -> None:
    dim = tensors.x.shape[1]
    row, block = divide(cute.arch.block_idx()[0], ceil_div(dim, _THREADS))
    channel = block * _THREADS + thread_index()
    if channel < dim:
        slot = pool_slot(tensors.state_indices, row)
        result = Float32(0)
        if (slot >= 0) & (slot < tensors.state.shape[0]):
            window = _load_window(config, tensors, row, slot, channel)
            result = _convolve(config, tensors, window, channel)
            _roll_state(tensors.state, window, slot, channel)
        store(address_of(tensors.out, row, channel), [result.to(tensors.out.element_type)])


def _load_window(
    config: ConvStepConfig, tensors: ConvStepTensors, row: Int32, slot: Int32, channel: Int32
) -> list[Float32]:
    x, state = tensors.x, tensors.state
    positions = (state.shape[2] - age for age in range(config.width - 1, 0, -1))
    older = [load_float(address_of(state, slot, channel, p), state.element_type) for p in positions]
    return [*older, load_float(address_of(x, row, channel), x.element_type)]


def _convolve(
    config: ConvStepConfig, tensors: ConvStepTensors, window: list[Float32], channel: Int32
) -> Float32:
    weight, dtype = tensors.weight, tensors.weight.element_type
    taps = [load_float(address_of(weight, channel, i), dtype) for i in range(config.width)]
    bias = tensors.bias + Int64(channel) * size_of(dtype)
    (total,) = load_floats_if(tensors.bias != 0, bias, dtype, 1)
    for tap, value in zip(taps, window, strict=True):
        total = tap * value + total
    return activate(config.activation, total)


@cute.jit
def _roll_state(state: cute.Tensor, window: list[Float32], slot: Int32, channel: Int32) -> None:
    """Drop the oldest entry, and end the state with the window."""
    dtype = state.element_type
    first = state.shape[2] - len(window)  # -1 unless the state is longer than it has to be
    for position in cutlass.range(first, unroll=1):
        older = load(address_of(state, slot, channel, position + 1), dtype)
        store(address_of(state, slot, channel, position), older)
    for i in cutlass.range_constexpr(len(window)):
        if first + i >= 0:
            store(address_of(state, slot, channel, first + i), [window[i].to(dtype)])
