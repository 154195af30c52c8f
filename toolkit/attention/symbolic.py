"""The symbolic arguments that kernels are compiled from. Only head dims and dtypes are fixed."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_tensor

from fa_core.backend.cells import CELL

from ..primitives.symbolic import element_type, vector
from .arguments import KernelModifiers
from .features import Features


def call(features: Features) -> tuple[Any, ...]:
    packed = (features.packed, features.packed_keys, features.packed_keys)
    return (
        *(_rows(features, *form) for form in zip(features.columns, packed, strict=True)),
        *(vector(Int32) if is_packed else None for is_packed in packed[:2]),
        _tensor(Int32, 1, cute.sym_int32()) if features.has_pages else None,
        _tensor(Int32, 1 if features.packed else 2, 2) if features.key_range else None,
        vector(Float32) if features.sinks else None,
        Float32(1),
        Float32(0),
        Int32(0),
        Int32(0),
    )


def modifiers(features: Features, *, backward: bool = False, cache: bool = False) -> Any:
    if not features.modified:
        return ()
    multiple = 8 if features.aligned_bias else 1
    return KernelModifiers(
        scores(element_type(features.bias), multiple) if features.bias else None,
        scores(Float32) if features.dbias and backward else None,
        _tensor(Float32, 2, cute.sym_int32()) if features.alibi else None,
        vector(Int32) if features.dropout else None,
        None if cache else _tensor(Float32, 3, 2, multiple=2),
        cutlass.Int64(0),
        Float32(1),
        Int32(0),
    )


def scores(dtype: Any, multiple: int = 1) -> cute.Tensor:
    return _tensor(dtype, 3, cute.sym_int32(), multiple)


def block_mask() -> tuple[cute.Tensor, cute.Tensor]:
    return scores(Int32), _tensor(Int32, 2, CELL, multiple=4)


def rows(features: Features, dim: int) -> cute.Tensor:
    """A tensor like q, whose rows are contiguous and aligned to 16 bytes."""
    return _rows(features, dim, features.packed)


def lse(features: Features) -> cute.Tensor:
    return _tensor(Float32, 1 if features.packed else 2, cute.sym_int32())


def _rows(features: Features, dim: int, packed: bool) -> cute.Tensor:
    return _tensor(element_type(features.dtype), 2 if packed else 3, dim, multiple=8)


def _tensor(dtype: Any, outer: int, last: Any, multiple: int = 1) -> cute.Tensor:
    shape = (*(cute.sym_int32() for _ in range(outer)), last)
    stride = (*(cute.sym_int64(divisibility=multiple) for _ in range(outer)), 1)
    return make_fake_tensor(dtype, shape, stride, assumed_align=multiple * dtype.width // 8)
