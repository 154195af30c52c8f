"""Seeded random tensors for one forward and backward."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch


class Inputs(NamedTuple):
    """The tensors of one call, and the gradients that flow back into it."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor
    dlse: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    key_range: torch.Tensor | None = None
    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_k: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    dropout: torch.Tensor | None = None  # each weight's factor, for the oracle alone
    key_indices: torch.Tensor | None = None

    def map(self, function):
        return Inputs(*(None if tensor is None else function(tensor) for tensor in self))

    def sequences(self):
        """The slice of rows and the slice of keys of each packed sequence."""
        rows = _slices(self.cu_seqlens_q, len(self.q))
        keys = _slices(self.cu_seqlens_k, len(self.k))
        return list(zip(rows, keys, strict=True))

    def describe(self):
        parts = [str(self.q.dtype)]
        for name, tensor in self._asdict().items():
            if tensor is None:
                continue
            if tensor.dim() == 1 and len(tensor) <= 20:
                parts.append(f"{name}={tensor.tolist()}")
            elif tensor.is_contiguous() and not tensor.storage_offset():
                parts.append(f"{name}{tuple(tensor.shape)}")
            else:
                layout = f"strides {tensor.stride()} offset {tensor.storage_offset()}"
                parts.append(f"{name}{tuple(tensor.shape)} {layout}")
        return ", ".join(parts)


def _slices(cu_seqlens, total):
    # Wrong boundaries mean this: clamped to the tensor, and never falling.
    clamped = (min(max(boundary, 0), total) for boundary in cu_seqlens.tolist())
    return [slice(start, stop) for start, stop in pairwise(accumulate(clamped, max))]


def boundaries(lengths):
    return [0, *accumulate(lengths)]


def _normal(shapes, dtype, device, seed):
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]


def _random_inputs(
    backend, rows, keys, *, heads=4, kv_heads=2, dim=64, dim_v=None, dtype=torch.bfloat16, seed=0
):
    dim_v = dim_v or dim
    shapes = [
        (*rows, heads, dim),
        (*keys, kv_heads, dim),
        (*keys, kv_heads, dim_v),
        (*rows, heads, dim_v),
    ]
    return Inputs(*_normal(shapes, dtype, backend.device, seed))


def dense_inputs(backend, batch, seq_q, seq_k=None, **shape):
    """Inputs for `attention`. `shape` may hold heads, kv_heads, dim, dim_v, dtype and seed."""
    seq_k = seq_q if seq_k is None else seq_k
    return _random_inputs(backend, (batch, seq_q), (batch, seq_k), **shape)


def packed_inputs(backend, cu_q, cu_k=None, *, total_q=None, total_k=None, **shape):
    """Inputs for `attention_varlen`. Without `cu_k`, one tensor bounds both queries and keys."""
    total_q = cu_q[-1] if total_q is None else total_q
    if total_k is None:
        total_k = total_q if cu_k is None else cu_k[-1]
    cu_seqlens_q = cu_seqlens_k = torch.tensor(cu_q, dtype=torch.int32, device=backend.device)
    if cu_k is not None:
        cu_seqlens_k = torch.tensor(cu_k, dtype=torch.int32, device=backend.device)
    inputs = _random_inputs(backend, (total_q,), (total_k,), **shape)
    return inputs._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def as_latent(inputs):
    """Make v the first columns of k. A call with the option `dim_v` then leaves it out."""
    return inputs._replace(v=inputs.k[..., : inputs.v.shape[-1]])


def chosen_keys(rows, heads, count, keys, device, seed=0):
    """`key_indices` in no order, with repeats and with entries on both sides of the sequence."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(-1, keys + 2, (*rows, heads, count), generator=generator)
    return indices.to(device, torch.int32)


def with_key_indices(inputs, count, heads=1):
    keys = inputs.k.shape[-3]
    if inputs.cu_seqlens_k is not None:
        keys = int(inputs.cu_seqlens_k.diff().max())
    indices = chosen_keys(inputs.q.shape[:-2], heads, count, keys, inputs.q.device)
    return inputs._replace(key_indices=indices)


def with_dlse(inputs):
    """Make the loss depend on lse too."""
    *batch, rows, heads, _ = inputs.q.shape
    (dlse,) = _normal([(*batch, heads, rows)], torch.float32, inputs.q.device, seed=1001)
    # As large as dout·out, so that leaving it out of the gradients cannot pass for rounding.
    return inputs._replace(dlse=4 * dlse)


def with_sinks(inputs, logits=None):
    """Add a sink to each head, by default one that takes a visible share of the weight."""
    if logits is None:
        logits = [1.0 + 0.75 * (5 * head % 7) for head in range(inputs.q.shape[-2])]
    return inputs._replace(sinks=torch.tensor(logits, dtype=torch.float32, device=inputs.q.device))
