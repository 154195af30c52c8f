"""The norm's kernel, forward and backward. A block takes every `blocks`-th group of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of, shared_base
from fa_linear._toolkit.primitives.scalar import (
    INT_MAX,
    ceil_div,
    divide,
    lane_index,
    ptx,
    select,
    thread_index,
)
from fa_linear._toolkit.primitives.symbolic import current_stream, element_type
from fa_linear.lanes import among, sums_across
from fa_linear.norm.config import WARP, NormConfig
from fa_linear.streaming import symbolic
from fa_linear.streaming.activation import activate, activate_with_slope
from fa_linear.streaming.grid import launch_blocks
from fa_linear.streaming.ring import PrefetchRing
from fa_linear.streaming.vectors import (
    Floats,
    dot,
    load_floats,
    load_floats_if,
    size_of,
    store_floats_if,
    values_of,
    zeros,
)


class NormArguments(NamedTuple):
    inputs: tuple[cute.Tensor, ...]  # (outer, inner, padded width): x, gate, and perhaps dout
    outputs: tuple[Int64, ...]  # contiguous: out, or dx and dgate
    weight: Int64
    dweight: Int64  # fp32 (blocks * rows at once, padded width), which the host adds up
    sums: Int64  # fp32 (rows, segments, sums) to write, or (rows, sums) to read
    inverse_width: Float32
    eps: Float32
    blocks: Int32


class _NormThread(NamedTuple):
    arguments: NormArguments
    ring: PrefetchRing
    lane: Int32  # within its row
    first_row: Int32
    steps: Int32
    column: Int32  # its first
    vectors: list[tuple[int, Boolean]]  # how far from there each starts, and whether it exists
    weight: Floats
    dweight: cute.Tensor


# Given the totals of a row's sums, the thread's part of each output.
Finish = Callable[[Floats], list[Floats]]


def program(config: NormConfig) -> tuple[Any, tuple[Any, ...]]:
    inputs, outputs = (2, 1) if config.direction == "forward" else (3, 2)

    @cute.jit
    def norm(*values: Any) -> None:
        rest = inputs + outputs
        arguments = NormArguments(values[:inputs], values[inputs:rest], *values[rest:-1])
        grid = (arguments.blocks, ceil_div(values[0].shape[2], config.segment), 1)
        kernel = gated_norm(config, arguments)
        launch_blocks(kernel, grid, config.tuning, config.shared_bytes, values[-1])

    tensors = (symbolic.rows(config.dtype) for _ in range(inputs))
    addresses = (Int64(0) for _ in range(outputs + 3))
    return norm, (*tensors, *addresses, Float32(1), Float32(0), Int32(0), current_stream())


@cute.kernel
def gated_norm(config: Constexpr[NormConfig], arguments: NormArguments) -> None:
    thread = _start(config, arguments)
    for step in cutlass.range(config.tuning.stages, unroll=1):
        _fetch(config, thread, step)
    thread = thread._replace(weight=_load_weight(config, thread))
    for step in cutlass.range(thread.steps, unroll=1):
        _normalise(config, thread, step)
    if cutlass.const_expr(config.direction == "backward" and config.phase != "sums"):
        sums = values_of(thread.dweight)
        _store_row(thread, arguments.dweight, Float32, thread.first_row, sums, Boolean(True))
    thread.ring.drain()


def _start(config: NormConfig, arguments: NormArguments) -> _NormThread:
    x, length = arguments.inputs[0], config.vector_length
    block, segment, _ = cute.arch.block_idx()
    row, lane = divide(thread_index(), config.lanes)
    column = segment * config.segment + lane * length
    offsets = range(0, config.segment, config.lanes * length)
    groups = ceil_div(_row_count(arguments), config.rows_at_once)
    return _NormThread(
        arguments,
        PrefetchRing.of(config.tuning, config.slots, x.element_type, length),
        lane,
        block * config.rows_at_once + row,
        ceil_div(groups - block, arguments.blocks),
        column,
        [(offset, column + offset < x.shape[2]) for offset in offsets],
        [],
        zeros(config.vectors * length),
    )


def _load_weight(config: NormConfig, thread: _NormThread) -> Floats:
    dtype = element_type(config.weight_dtype)
    weight: Floats = []
    for offset, exists in thread.vectors:
        address = thread.arguments.weight + Int64(thread.column + offset) * size_of(dtype)
        weight += load_floats_if(exists, address, dtype, config.vector_length)
    return weight


def _row_count(arguments: NormArguments) -> Int32:
    return arguments.inputs[0].shape[0] * arguments.inputs[0].shape[1]


def _row_at(config: NormConfig, thread: _NormThread, step: Int32) -> tuple[Int32, Boolean]:
    row = thread.first_row + step * (thread.arguments.blocks * config.rows_at_once)
    return row, (row >= 0) & (row < _row_count(thread.arguments))  # fetching ahead may overflow


def _fetch(config: NormConfig, thread: _NormThread, step: Int32) -> None:
    row, row_exists = _row_at(config, thread, step)
    # Clearing the signs lets the compiler drop their handling, and the registers that it takes.
    outer, inner = divide(row & INT_MAX, thread.arguments.inputs[0].shape[1] & INT_MAX)
    sources = []
    for tensor in thread.arguments.inputs:
        first = address_of(tensor, outer, inner, thread.column)
        for offset, exists in thread.vectors:
            sources.append((first + offset * config.dtype.itemsize, row_exists & exists))
    thread.ring.fetch(step, sources)


def _normalise(config: NormConfig, thread: _NormThread, step: Int32) -> None:
    arguments, count = thread.arguments, config.vectors
    slots = thread.ring.take(step)
    _fetch(config, thread, step + config.tuning.stages)
    inputs = [
        [v for slot in slots[i : i + count] for v in slot] for i in range(0, len(slots), count)
    ]
    row, exists = _row_at(config, thread, step)
    begin = _forward if config.direction == "forward" else _backward
    sums, finish = begin(config, thread, exists, *inputs)

    sums_bytes = 4 * config.sums
    if config.phase == "apply":
        sums = load_floats_if(exists, arguments.sums + sums_bytes * Int64(row), Float32, len(sums))
    else:
        sums = _add_across_row(config, sums, step)
    if config.phase == "sums":
        place = Int64(row) * Int64(cute.arch.grid_dim()[1]) + Int64(cute.arch.block_idx()[1])
        store_floats_if(
            exists & (thread.lane == 0), arguments.sums + sums_bytes * place, Float32, sums
        )
    else:
        for output, values in zip(arguments.outputs, finish(sums), strict=True):
            _store_row(thread, output, arguments.inputs[0].element_type, row, values, exists)


def _forward(
    config: NormConfig, thread: _NormThread, exists: Boolean, *inputs: Floats
) -> tuple[Floats, Finish]:
    x, gate = inputs
    gains = [w * activate(config.activation, g) for w, g in zip(thread.weight, gate, strict=True)]

    def finish(totals: Floats) -> list[Floats]:
        scale = _inverse_rms(thread.arguments, totals[0], exists)
        return [[value * scale * gain for value, gain in zip(x, gains, strict=True)]]

    return [dot(x, x)], finish


def _backward(
    config: NormConfig, thread: _NormThread, exists: Boolean, *inputs: Floats
) -> tuple[Floats, Finish]:
    """With `n = x * scale`: `dx = scale * (dn - n * mean(n * dn))`."""
    x, gate, dout = inputs
    weighted = [value * weight for value, weight in zip(x, thread.weight, strict=True)]
    gated, unscaled_dgate = [], []
    for value, gradient, factor in zip(gate, dout, weighted, strict=True):
        activated, slope = activate_with_slope(config.activation, value)
        gated.append(gradient * activated)
        unscaled_dgate.append(gradient * slope * factor)

    def finish(totals: Floats) -> list[Floats]:
        scale = _inverse_rms(thread.arguments, totals[0], exists)
        pull = totals[1] * scale * thread.arguments.inverse_width * scale * scale
        dx = []
        for i, weight in enumerate(thread.weight):
            scaled = gated[i] * scale
            dx.append(scaled * weight - x[i] * pull)
            thread.dweight[i] = scaled * x[i] + thread.dweight[i]
        return [dx, [value * scale for value in unscaled_dgate]]

    return [dot(x, x), dot(weighted, gated)], finish


def _inverse_rms(arguments: NormArguments, squares: Float32, exists: Boolean) -> Float32:
    """0 for a row past the last, whose zeros would give NaN if eps were 0."""
    mean = squares * arguments.inverse_width + arguments.eps
    return select(exists, ptx("rsqrt.approx.f32 {$w0}, {$r0};", mean, results=(Float32,)), 0.0)


def _add_across_row(config: NormConfig, sums: Floats, step: Int32) -> Floats:
    sums = sums_across(sums, among(config.lanes))
    warps = config.lanes // WARP
    if warps <= 1:
        return sums
    # Steps alternate between two buffers, so one barrier a step is enough.
    buffer = shared_base() + config.ring_bytes + (step & 1) * config.exchange_bytes
    warp, entry_bytes = thread_index() >> 5, 4 * len(sums)
    store_floats_if(lane_index() == 0, buffer + warp * entry_bytes, Float32, sums)
    cute.arch.sync_threads()
    other = (warp & -warps) + (lane_index() & (warps - 1))
    return sums_across(load_floats(buffer + other * entry_bytes, Float32, len(sums)), among(warps))


def _store_row(
    thread: _NormThread, matrix: Int64, dtype: Any, row: Int32, values: Floats, row_exists: Boolean
) -> None:
    start = Int64(row) * Int64(thread.arguments.inputs[0].shape[2]) + Int64(thread.column)
    length = len(values) // len(thread.vectors)
    for i, (offset, exists) in enumerate(thread.vectors):
        address = matrix + start * size_of(dtype) + offset * size_of(dtype)
        store_floats_if(row_exists & exists, address, dtype, values[i * length : (i + 1) * length])
