"""What the symbolic arguments of every kernel are made of."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

import cutlass
import torch
from cutlass import cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

Fields = TypeVar("Fields")

_TYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float32": cutlass.Float32,
    "bool": cutlass.Uint8,
}


def element_type(dtype: torch.dtype | str) -> Any:
    return _TYPES[str(dtype).removeprefix("torch.")]


def vector(dtype: Any) -> cute.Tensor:
    return make_fake_tensor(dtype, (cute.sym_int32(),), (1,), assumed_align=dtype.width // 8)


def scalars(defaults: tuple[int | float, ...]) -> tuple[Any, ...]:
    return tuple(cutlass.Float32(0) if type(x) is float else cutlass.Int64(0) for x in defaults)


def take(kind: type[Fields], arguments: Iterator[Any]) -> Fields:
    """A named tuple of a program's next arguments."""
    return kind(*itertools.islice(arguments, len(kind._fields)))  # type: ignore[attr-defined]


def scratch_bytes() -> cute.Tensor:
    return make_fake_tensor(cutlass.Uint8, (cute.sym_int64(),), (1,), assumed_align=128)


def current_stream() -> Any:
    return make_fake_stream(use_tvm_ffi_env_stream=True)
