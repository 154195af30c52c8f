"""The conv's decode step for the usual layouts. A thread moves a run of channels as vectors."""

from typing import Any

from cutlass import Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of
from fa_linear._toolkit.primitives.scalar import ceil_div, divide, thread_index
from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.conv.config import ConvVectorStepConfig
from fa_linear.conv.step import ConvStepTensors
from fa_linear.streaming import symbolic
from fa_linear.streaming.activation import activate
from fa_linear.streaming.vectors import (
    Floats,
    load_floats,
    load_floats_if,
    pool_slot,
    size_of,
    store_floats,
)


def program(config: ConvVectorStepConfig) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def step(*arguments: Any) -> None:
        tensors = ConvStepTensors(*arguments[:-1])
        batch, dim = tensors.x.shape
        blocks = batch * ceil_div(dim, config.threads * config.channels)
        conv_vector_step(config, tensors).launch(
            grid=blocks, block=config.threads, stream=arguments[-1]
        )

    return step, (
        symbolic.rows(config.dtype, 2),
        symbolic.strided(config.state_dtype, 3),
        symbolic.strided(config.weight_dtype, 2),
        symbolic.rows(config.dtype, 2),
        Int64(0),
        Int64(0),
        current_stream(),
    )


@cute.kernel
def conv_vector_step(config: Constexpr[ConvVectorStepConfig], tensors: ConvStepTensors) -> None:
    dim = tensors.x.shape[1]
    row, block = divide(cute.arch.block_idx()[0], ceil_div(dim, config.threads * config.channels))
    channel = (block * config.threads + thread_index()) * config.channels
    if channel < dim:
        slot, out = pool_slot(tensors.state_indices, row), address_of(tensors.out, row, channel)
        if (slot >= 0) & (slot < tensors.state.shape[0]):
            store_floats(out, tensors.out.element_type, _step(config, tensors, row, slot, channel))
        else:
            store_floats(out, tensors.out.element_type, config.channels * [Float32(0)])


def _step(
    config: ConvVectorStepConfig, tensors: ConvStepTensors, row: Int32, slot: Int32, channel: Int32
) -> Floats:
    x, state, weight = tensors[:3]
    count, width, dtype = config.channels, config.width, weight.element_type
    bias = tensors.bias + Int64(channel) * size_of(dtype)
    sums = load_floats_if(tensors.bias != 0, bias, dtype, count)
    vectors = _state_vectors(config, state, slot, channel)
    tokens = {
        entry: value
        for address, entries in vectors
        for entry, value in zip(
            entries, load_floats(address, state.element_type, count), strict=True
        )
    }
    newest = load_floats(address_of(x, row, channel), x.element_type, count)
    tokens |= {(i, config.length): value for i, value in enumerate(newest)}
    starts = (address_of(weight, channel) + i * count * size_of(dtype) for i in range(width))
    taps = [tap for start in starts for tap in load_floats(start, dtype, count)]

    for address, entries in vectors:
        store_floats(address, state.element_type, [tokens[i, at + 1] for i, at in entries])
    for i in range(count):
        for age in range(width):
            sums[i] = taps[i * width + age] * tokens[i, config.length + 1 - width + age] + sums[i]
    return [activate(config.activation, total) for total in sums]


def _state_vectors(
    config: ConvVectorStepConfig, state: cute.Tensor, slot: Int32, channel: Int32
) -> list[tuple[Int64, list[tuple[int, int]]]]:
    """Each one's address, and for each of its entries the thread's channel and the column."""
    count, columns = config.channels, range(config.length)
    if config.by_token:
        starts = (address_of(state, slot, channel, column) for column in columns)
        return [(start, [(i, at) for i in range(count)]) for at, start in enumerate(starts)]
    first, size = address_of(state, slot, channel), count * size_of(state.element_type)
    entries = [(i, column) for i in range(count) for column in columns]
    return [(first + n * size, entries[n * count : (n + 1) * count]) for n in columns]
