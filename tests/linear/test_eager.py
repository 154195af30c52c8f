"""An eager call goes round the dispatcher and skips repeated checks, and nobody can tell."""

import pytest
import torch
from torch.profiler import profile

from fa_linear import eager, gated_delta_rule_step

from ..conformance.test_compile import CustomOpCalls
from .delta_harness import assert_identical, call, make_inputs, run
from .test_step import make_case


def test_results_are_those_of_the_ops(device):
    inputs = make_inputs(device, length=9, cu_seqlens=[0, 4, 9])
    with CustomOpCalls() as recorder:
        through_ops = run(inputs)
    assert len(recorder.calls) == 2
    assert_identical(run(inputs), through_ops)


@pytest.mark.parametrize(
    "shape",
    [{"length": 9}, {"length": 9, "cu_seqlens": [0, 4, 9]}, {"batch": 1, "length": 2300}],
    ids=["dense", "packed", "split"],
)
def test_a_repeated_rule_reads_its_own_tensors_and_options(device, shape):
    for seed, scale in enumerate((None, 0.5, None)):
        inputs = make_inputs(device, **shape, seed=seed, normalize_qk=seed == 1)
        inputs = inputs._replace(scale=scale, **{"dfinal_state": None} if seed == 2 else {})
        with CustomOpCalls():
            expected = call(inputs)
        torch.testing.assert_close(call(inputs), expected, rtol=0, atol=0)
    assert len(eager._prepared) == 1


@pytest.mark.parametrize("has_seq", [False, True])
def test_so_does_a_repeated_step(device, has_seq):
    for seed, scale in enumerate((None, 0.5, None)):
        case = make_case(device, slots=[seed, -1, 5], seed=seed)
        case |= {"scale": scale, "normalize_qk": seed == 1}
        case["state_indices"] = case["state_indices"].int()
        if has_seq:
            case |= {name: case[name][:, None] for name in ("q", "k", "v", "g", "beta")}
        state, version = case["state"].clone(), case["state"]._version
        with CustomOpCalls():
            expected = gated_delta_rule_step(**case | {"state": state})
        assert torch.equal(gated_delta_rule_step(**case), expected)
        assert torch.equal(case["state"], state) and case["state"]._version > version
    assert len(eager._prepared) == 1


def test_a_repeated_step_is_still_checked(device, monkeypatch):
    case = make_case(device, slots=[0, 1, 2])
    case["state_indices"] = case["state_indices"].int()
    gated_delta_rule_step(**case)
    with pytest.raises(TypeError, match="normalize_qk"):
        gated_delta_rule_step(**case | {"normalize_qk": 1})
    with pytest.raises(RuntimeError, match="requires a gradient"):
        gated_delta_rule_step(**case | {"q": case["q"].clone().requires_grad_()})
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="a place of its own"):
        gated_delta_rule_step(**case | {"state_indices": torch.zeros_like(case["state_indices"])})


def test_a_profiler_sees_the_ops():
    with profile() as trace:
        run(make_inputs("cpu", length=3))
        gated_delta_rule_step(**make_case("cpu", dims=(4, 4)))
    ops = ("gated_delta_rule_forward", "gated_delta_rule_backward", "delta_step")
    assert {f"fa_linear::{name}" for name in ops} <= {event.name for event in trace.events()}


def test_a_negated_view_counts_as_its_values():
    inputs = make_inputs("cpu", length=3)
    assert torch.equal(call(inputs._replace(g=(-inputs.g)._neg_view()))[0], call(inputs)[0])


def test_an_accepted_call_does_not_excuse_a_similar_one():
    inputs = make_inputs("cpu", length=3)
    call(inputs)
    for error, change in [
        (TypeError, {"k": inputs.k.half()}),
        (ValueError, {"g": inputs.g.mT}),
        (ValueError, {"beta": inputs.beta.to("meta")}),
        (TypeError, {"normalize_qk": 0}),
    ]:
        for _ in range(2):
            with pytest.raises(error):
                call(inputs._replace(**change))
    with torch.autocast("cpu", torch.float16):
        assert call(inputs)[0].dtype == torch.float16
    assert call(inputs)[0].dtype == torch.bfloat16
