"""What `register` changes, and what it leaves alone."""

import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from fa_core.integrations.transformers import keywords, register

from .families import HYBRIDS, config_of, language_model
from .harness import DEVICE, DTYPE, check, padding_mask, positions, tokens, variant
from .test_generate import generate

PREFILL = {"conv_forward", "gated_delta_rule_forward", "norm_forward"}
DECODE = {"conv_step", "delta_step", "norm_forward"}
ATTENTION = {"attend"}


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("fa_"):
            self.names.add(op.name().partition("::")[2])
        return op(*args, **(kwargs or {}))


@torch.no_grad()
def ops_of(model, input_ids, **inputs):
    with OurOps() as ops:
        result = model(input_ids, **inputs)
    return ops.names, result


def unwrap(monkeypatch, model):
    """Undo `register` for this model's classes."""
    for module in (model.model, model.model.layers[0].linear_attn):
        monkeypatch.setattr(type(module), "forward", type(module).forward.fa_core_stock)


def test_importing_fa_core_does_not_import_transformers():
    code = "import sys, fa_core, fa_core.integrations; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_registering_twice_wraps_once():
    forward = transformers.Qwen3_5TextModel.forward
    register()
    assert transformers.Qwen3_5TextModel.forward is forward


@pytest.mark.parametrize("family", HYBRIDS)
def test_linear_layers_run_on_fa_linear(family):
    model = variant(language_model(family), "fa_core")
    ops, result = ops_of(model, tokens(2, 5))
    assert ops == PREFILL | ATTENTION
    ops, _ = ops_of(model, tokens(2, 1), past_key_values=result.past_key_values)
    assert ops == DECODE | ATTENTION


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_other_implementations_are_untouched(family, implementation, monkeypatch):
    model = variant(variant(language_model(family), "fa_core"), implementation)
    inputs = {"input_ids": tokens(1, 9), "position_ids": positions([4, 5])}
    ops, result = ops_of(model, **inputs)
    assert not ops
    unwrap(monkeypatch, model)
    assert torch.equal(result.logits, ops_of(model, **inputs)[1].logits)


def test_a_checkpoint_loads_and_keeps_its_state_dict(tmp_path):
    stock = variant(language_model("qwen3_5"), "eager")
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="fa_core", dtype=DTYPE
    ).to(DEVICE)
    assert ops_of(model, tokens(1, 5))[0] == PREFILL | ATTENTION
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_model_that_is_built_by_its_constructor():
    model = transformers.Qwen3_5ForCausalLM(config_of("qwen3_5", attn_implementation="fa_core"))
    assert ops_of(model.to(DEVICE, DTYPE), tokens(1, 5))[0] == PREFILL | ATTENTION


def test_without_fa_linear(monkeypatch):
    stock = language_model("qwen3_5")
    unwrap(monkeypatch, stock)
    monkeypatch.setitem(sys.modules, "fa_linear", None)
    register()
    model = variant(stock, "fa_core")
    assert ops_of(model, tokens(1, 5))[0] == ATTENTION
    mask = padding_mask([6, 3], "left")
    check(stock, lambda model: generate(model, tokens(2, 6), 2, attention_mask=mask))
    with pytest.raises(ValueError, match=r"would leak.*pip install"):
        model(tokens(1, 9), position_ids=positions([4, 5]))
    past, mask = model(tokens(1, 2)).past_key_values, torch.ones(1, 6, device=DEVICE)
    mask[0, 3] = 0  # between the cached sequence's last token and a new sequence
    with pytest.raises(ValueError, match="would leak"):
        model(tokens(1, 4), mask, torch.tensor([[2, 0, 0, 1]], device=DEVICE), past)


def test_a_model_with_its_own_attention_is_refused():
    config = transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1)
    with pytest.raises(ValueError, match="does not use transformers' attention interface"):
        transformers.AutoModel.from_config(config, attn_implementation="fa_core")
    assert transformers.AutoModel.from_config(config, attn_implementation="eager")


@pytest.mark.parametrize(
    ("family", "receiver"), [("qwen2", "Qwen2Attention"), ("qwen3_5", "Qwen3_5GatedDeltaNet")]
)
def test_an_unknown_argument_is_refused_until_it_is_named(family, receiver, monkeypatch):
    monkeypatch.setattr(keywords, "_harmless", set(keywords._harmless))
    model = variant(language_model(family), "fa_core")
    with pytest.raises(NotImplementedError, match=f"argument memory that {receiver} got"):
        model(tokens(1, 5), memory=object())
    register(ignored_arguments=["memory"])
    assert torch.equal(model(tokens(1, 5), memory=object()).logits, model(tokens(1, 5)).logits)


def test_the_mask_function_refuses_an_unknown_argument():
    create = transformers.AttentionMaskInterface()["fa_core"]
    with pytest.raises(NotImplementedError, match="argument stride that the mask function got"):
        create(batch_size=1, q_length=2, kv_length=2, stride=2)


@pytest.mark.parametrize(
    "options", [{"packing_by_positions": "no"}, {"ignored_arguments": "memory"}], ids=str
)
def test_a_wrong_option(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        register(**options)


@pytest.mark.both_ends
def test_releases_outside_the_tested_range(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        register()
    # By the name that our code holds, because transformers replaces its module as it loads.
    release = "fa_core.integrations.transformers.transformers.__version__"
    monkeypatch.setattr(release, "5.100.0.dev0")
    with pytest.warns(UserWarning, match="not with 5.100.0.dev0"):
        register()
    monkeypatch.setattr(release, "5.9.0")
    with pytest.raises(ImportError, match=r"5\.17\.0 or later"):
        register()
