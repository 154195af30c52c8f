"""The step's kernel. It reads each state once, holds it in registers, and writes it once.

With `u = beta * (v - decay * Sᵀk)`, the new state is `decay * S + k uᵀ` and its product with q is
`decay * Sᵀq + (k · q) u`. So one sum across the block gives everything, the norms included.
"""

from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of, shared_base, store
from fa_linear._toolkit.primitives.scalar import (
    LOG2_E,
    ceil_div,
    divide,
    exp2,
    select,
    smaller,
    thread_index,
)
from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.delta.call import NORM_EPSILON
from fa_linear.step.config import DeltaStepConfig
from fa_linear.streaming import symbolic
from fa_linear.streaming.grid import launch_blocks
from fa_linear.streaming.vectors import (
    Floats,
    dot,
    load_float,
    load_floats,
    pool_slot,
    store_floats_if,
)


class DeltaStepArguments(NamedTuple):
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    g: cute.Tensor
    beta: cute.Tensor
    state: cute.Tensor
    out: cute.Tensor
    state_indices: Int64
    scale: Float32
    normalize_qk: Int32


class _DeltaStepThread(NamedTuple):
    row: Int32  # of the batch
    head: Int32  # of v
    group: Int32
    lane: Int32
    column: Int32  # a thread past the last column repeats it, and stores nothing
    stores: Boolean


class _DeltaStepProducts(NamedTuple):
    state_k: Floats
    state_q: Floats
    pairs: Floats  # k · k, q · q, k · q and 0


def program(config: DeltaStepConfig) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def step(*values: Any) -> None:
        arguments = DeltaStepArguments(*values[:-1])
        batch, v_heads, dv = arguments.v.shape
        blocks = batch * v_heads * ceil_div(dv, config.lanes * config.columns)
        kernel = delta_step(config, arguments)
        launch_blocks(kernel, blocks, config.tuning, config.shared_bytes, values[-1])

    fp32 = torch.float32
    return step, (
        *(symbolic.strided(config.dtype, 3) for _ in range(3)),
        symbolic.strided(config.g_dtype, 2),
        symbolic.strided(config.beta_dtype, 2),
        symbolic.rows(fp32, 4, multiple=4) if config.vectorised else symbolic.strided(fp32, 4),
        symbolic.strided(config.dtype, 3),
        Int64(0),
        Float32(1),
        Int32(0),
        current_stream(),
    )


@cute.kernel
def delta_step(config: Constexpr[DeltaStepConfig], arguments: DeltaStepArguments) -> None:
    thread = _locate(config, arguments)
    slot = pool_slot(arguments.state_indices, thread.row)
    if (slot >= 0) & (slot < arguments.state.shape[0]):
        _advance(config, arguments, thread, slot)
    else:
        _store_output(arguments.out, thread, [Float32(0)] * config.columns)


def _locate(config: DeltaStepConfig, arguments: DeltaStepArguments) -> _DeltaStepThread:
    _, v_heads, dv = arguments.v.shape
    state, part = divide(cute.arch.block_idx()[0], ceil_div(dv, config.lanes * config.columns))
    row, head = divide(state, v_heads)
    group, lane = divide(thread_index(), config.lanes)
    column = (part * config.lanes + lane) * config.columns
    return _DeltaStepThread(
        row, head, group, lane, smaller(column, dv - config.columns), column < dv
    )


def _advance(
    config: DeltaStepConfig, arguments: DeltaStepArguments, thread: _DeltaStepThread, slot: Int32
) -> None:
    rows = _state_rows(config, arguments.state, thread, slot)
    state = [load_floats(address, Float32, config.columns) for address, _ in rows]
    v = [_element(arguments.v, thread, thread.column + i) for i in range(config.columns)]
    decay, beta = exp2(_element(arguments.g, thread) * LOG2_E), _element(arguments.beta, thread)
    k, q = _share_k_and_q(config, arguments, thread)

    columns = [list(column) for column in zip(*state, strict=True)]
    own = _DeltaStepProducts(
        [dot(column, k) for column in columns],
        [dot(column, q) for column in columns],
        [dot(k, k), dot(q, q), dot(k, q), Float32(0)],
    )
    state_k, state_q, (k_k, q_q, k_q, _) = _add_across_groups(config, thread, own)
    k_scale, q_scale = (_inverse_norm(arguments, squares) for squares in (k_k, q_q))
    # This is u times k's scale, because k is held as it was given.
    update = [k_scale * beta * (x - decay * k_scale * s) for x, s in zip(v, state_k, strict=True)]

    for (address, exists), old, key in zip(rows, state, k, strict=True):
        new = [decay * value + key * u for value, u in zip(old, update, strict=True)]
        store_floats_if(thread.stores & exists, address, Float32, new)
    scale = arguments.scale * q_scale
    out = [scale * (decay * s + k_q * u) for s, u in zip(state_q, update, strict=True)]
    _store_output(arguments.out, thread, out)


def _state_rows(
    config: DeltaStepConfig, state: cute.Tensor, thread: _DeltaStepThread, slot: Int32
) -> list[tuple[Int64, Boolean]]:
    """Each row's address, and whether it exists. One that does not repeats an earlier row."""
    first = thread.group * config.rows
    address = address_of(state, slot, thread.head, first, thread.column)
    in_every_group = config.dk - (config.groups - 1) * config.rows
    rows = []
    for i in range(config.rows):
        exists = Boolean(True) if i < in_every_group else first + i < config.dk
        if i:
            address += select(exists, 4 * Int64(state.stride[2]), 0)
        rows.append((address, exists))
    return rows


def _element(tensor: cute.Tensor, thread: _DeltaStepThread, *index: Int32) -> Float32:
    return load_float(address_of(tensor, thread.row, thread.head, *index), tensor.element_type)


def _share_k_and_q(
    config: DeltaStepConfig, arguments: DeltaStepArguments, thread: _DeltaStepThread
) -> list[Floats]:
    """Read both once for the block, and return the entries that belong to the thread's rows."""
    v_heads_to_a_head = divide(arguments.v.shape[1], arguments.q.shape[1])[0]
    source = thread._replace(head=divide(thread.head, v_heads_to_a_head)[0])
    entries = config.groups * config.rows
    buffers = (shared_base(), shared_base() + config.vector_bytes)
    for first in range(0, entries, config.threads):
        entry = first + thread_index()
        read = smaller(entry, config.dk - 1)
        values = [_element(tensor, source, read) for tensor in (arguments.k, arguments.q)]
        for buffer, value in zip(buffers, values, strict=True):
            kept = [select(entry < config.dk, value, 0.0)]
            store_floats_if(entry < entries, buffer + 4 * entry, Float32, kept)
    cute.arch.sync_threads()
    own = 4 * config.rows * thread.group
    return [load_floats(buffer + own, Float32, config.rows) for buffer in buffers]


def _add_across_groups(
    config: DeltaStepConfig, thread: _DeltaStepThread, own: _DeltaStepProducts
) -> _DeltaStepProducts:
    """Each group writes its partial products, and they are added into the first group's."""
    partials = shared_base() + 2 * config.vector_bytes
    part_bytes = 4 * config.columns
    state_k = partials + thread.lane * part_bytes
    starts = (state_k, state_k + config.lanes * part_bytes, partials + config.partial_bytes - 16)
    writers = (Boolean(True), Boolean(True), thread.lane == 0)
    for start, values, writes in zip(starts, own, writers, strict=True):
        store_floats_if(writes, start + thread.group * config.partial_bytes, Float32, values)
    cute.arch.sync_threads()
    _add_partials(config, partials)
    cute.arch.sync_threads()
    return _DeltaStepProducts(
        *(load_floats(s, Float32, len(x)) for s, x in zip(starts, own, strict=True))
    )


@cute.jit
def _add_partials(config: Constexpr[DeltaStepConfig], partials: Int32) -> None:
    for entry in cutlass.range(thread_index(), config.partial_bytes // 4, config.threads, unroll=1):
        total = Float32(0)
        for group in cutlass.range(config.groups, unroll=8):
            total += load_float(partials + 4 * entry + group * config.partial_bytes, Float32)
        store(partials + 4 * entry, [total])


def _inverse_norm(arguments: DeltaStepArguments, squares: Float32) -> Float32:
    inverse = Float32(cute.math.rsqrt(squares + NORM_EPSILON, approx=True, ftz=True))
    return select(arguments.normalize_qk != 0, inverse, 1.0)


@cute.jit
def _store_output(out: cute.Tensor, thread: _DeltaStepThread, values: Floats) -> None:
    if thread.stores & (thread.group == 0):
        for i in cutlass.range_constexpr(len(values)):
            address = address_of(out, thread.row, thread.head, thread.column + i)
            store(address, [values[i].to(out.element_type)])
