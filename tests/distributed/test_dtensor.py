"""The single-device functions take DTensors that are sharded by batch or by heads."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fa_core as fa
import fa_linear

from . import calls
from .calls import attention_call, conv_call, delta_call, documents
from .world import LOOPBACK, assert_kernels_ran

_PER_TOKEN = ("q", "k", "v", "g", "beta", "x", "gate", "out")
_STATES = ("lse", "initial_state", "final_state")
AXES = {
    "batch": dict.fromkeys(_PER_TOKEN + _STATES, 0),
    "heads": dict.fromkeys(_PER_TOKEN, 2)
    | dict.fromkeys(_STATES, 1)
    | dict.fromkeys(("sinks", "weight", "bias"), 0),
    "rows": dict.fromkeys(_PER_TOKEN, 1),
    "heads_of_tokens": dict.fromkeys(_PER_TOKEN, 2),  # parameters and states are replicated
}


@functools.cache
def _mesh(device, *shape):
    if shape:
        return init_device_mesh(device, shape)
    return DeviceMesh.from_group(dist.group.WORLD, device)


def _placement(name, x, split):
    axis = AXES[split].get(name)
    return Replicate() if axis is None or x.shape[axis] == 1 else Shard(axis)


def _distribute(x, mesh, placements):
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def _whole(x):
    """Put together on the CPU, because gloo does not have every collective for CUDA tensors."""
    if dist.get_backend() == "nccl" or x.device.type == "cpu":
        return x.full_tensor()
    local, layout = x.to_local().cpu(), {"shape": x.shape, "stride": x.stride()}
    return DTensor.from_local(local, _mesh("cpu"), x.placements, **layout).full_tensor()


def _run(call, splits, backend=None):
    """The whole results, the number of collectives that the call needed, and out's placements."""
    device = call.gradients["out"].device.type
    mesh = _mesh(device) if len(splits) == 1 else _mesh(device, 2, 2)

    def distribute(name, x):  # integer tensors stay plain
        placements = [_placement(name, x, split) for split in splits]
        return _distribute(x, mesh, placements) if x.is_floating_point() else x

    function, call = calls.single_device(call), call.map(distribute)
    if backend is None:
        with CommDebugMode() as watch:
            calls.differentiate(function, call)
    else:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend=backend)
    results = calls.differentiate(function, call)
    assert_kernels_ran(results["out"])
    collectives = watch.get_total_counts() if backend is None else None
    return {n: _whole(x) for n, x in results.items()}, collectives, results["out"].placements


def check(world, call, *splits, backend=None):
    """The results are right, stay sharded, and needed no communication."""
    answers = world.run(_run, call, splits, backend)
    calls.assert_matches([results for results, _, _ in answers], call)
    for _, collectives, placements in answers:
        assert not collectives
        assert placements == tuple(Shard(AXES[split]["out"]) for split in splits)


def dense_calls(world, batch):
    return {
        "attention": attention_call(world, heads=(8, 4), batch=batch, key_range=True, sinks=True),
        "one_kv_head": attention_call(world, heads=(4, 1), batch=batch, causal=True),
        "delta": delta_call(world, heads=(4, 8), batch=batch),
        "one_key_head": delta_call(world, heads=(1, 4), batch=batch, states=False),
        "conv": conv_call(world, dim=8, batch=batch),
        "conv_without_states": conv_call(world, dim=8, batch=batch, states=False),
    }


NAMES = ["attention", "one_kv_head", "delta", "one_key_head", "conv", "conv_without_states"]


@pytest.mark.parametrize("split", ["batch", "heads"])
@pytest.mark.parametrize("name", NAMES)
def test_dense_calls(smallest, name, split):
    check(smallest, dense_calls(smallest, 2)[name], split)


@pytest.mark.parametrize("splits", [("batch", "heads"), ("heads", "heads")], ids="-".join)
@pytest.mark.parametrize("name", ["attention", "delta", "conv"])
def test_a_mesh_of_two_dimensions(four_cpus, name, splits):
    check(four_cpus, dense_calls(four_cpus, 2)[name], *splits)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(attention_call, {"sinks": True}), (delta_call, {"heads": (2, 4)}), (conv_call, {"dim": 8})],
)
def test_packed_calls(pair, make, sizes):
    check(pair, make(pair, cu_seqlens=documents(pair), **sizes), "heads")


@pytest.mark.parametrize("name", ["attention", "delta", "conv"])
def test_compiled(pair, name):
    check(pair, dense_calls(pair, 2)[name], "heads", backend="aot_eager")


@pytest.mark.parametrize("name", ["attention", "delta", "conv"])
def test_replicated_inputs_follow_the_sharded_ones(pair, name):
    check(pair, dense_calls(pair, 2)[name], "heads_of_tokens")


@pytest.mark.parametrize("split", ["batch", "rows"])
def test_the_norm(pair, split):
    conv = conv_call(pair, dim=8)
    x, weight = conv.tensors["x"], conv.tensors["bias"]
    tensors = {"x": x, "gate": x.flip(1), "weight": weight}
    check(pair, calls.Call("gated_rms_norm", tensors, {}, {"out": conv.gradients["out"]}), split)


@pytest.mark.parametrize(("heads", "split"), [((12, 6), "heads"), ((4, 4), "rows")])
def test_other_shardings_are_gathered(four_cpus, heads, split):
    call = attention_call(four_cpus, heads=heads, causal=True)
    answers = four_cpus.run(_run, call, [split])
    calls.assert_matches([results for results, _, _ in answers], call)
    assert answers[0][2] == (Replicate(),)


def _attend_with_modifiers(tensors, dout, axes):
    """The output and the gradients: from DTensors, and from whole tensors."""

    def run(place):
        given = {name: place(name, x) for name, x in tensors.items()}
        leaves = [given[name].requires_grad_() for name in ("q", "bias")]
        out = fa.attention(**given, causal=True, deterministic=True)
        return [out.detach(), *torch.autograd.grad(out, leaves, place("q", dout))]

    mesh = _mesh(dout.device.type)
    results = run(lambda n, x: _distribute(x, mesh, [Shard(axes[n]) if n in axes else Replicate()]))
    assert results[0].placements == (Shard(axes["q"]),)
    return [_whole(x) for x in results], run(lambda _, x: x)


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "heads"])
@pytest.mark.parametrize("leading", [(2, 1), (4,)], ids=["bias_by_batch", "bias_by_head"])
def test_bias_and_alibi(pair, leading, axis):
    call = attention_call(pair)
    rows, generator = call.tensors["q"].shape[1], torch.Generator().manual_seed(0)
    bias = torch.randn(*leading, rows, rows, generator=generator)
    tensors = call.tensors | {"bias": bias, "alibi_slopes": torch.arange(8.0).view(2, 4) / 64}
    axes = dict.fromkeys("qkv", axis)
    for results, expected in pair.run(_attend_with_modifiers, tensors, call.gradients["out"], axes):
        torch.testing.assert_close(results, expected)


def _decode(tensors, axes):
    """The output and the caches after an append: from DTensors, and from whole tensors."""
    mesh = _mesh(tensors["q"].device.type)
    sharded = tensors | {
        name: _distribute(x.clone(), mesh, [Shard(axes[name]) if name in axes else Replicate()])
        for name, x in tensors.items()
        if x.is_floating_point()
    }
    out, expected = (fa.attention_with_kvcache(**x, num_splits=1) for x in (sharded, tensors))
    assert out.placements == (Shard(axes["q"]),)
    caches = ("k_cache", "v_cache")
    results = [_whole(x) for x in (out, *(sharded[name] for name in caches))]
    return results, [expected, *(tensors[name] for name in caches)]


@pytest.mark.parametrize("case", ["batch", "heads", "paged", "one_kv_head"])
def test_a_kv_cache_is_appended_to_in_its_shards(pair, case):
    heads = (4, 1 if case == "one_kv_head" else 2)
    q, k, v = attention_call(pair, heads=heads, shard=32).tensors.values()
    tensors = {"q": q[:, :2], "k": k[:, -2:], "v": v[:, -2:], "k_cache": k, "v_cache": v}
    tensors = {name: x.clone() for name, x in tensors.items()}
    axes = dict.fromkeys(["q"] if case == "one_kv_head" else tensors, 0 if case == "batch" else 2)
    tensors["cache_seqlens"] = torch.tensor([5, 40])
    if case == "paged":
        tensors["page_table"] = torch.tensor([[1], [0]])
    for results, expected in pair.run(_decode, tensors, axes):
        torch.testing.assert_close(results, expected)


def _step(function, tensors, axes, options):
    """The output and the state after a step: on DTensors, and on whole tensors."""
    mesh = _mesh(tensors["state"].device.type)
    sharded = {
        name: _distribute(x.clone(), mesh, [Shard(axes[name]) if name in axes else Replicate()])
        for name, x in tensors.items()
    }
    out, expected = function(**sharded, **options), function(**tensors, **options)
    return (_whole(out), _whole(sharded["state"])), (expected, tensors["state"])


@pytest.mark.parametrize("split", ["batch", "heads"])
@pytest.mark.parametrize("name", ["delta", "conv"])
def test_steps_update_their_shard_of_the_state(pair, name, split):
    tensors = dense_calls(pair, 2)[name].tensors
    tensors["state"] = tensors.pop("initial_state")
    tensors = {n: x[:, 0] if n in _PER_TOKEN else x for n, x in tensors.items()}
    axes, options = dict.fromkeys((*_PER_TOKEN, "state"), 0), {}
    if split == "heads":
        axes = dict.fromkeys(axes, 1) | {"weight": 0, "bias": 0}
        options = {"state_indices": torch.tensor([1, -1])}
    function = fa_linear.causal_conv1d_step if name == "conv" else fa_linear.gated_delta_rule_step
    for results, expected in pair.run(_step, function, tensors, axes, options):
        torch.testing.assert_close(results, expected)


def _misuse():
    mesh, plain = _mesh("cpu"), torch.zeros(4, 4, 4, 4)
    q = _distribute(plain, mesh, [Shard(2)])
    with pytest.raises(TypeError, match="k must be a DTensor because q is one"):
        fa.attention(q, plain, q)
    with pytest.raises(ValueError, match="dropout_p must be 0 with DTensors"):
        fa.attention(q, q, q, dropout_p=0.1)
    x = _distribute(plain[0, 0], mesh, [Replicate()])
    with pytest.raises(ValueError, match="state is updated in place"):
        fa_linear.causal_conv1d_step(x, _distribute(plain[0], mesh, [Shard(2)]), x)


def test_errors(four_cpus):
    four_cpus.run(_misuse)


OURS_FIRST = """
import sys
import torch
import fa_core, fa_linear

q = torch.ones(1, 2, 1, 4)
fa_core.attention(q, q, q)
assert not {"torch.distributed.tensor", "torch._dynamo", "fa_core.distributed"} & set(sys.modules)
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=0, world_size=1)
q = DTensor.from_local(q, init_device_mesh("cpu", (1,)), [Shard(2)])
assert fa_core.attention(q, q, q).placements == (Shard(2),)
assert fa_linear.gated_delta_rule(q, q, q, -q[..., 0], q[..., 0]).placements == (Shard(2),)
torch.distributed.destroy_process_group()
"""


def test_the_rules_need_no_import_and_cost_none(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    subprocess.run([sys.executable, "-c", OURS_FIRST, str(tmp_path / "store")], check=True)
