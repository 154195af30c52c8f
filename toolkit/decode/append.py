"""Four warps copy one new token's keys and values to its slot of the cache.

On the way they may be rotated, and rounded to FP8. Further warps rotate the queries.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from ..attention.kv_cache import CacheSlot, KvCache
from ..attention.scales import value_of
from ..primitives import fp8, fragment, scan
from ..primitives.dependent_launch import follow_previous_kernel
from ..primitives.memory import address_of, load, registers, store
from ..primitives.scalar import ceil_div, divide, ptx, select, thread_index
from . import split_planner
from .arguments import NewRows, RotaryTables, RowStrides
from .call import RequestRow, Requests
from .rotary import Rotation, load_floats
from .split_planner import SplitPlanner

_THREADS = 128  # for one job
# Blocks of the planner's size hold few jobs a multiprocessor, so only small appends join it.
_JOBS_IN_BLOCK, _MOST_JOINT_JOBS = scan.THREADS // _THREADS, 512


class SourceRows(NamedTuple):
    address: Int64
    strides: RowStrides

    def row(self, batch: Int32, token: Int32, head: Int32) -> Int64:
        offsets = zip((batch, token, head), self.strides, strict=True)
        return sum((Int64(index) * stride for index, stride in offsets), self.address)


class Token(NamedTuple):
    batch: Int32  # and `row`: its place in the tensor that it comes from
    row: Int32
    request: Int32
    index: Int32  # within the request, or outside it for a packed token of no request


@dataclass(frozen=True)
class Append:
    planner: SplitPlanner
    cache: KvCache
    new: NewRows
    k: SourceRows
    v: SourceRows
    scales: Any
    rotary: RotaryTables
    given_q: SourceRows
    q: cute.Tensor

    @property
    def requests(self) -> Requests:
        return self.planner.requests

    @property
    def jobs(self) -> Int32:
        """The tokens to store, and then those whose queries to rotate."""
        return self.new.tokens + select(
            self.rotary.pairs != 0, self.q.shape[0] * self.q.shape[1], 0
        )

    @cute.jit
    def run(self, job: Int32) -> None:
        if job < self.new.tokens:
            self.store_keys_and_values(self.token(job, self.new.seq))
        elif job < self.jobs:
            self.rotate_queries(self.token(job - self.new.tokens, self.requests.seq))

    def request(self, number: Int32) -> RequestRow:
        """Only packed ones need the table."""
        if self.requests.packed:
            return self.requests.read(number)
        return self.planner.measure(number, (Int32(0), Int32(0)))[0]

    def token(self, number: Int32, seq: Int32) -> Token:
        batch, row = divide(number, seq)
        if not self.requests.packed:
            return Token(batch, row, batch, row)
        request = self.requests.holding_token(row)
        return Token(batch, row, request, row - self.requests.read(request).first_token)

    @cute.jit
    def store_keys_and_values(self, token: Token) -> None:
        request = self.request(token.request)
        if (token.index >= 0) & (token.index < request.keys - request.old_keys):
            keys = self.requests.keys(token.request, request)
            slot = self.cache.slot(keys, request.old_keys + token.index)
            if self.cache.has(slot):
                self._store(token, slot, request.old_keys)

    @cute.jit
    def rotate_queries(self, token: Token) -> None:
        request = self.request(token.request)
        if (token.index >= 0) & (token.index < request.tokens):
            ahead = select(self.rotary.counts_queries != 0, token.index, 0)
            rotation = Rotation.of(self.rotary, token.request, request.old_keys, ahead)
            _convert(self.given_q, token, self.q, CacheSlot(token.batch, token.row), rotation, None)

    @cute.jit
    def _store(self, token: Token, slot: CacheSlot, length: Int32) -> None:
        is_copy = (self.new.are_fp8 != 0) | (self.rotary.pairs == 0)
        if cutlass.const_expr(self.scales is not None):
            is_copy = self.new.are_fp8 != 0
        if is_copy:
            _copy(self.k, token, self.cache.k, slot)
            _copy(self.v, token, self.cache.v, slot)
        else:
            self._convert(token, slot, Rotation.of(self.rotary, token.request, length, token.index))

    def _convert(self, token: Token, slot: CacheSlot, rotation: Rotation) -> None:
        if self.scales is None:
            _convert(self.k, token, self.cache.k, slot, rotation, None)
            _copy(self.v, token, self.cache.v, slot)
        else:
            _convert(self.k, token, self.cache.k, slot, rotation, self.scales.k)
            _convert(self.v, token, self.cache.v, slot, None, self.scales.v)


@cute.jit
def plan_and_launch(append: Append, overlaps_launches: Constexpr[bool], stream: Any) -> None:
    """The planner, and the append if there is any. A second launch would tell on a small call."""
    is_joint = Boolean(False)
    if cutlass.const_expr(not append.requests.packed):
        is_joint = (append.new.tokens > 0) & (append.jobs <= _MOST_JOINT_JOBS)
        if is_joint:
            _plan_and_append_kernel(append, overlaps_launches).launch(
                grid=1 + ceil_div(append.jobs, _JOBS_IN_BLOCK),
                block=scan.THREADS,
                smem=scan.SHARED_BYTES,
                min_blocks_per_mp=1,
                stream=stream,
            )
    if not is_joint:
        split_planner.launch(append.planner, overlaps_launches, stream)
        if append.new.tokens > 0:
            _append_kernel(append, overlaps_launches).launch(
                grid=append.jobs, block=_THREADS, use_pdl=overlaps_launches, stream=stream
            )


@cute.kernel
def _append_kernel(append: Append, overlaps_launches: Constexpr[bool]) -> None:
    follow_previous_kernel(overlaps_launches)
    append.run(cute.arch.block_idx()[0])


@cute.kernel
def _plan_and_append_kernel(append: Append, overlaps_launches: Constexpr[bool]) -> None:
    follow_previous_kernel(overlaps_launches)
    block = cute.arch.block_idx()[0]
    if block == 0:
        split_planner.plan(append.planner)
    else:
        append.run((block - 1) * _JOBS_IN_BLOCK + divide(thread_index(), _THREADS)[0])


@cute.jit
def _copy(source: SourceRows, token: Token, target: cute.Tensor, slot: CacheSlot) -> None:
    chunks = target.shape[3] // 8
    for piece in cutlass.range(
        thread_index() & (_THREADS - 1), target.shape[2] * chunks, _THREADS, unroll=1
    ):
        head, chunk = divide(piece, chunks)
        words = load(source.row(token.batch, token.row, head) + Int64(16 * chunk), Int32, 4)
        store(address_of(target, slot.page, slot.row, head) + Int64(16 * chunk), words)


@cute.jit
def _convert(
    source: SourceRows,
    token: Token,
    target: cute.Tensor,
    slot: CacheSlot,
    rotation: Any,
    scale: Any,
) -> None:
    """From 16 bits, eight columns at a time. With a scale, the target is FP8."""
    dtype, chunks = target.element_type, target.shape[3] // (8 if scale is None else 4)
    for piece in cutlass.range(
        thread_index() & (_THREADS - 1), target.shape[2] * chunks, _THREADS, unroll=1
    ):
        head, chunk = divide(piece, chunks)
        row, place = source.row(token.batch, token.row, head), address_of(target, *slot, head)
        values, rounded = registers(8, Float32), registers(8, dtype)
        load_floats(values, row + Int64(16 * chunk), dtype)
        if cutlass.const_expr(rotation is not None):
            rotation.apply(values, row, 8 * chunk, dtype)
        fragment.narrow(values, rounded)
        if cutlass.const_expr(scale is None):
            store(place + Int64(16 * chunk), _words(rounded))
        else:
            store(place + Int64(8 * chunk), _encoded(rounded, value_of(scale, token.request, head)))


def _words(values: cute.Tensor) -> list[Int32]:
    words = cute.recast_tensor(values, Int32)
    return [words[i] for i in range(cute.size(words))]


def _encoded(values: cute.Tensor, scale: Float32) -> list[Int32]:
    code = "div.rn.f32 {$w0}, {$r0}, {$r1};"
    stored = (ptx(code, Float32(values[i]), scale, results=(Float32,)) for i in range(8))
    shifted = [fp8.encode(value) << 8 * (i & 3) for i, value in enumerate(stored)]
    return [a | b | c | d for a, b, c, d in (shifted[:4], shifted[4:])]
