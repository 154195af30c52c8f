"""The sharded functions trace as one graph, and read no device value on the host."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import fa_core as fa
from fa_core.backend import collectives
from fa_core.distributed import ring, ring_ops
from fa_core.distributed.blocks import Outputs

from . import calls
from .calls import attention_call, conv_call, delta_call

RANKS_EXCHANGE = {"_c10d_functional.all_to_all_single.default"}
CASES = {
    "heads": (attention_call, {"causal": True, "sinks": True, "key_range": True}, RANKS_EXCHANGE),
    "ring": (
        attention_call,
        {"heads": (2, 1), "window": (9, 0), "sinks": True},
        {"fa_core.ring_attend.default", "fa_core.ring_attend_backward.default"},
    ),
    "delta": (delta_call, {}, RANKS_EXCHANGE),
    "conv": (conv_call, {}, RANKS_EXCHANGE),
}


def _run_traced(calls_in_turn):
    """Each call's results, and the ops in each forward and backward graph."""
    graphs = []

    def record(graph, example_inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record)
    compiled = torch.compile(calls.distributed(calls_in_turn[0]), fullgraph=True, backend=backend)

    def with_any_length(**arguments):
        for name in arguments.keys() & calls.TOKEN_AXES.keys():
            torch._dynamo.maybe_mark_dynamic(arguments[name], 1)
        return compiled(**arguments)

    results = [calls.run_sharded(x, function=with_any_length) for x in calls_in_turn]
    return results, graphs


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_packed_shards_of_two_lengths(pair, name):
    make, options, expected_ops = CASES[name]
    two_calls = [make(pair, shard=n, cu_seqlens=[1, 3, n + 5, 2 * n], **options) for n in (22, 26)]
    answers = pair.run(_run_traced, two_calls)
    for turn, call in enumerate(two_calls):
        calls.assert_matches([results[turn] for results, _ in answers], call)
    for _, (forward, backward) in answers:
        assert expected_ops <= forward | backward


@pytest.mark.parametrize("cu_seqlens", [None, [1, 3, 40]], ids=["dense", "packed"])
@pytest.mark.parametrize("name", CASES)
def test_no_value_is_read_on_the_host(four_cpus, name, cu_seqlens):
    """Meta tensors have no values, and do not mix with the CPU's."""
    make, options, _ = CASES[name]
    call = make(four_cpus, cu_seqlens=cu_seqlens, **options).map(lambda _, x: x.to("meta"))
    with (
        mock.patch.object(collectives, "resolve", return_value=collectives.Group("none", 1, 4)),
        mock.patch.object(ring_ops, "attend", _ring_both_ways),
    ):
        function = functools.partial(calls.distributed(call), layout="zigzag")
        results = calls.differentiate(function, call)
    assert results["out"].shape == call.gradients["out"].shape


def _ring_both_ways(call, layout, attend=ring_ops.attend):
    """The ring's own code first, which on meta tensors the ops would pass over."""
    with torch.no_grad():
        out, lse = ring.forward(call, layout)
        ring.backward(call, layout, Outputs(out, lse, out, lse))
    return attend(call, layout)


def _hybrid(x, weight, g, beta, *, layout, group):
    where = {"layout": layout, "group": group}
    mixed = fa.linear.distributed.causal_conv1d(x, weight, **where).unflatten(2, (2, -1))
    mixed = fa.linear.distributed.gated_delta_rule(
        mixed, mixed, mixed, g, beta, normalize_qk=True, **where
    )
    one_head = mixed[:, :, :1]
    mixed = fa.distributed.attention(mixed, one_head, one_head, causal=True, method="ring", **where)
    return fa.distributed.attention(mixed, mixed, mixed, causal=True, **where)


def _run_hybrid(call, backend):
    torch.compiler.reset()
    return [
        calls.run_sharded(call, "zigzag", group=dist.group.WORLD, function=function)
        for function in (_hybrid, torch.compile(_hybrid, fullgraph=True, backend=backend))
    ]


def test_a_zigzag_hybrid_stack_is_one_graph(smallest):
    conv = conv_call(smallest, dim=16 if smallest.device == "cpu" else 128, states=False)
    gates = {name: delta_call(smallest).tensors[name] for name in ("g", "beta")}
    tensors = {"x": conv.tensors["x"], "weight": conv.tensors["weight"], **gates}
    call = calls.Call("hybrid", tensors, {}, {"out": conv.gradients["out"].unflatten(2, (2, -1))})
    backend = "aot_eager" if smallest.device == "cpu" else "inductor"  # g++ takes too long
    for eager, compiled in smallest.run(_run_hybrid, call, backend):
        # Fused code leaves out roundings, and each of the four layers passes the difference on.
        tolerance = 1e-11 if smallest.device == "cpu" else 4 * torch.finfo(torch.bfloat16).eps
        for name, x in eager.items():
            assert (compiled[name] - x).norm() <= tolerance * x.norm(), name
