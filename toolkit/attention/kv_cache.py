"""Where the keys of a request are stored.

A request's `Span` of keys has its number as the batch entry. Only packed keys have a start.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..primitives.memory import address_of, load
from ..primitives.scalar import divide, larger, select, smaller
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

    @staticmethod
    def of(inputs: AttentionInputs) -> "KvCache":
        return KvCache(inputs.k, inputs.v, inputs.page_table)

    def slot(self, keys: Span, key: Int32) -> CacheSlot:
        """Past the request's last key it is some slot, and must not be used."""
        if self.page_table is None:
            return CacheSlot(keys.batch, keys.start + key)
        index, row = divide(smaller(key, larger(keys.length - 1, 0)), self.k.shape[1])
        return CacheSlot(load(address_of(self.page_table, keys.batch, index), Int32)[0], row)

    def address(self, tensor: cute.Tensor, slot: CacheSlot, head: Int32, exists: Boolean) -> Int64:
        """Of a row of k or v, or 0 if the key or its page does not exist."""
        return select(exists & self.has(slot), address_of(tensor, *slot, head), 0)

    def has(self, slot: CacheSlot) -> Boolean:
        if self.page_table is None:
            return Boolean(True)
        return (slot.page >= 0) & (slot.page < self.k.shape[0])
