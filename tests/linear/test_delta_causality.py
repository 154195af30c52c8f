"""Later tokens, such as padding that was never written, change no earlier output."""

import pytest
import torch

from . import compare, delta_harness, delta_oracle

FIRST_BAD = 90


@pytest.mark.parametrize("normalize_qk", [False, True], ids=["plain", "normalized"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf], ids=str)
@pytest.mark.parametrize("names", ["q", "k", "v", "g", "beta", "q k v g beta"])
def test_values_that_are_not_finite_reach_no_earlier_output(device, names, value, normalize_qk):
    inputs = delta_harness.make_inputs(device, length=100, normalize_qk=normalize_qk)
    before = inputs.map(torch.Tensor.cpu).map(lambda x: x[:, :FIRST_BAD], delta_harness.PER_TOKEN)
    wide = before.map(torch.Tensor.double)
    exact, _ = delta_oracle.evaluate(delta_oracle.recurrence, wide, torch.float64)
    plain, _ = delta_oracle.evaluate(delta_oracle.chunked, before, inputs.q.dtype)
    for name in names.split():
        getattr(inputs, name)[:, FIRST_BAD:] = value
    out, _ = delta_harness.call(inputs)
    compare.assert_matches({"out": out[:, :FIRST_BAD]}, {"out": exact}, {"out": plain})


def test_nan_is_not_hidden_from_its_own_token_or_from_later_ones(device):
    inputs = delta_harness.make_inputs(device, length=150)
    inputs.v[:, FIRST_BAD] = torch.nan
    out, state = delta_harness.call(inputs)
    assert out[:, :FIRST_BAD].isfinite().all()
    assert out[:, FIRST_BAD:].isnan().all() and state.isnan().all()
