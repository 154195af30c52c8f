"""Runs the library's forward and backward."""

import torch

import fa_core as fa

from .compare import assert_matches
from .memory import fill_free_memory_with_nan


def attend(backend_name, inputs, *, return_lse=True, **options):
    """Call `attention` or `attention_varlen`, whichever the inputs are for."""
    options = dict(
        options,
        key_range=inputs.key_range,
        key_indices=inputs.key_indices,
        sinks=inputs.sinks,
        bias=inputs.bias,
        alibi_slopes=inputs.alibi_slopes,
        return_lse=return_lse,
        backend=backend_name,
    )
    if inputs.cu_seqlens_q is None:
        return fa.attention(*inputs[:3], **options)
    return fa.attention_varlen(*inputs[:3], inputs.cu_seqlens_q, inputs.cu_seqlens_k, **options)


def differentiate(forward, inputs, *, fill_with_nan=True):
    """Run `forward(inputs) -> (out, lse)` and its backward. Return the results by name."""
    names = tuple(name for name in ("q", "k", "v", "sinks") if getattr(inputs, name) is not None)
    if inputs.bias is not None and inputs.bias.requires_grad:
        names += ("bias",)
    leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in names}
    if fill_with_nan:
        fill_free_memory_with_nan(inputs.q.device)
    out, lse = forward(inputs._replace(**leaves))

    if fill_with_nan:
        fill_free_memory_with_nan(inputs.q.device)
    outputs, incoming = [out], [inputs.dout]
    if inputs.dlse is not None:
        outputs, incoming = [out, lse], [inputs.dout, inputs.dlse]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
    results = {"out": out.detach(), "lse": lse.detach()}
    return results | {f"d{name}": grad for name, grad in zip(names, gradients, strict=True)}


def run(backend, inputs, *, fill_with_nan=True, **options):
    """out, lse, dq, dk, dv and (with sinks) dsinks, from this backend and no other."""
    if "dim_v" in options:
        inputs = inputs._replace(v=None)
    return differentiate(
        lambda leaves: attend(backend.name, leaves, **options), inputs, fill_with_nan=fill_with_nan
    )


def check(backend, inputs, **options):
    """Run the backend, compare every result with the oracle, and return the results."""
    __tracebackhide__ = True
    results = run(backend, inputs, **options)
    assert_matches(results, inputs, **options)
    return results
