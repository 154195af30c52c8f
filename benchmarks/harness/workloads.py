"""Steps of whole models with random weights, on stock SDPA or on fa by its one-line switches."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from fa_core.integrations import sdpa
from fa_core.integrations.transformers import register
from harness.diffusion_transformer import DiffusionTransformer

# It returns values that depend on attention, and that both contenders should give.
Step = Callable[[], Tensor]


class ModelSize(NamedTuple):
    """By default, Llama 3 8B's layers. The output layer takes about its share of that model."""

    device: str = "cuda"
    layers: int = 2
    head_dim: int = 128
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 8192
    tokens: int = 8192  # of a training step
    image_heads: int = 24  # with the next, FLUX.1's at 1,024 pixels a side
    image_tokens: int = 4608
    requests: int = 32
    longest_prompt: int = 2048
    new_tokens: int = 32


TINY = ModelSize(
    device="cpu",
    layers=1,
    head_dim=16,
    heads=4,
    kv_heads=2,
    vocabulary=64,
    tokens=32,
    image_heads=2,
    image_tokens=24,
    requests=3,
    longest_prompt=16,
    new_tokens=2,
)


def training(size: ModelSize, ours: bool, compiler: str | None) -> Step:
    """A forward, a backward and AdamW, on one causal sequence.

    Compiled, transformers gives SDPA a dense mask in place of `is_causal`, which slows it.
    """
    return _training_step(_llama(size, "fa_core" if ours else "sdpa"), size, compiler)


def gemma4(size: ModelSize, ours: bool, compiler: str | None) -> Step:
    """The training step of a sliding layer of head dim 256 and a global one of 512."""
    config = transformers.Gemma4TextConfig(
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        vocab_size=size.vocabulary,
        vocab_size_per_layer_input=size.vocabulary,
    )
    model = _model(config, size, "fa_core" if ours else "sdpa")
    for layer in model.model.layers:  # its scale is 1, so random weights would leave one key a row
        layer.self_attn.q_norm.weight.data.fill_(0.08)
    return _training_step(model, size, compiler)


def with_indexer(kind: type, size: ModelSize, ours: bool, compiler: str | None) -> Step:
    """The training step of one layer, at half the length: the indexer holds all heads' scores."""
    config = kind(num_hidden_layers=1, vocab_size=size.vocabulary)
    model = _model(config, size, "fa_core" if ours else "sdpa")
    return _training_step(model, size._replace(tokens=size.tokens // 2), compiler)


def _training_step(
    model: transformers.PreTrainedModel, size: ModelSize, compiler: str | None
) -> Step:
    model.train()
    # A rate of 0 does the same work, and keeps the contenders' weights equal.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    tokens = torch.randint(size.vocabulary, (1, size.tokens), device=size.device)

    def loss() -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    if compiler:
        loss = torch.compile(loss, backend=compiler, fullgraph=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        return next(model.model.layers[0].self_attn.parameters()).grad  # towards the queries

    return step


def diffusion(size: ModelSize, ours: bool, compiler: str | None) -> Step:
    """One denoising step on a batch of two, as with classifier-free guidance."""
    torch.manual_seed(0)
    with torch.device(size.device):
        model = DiffusionTransformer(size.layers, size.image_heads, size.head_dim).bfloat16()
        latents = torch.randn(2, size.image_tokens, model.width, dtype=torch.bfloat16)
        condition = torch.randn(2, model.width, dtype=torch.bfloat16)
    if compiler:
        model.compile(backend=compiler, fullgraph=True)

    @torch.no_grad()
    def step() -> Tensor:
        # The hook holds for the process. After a change, a turn's untimed step is traced again.
        sdpa.register() if ours else sdpa.unregister()
        return model(latents, condition)

    return step


def generation(size: ModelSize, ours: bool, compiler: str | None) -> Step:
    """`generate_batch` on prompts of mixed lengths. transformers decides on CUDA graphs."""
    # Given plain "sdpa", transformers would switch to FlashAttention wherever that is installed.
    model = _llama(size, "fa_core" if ours else "paged|sdpa").eval()
    choice = random.Random(0)
    lengths = [choice.randint(1, size.longest_prompt) for _ in range(size.requests)]
    prompts = [choice.choices(range(size.vocabulary), k=length) for length in lengths]
    greedy = transformers.GenerationConfig(
        max_new_tokens=size.new_tokens, do_sample=False, eos_token_id=-1
    )
    compiling = compiler and transformers.CompileConfig(
        backend=compiler, mode="default", dynamic=True
    )
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=size.requests * (2 + (size.longest_prompt + size.new_tokens) // 256),
        max_batch_tokens=size.longest_prompt,
        allow_block_sharing=False,  # or each step would find the last one's prompts in the cache
        return_logprobs=True,
        varlen_compile_config=compiling,
        decode_compile_config=compiling,
    )

    def step() -> Tensor:
        options = {"continuous_batching_config": batching, "persistent_manager": True}
        results = model.generate_batch(prompts, greedy, progress_bar=False, **options).values()
        if [len(x.generated_tokens) for x in results] != [size.new_tokens] * size.requests:
            raise RuntimeError(f"generate_batch ended early: { {x.error for x in results} }")
        return torch.tensor([x.logprobs[0] for x in results])  # later tokens part at a near tie

    return step


def _llama(size: ModelSize, implementation: str) -> transformers.PreTrainedModel:
    width = size.heads * size.head_dim
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        vocab_size=size.vocabulary,
        max_position_embeddings=size.tokens,
    )
    return _model(config, size, implementation)


def _model(
    config: transformers.PreTrainedConfig, size: ModelSize, implementation: str
) -> transformers.PreTrainedModel:
    register()
    torch.manual_seed(0)
    with torch.device(size.device):
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=torch.bfloat16
        )


USUAL = {"training": training, "diffusion": diffusion, "generation": generation}
WORKLOADS = USUAL | {
    "gemma4": gemma4,
    "deepseek-v3.2": partial(with_indexer, transformers.DeepseekV32Config),
    "glm-5": partial(with_indexer, transformers.GlmMoeDsaConfig),
}
