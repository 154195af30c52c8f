"""A `Call` as the kernels take it. `symbolic` declares it, and `AttentionInputs` receives it."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_core.backend import Call, capacity, dropout, is_modified, out_dtype

from ..primitives.allocation import allocator
from ..primitives.layout import DIM_MULTIPLE, readable
from ..primitives.sequence_table import SequenceTable
from ..primitives.sizes import round_up
from .features import Features


class KernelModifiers(NamedTuple):
    """They follow the other inputs, in a kernel that has any. What is absent is None."""

    bias: Any  # expanded to the scores' shape, with contiguous rows; a bool is a byte
    dbias: Any  # the same in fp32, to be added to
    slopes: Any
    seed: Any
    statistics: Any  # as in `Results`, with a batch axis
    threshold: Any
    dropout_scale: Any  # the factor on the probabilities that dropout keeps
    first_token: Any  # dropout's number for q's first row, if q is part of a batch

    def of_batch(self, entries: slice, rows: int) -> KernelModifiers:
        """For some entries of a dense batch."""
        parts = {
            name: tensor[entries]
            for name in ("bias", "dbias", "slopes", "statistics")
            if (tensor := getattr(self, name)) is not None
        }
        return self._replace(**parts, first_token=entries.start * rows)


class KernelScale(NamedTuple):
    """By its address, so that one kernel serves a number and every shape of tensor."""

    address: Any = 0
    sequence_stride: Any = 0
    head_stride: Any = 0
    factor: Any = 1.0


def prepared(call: Call, features: Features) -> Call:
    """The same call, if the kernels can read q, k and v where they are."""
    assert call.scale is not None
    given = call
    if call.scale < 0:  # kernels take the maximum before they scale, so its sign moves to q
        signed: Any = {"q_factor": -call.q_factor} if features.fp8_kv else {"q": -call.q}
        call = call._replace(scale=-call.scale, **signed)
    q, k = readable(call.q, features.head_dim), readable(call.k, features.head_dim)
    v = readable(call.v, features.head_dim_v)
    if call is given and q is call.q and k is call.k and v is call.v:
        return call
    return call._replace(q=q, k=k, v=v)


def inputs(call: Call) -> tuple[Any, ...]:
    return (*tensors(call), *numbers(call))


tensors = attrgetter(
    "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "page_table", "key_range", "sinks"
)
numbers = attrgetter("scale", "softcap", "window_left", "window_right")


def scales(call: Call) -> tuple[Any, ...]:
    """The fields of a `KernelScale` for each of q, k and v."""
    return (
        *_scale(call.q_scale, call.q_factor),
        *_scale(call.k_scale, call.k_factor),
        *_scale(call.v_scale, call.v_factor),
    )


def _scale(scale: Tensor | None, factor: float) -> tuple[Any, ...]:
    if scale is None:
        return 0, 0, 0, factor
    return scale.data_ptr(), *(0, 0, *scale.stride())[-2:], factor


def modifiers(
    call: Call, features: Features, statistics: Tensor | None = None, dbias: Tensor | None = None
) -> KernelModifiers | tuple[()]:
    if not is_modified(call):
        return ()
    bias, shape, keys = call.bias, _scores_shape(call), capacity(call)
    if bias is not None:
        bias = with_whole_rows(bias, keys, DIM_MULTIPLE if features.aligned_bias else 1)
        bias = (bias.view(torch.uint8) if bias.dtype == torch.bool else bias).expand(shape)
    return KernelModifiers(
        bias,
        None if dbias is None else dbias.expand(shape),
        call.alibi_slopes,
        call.dropout_seed,
        None if statistics is None else statistics.contiguous().view(*shape[:-1], 2),
        dropout.threshold(call.dropout_p),
        1 / (1 - call.dropout_p),
        0,
    )


def with_whole_rows(bias: Tensor, keys: int, multiple: int = 1) -> Tensor:
    """Each row is contiguous and aligned to so many elements. What repeats gets a size of 1."""
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
    sizes, strides = bias.shape[:-1], bias.stride()[:-1]
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True))
    is_aligned = not any(x % multiple for x in (bias.data_ptr() // bias.itemsize, *strides))
    if is_aligned and bias.stride(-1) == 1 and bias.shape[-1] == keys:
        return bias.as_strided(bias.shape, (*strides, 1))
    return bias.new_empty((*sizes, round_up(keys, multiple)))[..., :keys].copy_(bias)


def result_allocators(call: Call, features: Features) -> tuple[Callable[[], Tensor], ...]:
    """Of `out`, with its head dim padded, and of `lse`."""
    *batch, rows, heads, _ = call.q.shape
    new_out = allocator((*batch, rows, heads, features.head_dim_v), out_dtype(call), call.q.device)
    new_lse = allocator((*batch, heads, rows), torch.float32, call.q.device)
    return new_out, new_lse


def bias_sums(call: Call, ordered: bool) -> Tensor | None:
    """Zeros for the backward to add to. If `ordered`, no two of its additions meet."""
    if call.bias is None or not call.bias_needs_grad:
        return None
    shape = _scores_shape(call) if ordered else (*call.bias.shape[:-1], capacity(call))
    return call.q.new_zeros(shape, dtype=torch.float32)


def sequence_count(call: Call) -> int:
    return call.q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1


def table_sequences(call: Call) -> int:
    """As the kernels count them: a packed call's rows outside `cu_seqlens` are two more."""
    if call.cu_seqlens_q is None:
        return call.q.shape[0]
    return int(SequenceTable.sequences(call.cu_seqlens_q.shape[0]))


def persistent_blocks(call: Call, multiprocessors: int) -> int:
    """Such a block keeps its multiprocessor until the kernel ends."""
    return max(multiprocessors - call.sm_margin, 1)


def scratch(call: Call, size: int) -> Tensor:
    return call.q.new_empty(size, dtype=torch.uint8)


def _scores_shape(call: Call) -> tuple[int, ...]:
    *batch, rows, heads, _ = call.q.shape
    return (*(batch or [1]), heads, rows, capacity(call))
