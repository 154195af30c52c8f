"""Tiny random models with the head dims and the grouping of the real ones."""

import functools

import torch
import transformers

from .harness import VOCABULARY

WINDOW = 8

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    # Large enough that attention is far from uniform, so that a wrong mask or scale shows.
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# The linear layers have the real dims and two value heads to a key head, but fewer heads.
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    # A sequence's first output is v times q.k, which may nearly vanish. With the usual 1e-6 the
    # norm then magnifies that one token's rounding until it decides the error of every gradient.
    "rms_norm_eps": 1e-3,
}
# Every token uses every expert, so that rounding cannot change a route.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_MOE = {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 16}


def heads(query, key_value, dim):
    return {"num_attention_heads": query, "num_key_value_heads": key_value, "head_dim": dim}


CONFIGS = {
    "qwen2": (transformers.Qwen2Config, heads(28, 4, 128)),
    "qwen3_5": (transformers.Qwen3_5TextConfig, {**heads(16, 4, 256), **HYBRID}),
    "qwen3_5_moe": (transformers.Qwen3_5MoeTextConfig, {**heads(16, 2, 256), **QWEN_MOE}),
    "qwen3_next": (transformers.Qwen3NextConfig, {**heads(16, 2, 256), **QWEN_MOE}),
    "gpt_oss": (
        transformers.GptOssConfig,
        {**heads(64, 8, 64), **SLIDING, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "gemma2": (
        transformers.Gemma2Config,
        {**heads(8, 4, 256), **SLIDING, "attn_logit_softcapping": 2.0},
    ),
    "gemma3": (
        transformers.Gemma3TextConfig,
        {**heads(8, 4, 256), **SLIDING, "query_pre_attn_scalar": 168},
    ),
    "deepseek_v3": (
        transformers.DeepseekV3Config,  # 128 + 64 for q and k, and 128 for v
        {"num_attention_heads": 8, "num_key_value_heads": 8, "kv_lora_rank": 16, "q_lora_rank": 16},
    ),
}
FAMILIES = list(CONFIGS)
HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]


def config_of(family, **changes):
    kind, options = CONFIGS[family]
    return kind(**{**SMALL, **options, **changes})


def build(kind, config):
    torch.manual_seed(0)
    config._experts_implementation = "eager"
    model = kind(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # long memories, so that a leak between sequences shows
                parameter.uniform_(-4, -1)
            elif name.endswith("sinks"):
                parameter.normal_(1, 1)
            elif name.endswith("mm_input_projection_weight"):  # it starts at 0
                parameter.normal_(0, 0.15)
    return model


@functools.cache
def language_model(family, **changes):
    """Shared between tests, which work on copies."""
    return build(transformers.AutoModelForCausalLM.from_config, config_of(family, **changes))
