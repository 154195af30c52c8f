"""An eager call goes round the dispatcher and skips repeated checks, and nobody can tell."""

import pytest
import torch
from torch.profiler import profile

from fa_linear import gated_delta_rule_step

from ..conformance.test_compile import CustomOpCalls
from .delta_harness import assert_identical, call, make_inputs, run
from .test_step import make_case


def test_results_are_those_of_the_ops(device):
    inputs = make_inputs(device, length=9, cu_seqlens=[0, 4, 9])
    with CustomOpCalls() as recorder:
        through_ops = run(inputs)
    assert len(recorder.calls) == 2
    assert_identical(run(inputs), through_ops)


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
