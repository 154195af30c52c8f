"""The keys that a tile meets: a run of a sequence's, or a run of one token's list of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..attention.kv_cache import KvCache
from ..attention.mask import Interval
from ..decode.arguments import KeyLists
from ..primitives import fragment
from ..primitives.memory import load, store_if
from ..primitives.scalar import lane_index, larger, ptx, select, smaller
from ..primitives.sequences import Span

NO_KEY = -1


@dataclass(frozen=True)
class KeyRows:
    """An offset counts from the start of the run. A row is known by its key in the sequence."""

    cache: KvCache
    span: Span
    head: Int32
    run: Interval
    listed: Any = None  # the address of the list
    seen: Any = None  # by its token

    def chosen(self, lists: KeyLists, token: Int64, seen: Interval) -> "KeyRows":
        """Of the list of a token, which is counted over the whole call."""
        number = token * lists.heads + Int64(smaller(self.head, Int32(lists.heads) - 1))
        return replace(self, listed=lists.address + 4 * number * lists.length, seen=seen)

    def row(self, offset: Int32) -> Int32:
        """`NO_KEY` past the run, and for a listed key that its token does not see."""
        position = self.run.lo + offset
        key, exists = position, position < self.run.hi
        if self.listed is not None:
            (key,) = load(self.listed + 4 * Int64(smaller(position, self.run.hi - 1)), Int32)
            exists &= (self.seen.lo <= key) & (key < self.seen.hi)
        return select(exists, key, NO_KEY)

    def prefetch(self, offset: Int32) -> None:
        """For a later `row`: a list comes from memory, and the copies would wait for it."""
        if self.listed is not None:
            position = smaller(self.run.lo + offset, self.run.hi - 1)
            ptx("prefetch.global.L1 [{$r0}];", self.listed + 4 * Int64(position))

    def addresses(self, key: Int32, tensors: Sequence[cute.Tensor]) -> list[Int64]:
        """In tensors like k. Each is 0 if there is no such key or page."""
        slot = self.cache.slot(self.span, larger(key, 0))
        return [self.cache.address(tensor, slot, self.head, key != NO_KEY) for tensor in tensors]

    def existing(self, offset: Int32, count: int) -> "ExistingKeys":
        """A whole warp calls this."""
        keys = (self.row(offset + first + lane_index()) for first in range(0, count, 32))
        return ExistingKeys([Int32(cute.arch.vote_ballot_sync(key != NO_KEY)) for key in keys])

    def note(self, key: Int32) -> Int32:
        """What the backward needs to know of the row."""
        return key

    def stage_note(self, key: Int32, target: Int32, wanted: Boolean) -> None:
        store_if(wanted, target, [key])

    def staged_note(self, address: Int32) -> Int32:
        return load(address, Int32)[0]


class ExistingKeys(NamedTuple):
    """A bit for each key of a step, the same for all rows."""

    words: list[Int32]

    def has(self, element: int) -> Boolean:
        """The key of one of this thread's scores."""
        word, bit = divmod(fragment.column(element), 32)
        return ((self.words[word] >> fragment.own_column() >> bit) & 1) != 0

    def hide_keys(self, scores: cute.Tensor) -> None:
        for i in range(cute.size(scores)):
            scores[i] = select(self.has(i), scores[i], -Float32.inf)
