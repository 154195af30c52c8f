"""The delta-rule hybrids beside Qwen's, which `register` finds by what their layers call."""

import copy
import functools
import importlib
import inspect

import pytest
import torch
import transformers

import fa_linear
from fa_core.integrations.transformers import families, hybrids
from fa_linear.integrations.transformers import gated_delta_net_forward

from .conftest import STOCK_FUNCTIONS
from .families import HYBRID, SMALL, build, heads
from .harness import (
    boundaries,
    check,
    one_by_one,
    padding_mask,
    positions,
    tokens,
    variant,
    with_gradients,
)
from .test_generate import generate
from .test_register import ATTENTION, PREFILL, ops_of

pytestmark = pytest.mark.both_ends

KDA = {
    **{name: HYBRID[name] for name in ("layer_types", "rms_norm_eps")},
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "linear_num_heads": 2,
    "linear_head_dim": 32,
    "mlp_layer_types": ["dense", "dense"],
}
OLMO = {"linear_key_head_dim": 24, "linear_value_head_dim": 48, "linear_allow_neg_eigval": True}
CONFIGS = {"kimi_linear": KDA, "olmo_hybrid": {**heads(2, 2, 16), **HYBRID, **OLMO}}
STOCK_KDA_FUNCTIONS = ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention")
every_family = pytest.mark.parametrize("family", CONFIGS)


@pytest.fixture(autouse=True)
def every_kernel(monkeypatch):
    monkeypatch.setenv("FA_SKIP_SELFTEST", "1")


@pytest.fixture(autouse=True)
def plain_stock(monkeypatch):
    """Where fla is installed, transformers binds its kernels. The oracle is plain PyTorch."""
    for family in CONFIGS:
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        for name in vars(module).keys() & {*STOCK_FUNCTIONS, *STOCK_KDA_FUNCTIONS}:
            monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))


@functools.cache
def language_model(family):
    config = transformers.AutoConfig.for_model(family, **SMALL | CONFIGS[family])
    model = build(transformers.AutoModelForCausalLM.from_config, config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("forget_gate.dt_bias"):  # from long memories to gates below -5
                parameter.copy_(torch.linspace(-4, 40, len(parameter)).relu() - 2)
    return model


@every_family
def test_padded_training(family):
    mask = padding_mask([21, 9], "right")

    def run(model):
        return with_gradients(model, model(tokens(2, 21), mask).logits[mask.bool()])

    check(language_model(family), run)


@every_family
@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
def test_packing(family, marks):
    lengths = [5, 1, 18]
    packing = {marks: (positions if marks == "position_ids" else boundaries)(lengths)}

    def run(model):
        return with_gradients(model, model(tokens(1, 24), **packing, use_cache=False).logits)

    check(language_model(family), run, one_by_one(tokens(1, 24), lengths))


@every_family
def test_generation(family):
    mask = padding_mask([6, 3], "left")
    check(language_model(family), lambda x: generate(x, tokens(2, 6), 3, attention_mask=mask))


@every_family
def test_the_layers_run_on_fa_linear(family):
    model = variant(language_model(family), "fa_core")
    ops, result = ops_of(model, tokens(2, 5))
    assert ops == PREFILL | ATTENTION
    ops, _ = ops_of(model, tokens(2, 1), past_key_values=result.past_key_values)
    step = "delta_steps" if family == "kimi_linear" else "delta_step"
    assert ops == {"conv_step", step, "norm_forward"} | ATTENTION
    assert not ops_of(variant(model, "eager"), tokens(2, 5))[0]


def test_a_layer_of_an_unknown_kind_stays_stock_and_refuses_a_packing(monkeypatch):
    monkeypatch.setattr("fa_linear.integrations.anatomy._ANATOMIES", ())
    model = variant(language_model("kimi_linear"), "fa_core")
    assert ops_of(model, tokens(1, 5))[0] == ATTENTION
    with pytest.raises(ValueError, match="would leak"):
        model(tokens(1, 9), position_ids=positions([4, 5]))
    with pytest.raises(TypeError, match="layer must be a delta-rule layer"):
        gated_delta_net_forward(model.model.layers[0].self_attn, torch.zeros(1, 5, 32))


def test_hybrids_that_also_choose_keys_are_not_taken_to_keep_sequences_apart():
    assert {"glm5_next", "qwen4_exp"} <= set(
        hybrids._delta_rule_families()
    ) - families.SEPARATED_HYBRIDS


@torch.no_grad()
def test_our_module_loads_kimi_linears_layer():
    stock = copy.deepcopy(language_model("kimi_linear").model.layers[0].self_attn)
    ours = fa_linear.nn.KimiDeltaAttention(32, 2, 32, eps=KDA["rms_norm_eps"])
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 20, 32, generator=torch.Generator().manual_seed(0))
    assert stock.forget_gate(x).min() < -5
    torch.testing.assert_close(ours(x), stock(x), rtol=1e-4, atol=1e-4)
