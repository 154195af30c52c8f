"""Autocast, saved tensors, and the less usual ways to ask for gradients."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from .harness import (
    LAYOUTS,
    assert_identical,
    assert_matches,
    attend,
    dense_inputs,
    differentiate,
    packed_inputs,
    run,
    with_dlse,
)

REPEATABLE = {"causal": True, "deterministic": True}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_as_sdpa_does(backend, dtype):
    inputs = dense_inputs(backend, 2, 150, kv_heads=4)
    mixed = inputs._replace(q=inputs.q.float(), k=inputs.k.float(), dout=inputs.dout.to(dtype))
    autocast = torch.autocast(backend.device, dtype)
    results = differentiate(autocast(lambda leaves: attend(backend.name, leaves)), mixed)
    with autocast:
        sdpa = scaled_dot_product_attention(*(x[:1, :1] for x in mixed[:3]))

    assert results["out"].dtype == sdpa.dtype == dtype
    assert [results[name].dtype for name in ("dq", "dk", "dv")] == [x.dtype for x in mixed[:3]]
    results |= {name: results[name].to(dtype) for name in ("dq", "dk", "dv")}
    if dtype != mixed.v.dtype:
        del results["dv"]  # rounded to v's coarser dtype on its way back
    assert_matches(results, inputs.map(lambda x: x.to(dtype)))


def checkpointed(forward):
    return lambda inputs: checkpoint(lambda: forward(inputs), use_reentrant=False)


def saved_on_cpu(forward):
    def wrapped(inputs):
        # Pinned copies come back contiguous, so the backward sees other strides than the forward.
        with torch.autograd.graph.save_on_cpu(pin_memory=inputs.q.is_cuda):
            return forward(inputs)

    return wrapped


@pytest.mark.parametrize("wrap", [checkpointed, saved_on_cpu])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_saved_tensors_may_be_recomputed_or_moved(backend, packed, wrap):
    inputs = packed_inputs(backend, [0, 130, 400]) if packed else dense_inputs(backend, 2, 300)
    inputs = with_dlse(inputs._replace(q=LAYOUTS["heads_before_tokens"](inputs.q)))
    forward = wrap(lambda leaves: attend(backend.name, leaves, **REPEATABLE))
    assert_identical(differentiate(forward, inputs), run(backend, inputs, **REPEATABLE))


def test_backward_twice_over_one_graph(backend):
    inputs = dense_inputs(backend, 2, 300)
    q, k, v = (x.requires_grad_() for x in inputs[:3])
    out, _ = attend(backend.name, inputs, **REPEATABLE)
    first, second = (
        torch.autograd.grad(out, (q, k, v), inputs.dout, retain_graph=True) for _ in range(2)
    )
    names = ("dq", "dk", "dv")
    assert_identical(dict(zip(names, second, strict=True)), dict(zip(names, first, strict=True)))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_only_one_input_needs_a_gradient(backend, name):
    inputs = dense_inputs(backend, 2, 150)
    leaf = getattr(inputs, name).detach().requires_grad_()
    out, _ = attend(backend.name, inputs._replace(**{name: leaf}), causal=True)
    out.backward(inputs.dout)
    assert_matches({f"d{name}": leaf.grad}, inputs, causal=True)


def test_loss_depends_on_lse_alone(backend):
    inputs = with_dlse(dense_inputs(backend, 2, 150))
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])
    _, lse = attend(backend.name, inputs._replace(q=q, k=k, v=v), causal=True)
    lse.backward(inputs.dlse)
    results = {"dq": q.grad, "dk": k.grad, "dv": v.grad}
    assert_matches(results, inputs._replace(dout=torch.zeros_like(inputs.dout)), causal=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_without_gradients(backend, mode):
    inputs = dense_inputs(backend, 2, 150)
    with mode():
        out, lse = attend(backend.name, inputs, causal=True)
    assert_matches({"out": out.clone(), "lse": lse.clone()}, inputs, causal=True)


def test_inputs_are_left_as_they_were(backend):
    inputs = with_dlse(packed_inputs(backend, [0, 130, 280], total_q=300))
    before = inputs.map(torch.clone)
    run(backend, inputs, causal=True)
    for name, now, then in zip(inputs._fields, inputs, before, strict=True):
        assert now is None or torch.equal(now, then), name
