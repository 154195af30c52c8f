"""Sharded attention gives one process's results and gradients."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fa_core as fa
from fa_core.backend import Gradients
from fa_core.distributed import blocks
from fa_core.reference.plan import ReferencePlan

from . import calls
from .calls import LAYOUTS, aligned_documents, attention_call, check, documents, shard_length


def cases(world):
    n = shard_length(world)
    return {
        "full": {},
        "out_alone": {"causal": True, "return_lse": False, "scale": 0.2},
        "short_window": {"causal": True, "window": (3, None)},
        "long_window": {"causal": True, "window": (n + 2, None)},
        "two_sided_window": {"window": (n // 3, n // 2 + 1)},
        "own_key_alone": {"window": (0, 0)},
        "open_to_the_right": {"window": (1, None)},
        "key_range": {"key_range": True},
        "softcap_and_sinks": {"causal": True, "key_range": True, "softcap": 1.5, "sinks": True},
        "more_keys": {"causal": True, "window": (n, None), "shard_k": n + 4},
        "fewer_keys": {"causal": True, "shard_k": n // 3},
        "documents": {"cu_seqlens": documents(world)},
        "causal_documents": {"cu_seqlens": aligned_documents(world), "causal": True},
        "documents_with_everything": {
            "cu_seqlens": documents(world),
            "window": (n + 1, 2),
            "key_range": True,
            "softcap": 1.5,
            "sinks": True,
        },
        "faulty_boundaries": {"cu_seqlens": [-3, n // 2 + 1, 2, 10 * n], "causal": True},
    }


NAMES = list(cases(mock.Mock(size=2, device="cpu")))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_the_ring(world, name, layout):
    check(world, attention_call(world, **cases(world)[name]), layout, method="ring")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "name", ["out_alone", "softcap_and_sinks", "more_keys", "documents_with_everything"]
)
def test_head_exchange(world, name, layout):
    """Fewer masks, because it hands them to the single-device op as they are."""
    check(world, attention_call(world, **cases(world)[name]), layout, method="heads")


@pytest.mark.parametrize("heads", [(5, 5), (6, 1), (12, 12)])
def test_any_number_of_heads(world, heads):
    check(world, attention_call(world, heads=heads, causal=True), "zigzag")


@pytest.mark.parametrize("method", ["heads", "ring"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(smallest, dtype, method):
    check(smallest, attention_call(smallest, dtype=dtype, causal=True), "zigzag", method=method)


@pytest.mark.parametrize("method", ["heads", "ring"])
def test_a_loss_on_lse_alone(world, method):
    call = attention_call(world, causal=True)
    results = world.run(
        calls.run_sharded, call._replace(gradients={"lse": call.gradients["lse"]}), method=method
    )
    call.gradients["out"].zero_()
    calls.assert_matches(results, call)


@pytest.mark.parametrize("method", ["heads", "ring"])
@pytest.mark.parametrize("sizes", [{"shard": 0}, {"shard_k": 0}, {"batch": 0}], ids=str)
def test_empty_shards(four_cpus, sizes, method):
    check(four_cpus, attention_call(four_cpus, sinks=True, **sizes), "zigzag", method=method)


@pytest.mark.parametrize("method", ["heads", "ring"])
def test_nan_stays_in_its_document(world, method):
    bounds = documents(world)
    call = attention_call(world, cu_seqlens=bounds, deterministic=True)
    clean = world.run(calls.run_sharded, call, "zigzag", method=method)[0]
    rows = slice(bounds[2], bounds[3])
    for x in (*(call.tensors[name] for name in "qkv"), call.gradients["out"]):
        x[:, : rows.start] = x[:, rows.stop :] = math.nan
    results = world.run(calls.run_sharded, call, "zigzag", method=method)[0]
    for name in ("out", "dq", "dk", "dv"):
        assert torch.equal(results[name][:, rows], clean[name][:, rows]), name
        assert not results[name][:, bounds[-1] :].any(), name


def _backward_as_kernels_do(plan, call, results, dout, dlse):
    """The reference's backward, but with the weights from `lse` and their sum from `out`."""
    out, lse, _ = results
    wide = call._replace(**{name: getattr(call, name).to(lse.dtype) for name in "qkv"})
    own_out, own_lse, _ = plan.forward(wide)
    weight = (own_lse - lse).exp().masked_fill(own_lse == -math.inf, 0)
    dout = dout.to(lse.dtype)
    delta = (dout * out).sum(-1).mT - (0 if dlse is None else dlse)
    own_dlse = weight * ((dout * own_out).sum(-1).mT - delta)
    gradients = REFERENCE_BACKWARD(plan, wide, results, dout * weight.mT[..., None], own_dlse)
    return Gradients(*(x.to(call.q.dtype) for x in gradients[:3]), None)


REFERENCE_BACKWARD = ReferencePlan.backward


def _run_as_on_kernels(call):
    with (
        mock.patch.object(ReferencePlan, "backward", _backward_as_kernels_do),
        mock.patch.object(blocks, "runs_reference", return_value=False),
    ):
        return calls.run_sharded(call, "zigzag", method="ring")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["out_alone", "softcap_and_sinks", "documents_with_everything"])
def test_the_path_that_kernels_take_through_the_ring(four_cpus, name, dtype):
    call = attention_call(four_cpus, dtype=dtype, **cases(four_cpus)[name])
    calls.assert_matches(four_cpus.run(_run_as_on_kernels, call), call)


def _run_in_a_subgroup(call, method):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return calls.run_sharded(call, "zigzag", group, method=method)


@pytest.mark.parametrize("method", ["heads", "ring"])
def test_subgroups(four_cpus, method):
    call = attention_call(four_cpus, causal=True, sinks=True)
    calls.assert_matches(four_cpus.run(_run_in_a_subgroup, call, method), call)


def _backend_that_runs(call):
    return fa.explain(**call.tensors).backend, dist.get_backend()


def test_which_backends_run(world):
    expected = "reference"
    if world.device == "cuda":
        expected = {9: "sm90", 10: "sm100"}.get(torch.cuda.get_device_capability()[0], "sm120")
    answers = world.run(_backend_that_runs, attention_call(world))
    assert answers == [(expected, world.spec.backend)] * world.size


def test_the_reference_may_be_forced(world):
    check(world, attention_call(world, causal=True), method="ring", backend="reference")


def _shard_and_unshard(x, layout):
    part = fa.distributed.shard(x, -1, layout=layout)
    mask = fa.distributed.unshard(part % 3 == 0, -1, layout=layout)
    leaf = part.float().requires_grad_()
    whole = fa.distributed.unshard(leaf, -1, layout=layout)
    whole.backward(x.float())
    return part, whole.detach(), mask, leaf.grad


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shard_and_unshard(world, layout):
    x, last = torch.arange(4 * world.size), 4 * world.size - 1
    for r, (part, whole, mask, gradient) in enumerate(world.run(_shard_and_unshard, x, layout)):
        zigzag = [2 * r, 2 * r + 1, last - 2 * r - 1, last - 2 * r]
        assert part.tolist() == (zigzag if layout == "zigzag" else list(range(4 * r, 4 * r + 4)))
        assert torch.equal(whole, x.float())
        assert torch.equal(mask, x % 3 == 0)
        assert torch.equal(gradient, world.size * part.float())
