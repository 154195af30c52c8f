"""fla's own `chunk_gated_delta_rule` after `register()`, on the GPU if there is one."""

from types import SimpleNamespace

import pytest
import torch
from fla.ops.gated_delta_rule import chunk, chunk_gated_delta_rule

from fa_core.backend.compiler import loaded_kernel_count
from fa_linear.compat import fla as drop_in
from fa_linear.integrations.fla import register

from ..linear import delta_harness

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLA_RAN = "fla's own kernels"


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    register()
    monkeypatch.setattr(chunk.ChunkGatedDeltaRuleFunction, "apply", lambda *_: FLA_RAN)


def inputs(**options):
    return delta_harness.make_inputs(DEVICE, length=70, **options)


@pytest.mark.parametrize("v_first", [False, True])
def test_results_and_gradients(v_first):
    def through_fla(x):
        initial = x.initial_state.mT if v_first else x.initial_state
        options = {"state_v_first": v_first, "cu_seqlens": x.cu_seqlens}
        out, state = chunk_gated_delta_rule(*x[:5], None, initial, True, True, **options)
        return out, state.mT if v_first else state

    x = inputs(cu_seqlens=[0, 3, 70], dims=(64, 32), normalize_qk=True)
    delta_harness.assert_matches(delta_harness.differentiate(through_fla, x), x)
    assert DEVICE == "cpu" or loaded_kernel_count() > 0


def test_gates_in_the_kernel():
    x, per_head = inputs(), torch.tensor([0.1, -0.3], device=DEVICE)
    gates = {"use_gate_in_kernel": True, "A_log": per_head, "dt_bias": -per_head}
    gates |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    out, state = chunk_gated_delta_rule(*x[:5], **gates)
    assert state is None and torch.equal(out, drop_in.chunk_gated_delta_rule(*x[:5], **gates)[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"cp_context": SimpleNamespace(cu_seqlens=[0, 70], cu_seqlens_cpu=None)},
        lambda x: {"return_intermediate_states": True},
        lambda x: {"of_a_later_release": 1},
        lambda x: {"g": None},
        lambda x: {"v": x.v.half()},
    ],
    ids=["cp_context", "intermediate_states", "unknown_keyword", "no_decay", "mixed_dtypes"],
)
@torch.no_grad()
def test_what_we_cannot_honour_goes_to_fla(change):
    x = inputs(batch=1)
    tensors = dict(zip(x._fields[:5], x, strict=False))
    assert chunk_gated_delta_rule(**tensors | change(x)) is FLA_RAN


def test_the_limits_of_the_kernels():
    for x in (inputs(dtype=torch.float32), inputs(dims=(16, 272))):
        assert (chunk_gated_delta_rule(*x[:5]) is FLA_RAN) == (DEVICE == "cuda")
    assert chunk_gated_delta_rule(*(t.to("meta") for t in x[:5])) is FLA_RAN


def test_autocast_does_not_change_the_dtype():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert chunk_gated_delta_rule(*inputs(dtype=torch.float32)[:5]) is FLA_RAN
        assert chunk_gated_delta_rule(*inputs()[:5])[0].dtype == torch.bfloat16


def test_the_switches(monkeypatch):
    monkeypatch.setenv("FLA_FA_LINEAR", "0")
    assert chunk_gated_delta_rule(*inputs()[:5]) is FLA_RAN
    monkeypatch.setenv("FLA_DISABLE_BACKEND_DISPATCH", "1")
    with pytest.raises(RuntimeError, match="FLA_DISABLE_BACKEND_DISPATCH"):
        register()
