"""Whole calls with their incoming gradients, run on one process or on a world's shards."""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.functional import logsigmoid, normalize

import fa_core as fa
import fa_linear

from ..conformance import harness as attention_harness
from ..linear import compare, delta_harness
from .world import assert_kernels_ran

LAYOUTS = ("contiguous", "zigzag")
RESULTS = {
    "attention": ("out", "lse"),
    "gated_delta_rule": ("out", "final_state"),
    "causal_conv1d": ("out", "final_state"),
}
TOKEN_AXES = dict.fromkeys(("q", "k", "v", "g", "beta", "x", "key_range", "out"), 1) | {"lse": 2}


class Call(NamedTuple):
    function: str
    tensors: dict
    options: dict
    gradients: dict  # of the results that the loss uses, by their names

    def map(self, function):
        """With `function(name, tensor)` in place of each tensor."""
        tensors, gradients = (
            {name: function(name, x) for name, x in part.items()}
            for part in (self.tensors, self.gradients)
        )
        return self._replace(tensors=tensors, gradients=gradients)


def shard_length(world):
    """On a GPU a zigzag chunk has more than one tile, and a ragged end."""
    return 12 if world.device == "cpu" else 300


def documents(world):
    """Boundaries with padding at both ends, an empty document, and one on every rank."""
    total = shard_length(world) * world.size
    return [1, 3, 3, total - 5, total - 4, total - 2]


def aligned_documents(world):
    """Boundaries on the cuts and beside them."""
    half, total = shard_length(world) // 2, shard_length(world) * world.size
    return sorted([0, 0, half, half, half + 1, 2 * half, total - half - 1, total, total])


def _precision(world, dtype):
    dtype = dtype or (torch.float64 if world.device == "cpu" else torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    wide = torch.promote_types(dtype, torch.float32)
    return dtype, lambda *shape: torch.randn(shape, generator=generator, dtype=wide)


def _tokens(world, cu_seqlens, shard, batch):
    """`(batch, total)`, the number of sequences, and the tensor of boundaries if there is one."""
    total = (shard_length(world) if shard is None else shard) * world.size
    if cu_seqlens is None:
        return (batch, total), batch, {}
    return (1, total), len(cu_seqlens) - 1, {"cu_seqlens": torch.tensor(cu_seqlens).int()}


def attention_call(
    world,
    *,
    heads=None,
    batch=2,
    shard=None,
    shard_k=None,
    dtype=None,
    cu_seqlens=None,
    key_range=False,
    sinks=False,
    return_lse=True,
    **options,
):
    dtype, randn = _precision(world, dtype)
    rows, _, tensors = _tokens(world, cu_seqlens, shard, batch)
    keys = rows if shard_k is None else (rows[0], shard_k * world.size)
    heads, kv_heads = heads or (2 * world.size, world.size)
    dim, dim_v = (8, 6) if world.device == "cpu" else (64, 64)
    tensors |= {
        "q": randn(*rows, heads, dim).to(dtype),
        "k": randn(*keys, kv_heads, dim).to(dtype),
        "v": randn(*keys, kv_heads, dim_v).to(dtype),
    }
    if key_range:  # some empty, some past the ends
        middle = torch.tensor([0.2, 0.7]) * keys[1]
        tensors["key_range"] = (middle + randn(*rows, 2) * keys[1] / 3).long()
    if sinks:
        tensors["sinks"] = randn(heads) + 2
    gradients = {"out": randn(*rows, heads, dim_v).to(dtype)}
    if return_lse:
        gradients["lse"] = randn(rows[0], heads, rows[1])
    return Call("attention", tensors, options | {"return_lse": return_lse}, gradients)


def delta_call(
    world, *, heads=(1, 2), batch=2, shard=None, dtype=None, cu_seqlens=None, states=True, **options
):
    """The state lasts: it crosses every rank with a good part of its size."""
    dtype, randn = _precision(world, dtype)
    rows, sequences, tensors = _tokens(world, cu_seqlens, shard, batch)
    dk, dv = (16, 6) if world.device == "cpu" else (128, 128)
    q, k = (randn(*rows, heads[0], dk) for _ in range(2))
    if not options.get("normalize_qk"):
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
    tensors |= {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": randn(*rows, heads[1], dv).to(dtype),
        "g": logsigmoid(randn(*rows, heads[1])) / max(rows[1], 1),
        "beta": randn(*rows, heads[1]).sigmoid(),
    }
    gradients = {"out": randn(*rows, heads[1], dv).to(dtype)}
    if states:
        tensors["initial_state"] = randn(sequences, heads[1], dk, dv) / 2
        gradients["final_state"] = randn(sequences, heads[1], dk, dv) * dk**-0.5
    return Call("gated_delta_rule", tensors, options | {"return_final_state": states}, gradients)


def conv_call(
    world, *, dim=5, width=4, batch=2, shard=None, dtype=None, cu_seqlens=None, states=True
):
    dtype, randn = _precision(world, dtype)
    rows, sequences, tensors = _tokens(world, cu_seqlens, shard, batch)
    tensors |= {"x": randn(*rows, dim).to(dtype), "weight": randn(dim, width), "bias": randn(dim)}
    gradients = {"out": randn(*rows, dim).to(dtype)}
    if states:
        tensors["initial_state"] = randn(sequences, dim, width - 1)
        gradients["final_state"] = randn(sequences, dim, width - 1)
    options = {"activation": "silu", "return_final_state": states}
    return Call("causal_conv1d", tensors, options, gradients)


def differentiate(function, call):
    """The results by name, and the gradient of each float input as `d` and its name."""
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in call.tensors.items()
        if x.is_floating_point()
    }
    values = function(**(call.tensors | leaves), **call.options)
    values = values if isinstance(values, tuple) else (values,)
    results = dict(zip(RESULTS.get(call.function, ("out",)), values, strict=False))
    outputs = [results[name] for name in call.gradients]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), list(call.gradients.values()))
    results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def _one_attention(q, k, v, cu_seqlens=None, key_range=None, **options):
    if cu_seqlens is None:
        return fa.attention(q, k, v, key_range=key_range, **options)
    key_range = None if key_range is None else key_range[0]
    results = fa.attention_varlen(
        q[0], k[0], v[0], cu_seqlens, cu_seqlens, key_range=key_range, **options
    )
    return tuple(x[None] for x in results) if options["return_lse"] else results[None]


def single_device(call):
    return _one_attention if call.function == "attention" else getattr(fa_linear, call.function)


def distributed(call):
    return getattr((fa if call.function == "attention" else fa_linear).distributed, call.function)


def local_part(call, layout="contiguous", group=None):
    """This rank's arguments. The ranks' losses add up to the call's."""

    def part(name, x):
        if name in TOKEN_AXES:
            return fa.distributed.shard(x, TOKEN_AXES[name], layout=layout, group=group)
        if name == "final_state":  # every rank has it, and each one's loss takes some elements
            owner = torch.arange(x.numel(), device=x.device).view(x.shape)
            return x * (owner % dist.get_world_size(group) == dist.get_rank(group))
        return x

    return call.map(part)


def run_sharded(call, layout="contiguous", group=None, function=None, **options):
    """On a rank: run its shards, and put the whole results together."""
    function = function or distributed(call)
    function = functools.partial(function, layout=layout, group=group, **options)
    results = differentiate(function, local_part(call, layout, group))
    if results["out"].numel() and options.get("backend") != "reference":
        assert_kernels_ran(results["out"])
    assert results["out"].is_contiguous()
    for name, x in results.items():
        axis = TOKEN_AXES.get(name.removeprefix("d"))
        if axis is not None:
            results[name] = fa.distributed.unshard(x, axis, layout=layout, group=group)
        elif name != "final_state":
            results[name] = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(results[name], group=group)
    return results


def check(world, call, layout="contiguous", **options):
    __tracebackhide__ = True
    assert_matches(world.run(run_sharded, call, layout, **options), call)


def assert_matches(results_by_rank, call):
    """float64 results are one process's. Others meet the bounds that one device's must meet."""
    __tracebackhide__ = True
    for first, second in itertools.pairwise(results_by_rank):
        compare.assert_identical(second, first)
    results = results_by_rank[0]
    if results["out"].dtype == torch.float64:
        expected = differentiate(single_device(call), call)
        torch.testing.assert_close(results, expected, rtol=1e-11, atol=1e-11)
    elif call.function == "attention":
        _assert_attention_matches(results, call)
    elif call.function == "gated_delta_rule":
        gradients = {f"d{name}": x for name, x in call.gradients.items()}
        options = {name: x for name, x in call.options.items() if name != "return_final_state"}
        inputs = delta_harness.Inputs(**call.tensors, **gradients, **options)
        delta_harness.assert_matches(results, inputs)
    else:
        wide = call.map(lambda _, x: x.double() if x.is_floating_point() else x)
        exact, plain = (differentiate(single_device(call), x) for x in (wide, call))
        compare.assert_matches(results, exact, plain, dtype=results["out"].dtype)


def _assert_attention_matches(results, call):
    __tracebackhide__ = True
    tensors = call.tensors | {f"d{name}": x for name, x in call.gradients.items()}
    if "cu_seqlens" in tensors:
        cu_seqlens = tensors.pop("cu_seqlens")
        tensors, results = (
            {name: x[0] if x.ndim > 1 else x for name, x in part.items()}
            for part in (tensors, results)
        )
        tensors |= {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    attention_harness.assert_matches(results, attention_harness.Inputs(**tensors), **call.options)
