"""The symbolic arguments that the memory-bound kernels are compiled from."""

import torch
from cutlass import cute
from cutlass.cute.runtime import make_fake_tensor

from fa_linear._toolkit.primitives.symbolic import element_type
from fa_linear.host import CHANNEL_MULTIPLE, VECTOR_BYTES


def rows(dtype: torch.dtype, rank: int = 3, multiple: int = CHANNEL_MULTIPLE) -> cute.Tensor:
    """A tensor whose last axis is contiguous and aligned to 16 bytes."""
    shape = tuple(cute.sym_int32() for _ in range(rank))
    stride = (*(cute.sym_int64(divisibility=multiple) for _ in range(rank - 1)), 1)
    return make_fake_tensor(element_type(dtype), shape, stride, assumed_align=VECTOR_BYTES)


def strided(dtype: torch.dtype, rank: int) -> cute.Tensor:
    """A tensor in any layout."""
    shape = tuple(cute.sym_int32() for _ in range(rank))
    stride = tuple(cute.sym_int64() for _ in range(rank))
    return make_fake_tensor(element_type(dtype), shape, stride, assumed_align=dtype.itemsize)
