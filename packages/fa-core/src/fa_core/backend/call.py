"""A call and its options, declared once.

The ops' schemas, the features that a call needs of a backend, the keys of cached plans and the
eager fast path all derive from the fields of `Call`.
"""

from operator import itemgetter
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

# A window side of this size excludes no key, and sums with it still fit in 32 bits.
OPEN_SIDE = 1 << 30
# A bias below this hides its key, as -inf does. As an exponent of 2 it would overflow fp32.
MASKING_BIAS = -2.1e38
FP8 = torch.float8_e4m3fn


class Option(NamedTuple):
    """What the library must know of a field of `Call`, beside its type and its default."""

    feature: str = ""  # that a backend must list, unless the field has its default
    gradient: str = ""  # its field in `Gradients`, if it is differentiable
    indices: bool = False  # a plan gets it as contiguous int32
    modifier: bool = False  # it changes single scores or weights
    derived: bool = False  # an op may get None for it, though a plan never does


class Call(NamedTuple):
    """A checked call. The comments say what a plan may rely on.

    It has at least one query row and one key row or cache slot. The values in its integer tensors
    may be wrong. A cache's length is clamped to the capacity, a write past the capacity or to a
    page that does not exist is dropped, and such a page reads as zeros.

    k and v have q's dtype, or both are `FP8`, as they are if q is. Rows to append have the dtype of
    the output or of the cache. Those in 16 bits are divided by the cache's scale and factor in
    fp32, rounded to nearest, and saturated at ±448.

    Exported programs hold the fields by position, so a new one goes last and has a default.
    """

    # (batch, seq, heads, dim), or (total, heads, dim) if packed; any strides. With `cache_seqlens`,
    # k and v are caches: (batch, capacity, kv_heads, dim), or (pages, page_size, kv_heads, dim).
    q: Annotated[Tensor, Option(gradient="dq")]
    k: Annotated[Tensor, Option(gradient="dk")]
    v: Annotated[Tensor, Option(gradient="dv", derived=True)]
    scale: Annotated[float | None, Option()] = None  # never None for a plan
    window_left: Annotated[int, Option("window")] = OPEN_SIDE  # in [0, OPEN_SIDE]
    window_right: Annotated[int, Option("window")] = OPEN_SIDE  # the same; 0 if causal
    needs_grad: Annotated[bool, Option("backward")] = False
    deterministic: Annotated[bool, Option("deterministic")] = False
    backend: Annotated[str | None, Option()] = None
    cu_seqlens_q: Annotated[Tensor | None, Option("packed", indices=True)] = None
    cu_seqlens_k: Annotated[Tensor | None, Option("packed", indices=True)] = None  # not on a cache
    # (batch,): the lengths before the append.
    cache_seqlens: Annotated[Tensor | None, Option("kv_cache", indices=True)] = None
    page_table: Annotated[Tensor | None, Option("paged", indices=True)] = None
    # To append: (batch, new, kv_heads, dim), or a row for each packed query.
    new_k: Annotated[Tensor | None, Option("kv_cache")] = None
    new_v: Annotated[Tensor | None, Option("kv_cache")] = None
    # The most parts to cut one sequence's keys into; 0 leaves it to the backend.
    num_splits: Annotated[int, Option("kv_cache")] = 0
    # In the rows' shape + (2,), and not clamped.
    key_range: Annotated[Tensor | None, Option("key_range", indices=True)] = None
    softcap: Annotated[float, Option("softcap")] = 0.0
    # Contiguous (heads,), in the dtype of lse.
    sinks: Annotated[Tensor | None, Option("sinks", gradient="dsinks")] = None
    # (batch, heads, rows, keys), with 1 where it is broadcast; bool, or in the dtype of out or lse.
    # Here and in the next, a packed call has a batch of 1, and a cache has its capacity of keys.
    bias: Annotated[Tensor | None, Option("bias", gradient="dbias", modifier=True)] = None
    # (batch, rows, heads) in the dtype of lse, and constant within a sequence.
    alibi_slopes: Annotated[Tensor | None, Option("alibi", modifier=True)] = None
    bias_needs_grad: Annotated[bool, Option("bias_grad")] = False
    dropout_p: Annotated[float, Option("dropout", modifier=True)] = 0.0
    dropout_seed: Annotated[Tensor | None, Option("dropout")] = None  # two int32
    # The true value of an FP8 tensor is the stored one times its scale, if any, and its factor.
    # A scale is fp32, of shape (), (kv_heads,) or (sequences, kv_heads), with any strides.
    q_scale: Annotated[Tensor | None, Option("fp8_q")] = None
    k_scale: Annotated[Tensor | None, Option("fp8_kv")] = None
    v_scale: Annotated[Tensor | None, Option("fp8_kv")] = None
    q_factor: Annotated[float, Option("fp8_q")] = 1.0
    k_factor: Annotated[float, Option("fp8_kv")] = 1.0
    v_factor: Annotated[float, Option("fp8_kv")] = 1.0
    # Given if and only if q is FP8.
    out_dtype: Annotated[torch.dtype | None, Option("fp8_q")] = None
    # A dense call's block mask, as `cells` describes it. The first is (batch, heads, rows, keys) in
    # cells, with 1 on the first two axes where it is broadcast.
    mask_cells: Annotated[Tensor | None, Option("block_mask", indices=True)] = None
    mask_bits: Annotated[Tensor | None, Option("block_mask", indices=True)] = None
    # If not 0, v and `new_v` are views of so many first columns of k and `new_k`, with k's scale.
    dim_v: Annotated[int, Option("latent")] = 0
    # In the rows' shape + (kv_heads or 1, count), where count is at least 1. Of any values.
    key_indices: Annotated[Tensor | None, Option("key_indices", indices=True)] = None
    # How many multiprocessors a persistent kernel should leave free. A hint, so it is no feature.
    sm_margin: Annotated[int, Option()] = 0


class Field(NamedTuple):
    """One declaration of `Call`."""

    name: str
    position: int
    type: Any
    default: Any
    option: Option

    @property
    def is_tensor(self) -> bool:
        return self.type is Tensor or Tensor in get_args(self.type)


FIELDS = tuple(
    Field(name, position, hint.__origin__, Call._field_defaults.get(name), *hint.__metadata__)
    for position, (name, hint) in enumerate(get_type_hints(Call, include_extras=True).items())
)
FEATURES = frozenset(field.option.feature for field in FIELDS) - {""}
MODIFIERS = tuple(field for field in FIELDS if field.option.modifier)

tensors_of = itemgetter(*(field.position for field in FIELDS if field.is_tensor))


class Results(NamedTuple):
    """Contiguous results of a forward."""

    out: Tensor
    lse: Tensor
    # Two numbers for each of `lse`, in its dtype, that a plan with modifiers may keep for its
    # backward. Beside a large bias, the lse has too few digits to give back the same weights.
    statistics: Tensor | None = None


class Gradients(NamedTuple):
    """Contiguous gradients, each with the shape that its input has in the plan's `Call`."""

    dq: Tensor
    dk: Tensor
    dv: Tensor  # with `dim_v` it is added to dk afterwards; it is empty if the plan has done so
    dsinks: Tensor | None = None
    dbias: Tensor | None = None


def is_modified(call: Call) -> bool:
    for _, position, _, default, _ in MODIFIERS:
        value = call[position]
        if value is not None and (default is None or value != default):
            return True
    return False


def capacity(call: Call) -> int:
    """The most keys that a sequence can have: for a packed call, all of them."""
    pages_per_sequence = 1 if call.page_table is None else call.page_table.shape[1]
    return pages_per_sequence * call.k.shape[-3]


def sequence_count(call: Call) -> int:
    return call.q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1


def head_dim_v(call: Call) -> int:
    return call.v.shape[-1] if call.v is not None else call.dim_v


def out_dtype(call: Call) -> torch.dtype:
    return call.q.dtype if call.out_dtype is None else call.out_dtype


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of `lse`, and of accumulation, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
