"""The sharded delta rule and conv give one process's results and gradients."""

import math

import pytest
import torch

from fa_linear import causal_conv1d_step, gated_delta_rule_step

from . import calls, test_dtensor
from .calls import LAYOUTS, aligned_documents, check, conv_call, delta_call, documents

both_functions = pytest.mark.parametrize("make", [delta_call, conv_call])
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def dense(world):
    return None


def faulty_boundaries(world):
    n = calls.shard_length(world)
    return [-3, n // 2 + 1, 2, 10 * n]


@both_functions
@both_layouts
@pytest.mark.parametrize("boundaries", [dense, documents, aligned_documents, faulty_boundaries])
def test_packing(world, make, layout, boundaries):
    check(world, make(world, cu_seqlens=boundaries(world)), layout)


@both_functions
@pytest.mark.parametrize("boundaries", [dense, documents])
def test_without_states(world, make, boundaries):
    check(world, make(world, cu_seqlens=boundaries(world), states=False))


@both_functions
@pytest.mark.parametrize(("layout", "packed"), [("contiguous", False), ("zigzag", True)])
def test_chunks_shorter_than_the_filter(world, make, layout, packed):
    cu_seqlens = [0, 1, 2 * world.size] if packed else None
    check(world, make(world, shard=2, cu_seqlens=cu_seqlens), layout)


def test_delta_options_and_shards_of_several_kernel_chunks(world):
    call = delta_call(world, heads=(3, 3), batch=1, shard=70, normalize_qk=True, scale=0.7)
    check(world, call)


def kda_call(world, **options):
    call = delta_call(world, **options)
    g, dk = call.tensors["g"], call.tensors["q"].shape[-1]
    call.tensors["g"] = g[..., None] * torch.logspace(-1, 3, dk).to(g)
    return call


def test_a_decay_for_each_channel(four_cpus):
    check(four_cpus, kda_call(four_cpus, cu_seqlens=documents(four_cpus)), "zigzag")


@pytest.mark.parametrize("split", ["batch", "heads"])
def test_kda_takes_dtensors(four_cpus, split):
    test_dtensor.check(four_cpus, kda_call(four_cpus, heads=(4, 8), batch=4, shard=5), split)


@pytest.mark.parametrize("split", ["batch", "heads"])
@pytest.mark.parametrize("name", ["kda", "conv"])
def test_steps_of_several_tokens_take_dtensors(four_cpus, name, split):
    if name == "kda":
        step, call = gated_delta_rule_step, kda_call(four_cpus, heads=(4, 8), batch=4, shard=1)
        options = {"save_indices": torch.arange(16).view(4, 4) // 4} if split == "heads" else {}
    else:
        step, call = causal_conv1d_step, conv_call(four_cpus, dim=8, batch=4, shard=1)
        call.tensors["initial_state"] = call.tensors["initial_state"].repeat(1, 1, 2)
        options = {"accepted": torch.tensor([1, 4, 2, 3])}
    call.tensors["state"] = call.tensors.pop("initial_state")
    axes = test_dtensor.AXES[split] | {"state": test_dtensor.AXES[split]["initial_state"]}
    for results, expected in four_cpus.run(test_dtensor._step, step, call.tensors, axes, options):
        torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("width", [1, 8])
def test_filter_widths(world, width):
    check(world, conv_call(world, width=width, shard=4), "zigzag")


@both_functions
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(world, make, dtype):
    check(world, make(world, dtype=dtype, cu_seqlens=documents(world)), "zigzag")


def test_a_narrow_conv_state_does_not_round_the_tokens_that_cross(world):
    call = conv_call(world, dtype=torch.float32)
    call.tensors["initial_state"] = call.tensors["initial_state"].bfloat16()
    results = world.run(calls.run_sharded, call)[0]
    expected = world.run(calls.differentiate, calls.single_device(call), call)[0]
    for name in ("out", "final_state"):
        torch.testing.assert_close(results[name], expected[name])


@both_functions
@pytest.mark.parametrize("sizes", [{"shard": 0}, {"batch": 0}, {"cu_seqlens": [0]}], ids=str)
def test_empty_calls(four_cpus, make, sizes):
    check(four_cpus, make(four_cpus, **sizes), "zigzag")


@both_functions
@pytest.mark.parametrize("spoilt", [0, 1])
def test_nan_stays_in_its_document(world, make, spoilt):
    total = calls.shard_length(world) * world.size
    bounds = [0, total // 2 + 1, total]
    call = make(world, cu_seqlens=bounds)
    clean = world.run(calls.run_sharded, call, "zigzag")[0]
    for name, x in (call.tensors | call.gradients).items():
        if name in calls.TOKEN_AXES:
            x[:, bounds[spoilt] : bounds[spoilt + 1]] = math.nan
    results = world.run(calls.run_sharded, call, "zigzag")[0]

    kept = 1 - spoilt
    assert results["out"].isnan().any()
    for name in results.keys() - {"dweight", "dbias"}:  # which all documents share
        at = kept if name.endswith("state") else (0, slice(bounds[kept], bounds[kept + 1]))
        assert torch.equal(results[name][at], clean[name][at]), name
