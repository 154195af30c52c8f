"""What the symbolic arguments of every kernel are made of."""

from typing import Any

import cutlass
import torch
from cutlass import cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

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


def scratch_bytes() -> cute.Tensor:
    return make_fake_tensor(cutlass.Uint8, (cute.sym_int64(),), (1,), assumed_align=128)


def current_stream() -> Any:
    return make_fake_stream(use_tvm_ffi_env_stream=True)
