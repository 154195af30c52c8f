"""A `Call` as kernels see it, and the symbolic arguments that they are compiled from."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from fa_core.kernels.features import Features


class Inputs(NamedTuple):
    """The fields of `Call`. Packed tensors have gained a batch axis of size 1."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    key_range: Any
    sinks: Any
    scale: Float32
    softcap: Float32
    window_left: Int32
    window_right: Int32

    @staticmethod
    def of(*call: Any) -> "Inputs":
        inputs = Inputs(*call)
        names = ("q", "k", "v") if inputs.key_range is None else ("q", "k", "v", "key_range")
        return inputs._replace(**{name: batched(getattr(inputs, name), 4) for name in names})

    @property
    def group(self) -> Int32:
        return self.q.shape[2] // self.k.shape[2]


def batched(tensor: cute.Tensor, rank: int) -> cute.Tensor:
    """Give a packed tensor the rank of a dense one."""
    if tensor is None or len(tensor.shape) == rank:
        return tensor
    layout = cute.make_layout((1, *tensor.shape), stride=(0, *tensor.stride))
    return cute.make_tensor(tensor.iterator, layout)


def element_type(features: Features) -> Any:
    return {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}[features.dtype]


def symbolic_call(features: Features) -> tuple[Any, ...]:
    lengths = [symbolic_vector(Int32) if features.packed else None for _ in range(2)]
    return (
        symbolic_rows(features, features.head_dim),
        symbolic_rows(features, features.head_dim),
        symbolic_rows(features, features.head_dim_v),
        *lengths,
        _symbolic(Int32, 1 if features.packed else 2, 2) if features.key_range else None,
        symbolic_vector(Float32) if features.sinks else None,
        Float32(1),
        Float32(0),
        Int32(0),
        Int32(0),
    )


def symbolic_rows(features: Features, dim: int) -> cute.Tensor:
    """A tensor like q, whose rows are contiguous and aligned to 16 bytes."""
    return _symbolic(element_type(features), 2 if features.packed else 3, dim, multiple=8)


def symbolic_lse(features: Features) -> cute.Tensor:
    return _symbolic(Float32, 1 if features.packed else 2, cute.sym_int32())


def symbolic_vector(dtype: Any) -> cute.Tensor:
    return make_fake_tensor(dtype, (cute.sym_int32(),), (1,), assumed_align=dtype.width // 8)


def symbolic_workspace() -> cute.Tensor:
    return make_fake_tensor(cutlass.Uint8, (cute.sym_int64(),), (1,), assumed_align=128)


def symbolic_stream() -> Any:
    return make_fake_stream(use_tvm_ffi_env_stream=True)


def _symbolic(dtype: Any, outer: int, last: Any, multiple: int = 1) -> cute.Tensor:
    shape = (*(cute.sym_int32() for _ in range(outer)), last)
    stride = (*(cute.sym_int64(divisibility=multiple) for _ in range(outer)), 1)
    return make_fake_tensor(dtype, shape, stride, assumed_align=multiple * dtype.width // 8)
