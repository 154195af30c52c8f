"""A backend from outside the repository, written only against `fa_core.backend`."""

TOY = """
import torch

from fa_core.backend import Backend, Plan, Results

calls = []


class ToyPlan(Plan):
    def forward(self, call):
        calls.append(call)
        scores = torch.einsum("bqhd,bkhd->bqhk", call.q, call.k) * call.scale
        if call.softcap:
            scores = (scores / call.softcap).tanh() * call.softcap
        out = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), call.v)
        return Results(out.contiguous(), scores.logsumexp(-1).mT.contiguous())


class Toy(Backend):
    api_version = 1
    features = frozenset({"softcap"})

    def plan(self, problem, device):
        return ToyPlan()


backend = Toy()
"""

USE = """
import sys

import pytest
import torch

import fa_core as fa

assert "toy_attention" not in sys.modules
q, k, v = torch.randn(3, 2, 5, 4, 8)
for options in ({}, {"softcap": 0.5}):
    options["return_lse"] = True
    expected = fa.attention(q, k, v, backend="reference", **options)
    torch.testing.assert_close(fa.attention(q, k, v, backend="toy", **options), expected)
assert fa.explain(q, k, v, backend="toy").plan == "ToyPlan"

unlisted = {
    "window": {"causal": True},
    "sinks": {"sinks": torch.zeros(4)},
    "bias": {"bias": torch.zeros(5, 5)},
    "dropout": {"dropout_p": 0.5},
    "backward": {"q": q.clone().requires_grad_()},
}
for feature, options in unlisted.items():
    with pytest.raises(ValueError, match=f"toy: it does not support {feature}$"):
        fa.attention(**{"q": q, "k": k, "v": v, **options}, backend="toy")
print([call.softcap for call in sys.modules["toy_attention"].calls])
"""


def test_it_runs_calls_and_is_declined_each_option_that_it_does_not_list(site):
    site.install(site.project("toy-attention", "1.0", TOY, backend="toy"))
    assert site.python("-c", USE).strip() == "[0.0, 0.5]"
