"""A tiny random model of any family that transformers has an auto class for."""

import copy
import inspect
import re
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

# The first that has the family gives its class, so that whatever can generate does.
AUTO_CLASSES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
FAMILIES = sorted({family for mapping in AUTO_CLASSES for family in mapping})
# Encoders and encoder-decoders that also come as a decoder alone, which runs other code.
DECODER = "+decoder"
FAMILIES += [
    family + DECODER
    for family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if any(family in mapping for mapping in AUTO_CLASSES[1:4])
]

VOCABULARY, WIDTH, IMAGE, MOST_PARAMETERS = 128, 32, 32, 16_000_000
FRAMES = 32
END = 97  # above the other tokens, because some models pool the highest
DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_|transformer_)?layers?|depth"
# By the whole name of a config's field, and the first match counts.
SIZES = {
    r"(.*_)?vocab(_size)?(_per_layer_input)?": VOCABULARY,
    r"(.*_)?(key_value|kv)_heads": 2,
    r"(num_|n_|encoder_|decoder_|swa_)*(attention_)?heads?": 4,
    r"qk_(rope|nope)_head_dim|index_n_heads": 8,
    r"qk_head_dim|(swa_|global_|v_|swa_v_|attention_|index_)?head_dim|d_kv|kv_channels": 16,
    r"linear_(key|value)_head_dim|mamba_(d_head|head_dim)": 16,
    r"linear_num_.*heads|mamba_(n|num)_heads|.*d_state|.*state_size|.*chunk_size|rotary_dim": 8,
    r"(mamba_)?n_?groups?|num_group|topk_group|first_k_dense_replace|.*shared_experts": 1,
    r"(.*_)?(num|n)_(local_|routed_)?experts|.*experts_per_tok(en)?|(moe_)?top_?k(_experts)?": 2,
    r"moe_k|zero_expert_num|.*_(hidden|encoder|decoder|transformer|mtp)_layers": 2,
    r".*sliding_window(_size)?|local_attention|attention_window_size": 4,
    r"index_topk|indexer_budget": 4,
    r"index_kpool|indexer_compress_ratio": 2,
    r"(.*_)?image_size": IMAGE,
    r"patch_size": 8,
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_(size|dim)|d_model|lora_rank)(_.*)?": WIDTH,
    r".*(intermediate_size|ffn_dim|projection_dim|proj_dim|mlp_dim).*": WIDTH,
    r"dim|n_embd|d_ff|emb_dim|n_inner|lru_width|dim_ff|projection_size|.*output_dim": WIDTH,
    r"projector_input_dim|num_filters|base_channels": WIDTH,
}
# What the patterns cannot guess. It goes to each of the family's configs that has the field.
MAMBA = {"mamba_d_head": 8, "mamba_d_ssm": 2 * WIDTH}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_shared_experts": 1}
SPECIAL = {
    "bamba": {**MAMBA, "attn_layer_indices": [1]},
    "bridgetower": {"hidden_size": 64},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}},
    "esm": {"vocab_size": VOCABULARY, "position_embedding_type": "rotary"},
    "falcon_h1": MAMBA,
    "granitemoehybrid": {**MAMBA, "layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 4, "num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "molmo2": {"vision_feature_layer": [0, 1]},
    "molmo3": {"vision_feature_layer": [0, 1]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "esmc": {"num_key_value_heads": 4, "head_dim": 8, "vocab_size": VOCABULARY},
    "bailing_hybrid": {"n_group": 1, "num_experts": 8, "num_local_experts": 16},
    **{
        family: {"image_token_index": 127, "num_query_tokens": 4}
        for family in ("blip-2", "instructblip")
    },
    "encodec": {"num_filters": 4, "codebook_size": 16, "target_bandwidths": [1.5]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    **{
        family: {"num_filters": 4, "upsample_groups": WIDTH, "codebook_size": 16}
        for family in ("csm", "kyutai_speech_to_text", "mimi", "mimi_decoder")
    },
    "cohere_asr_v2": {"word_timestamp_layer": 0},
    **{
        family: {
            "num_hidden_layers": 4,
            "layers_block_type": ["linear_attention", "hybrid"] * 2,
            "hybrid_layer_ids": [1, 3],
            "attention_hidden_size": 2 * WIDTH,
            "n_mamba_heads": 8,
            "mamba_headdim": 8,
            "num_key_value_heads": 4,
            "num_query_groups": 4,
        }
        for family in ("zamba", "zamba2")
    },
    "musicgen": {"num_codebooks": 1, "num_filters": 4},
    "musicgen_melody": {"num_codebooks": 1, "num_filters": 4},
    "swin": {"embed_dim": 24, "window_size": 2, "image_size": 2 * IMAGE, "patch_size": 4},
    "vjepa2": {"num_attention_heads": 2, "pred_num_attention_heads": 2, "crop_size": IMAGE},
    "vivit": {"num_frames": 4},
    "wav2vec2-bert": {"feature_projection_input_dim": 80},
    "xmod": {"default_language": "en_XX"},
    **{f"qwen4{suffix}": {"indexer_kv_heads": 1} for suffix in ("", "_text", "_moe", "_moe_text")},
}
# They follow from other fields, and a config works them out again.
DERIVED = ("out_features", "out_indices", "stage_names", "per_layer_config", "attention_head_dim")


class Recipe(NamedTuple):
    """Configs tie their fields together in different ways, so several are tried."""

    head_dim: int = 16
    grouped: bool = True
    rotary_pairs: int = 0  # for multimodal positions, whose default sections fit no tiny head
    only: str = ".*"  # the fields to shrink


RECIPES = (
    *(Recipe(), Recipe(8), Recipe(8, grouped=False), Recipe(grouped=False)),
    *(Recipe(rotary_pairs=8), Recipe(8, rotary_pairs=4), Recipe(rotary_pairs=4)),
    Recipe(8, rotary_pairs=2),
    Recipe(only=".*(vocab|intermediate|ffn|experts|image_size).*"),
    Recipe(only=".*(vocab|intermediate|ffn|experts).*"),
)


def model_class(family):
    if family.endswith(DECODER):
        names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        return getattr(transformers, names[family.removesuffix(DECODER)])
    name = next(mapping[family] for mapping in AUTO_CLASSES if family in mapping)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def tiny_config(family, recipe):
    kind = model_class(family).config_class
    fields = _shrunk(kind().to_dict(), recipe, SPECIAL.get(family.removesuffix(DECODER), {}))
    if family.endswith(DECODER):
        fields |= {"is_decoder": True, "is_encoder_decoder": False}
    return kind.from_dict(fields)


def _shrunk(fields, recipe, special):
    fields = _with_few_layers({x: value for x, value in fields.items() if x not in DERIVED})
    if recipe.rotary_pairs and isinstance(fields.get("rope_parameters"), dict):
        fields["rope_parameters"] = {**fields["rope_parameters"], "mrope_section": None}
    for name, value in fields.items():
        if name in special:
            fields[name] = copy.deepcopy(special[name])
        elif name == "mrope_section":
            pairs = recipe.rotary_pairs or recipe.head_dim // 2
            fields[name] = [pairs // 4, pairs // 4, pairs - 2 * (pairs // 4)]
        elif name in ("head_dim", "num_key_value_heads") and value is None and recipe.only == ".*":
            fields[name] = _size(name, WIDTH, recipe)
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            fields[name] = _shrunk(value, recipe, special)
        elif re.fullmatch(r"(pad|bos|decoder_start)_token_id", name):
            fields[name] = value if type(value) is int and value < 8 else 1
        elif name.endswith("eos_token_id") and value is not None:
            fields[name] = END
        elif re.fullmatch(r".*token_(id|index)", name) and type(value) is int:
            fields[name] = value if value < 8 else VOCABULARY - 1 - value % 16
        elif re.fullmatch(DEPTH, name) or not re.fullmatch(recipe.only, name):
            continue
        elif type(value) is int:
            fields[name] = _size(name, value, recipe)
        elif name == "conv_dim" and isinstance(value, list | tuple):
            fields[name] = [WIDTH] * len(value)
        elif name == "depths" and isinstance(value, list | tuple):
            fields[name] = [min(depth, 2) for depth in value]
    return fields


def _size(name, value, recipe):
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    if re.search("(key_value|kv)_heads", name):
        return size if recipe.grouped else 4
    if name in ("head_dim", "d_kv", "kv_channels"):
        return recipe.head_dim
    return min(size, value)


def _with_few_layers(fields):
    """Two layers, or one of each kind."""
    fields = dict(fields)
    depths = {x: n for x, n in fields.items() if re.fullmatch(DEPTH, x) and type(n) is int}
    for depth in set(depths.values()):
        lists = {x: v for x, v in fields.items() if isinstance(v, list) and len(v) == depth > 4}
        kinds = [repr([values[layer] for values in lists.values()]) for layer in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else list(range(min(depth, 2)))
        fields |= {name: [values[layer] for layer in kept] for name, values in lists.items()}
        fields |= {name: len(kept) for name, value in depths.items() if value == depth}
    return fields


def construct(family, config, implementation):
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return model_class(family)._from_config(copy.deepcopy(config), **options).float().eval()


def stock_model(family, config):
    with torch.device("meta"):
        size = sum(x.numel() for x in construct(family, config, "eager").parameters())
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    model = construct(family, config, "eager")
    with torch.no_grad():  # so that attention is far from uniform, and no gate is shut
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.ndim > 1 and parameter.numel():
                fan_in = parameter.shape[-1] if parameter.ndim == 3 else parameter[0].numel()
                parameter.normal_(0, max(fan_in, WIDTH) ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def tokens(batch, seq, seed=0):
    ids = torch.randint(8, END, (batch, seq), generator=torch.Generator().manual_seed(seed))
    ids[:, 5:6] = END  # where no scenario pads, so that no model pools a padding token
    return ids


def candidate_inputs(model):
    """Batches of two that the model may accept, with the most modalities first."""
    accepted = inspect.signature(model.forward).parameters
    text = {"input_ids": tokens(2, 12)} if "input_ids" in accepted else {}
    target = {"decoder_input_ids": tokens(2, 7, 1)} if "decoder_input_ids" in accepted else {}
    if "qformer_input_ids" in accepted:
        text["qformer_input_ids"] = tokens(2, 5, 2)
    others = [inputs for inputs in _other_modalities(model) if inputs.keys() <= accepted.keys()]
    placeholder = getattr(model.config, "image_token_id", None)
    if "input_ids" in text and placeholder is not None:
        yield from _with_placeholders(model, text | target, others, placeholder)
        others = []
    for inputs in (*({**text, **other} for other in others), text, *(others if text else ())):
        if inputs:
            yield {**inputs, **target}


def _with_placeholders(model, text, others, placeholder):
    """The text of these models has a token for each feature of an image."""
    for image in (other for other in others if "pixel_values" in other):
        try:
            with torch.no_grad():
                features = model.get_image_features(**image).pooler_output
            count = features[0].numel() // model.get_input_embeddings().embedding_dim
        except Exception:  # it takes other inputs
            continue
        ids = text["input_ids"]
        ids = torch.cat([ids[:, :6], torch.full((2, count), placeholder), ids[:, 6:]], 1)
        kinds = {x: (ids == placeholder).long() for x in ("token_type_ids", "mm_token_type_ids")}
        if model.config.model_type == "paligemma":  # there it marks the answer
            kinds["token_type_ids"] = (torch.arange(ids.shape[1]) > 8).long().expand(2, -1)
        accepted = inspect.signature(model.forward).parameters
        yield {**text, **image, "input_ids": ids, **{x: kinds[x] for x in kinds if x in accepted}}


def _other_modalities(model):
    config = model.config
    configs = [getattr(config, "vision_config", None), config]
    configs += [getattr(config, name, None) for name in config.sub_configs]

    def field(names, default):
        values = (getattr(config, name, None) for config in configs for name in names.split())
        return next((value for value in values if type(value) is int), default)

    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(2))

    side, channels = field("image_size", 2 * IMAGE), field("num_channels", 3)
    bins = field("num_mel_bins feature_size input_feat_per_channel", 80)
    frames = 2 * min(field("max_source_positions", 16), 1500)
    patch = channels * field("temporal_patch_size", 1) * field("patch_size", 8) ** 2
    grid, sizes = torch.tensor([[1, 4, 4]] * 2), torch.tensor([[side, side]] * 2)
    video = noise(2, min(field("num_frames", 2), 16), channels, side, side)
    sees_image = (torch.arange(12) > 2).long().expand(2, -1)[..., None]
    rectangles = {
        "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
        "pixel_attention_mask": (torch.arange(16) < torch.tensor([[16], [12]])).long(),
    }
    return [
        {"pixel_values": noise(32, patch), "image_grid_thw": grid},
        {"pixel_values": noise(32, patch), "grid_thw": grid},
        {"hidden_states": noise(32, patch), "grid_thw": grid},
        {"pixel_values": noise(2, channels, side, side)},
        {"pixel_values": noise(2, channels, side, side), "image_sizes": sizes},
        {"pixel_values": video},
        {"pixel_values": noise(2, 2, channels, side, side)},
        {"pixel_values": noise(2, 1, channels, side, side), "image_attention_mask": sees_image},
        {"pixel_values": noise(2, 16, patch), **rectangles},
        {"pixel_values": noise(2, channels, side, side), "bbox": noise(2, 12, 4).sigmoid()},
        {"pixel_values_videos": video},
        *({"input_values": noise(2, *shape)} for shape in [(2000,), (1, 2000)]),
        {"input_values": noise(2, field("max_length", 1), bins)},
        *({"input_features": noise(2, *shape)} for shape in [(bins, frames), (FRAMES, bins)]),
        {"past_values": noise(2, field("context_length", 32), field("num_input_channels", 1))},
    ]


def build(family):
    """A config, its model with eager attention, and inputs that it runs on."""
    errors = []
    for recipe in RECIPES:
        try:
            config = tiny_config(family, recipe)
            model = stock_model(family, config)
            candidates = list(candidate_inputs(model))
        except ImportError as error:
            raise NotBuilt("it needs another library") from error
        except Exception as error:
            errors.append(error)
            continue
        for inputs in candidates:
            try:
                with torch.no_grad():
                    model(**inputs)
            except Exception as error:
                errors.append(error)
            else:
                return config, model, inputs
        if not candidates:
            break
    raise NotBuilt(" ".join(repr(errors[0]).split())[:160] if errors else "it takes other inputs")


class NotBuilt(Exception):
    """Stock transformers could not build or run the family at any of the sizes that were tried."""
