"""The forward kernel.

A block takes one tile of queries after another. A tile is a run of strips, each 16 tokens of one
query head, numbered with the heads of a KV group innermost. So one kernel packs any group.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_core.device import inputs as symbolic
from fa_core.device import strip
from fa_core.device.channel import Channel, open_channels
from fa_core.device.inputs import Inputs, batched
from fa_core.device.mask import Interval, Mask, mask_by_row, warp_hull, warp_intersection
from fa_core.device.memory import address_of, registers, store_if
from fa_core.device.scalar import ceil_div, divide, lane_index, larger, select, smaller, warp_index
from fa_core.device.schedule import Schedule
from fa_core.device.sequence_index import index_sequences
from fa_core.device.sequences import QUERIES, Sequences, Span
from fa_core.device.softmax import OnlineSoftmax, Score
from fa_core.device.strip import STRIP_ROWS
from fa_core.device.tile import Tile
from fa_core.device.tma import RowSource
from fa_core.kernels.features import round_up
from fa_sm90 import roles, wgmma
from fa_sm90.roles import WorkQueue
from fa_sm90.variants import ForwardVariant
from fa_sm90.wgmma import Transposed


class Work(NamedTuple):
    steps: Int32  # key tiles, at least one
    first_key: Int32
    first_strip: Int32
    kv_head: Int32
    queries: Span
    keys: Span
    is_padding: Int32


@dataclass(frozen=True)
class Arguments:
    q: RowSource
    k: RowSource
    v: RowSource
    out: cute.Tensor
    lse: cute.Tensor
    sinks: Any
    schedule: Schedule
    mask: Mask
    score: Score


def program(variant: ForwardVariant) -> tuple[Any, tuple[Any, ...]]:
    features = variant.features

    @cute.jit
    def forward(q, k, v, cu_q, cu_k, key_range, sinks, scale, softcap, left, right, out, lse, table, blocks, tail_tiles, stream):
        inputs = Inputs.of(q, k, v, cu_q, cu_k, key_range, sinks, scale, softcap, left, right)
        sequences = Sequences.of(inputs, table, (variant.rows, variant.keys), inputs.group)
        index_sequences(inputs, sequences, stream)
        arguments = Arguments(
            RowSource.of(inputs.q, STRIP_ROWS, features.packed),
            RowSource.of(inputs.k, variant.keys, features.packed),
            RowSource.of(inputs.v, variant.keys, features.packed),
            batched(out, 4),
            batched(lse, 3),
            sinks,
            Schedule(sequences, inputs.k.shape[2], tail_tiles, QUERIES),
            Mask.of(inputs),
            Score.of(inputs, features.softcap),
        )
        attention_forward(variant, arguments).launch(
            grid=blocks,
            block=roles.THREADS * (1 + variant.warpgroups),
            smem=variant.memory.size,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    return forward, (
        *symbolic.symbolic_call(features),
        symbolic.symbolic_rows(features, features.head_dim_v),
        symbolic.symbolic_lse(features),
        symbolic.symbolic_workspace(),
        Int32(0),
        Int32(0),
        symbolic.symbolic_stream(),
    )


@cute.kernel
def attention_forward(variant: Constexpr[ForwardVariant], arguments: Arguments) -> None:
    block = Block.of(variant, arguments)
    open_channels((block.q, block.k, block.v, block.queue.mail, block.queue.demand))
    copying, computing = roles.register_budgets(variant.warpgroups, variant.knobs)
    warp = warp_index()
    if warp < roles.WARPS:
        cute.arch.setmaxregister_decrease(copying)
        if warp == roles.CLAIMING_WARP:
            block.claim_tiles()
        if warp == roles.STREAMING_WARP:
            block.stream_keys()
    else:
        cute.arch.setmaxregister_increase(computing)
        block.compute(warp - roles.WARPS)


@dataclass(frozen=True)
class Block:
    variant: ForwardVariant
    args: Arguments
    queue: WorkQueue[Work]
    q: Channel
    k: Channel
    v: Channel

    @staticmethod
    def of(variant: ForwardVariant, arguments: Arguments) -> "Block":
        memory, warps = variant.memory, roles.WARPS * variant.warpgroups
        zero = Int32(0)
        nothing = Span(zero, zero, zero)
        stop = Work(Int32(-1), zero, zero, zero, nothing, nothing, zero)
        channels = (Channel.of(memory, name, readers=warps) for name in ("q", "k", "v"))
        return Block(variant, arguments, WorkQueue.of(memory, warps + 1, stop), *channels)

    @cute.jit
    def claim_tiles(self) -> None:
        """Claim tiles, tell the other warps of them, and load their queries."""
        schedule = self.args.schedule
        cute.arch.griddepcontrol_wait()
        turn = Int32(0)
        self.queue.wait_for_demand(turn)
        number = schedule.claim()
        while number < schedule.size():
            work = self._describe(number)
            self.queue.put(turn, work)
            tile = self._tile(self.q.buffer(turn), self.variant.rows)
            if cutlass.const_expr("prefetch" in self.variant.knobs):
                for i in cutlass.range(self.variant.rows // STRIP_ROWS, unroll=1):
                    row, head = self._place_of_strip(work, i)
                    self.args.q.prefetch(tile, work.queries, head, row)
            self.q.acquire(turn)
            self.q.expect(turn)
            for i in cutlass.range(self.variant.rows // STRIP_ROWS, unroll=1):
                row, head = self._place_of_strip(work, i)
                target = tile.view(row=i * STRIP_ROWS)
                self.args.q.load(target, work.queries, head, row, self.q.full(turn))
            turn += 1
            self.queue.wait_for_demand(turn)
            number = schedule.claim()
        self.queue.put(turn, self.queue.stop)

    @cute.jit
    def stream_keys(self) -> None:
        turn = Int32(0)
        item = Int32(0)
        work = self.queue.get(turn)
        while work.steps >= 0:
            for step in cutlass.range(work.steps, unroll=1):
                self.queue.report_progress(turn, step, work.steps)
                self._load_keys(self.k, self.args.k, work, step, item + step)
                self._load_keys(self.v, self.args.v, work, step, item + step)
            item += work.steps
            turn += 1
            work = self.queue.get(turn)

    @cute.jit
    def compute(self, warp: Int32) -> None:
        turns = Turns(warp >> 2, self.variant.warpgroups, "free" not in self.variant.knobs)
        turns.open()
        turn = Int32(0)
        item = Int32(0)
        work = self.queue.get(turn)
        while work.steps >= 0:
            self._attend(work, warp, turns, turn, item)
            item += work.steps
            turn += 1
            work = self.queue.get(turn)

    @cute.jit
    def _attend(self, work: Work, warp: Int32, turns: "Turns", turn: Int32, first: Int32) -> None:
        """One tile. The softmax of a step runs while the step before multiplies its values."""
        features, keys = self.variant.features, self.variant.keys
        rows = Rows.of(self, work, warp)
        scores = strip.accumulator(keys)
        weights = registers(keys // 2, self.args.out.element_type)
        output = strip.accumulator(features.head_dim_v)

        q = self._queries(turn, warp)
        wgmma.multiply(scores, q, self._tile(self.k.wait(first), keys), features.head_dim)
        output.fill(0.0)
        wgmma.wait()
        self.k.release(first)
        rows.weigh(scores, work.first_key)
        strip.narrow(scores, weights)
        self.v.wait(first)

        for step in cutlass.range(1, work.steps, unroll=1):
            item = first + step
            k = self._tile(self.k.wait(item), keys)
            turns.take()
            wgmma.multiply(scores, q, k, features.head_dim)
            v = Transposed(self._tile(self.v.buffer(item - 1), keys))
            wgmma.multiply(output, weights, v, keys, accumulate=True)
            turns.give()
            wgmma.wait(pending=1)
            self.k.release(item)
            rows.weigh(scores, work.first_key + step * keys)
            # Waiting here also ends a basic block. Without that, ptxas hoists the next wait above
            # the softmax.
            self.v.wait(item)
            wgmma.wait()
            self.v.release(item - 1)
            strip.narrow(scores, weights)
            rows.softmax.rescale(output)

        if cutlass.const_expr(not self.variant.q_in_registers):
            self.q.release(turn)
        last = first + work.steps - 1
        values = Transposed(self._tile(self.v.buffer(last), keys))
        wgmma.multiply(output, weights, values, keys, accumulate=True)
        factors, lses = rows.softmax.finish()
        wgmma.wait()
        self.v.release(last)
        strip.scale_rows(output, factors)
        self._store(work.queries, rows, output, lses)

    def _describe(self, number: Int32) -> Work:
        variant, ticket = self.variant, self.args.schedule.ticket(number)
        sequence, strips = ticket.sequence, variant.rows // STRIP_ROWS
        first_strip = (ticket.tiles - 1 - ticket.rank) * strips  # the last rows see most keys
        rows = Interval(
            divide(first_strip, self._group)[0] * STRIP_ROWS,
            ceil_div(first_strip + strips, self._group) * STRIP_ROWS,
        )
        keys = sequence.keys._replace(length=sequence.visible_keys)
        seen = self.args.mask.keys_of_run(rows, variant.rows, sequence.queries, keys.length)
        reached = warp_hull(seen)
        # A tile that sees nothing takes one step past the last key, where all reads as 0.
        first_key = smaller(reached.lo, keys.length)
        steps = ceil_div(larger(reached.hi - first_key, 1), variant.keys)
        return Work(
            steps, first_key, first_strip, ticket.head, sequence.queries, keys, sequence.is_padding
        )

    @property
    def _group(self) -> Int32:
        return self.args.schedule.sequences.heads_in_tile

    def _place_of_strip(self, work: Work, index: Int32) -> tuple[Int32, Int32]:
        """The first row and the query head of a strip of the tile."""
        tokens, member = divide(work.first_strip + index, self._group)
        return tokens * STRIP_ROWS, work.kv_head * self._group + member

    def _tile(self, address: Int32, rows: int) -> Tile:
        return Tile(address, rows, self.args.out.element_type)

    def _load_keys(
        self, channel: Channel, source: RowSource, work: Work, step: Int32, item: Int32
    ) -> None:
        tile = self._tile(channel.acquire(item), self.variant.keys)
        channel.expect(item)
        row = work.first_key + step * self.variant.keys
        source.load(tile, work.keys, work.kv_head, row, channel.full(item))

    def _queries(self, turn: Int32, warp: Int32) -> Tile | cute.Tensor:
        tile = self._tile(self.q.wait(turn), self.variant.rows)
        if not self.variant.q_in_registers:
            return tile.view(row=(warp >> 2) * wgmma.ROWS)
        columns = round_up(self.variant.features.head_dim, 16)
        operand = tile.view(row=warp * STRIP_ROWS).load_strip(columns)
        self.q.release(turn)
        return operand

    def _store(self, span: Span, rows: "Rows", output: cute.Tensor, lses: list[Float32]) -> None:
        first = span.start + rows.first
        strip.store_rows(output, self.args.out, span.batch, first, rows.head, span.end)
        for half, lse in enumerate(lses):
            token = first + strip.own_row(half)
            wanted = (token < span.end) & ((lane_index() & 3) == 0)
            store_if(wanted, address_of(self.args.lse, span.batch, rows.head, token), [lse])


@dataclass(frozen=True)
class Rows:
    """The strip of queries that one warp attends for."""

    first: Int32
    head: Int32
    seen: list[Interval]  # by each of this thread's two rows
    common: Interval  # seen by the whole strip, so needing no mask
    softmax: OnlineSoftmax

    @staticmethod
    def of(block: Block, work: Work, warp: Int32) -> "Rows":
        args = block.args
        first, head = block._place_of_strip(work, warp)
        # Rows past the end are never stored. They borrow the last row's keys to avoid the mask.
        own = [smaller(first + strip.own_row(half), work.queries.length - 1) for half in range(2)]
        seen = [args.mask.keys_of(row, work.queries, work.keys.length) for row in own]
        sink = None
        if args.sinks is not None:
            sink = select(work.is_padding == 0, args.sinks[head], -Float32.inf)
        return Rows(first, head, seen, warp_intersection(seen), OnlineSoftmax.start(args.score, sink))

    @cute.jit
    def weigh(self, scores: cute.Tensor, first_key: Int32) -> None:
        self.softmax.score.cap(scores)
        if not self.common.covers(first_key, 2 * cute.size(scores)):
            mask_by_row(scores, self.seen, first_key)
        self.softmax.update(scores)


@dataclass(frozen=True)
class Turns:
    """Warpgroups start their products in rotation, so one's softmax meets another's products."""

    own: Int32
    count: int
    enabled: bool

    @cute.jit
    def open(self) -> None:
        if self.own == self.count - 1:
            self.give()

    def take(self) -> None:
        if self.enabled:
            cute.arch.barrier(barrier_id=1 + self.own, number_of_threads=2 * roles.THREADS)

    def give(self) -> None:
        following = select(self.own == self.count - 1, Int32(0), self.own + 1)
        if self.enabled:
            cute.arch.barrier_arrive(barrier_id=1 + following, number_of_threads=2 * roles.THREADS)
