"""Where the keys of a request are stored.

A request's `Span` of keys has its number as the batch entry. Only packed keys have a start.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..primitives.memory import address_of, load
from ..primitives.scalar import Divisor, larger, select, smaller
from ..primitives.sequences import Span
from .inputs import AttentionInputs


class CacheSlot(NamedTuple):
    page: Int32
    row: Int32


@dataclass(frozen=True)
class KvCache:
    """Without a table, each request has one page. Packed keys repeat theirs with a stride of 0."""

    k: cute.Tensor
    v: cute.Tensor
    page_table: Any
    page_size: Any

    @staticmethod
    def of(inputs: AttentionInputs) -> "KvCache":
        page_size = None if inputs.page_table is None else Divisor.of(inputs.k.shape[1])
        return KvCache(inputs.k, inputs.v, inputs.page_table, page_size)

    def slot(self, keys: Span, key: Int32) -> CacheSlot:
        """Past the request's last key it is some slot, and must not be used."""
        if self.page_table is None:
            return CacheSlot(keys.batch, keys.start + key)
        entry, row = self.entry(keys, key)
        return CacheSlot(load(entry, Int32)[0], row)

    def entry(self, keys: Span, key: Int32) -> tuple[Int64, Int32]:
        """The address of a key's entry in the page table, and its row in that page."""
        index, row = self.page_size.divide(smaller(key, larger(keys.length - 1, 0)))
        return address_of(self.page_table, keys.batch, index), row

    def address(self, tensor: cute.Tensor, slot: CacheSlot, head: Int32, exists: Boolean) -> Int64:
        """Of a row of k or v, or 0 if the key or its page does not exist."""
        return select(exists & self.has(slot), address_of(tensor, *slot, head), 0)

    def has(self, slot: CacheSlot) -> Boolean:
        if self.page_table is None:
            return Boolean(True)
        return (slot.page >= 0) & (slot.page < self.k.shape[0])
