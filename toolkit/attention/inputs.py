"""A `Call` as kernels see it."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from ..primitives.memory import address_of
from ..primitives.sequence_table import SequenceTable
from ..primitives.sequences import Sequences


class AttentionInputs(NamedTuple):
    """What `arguments.inputs` passes. Packed tensors have gained a batch axis of size 1.

    FP8 tensors are 16-bit tensors of half the head dim.
    """

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    page_table: Any
    key_range: Any
    sinks: Any
    scale: Float32
    softcap: Float32
    window_left: Int32
    window_right: Int32

    @staticmethod
    def split(arguments: tuple[Any, ...]) -> tuple["AttentionInputs", tuple[Any, ...]]:
        """The inputs that a program's arguments begin with, and the other arguments."""
        count = len(AttentionInputs._fields)
        given = AttentionInputs(*arguments[:count])
        q, k, v = (batched(tensor, 4) for tensor in given[:3])
        inputs = given._replace(q=q, k=k, v=v, key_range=batched(given.key_range, 3))
        return inputs, arguments[count:]

    def sequences(
        self, table: cute.Tensor, tile_rows: tuple[int, int], heads_in_tile: Any = 1
    ) -> Sequences:
        packed = self.cu_seqlens_q is not None
        count = SequenceTable.sequences(self.cu_seqlens_q.shape[0]) if packed else self.q.shape[0]
        rows = (self.q.shape[1], self.k.shape[1])
        return Sequences(address_of(table), count, rows, Int32(heads_in_tile), tile_rows, packed)

    @property
    def cu_seqlens(self) -> tuple[Any, Any]:
        return self.cu_seqlens_q, self.cu_seqlens_k

    @property
    def group(self) -> Int32:
        return self.q.shape[2] // self.k.shape[2]


def batched(tensor: cute.Tensor, rank: int) -> cute.Tensor:
    """Give a packed tensor the rank of a dense one."""
    if tensor is None or len(tensor.shape) == rank:
        return tensor
    layout = cute.make_layout((1, *tensor.shape), stride=(0, *tensor.stride))
    return cute.make_tensor(tensor.iterator, layout)
