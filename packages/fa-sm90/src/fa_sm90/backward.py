"""The backward kernel.

A block takes one tile of keys after another, and keeps its dK and dV in registers while the query
tiles of the whole GQA group stream past. This module holds the launch and the copying warps.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_core.device import backward_passes, tma
from fa_core.device import inputs as symbolic
from fa_core.device.channel import Channel, open_channels
from fa_core.device.gradient_workspace import GradientWorkspace, octets_within
from fa_core.device.inputs import Inputs, batched
from fa_core.device.mask import Interval, Mask, no_keys, warp_hull
from fa_core.device.memory import pointer
from fa_core.device.scalar import ceil_div, divide, lane_index, larger, ptx, select, smaller, warp_index
from fa_core.device.schedule import Schedule
from fa_core.device.sequence_index import index_sequences
from fa_core.device.sequences import KEYS, QUERIES, Sequence, Sequences, Span
from fa_core.device.softmax import Score
from fa_core.device.tma import RowSource
from fa_core.kernels.workspace import OCTET_BYTES
from fa_sm90 import roles
from fa_sm90.backward_block import Arguments, Block, Work
from fa_sm90.backward_compute import Warp
from fa_sm90.variants import BackwardVariant

_FIRST_ADDING_WARP = 2


def program(variant: BackwardVariant) -> tuple[Any, tuple[Any, ...]]:
    features = variant.features

    @cute.jit
    def backward(q, k, v, cu_q, cu_k, key_range, sinks, scale, softcap, left, right, out, dout, lse, dlse, has_dlse, dq, dk, dv, dsinks, records, sums, most_tiles, table, blocks, tail_tiles, stream):
        inputs = Inputs.of(q, k, v, cu_q, cu_k, key_range, sinks, scale, softcap, left, right)
        sequences = Sequences.of(inputs, table, (variant.rows, variant.keys))
        workspace = GradientWorkspace.of(inputs, sequences, records, sums)
        results = backward_passes.Results(
            batched(out, 4), batched(dout, 4), batched(lse, 3), batched(dlse, 3), has_dlse, sinks, batched(dsinks, 3)
        )
        index_sequences(inputs, sequences, stream)
        backward_passes.prepare(workspace, results, Mask.of(inputs), most_tiles, stream)
        shares = batched(dk, 4).shape[2]
        arguments = Arguments(
            RowSource.of(inputs.q, variant.rows, features.packed),
            RowSource.of(inputs.k, variant.keys, features.packed),
            RowSource.of(inputs.v, variant.keys, features.packed),
            RowSource.of(results.dout, variant.rows, features.packed),
            batched(dk, 4),
            batched(dv, 4),
            workspace,
            Schedule(sequences, shares, tail_tiles, KEYS),
            Mask.of(inputs),
            Score.of(inputs, features.softcap),
            scale,
            inputs.group,
            inputs.q.shape[2] // shares,
        )
        attention_backward(variant, arguments).launch(
            grid=blocks,
            block=3 * roles.THREADS,
            smem=variant.memory.size,
            min_blocks_per_mp=1,
            stream=stream,
        )
        backward_passes.finish(workspace, batched(dq, 4), scale, most_tiles, stream)

    dim, dim_v = features.head_dim, features.head_dim_v
    return backward, (
        *symbolic.symbolic_call(features),
        *(symbolic.symbolic_rows(features, dim_v) for _ in range(2)),
        *(symbolic.symbolic_lse(features) for _ in range(2)),
        Int32(0),
        *(symbolic.symbolic_rows(features, d) for d in (dim, dim, dim_v)),
        symbolic.symbolic_lse(features) if features.sinks else None,
        symbolic.symbolic_workspace(),
        symbolic.symbolic_workspace(),
        Int32(0),
        symbolic.symbolic_workspace(),
        Int32(0),
        Int32(0),
        symbolic.symbolic_stream(),
    )


@cute.kernel
def attention_backward(variant: Constexpr[BackwardVariant], arguments: Arguments) -> None:
    block = Block.of(variant, arguments)
    open_channels(block.channels)
    copying, computing = roles.register_budgets(2, variant.knobs)
    warp = warp_index()
    if warp < roles.WARPS:
        cute.arch.setmaxregister_decrease(copying)
        if warp == roles.CLAIMING_WARP:
            claim_tiles(block)
        if warp == roles.STREAMING_WARP:
            stream_queries(block)
        for warpgroup in cutlass.range_constexpr(2):
            if warp == _FIRST_ADDING_WARP + warpgroup:
                add_query_gradients(block, warpgroup)
    else:
        cute.arch.setmaxregister_increase(computing)
        Warp(block, warp - roles.WARPS).compute()


@cute.jit
def claim_tiles(block: Block) -> None:
    """Claim key tiles, tell the other warps of them, and load their keys and values."""
    schedule, queue = block.args.schedule, block.queue
    turn = Int32(0)
    queue.wait_for_demand(turn)
    number = schedule.claim()
    while number < schedule.size():
        work = _describe(block, number)
        queue.put(turn, work)
        _load_keys(block, work, turn)
        turn += 1
        queue.wait_for_demand(turn)
        number = schedule.claim()
    queue.put(turn, queue.stop)


@cute.jit
def stream_queries(block: Block) -> None:
    turn = Int32(0)
    item = Int32(0)
    work = block.queue.get(turn)
    while work.steps >= 0:
        if work.steps == 0:
            block.queue.report_progress(turn, Int32(0), work.steps)
        for step in cutlass.range(work.steps, unroll=1):
            block.queue.report_progress(turn, step, work.steps)
            _load_queries(block, work, step, item + step)
        item += work.steps
        turn += 1
        work = block.queue.get(turn)


@cute.jit
def add_query_gradients(block: Block, warpgroup: Constexpr[int]) -> None:
    """Add the blocks of dQ that one warpgroup computes to their sums in global memory."""
    turn = Int32(0)
    item = Int32(0)
    work = block.queue.get(turn)
    while work.steps >= 0:
        for step in cutlass.range(work.steps, unroll=1):
            _add_step(block, warpgroup, work, step, item + step)
        item += work.steps
        turn += 1
        work = block.queue.get(turn)
    cute.arch.cp_async_bulk_wait_group(0)


def _describe(block: Block, number: Int32) -> Work:
    args, ticket = block.args, block.args.schedule.ticket(number)
    sequence, first_key = ticket.sequence, ticket.rank * block.variant.keys
    tiles = _tiles_that_see(block, sequence, first_key)
    return Work(
        steps=larger(tiles.hi - tiles.lo, 0) * args.heads_in_share,
        first_key=first_key,
        share=ticket.head,
        last_tile=tiles.hi - 1,
        first_tile=sequence.first_tiles[QUERIES],
        first_octet=args.workspace.first_octet(sequence),
        queries=sequence.queries,
        keys=sequence.keys,
    )


@cute.jit
def _tiles_that_see(block: Block, sequence: Sequence, first_key: Int32) -> Interval:
    """The hull of the sequence's query tiles that reach this key tile."""
    args, rows, keys = block.args, block.variant.rows, block.variant.keys
    near = args.mask.rows_near(
        Interval(first_key, first_key + keys), sequence.queries.length, sequence.keys.length
    )
    end = ceil_div(near.hi, rows)
    lo, hi = no_keys()
    for first in cutlass.range(divide(near.lo, rows)[0], end, 32, unroll=1):
        tile = smaller(first + lane_index(), end - 1)
        reached = args.workspace.keys_reached(Int32(0), sequence.first_tiles[QUERIES] + tile)
        meets = reached.meets(first_key, keys)
        lo, hi = select(meets, smaller(lo, tile), lo), select(meets, tile + 1, hi)
    return warp_hull([Interval(lo, hi)])


def _load_keys(block: Block, work: Work, turn: Int32) -> None:
    args = block.args
    head = divide(work.share * args.heads_in_share, args.group)[0]
    pairs = ((block.v, args.v), (block.k, args.k))
    if "prefetch" in block.variant.knobs:
        for channel, source in pairs:
            source.prefetch(block.key_tile(channel.buffer(turn)), work.keys, head, work.first_key)
    for channel, source in reversed(pairs):
        tile = block.key_tile(channel.acquire(turn))
        channel.expect(turn)
        source.load(tile, work.keys, head, work.first_key, channel.full(turn))


def _load_queries(block: Block, work: Work, step: Int32, item: Int32) -> None:
    args, workspace = block.args, block.args.workspace
    tile, head = block.place_of_step(work, step)
    row = tile * block.variant.rows
    target = block.query_tile(block.q.acquire(item))
    block.q.expect(item, block.q.stage_bytes + workspace.record.size)
    args.q.load(target, work.queries, head, row, block.q.full(item))
    record = workspace.record_of(head, work.first_tile + tile)
    tma.load_bytes(block.record.buffer(item), record, workspace.record.size, block.q.full(item))
    target = block.query_tile(block.dout.acquire(item))
    block.dout.expect(item)
    args.dout.load(target, work.queries, head, row, block.dout.full(item))


def _add_step(block: Block, warpgroup: int, work: Work, step: Int32, item: Int32) -> None:
    variant, workspace, channel = block.variant, block.args.workspace, block.dq(warpgroup)
    tile, head = block.place_of_step(work, step)
    takes_part = True
    if variant.deterministic:
        # Key tiles add in order. One that the rows do not reach has only zeros, and no turn.
        reached = workspace.keys_reached(head, work.first_tile + tile)
        takes_part = reached.meets(work.first_key, variant.keys)
        record = workspace.record_of(head, work.first_tile + tile)
        counter = record + (workspace.record.turns + 4 * warpgroup)
        own_turn = divide(work.first_key, variant.keys)[0]
        _wait_for_turn(takes_part, counter, own_turn)
    blocks = variant.dq_blocks(warpgroup)
    for index, (panel, first_row) in enumerate(blocks):
        row = tile * variant.rows + first_row
        size = OCTET_BYTES * octets_within(work.queries.length, row, variant.dq_rows)
        target = workspace.sums_of(head, panel, work.first_octet + (row >> 3))
        source = channel.wait(item * len(blocks) + index)
        _add((size > 0) & takes_part, target, source, size)
        channel.release(item * len(blocks) + index)
    if variant.deterministic:
        _pass_turn(takes_part, counter, own_turn + 1)


@cute.jit
def _add(wanted: Any, target: Any, source: Int32, size: Int32) -> None:
    if wanted & (lane_index() == 0):
        tma.add_floats(target, source, size)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def _wait_for_turn(wanted: Any, counter: Any, turn: Int32) -> None:
    if wanted & (lane_index() == 0):
        current = Int32(-1)
        while current != turn:
            current = ptx("ld.acquire.gpu.global.b32 {$w0}, [{$r0}];", counter, results=(Int32,))
        cute.arch.fence_proxy("async.global")
    cute.arch.sync_warp()


@cute.jit
def _pass_turn(wanted: Any, counter: Any, turn: Int32) -> None:
    if wanted & (lane_index() == 0):
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.fence_proxy("async.global")
        ptx("st.release.gpu.global.b32 [{$r0}], {$r1};", counter, turn)
    cute.arch.sync_warp()
