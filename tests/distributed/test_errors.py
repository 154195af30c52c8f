"""Bad calls give errors that name the cause, on every rank."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fa_core as fa

from . import calls
from .calls import attention_call, conv_call, delta_call, documents


def checking():
    return mock.patch.dict(os.environ, FA_CHECK_INPUTS="1")


def _error(function, arguments):
    try:
        function(**arguments)
    except (TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def _arguments(call):
    return calls.local_part(call).tensors | call.options


def _on_last_rank(arguments, change):
    if dist.get_rank() == dist.get_world_size() - 1:
        return arguments | CHANGES[change][1](arguments)
    return arguments


def _shorter(*names):
    return lambda given: {name: given[name][:, 2:] for name in names}


def _moved_boundary(given):
    return {"cu_seqlens": given["cu_seqlens"].clamp(min=2)}


CHANGES = {
    "length": (attention_call, _shorter("q", "k", "v"), "the shape of q"),
    "invalid_there": (attention_call, _shorter("v"), "the shape of v"),
    "dtype": (attention_call, lambda x: {"k": x["k"].half()}, "the dtype of k"),
    "causal": (attention_call, lambda x: {"causal": True}, "causal, but it is False on rank 0"),
    "window": (attention_call, lambda x: {"window": (3, None)}, "window, but it is None"),
    "layout": (attention_call, lambda x: {"layout": "striped"}, "layout"),
    "sinks": (attention_call, lambda x: {"sinks": x["q"][0, 0, :, 0]}, "sinks"),
    "not_a_tensor": (attention_call, lambda x: {"q": None}, "q, but it is a tensor"),
    "gradient": (attention_call, lambda x: {"v": x["v"].requires_grad_()}, "v, but it is a tensor"),
    "boundaries": (attention_call, _moved_boundary, "cu_seqlens[0], but it is 1 on rank 0 and 2"),
    "delta_length": (delta_call, _shorter("q", "k", "v", "g", "beta"), "the shape of q"),
    "delta_scale": (delta_call, lambda x: {"scale": 0.5}, "scale"),
    "conv_width": (conv_call, _shorter("weight"), "the shape of weight"),
    "conv_boundaries": (conv_call, _moved_boundary, "cu_seqlens[0]"),
}


def _disagree(call, change):
    with checking():
        return _error(calls.distributed(call), _on_last_rank(_arguments(call), change))


def _assert_all_name(errors, change):
    assert len(set(errors)) == 1
    assert errors[0].startswith(f"ValueError: all ranks must agree on {CHANGES[change][2]}")
    assert f"on rank {len(errors) - 1}" in errors[0]


@pytest.mark.parametrize("change", CHANGES)
def test_ranks_that_disagree(four_cpus, change):
    call = CHANGES[change][0](four_cpus, cu_seqlens=documents(four_cpus))
    _assert_all_name(four_cpus.run(_disagree, call, change), change)


def _disagree_compiled(call):
    torch.compiler.reset()
    function = torch.compile(
        calls.distributed(call), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    arguments = _arguments(call)
    unchecked = function(**arguments)
    with checking():
        assert torch.equal(function(**arguments), unchecked)
        return _error(function, _on_last_rank(arguments, "length"))


def test_compiled_code_checks_too(pair):
    call = attention_call(pair, method="ring", window=(5, 2), scale=0.3, return_lse=False)
    _assert_all_name(pair.run(_disagree_compiled, call), "length")


def _run_checked(call):
    with checking():
        return calls.run_sharded(call, "zigzag")


@pytest.mark.parametrize("make", [attention_call, delta_call, conv_call])
def test_ranks_that_agree(world, make):
    call = make(world, cu_seqlens=documents(world))
    calls.assert_matches(world.run(_run_checked, call), call)


def _refuse(call, changes):
    with checking():
        return _error(calls.distributed(call), _arguments(call) | changes)


@pytest.mark.parametrize(
    ("make", "sizes", "changes", "message"),
    [
        (attention_call, {}, {"layout": "striped"}, "ValueError: layout must be"),
        (attention_call, {}, {"method": "tree"}, "ValueError: method must be"),
        (attention_call, {}, {"group": "world"}, "TypeError: group must be"),
        (attention_call, {}, {"return_lse": 1}, "TypeError: return_lse must be"),
        (attention_call, {"heads": (6, 3)}, {"method": "heads"}, "multiple of 4 heads.*got 3"),
        (attention_call, {"shard": 3}, {"layout": "zigzag"}, "q must have an even number"),
        (attention_call, {"shard_k": 3}, {"layout": "zigzag"}, "k must have an even number"),
        (attention_call, {}, {"method": "ring", "backend": "none"}, "backend must be"),
        (attention_call, {}, {"cu_seqlens": torch.tensor([0, 4])}, "batch size must be 1"),
        (attention_call, {}, {"cu_seqlens": torch.zeros(2)}, "cu_seqlens must have an integer"),
        (attention_call, {}, {"cu_seqlens": torch.tensor(3)}, "cu_seqlens must have shape"),
        (attention_call, {"cu_seqlens": [0, 4], "shard_k": 2}, {}, "k must have q's 12 tokens"),
        (attention_call, {"cu_seqlens": [0, 49]}, {"method": "ring"}, "past the tensor's 48 rows"),
        (delta_call, {"cu_seqlens": [0, 30, 20]}, {}, "cu_seqlens must not decrease"),
        (delta_call, {"shard": 3}, {"layout": "zigzag"}, "q must have an even number"),
        (delta_call, {}, {"g": None}, "TypeError: g must be a tensor"),
        (conv_call, {"shard": 3}, {"layout": "zigzag"}, "x must have an even number"),
        (conv_call, {}, {"activation": "relu"}, "activation must be"),
    ],
)
def test_bad_arguments(four_cpus, make, sizes, changes, message):
    for error in four_cpus.run(_refuse, make(four_cpus, **sizes), changes):
        assert re.search(message, error)


def _misuse_the_helpers():
    x = torch.zeros(1, 12)
    with checking():
        return [
            _error(fa.distributed.shard, {"x": x, "layout": "zigzag"}),
            _error(fa.distributed.shard, {"x": x, "dim": 2}),
            _error(fa.distributed.unshard, {"x": x[:, dist.get_rank() :]}),
        ]


def test_bad_arguments_to_the_helpers(four_cpus):
    for uneven, axis, unequal in four_cpus.run(_misuse_the_helpers):
        assert "multiple of 8 tokens on axis 1" in uneven
        assert "dim must be an axis of x" in axis
        assert "agree on the shape of x" in unequal


def test_without_a_process_group():
    q = torch.zeros(1, 2, 1, 4)
    with pytest.raises(RuntimeError, match="init_process_group"):
        fa.distributed.attention(q, q, q)
