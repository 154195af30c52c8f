"""Every benchmark's cases. An entry of GRIDS is all that `--grid NAME` needs."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from harness.cases import AttentionCase, BenchmarkCase, LinearCase

TOKENS = 32_768  # in a batch


class BenchmarkGrid(NamedTuple):
    cases: Sequence[BenchmarkCase]
    contenders: Sequence[str] = ("fa", "fa4", "cudnn")
    unit: str = "TFLOP/s"  # or "TB/s"
    clocks: Sequence[str] = ("GPU", "eager")  # the times to print; "host" is the third


def _training(dim: int, heads: int, kv_heads: int, causal: bool, seq: int) -> AttentionCase:
    return AttentionCase(dim, heads, kv_heads, causal, seq, TOKENS // seq)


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
# One small case for each field that the grids above leave alone.
KINDS = (
    AttentionCase(64, 4, 2, False, 1024, 2, seq_k=3000, dtype="float16"),
    AttentionCase(192, 2, 2, True, 1024, 2, seq_k=3000, dim_v=128),
    AttentionCase(64, 4, 2, True, 8192, mask="first-keys-and-window"),
    AttentionCase(64, 4, 2, True, (700, 2000), seq_k=(1500, 2000), window=1000),
    AttentionCase(64, 4, 2, True, 512, seq_k=(9000, 700), cache="dense"),
    AttentionCase(64, 4, 2, True, (1024, 1, 1), seq_k=(5000, 9000, 300), cache="paged"),
)
DELTA_RULE = (
    LinearCase("gated_delta_rule", 1, 8192, 16, 32),
    LinearCase("gated_delta_rule", 8, 4096, 16, 32),
    LinearCase("gated_delta_rule", 1, 32768, 4, 8),
)
DELTA_RULE_CHECK = LinearCase("gated_delta_rule", 2, 1000, 2, 4, final_state=True)
BANDWIDTH = (
    LinearCase("causal_conv1d", 1, TOKENS, 64),
    LinearCase("causal_conv1d", 1, TOKENS, 64, sequences=32),
    LinearCase("gated_rms_norm", 1, TOKENS, 64),
    LinearCase("gated_rms_norm", 1, TOKENS, 1, dim=8192),
    LinearCase("gated_delta_rule_step", 256, 1, 16, 32),
    LinearCase("causal_conv1d_step", 256, 1, 64),
)
SMALL_CALL = AttentionCase(64, 8, 8, True, 128, inference=True)

GRIDS = {
    "training": BenchmarkGrid(TRAINING),
    "masks": BenchmarkGrid(MASKS),
    "long": BenchmarkGrid([AttentionCase(128, 16, 16, True, 131_072)]),
    "scores": BenchmarkGrid(SCORES),
    "kinds": BenchmarkGrid(KINDS),
    "decode": BenchmarkGrid(DECODE, ("fa", "cudnn", "copy"), "TB/s"),
    "host": BenchmarkGrid([SMALL_CALL], ("fa", "sdpa"), clocks=("GPU", "eager", "host")),
    "delta-rule": BenchmarkGrid(DELTA_RULE, ("fa",), "TB/s"),
    "bandwidth": BenchmarkGrid(BANDWIDTH, ("fa", "copy"), "TB/s"),
}

# These are compared with float64, not timed.
ACCURACY = (
    *(AttentionCase(dim, 4, 4, True, 4096) for dim in (64, 128, 256)),
    TRAINED,
    *(AttentionCase(128, 2, 2, True, 2304, values=f"times:{3 * 10**n}") for n in range(5)),
    *(AttentionCase(128, 2, 2, False, 2304, values=f"last-key-ahead:{n}") for n in (7, 10, 13)),
)
DELTA_RULE_ACCURACY = tuple(
    LinearCase("gated_delta_rule", 1, 256, 2, 2, dtype=dtype, values=values)
    for values in ("randn", "repeated-keys")
    for dtype in ("bfloat16", "float16")
)
