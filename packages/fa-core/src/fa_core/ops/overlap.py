"""Whether `out` may share memory with an input. Interleaved views count as if they did."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from fa_core.backend import Call
from fa_core.backend.call import FIELDS

_TENSORS = [field.position for field in FIELDS if field.is_tensor]


class Extents(NamedTuple):
    """The bytes from each tensor's first element past its last. They hold for any addresses."""

    out: int
    inputs: list[tuple[int, int]]  # by position in the call

    @staticmethod
    def of(call: Call, out: Tensor) -> Extents:
        return Extents(
            _extent(out), [(x, _extent(call[x])) for x in _TENSORS if call[x] is not None]
        )

    def overlap(self, call: Any, out: Tensor) -> bool:
        start, size = out.data_ptr(), self.out
        for position, extent in self.inputs:
            if -extent < call[position].data_ptr() - start < size:
                return True
        return False


def _extent(tensor: Any) -> int:
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int((1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize)
