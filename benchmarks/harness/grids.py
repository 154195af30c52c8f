"""Every benchmark's cases. An entry of GRIDS is all that `--grid NAME` needs."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from harness.cases import AttentionCase, BenchmarkCase, LinearCase
from harness.model_shapes import MODELS

TOKENS = 32_768  # in a batch


class BenchmarkGrid(NamedTuple):
    cases: Sequence[BenchmarkCase]
    contenders: Sequence[str] = ("fa", "fa4", "cudnn")
    unit: str = "TFLOP/s"  # or "TB/s"
    clocks: Sequence[str] = ("GPU", "eager")  # the times to print; "host" is the third
    second_unit: str = ""  # for a grid that has cases bound by memory and by arithmetic


def _training(dim: int, heads: int, kv_heads: int, causal: bool, seq: int) -> AttentionCase:
    return AttentionCase(dim, heads, kv_heads, causal, seq, TOKENS // seq)


def _step(
    label: str, dim: int, page_size: int, *requests: tuple[int, int, int], values: str = "randn"
) -> AttentionCase:
    """A step of a serving engine. Requests come as (how many, new tokens, tokens cached before)."""
    heads = (36, 12) if values == "trained" else (16, 4) if dim == 256 else (32, 8)
    case = AttentionCase(
        dim, *heads, True, 0, cache="paged", page_size=page_size, values=values, label=label
    )
    if len(requests) == 1:
        ((batch, new, cached),) = requests
        return case._replace(seq_q=new, batch=batch, seq_k=cached and cached + new)
    lengths = [(new, cached + new) for count, new, cached in requests for _ in range(count)]
    seq_q, seq_k = zip(*lengths, strict=True)
    return case._replace(seq_q=seq_q, seq_k=seq_k)


def _documents(tokens: int) -> tuple[int, ...]:
    """Log-uniform lengths from 64 to 8,192, and the last one cut to fit."""
    draw, lengths = random.Random(0), []
    while left := tokens - sum(lengths):
        lengths.append(min(round(64 * 128 ** draw.random()), left))
    return tuple(lengths)


TRAINING = (
    *(
        _training(dim, 2048 // dim, 2048 // dim, causal, seq)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for seq in (1024, 4096, 16384)
    ),
    _training(128, 28, 4, True, 4096),
    _training(256, 16, 4, True, 4096),
    _training(104, 16, 16, False, 4096),
)
MASKS = (
    AttentionCase(128, 16, 16, True, _documents(TOKENS)),
    _training(128, 16, 16, True, 16384)._replace(window=1024),
)
BLOCK_MASKS = tuple(
    _training(dim, 2048 // dim, 2048 // dim, False, seq)._replace(
        mask=mask, batch=TOKENS // seq or 1
    )
    for dim in (64, 128)
    for mask, seq in (
        *(("causal", 4096), ("causal", 16_384), ("first-keys-and-window", 8192)),
        *(("first-keys-and-window", 65_536), ("shared-prompt", 8192), ("global-and-window", 4096)),
        *(("dilated-window", 8192), ("neighbourhood", 4096), ("video-tiles", 32_768)),
        *(("block-diffusion", 8192), ("random-quarter", 16_384)),
    )
)
MODIFIERS = tuple(
    _training(dim, 2048 // dim, 2048 // dim, causal, 4096)._replace(modifier=modifier)
    for dim in (64, 128)
    for modifier, causal in (("gaps", True), ("alibi", True), ("bias", False), ("dropout", True))
)
TRAINED = AttentionCase(64, 6, 2, True, 2048, values="trained")
SCORES = (
    *(
        _training(dim, 2048 // dim, 2048 // dim, True, 4096)._replace(values=f"times:{factor}")
        for dim in (64, 128)
        for factor in (2, 4)
    ),
    TRAINED._replace(heads=36, kv_heads=12, batch=16),
)
DECODE = (
    *(
        AttentionCase(128, 32, 8, False, 1, batch, seq_k=keys, cache=cache)
        for batch, keys in ((1, 8192), (1, 131_072), (16, 8192), (128, 4096))
        for cache in ("dense", "paged")
    ),
    AttentionCase(128, 32, 8, False, 1, seq_k=(131_072, *[512] * 63), cache="paged"),
)
_CHUNKS = (4, 2048, 6144)
_MIX = ((2, 1024, 4096), (62, 1, 4096))
# A fresh prompt, a chunk, drafts and decodes, with lengths that end inside a page.
_RAGGED_MIX = ((1, 1500, 0), (1, 419, 7001), (8, 4, 3001), *((1, 1, 97 * n) for n in range(1, 55)))
SERVING = (
    *(_step("prefill", dim, 16, (1, 8192, 0)) for dim in (64, 128, 256)),
    _step("prefill", 128, 1, (1, 8192, 0)),
    _step("prefill", 128, 128, (16, 1024, 0)),
    _step("prefill", 128, 16, (1, 8192, 0), values="times:4"),
    _step("prefill", 64, 16, (8, 2048, 0), values="trained"),
    *(_step("chunked", 128, page_size, _CHUNKS) for page_size in (1, 16, 64)),
    *(_step("chunked", dim, 128, _CHUNKS) for dim in (64, 256)),
    *(_step("chunked", 128, 16, (1, new, 32_768 - new)) for new in (512, 1024)),
    _step("chunked", 64, 16, (16, 512, 1536), values="trained"),
    *(_step("mixed", dim, 16, *_MIX) for dim in (64, 128, 256)),
    _step("mixed", 128, 1, *_MIX),
    _step("mixed", 128, 128, *_RAGGED_MIX),
    _step("mixed", 128, 16, *_RAGGED_MIX, values="times:4"),
    _step("speculative", 128, 16, (64, 4, 4096)),
    _step("speculative", 128, 128, (16, 16, 8192)),
    _step("decode", 64, 128, (64, 1, 4095)),
    *(_step("decode", 128, page_size, (64, 1, 4095)) for page_size in (1, 16)),
    _step("decode", 256, 16, (64, 1, 4095)),
)
FP8_DECODE = tuple(
    case._replace(fp8="kv")
    for case in (
        *(_step("decode", 128, page_size, (128, 1, 4095)) for page_size in (1, 16, 128)),
        _step("decode", 128, 16, (128, 1, 4095))._replace(cache="dense"),
        _step("decode", 128, 16, (32, 1, 16_383)),
        _step("decode", 128, 16, (128, 1, 4095))._replace(append=True),
        *(_step("decode", dim, 16, (128, 1, 4095)) for dim in (64, 256)),
        _step("speculative", 128, 16, (128, 4, 4092)),
    )
)
FP8_FORWARD = tuple(
    case._replace(fp8="qkv")
    for dim, heads in ((128, (32, 8)), (256, (16, 4)))
    for case in (
        AttentionCase(dim, *heads, False, 8192, label="dense"),
        AttentionCase(dim, *heads, True, 8192, 2, label="dense"),
        AttentionCase(dim, *heads, True, 32_768, label="dense"),
        AttentionCase(dim, *heads, True, 8192, 2, values="times:2", label="dense"),
        AttentionCase(dim, *heads, True, (8200, 14_000, 10_568), label="packed"),
        _step("paged", dim, 16, _CHUNKS),
        _step("paged", dim, 128, (1, 16_384, 0)),
    )
)
_FLAT_AND_PEAKED = ("randn", "times:2", "times:4")
WIDE = tuple(
    AttentionCase(512, 32, 4, True, seq, values=values)
    for seq, kinds in ((8192, _FLAT_AND_PEAKED), (16_384, ("randn",)))
    for values in kinds
)
_LATENT = AttentionCase(576, 128, 1, True, 1, dim_v=512, latent=True)
LATENT_DECODE = tuple(
    _LATENT._replace(heads=heads, seq_q=seq_q, values=values)._replace(
        batch=128, seq_k=4096, cache="paged", page_size=64
    )
    for heads in (16, 128)
    for seq_q in (1, 2)
    for values in _FLAT_AND_PEAKED
)
_TOP_K = _LATENT._replace(causal=False, seq_q=4096, seq_k=8192, top_k=2048)
TOP_K = (
    *(_TOP_K._replace(values=values) for values in _FLAT_AND_PEAKED),
    _TOP_K._replace(seq_k=65_536),  # more keys than L2 holds
    _TOP_K._replace(causal=True, seq_k=0),  # a prompt, whose first rows have fewer to choose from
)
# One small case for each field that the grids above leave alone.
KINDS = (
    AttentionCase(64, 4, 2, False, 1024, 2, seq_k=3000, dtype="float16"),
    AttentionCase(192, 2, 2, True, 1024, 2, seq_k=3000, dim_v=128),
    AttentionCase(64, 4, 2, True, 8192, mask="first-keys-and-window"),
    AttentionCase(64, 4, 2, True, (700, 2000), seq_k=(1500, 2000), window=1000),
    AttentionCase(64, 4, 2, True, 512, seq_k=(9000, 700), cache="dense"),
    AttentionCase(64, 4, 2, True, (1024, 1, 1), seq_k=(5000, 9000, 300), cache="paged"),
    AttentionCase(64, 4, 2, True, (700, 1), seq_k=(5000, 300), cache="paged", append=True),
)
DELTA_RULE = (
    LinearCase("gated_delta_rule", 1, 8192, 16, 32),
    LinearCase("gated_delta_rule", 8, 4096, 16, 32),
    LinearCase("gated_delta_rule", 1, 32768, 4, 8),
)
DELTA_RULE_CHECK = LinearCase("gated_delta_rule", 2, 1000, 2, 4, final_state=True)
KDA = tuple(
    LinearCase("gated_delta_rule", *shape, kda=True, values=values)
    for shape in ((8, 4096, 32, 32), (1, 8192, 32, 32))
    for values in ("randn", "strong-decay")
)
_DELTA_DRAFTS = LinearCase("gated_delta_rule_step", 64, 4, 32, 32, kda=True, drafts=True)
DRAFTS = (
    *(_DELTA_DRAFTS._replace(pool=pool) for pool in ("", "vllm", "bfloat16")),
    _DELTA_DRAFTS._replace(heads=16, kda=False),
    _DELTA_DRAFTS._replace(batch=256, seq=1, drafts=False),
    *(
        LinearCase("causal_conv1d_step", 256, seq, 64, drafts=True, pool=pool)
        for seq in (1, 4)
        for pool in ("", "vllm")
    ),
)
BANDWIDTH = (
    LinearCase("causal_conv1d", 1, TOKENS, 64),
    LinearCase("causal_conv1d", 1, TOKENS, 64, sequences=32),
    LinearCase("gated_rms_norm", 1, TOKENS, 64),
    LinearCase("gated_rms_norm", 1, TOKENS, 1, dim=8192),
    LinearCase("gated_delta_rule_step", 256, 1, 16, 32),
    LinearCase("causal_conv1d_step", 256, 1, 64),
)
SMALL_CALL = AttentionCase(64, 8, 8, True, 128, inference=True)
HOST = (
    SMALL_CALL,
    AttentionCase(64, 8, 8, False, 1, 4, seq_k=128, cache="paged", append=True),
    SMALL_CALL._replace(seq_q=(128, 128)),  # equal lengths, so that SDPA has the same work
)
LINEAR_HOST = (
    SMALL_CALL,
    LinearCase("gated_delta_rule", 1, 128, 4, 8, inference=True),
    LinearCase("gated_delta_rule_step", 4, 1, 4, 8),
    DELTA_RULE[0],
)

GRIDS = {
    "training": BenchmarkGrid(TRAINING),
    "models": BenchmarkGrid(MODELS),
    "masks": BenchmarkGrid(MASKS),
    "block-masks": BenchmarkGrid(BLOCK_MASKS, ("fa", "flex", "plain")),
    "modifiers": BenchmarkGrid(MODIFIERS, ("fa", "cudnn", "plain")),
    "long": BenchmarkGrid([AttentionCase(128, 16, 16, True, 131_072)]),
    "scores": BenchmarkGrid(SCORES),
    "kinds": BenchmarkGrid(KINDS),
    "decode": BenchmarkGrid(DECODE, ("fa", "cudnn", "copy"), "TB/s"),
    "serving": BenchmarkGrid(SERVING, ("fa", "fa4", "unpaged"), clocks=("GPU",)),
    # Every column counts the FP8 cache's bytes, so the ratio to fa16 is one of tokens a second.
    "fp8-decode": BenchmarkGrid(FP8_DECODE, ("fa", "fa16", "copy"), "TB/s", ("GPU",)),
    "fp8-forward": BenchmarkGrid(FP8_FORWARD, ("fa", "fa16"), clocks=("GPU",)),
    "wide": BenchmarkGrid(WIDE, ("fa", "sdpa"), clocks=("GPU",)),
    "latent-decode": BenchmarkGrid(
        LATENT_DECODE, ("fa", "sdpa", "copy"), "TB/s", ("GPU",), second_unit="TFLOP/s"
    ),
    "top-k": BenchmarkGrid(TOP_K, ("fa",), clocks=("GPU",)),
    "host": BenchmarkGrid(HOST, ("fa", "sdpa"), clocks=("GPU", "eager", "host")),
    "delta-rule": BenchmarkGrid(DELTA_RULE, ("fa",), "TB/s"),
    "kda": BenchmarkGrid(KDA, ("fa", "fla"), "TB/s"),
    "drafts": BenchmarkGrid(DRAFTS, ("fa", "fla", "copy"), "TB/s"),
    "linear-host": BenchmarkGrid(LINEAR_HOST, ("fa", "sdpa"), "TB/s", ("GPU", "eager", "host")),
    "bandwidth": BenchmarkGrid(BANDWIDTH, ("fa", "copy"), "TB/s"),
}

# These are compared with float64, not timed.
ACCURACY = (
    *(AttentionCase(dim, 4, 4, True, 4096) for dim in (64, 128, 256)),
    TRAINED,
    *(AttentionCase(128, 2, 2, True, 2304, values=f"times:{3 * 10**n}") for n in range(5)),
    *(AttentionCase(128, 2, 2, False, 2304, values=f"last-key-ahead:{n}") for n in (7, 10, 13)),
    *(
        case._replace(values=values)
        for case in (
            AttentionCase(512, 4, 2, True, 2304),
            _LATENT._replace(heads=16, seq_q=2, batch=2, seq_k=4096, cache="paged", page_size=64),
            _TOP_K._replace(heads=16, seq_q=256, seq_k=4096, top_k=512),
        )
        for values in ("randn", "times:4")
    ),
)
_LONG = AttentionCase(128, 4, 1, True, 4, seq_k=131_072)
FP8_ACCURACY = tuple(
    case._replace(cache="paged", fp8=fp8)
    for case in (
        *(AttentionCase(dim, 4, 2, True, 4096) for dim in (128, 256)),
        *(AttentionCase(128, 4, 2, True, 4096, values=f"times:{factor}") for factor in (2, 4)),
        TRAINED,
        _LONG,
        # Enough rows for the kernel of a prefill. With one v, a sum that drops small terms shows.
        _LONG._replace(seq_q=1536),
        _LONG._replace(seq_q=1536, causal=False, values="last-key-ahead:10"),
    )
    for fp8 in ("kv", "qkv")
)
DELTA_RULE_ACCURACY = tuple(
    LinearCase("gated_delta_rule", 1, 256, 2, 2, dtype=dtype, values=values)
    for values in ("randn", "repeated-keys")
    for dtype in ("bfloat16", "float16")
)
KDA_ACCURACY = tuple(
    LinearCase("gated_delta_rule", 1, 256, 2, 2, values=values, kda=True)
    for values in ("randn", "strong-decay", "repeated-keys")
)
