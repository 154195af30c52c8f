"""fla's own chunked delta rule and KDA after `register()`, on the GPU if there is one."""

import inspect
from types import SimpleNamespace

import fla.ops.kda
import pytest
import torch
from fla.ops.gated_delta_rule import chunk, chunk_gated_delta_rule
from fla.ops.kda import chunk as kda_chunk
from fla.ops.kda import chunk_kda

from fa_core.backend.compiler import loaded_kernel_count
from fa_core.backend.selftest import KernelFamily
from fa_linear.compat import fla as drop_in
from fa_linear.integrations.fla import register

from ..linear import delta_harness

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLA_RAN = "fla's own kernels"


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    register()
    monkeypatch.setattr(chunk.ChunkGatedDeltaRuleFunction, "apply", lambda *_: FLA_RAN)
    monkeypatch.setattr(kda_chunk.ChunkKDAFunction, "apply", lambda *_: FLA_RAN)
    monkeypatch.setenv("FA_SKIP_SELFTEST", "1")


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


def test_kda():
    def through_fla(x):
        return chunk_kda(*x[:5], None, x.initial_state, True, True, cu_seqlens=x.cu_seqlens)

    x = inputs(cu_seqlens=[0, 3, 70], normalize_qk=True, kda=True)
    delta_harness.assert_matches(delta_harness.differentiate(through_fla, x), x)
    with torch.no_grad():
        assert chunk_kda(*x[:5], return_intermediate_states=True) is FLA_RAN


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_kdas_raw_gates_mean_what_they_do_in_fla(lower_bound):
    q, k, v, g, beta = inputs(kda=True)[:5]
    raw, A_log = 100 * g + 1, torch.tensor([0.1, -0.3], device=DEVICE)
    gates = {"A_log": A_log, "dt_bias": torch.linspace(-2, 2, g[0, 0].numel(), device=DEVICE)}
    if lower_bound is None:
        g = fla.ops.kda.gate.naive_kda_gate(raw, **gates)
    else:
        g = fla.ops.kda.gate.naive_kda_lowerbound_gate(raw, **gates, lower_bound=lower_bound)
    out, _ = chunk_kda(
        q, k, v, raw, beta, use_gate_in_kernel=True, lower_bound=lower_bound, **gates
    )
    assert torch.equal(out, chunk_kda(q, k, v, g, beta)[0])


def test_a_gpu_leaves_kda_to_fla_if_our_kernels_fail_their_self_test(monkeypatch):
    monkeypatch.setattr(KernelFamily, "works", lambda family, device: False)
    assert (chunk_kda(*inputs(kda=True)[:5]) is FLA_RAN) == (DEVICE == "cuda")


@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
def test_kdas_positional_parameters_are_flas(name):
    def positional(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(x.name, x.default) for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    assert positional(drop_in) == positional(fla.ops.kda)
