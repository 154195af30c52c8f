"""The suites. Each case runs on the GPU and, in float64, on the CPU's reference."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, bfloat16, float16
from torch.nn.functional import logsigmoid, normalize

import fa_linear
from fa_core.backend import Kernel
from fa_core.backend.selftest import Comparison
from fa_linear.delta.kda_launch import kda_variant_for
from fa_linear.delta.launch import variant_for

Tensors = dict[str, Tensor]

_CU_SEQLENS = (0, 1, 1, 200, 590)  # of 600 rows
_POOL, _PLACES = 48, 40
_WITH_STATE = ("out", "final_state")


def _tokens(
    dtype: torch.dtype, rows: tuple[int, ...], heads: tuple[int, int], dims: tuple[int, int]
) -> Tensors:
    """The first head remembers for many chunks, so that it shows a state which is lost.

    With a still longer memory dg would be nearly one number, whose relative error is erratic.
    """
    q, k = (normalize(torch.randn(*rows, heads[0], dims[0]), dim=-1) for _ in range(2))
    return {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": torch.randn(*rows, heads[1], dims[1]).to(dtype),
        "g": logsigmoid(torch.randn(*rows, heads[1])) / torch.linspace(300, 3, heads[1]),
        "beta": torch.randn(*rows, heads[1]).sigmoid() * torch.linspace(0.5, 1, heads[1]),
    }


def _delta(
    dtype: torch.dtype, seq: int | None, heads: tuple[int, int], dims: tuple[int, int]
) -> Tensors:
    """One sequence, or without `seq` several packed ones."""
    tensors = _tokens(dtype, (1, seq or 600), heads, dims)
    if seq is None:
        tensors["cu_seqlens"] = torch.tensor(_CU_SEQLENS)
    sequences = 1 if seq else len(_CU_SEQLENS) - 1
    return tensors | {"initial_state": torch.randn(sequences, heads[1], *dims) / 2}


def _channel_decays(g: Tensor, dk: int) -> Tensor:
    """Every eighth channel decays so fast that a factored exponential would overflow."""
    g = g[..., None] * torch.rand(*g.shape, dk)
    g[..., 5::8] = -20 * torch.rand_like(g[..., 5::8])
    return g


def _kda(
    dtype: torch.dtype, seq: int | None, heads: tuple[int, int], dims: tuple[int, int]
) -> Tensors:
    tensors = _delta(dtype, seq, heads, dims)
    return tensors | {"g": _channel_decays(tensors["g"], dims[0])}


def _places() -> Tensor:
    places = torch.randperm(_POOL)[:_PLACES]
    places[3] = -1
    return places


def _delta_step(dtype: torch.dtype, heads: tuple[int, int], dims: tuple[int, int]) -> Tensors:
    state = torch.randn(_POOL, heads[1], *dims) / 2
    return _tokens(dtype, (_PLACES,), heads, dims) | {"state": state, "state_indices": _places()}


def _delta_drafts(dtype: torch.dtype, heads: tuple[int, int], dims: tuple[int, int]) -> Tensors:
    """Four tokens a sequence. Each saves a state, and the first overwrites the one that is read."""
    places = _places().view(-1, 4)
    places[1, 0] = -1
    tensors = _tokens(dtype, tuple(places.shape), heads, dims)
    state = torch.randn(_POOL, heads[1], *dims) / 2
    return tensors | {"state": state, "state_indices": places[:, 0], "save_indices": places}


def _kda_steps(dtype: torch.dtype, heads: tuple[int, int], dims: tuple[int, int]) -> Tensors:
    """Packed, on a 16-bit pool of transposed states."""
    tensors = _tokens(dtype, (1, 12), heads, dims)
    state = (torch.randn(_POOL, heads[1], *reversed(dims)) / 2).to(dtype).mT
    places = {"state_indices": _places()[:5], "cu_seqlens": torch.tensor([0, 1, 1, 4, 6, 11])}
    return tensors | places | {"g": _channel_decays(tensors["g"], dims[0]), "state": state}


def _filter(dtype: torch.dtype, dim: int, width: int) -> Tensors:
    return {"weight": (torch.randn(dim, width) / 2).to(dtype), "bias": torch.randn(dim).to(dtype)}


def _conv(dtype: torch.dtype, rows: tuple[int, int] | None, dim: int, width: int) -> Tensors:
    """A dense batch, or without `rows` packed sequences."""
    tensors = _filter(dtype, dim, width) | {"x": torch.randn(*rows or (1, 600), dim).to(dtype)}
    if rows is None:
        tensors["cu_seqlens"] = torch.tensor(_CU_SEQLENS)
    sequences = rows[0] if rows else len(_CU_SEQLENS) - 1
    return tensors | {"initial_state": torch.randn(sequences, dim, width - 1).to(dtype)}


def _conv_step(dtype: torch.dtype, dim: int, width: int) -> Tensors:
    x, state = torch.randn(_PLACES, dim).to(dtype), torch.randn(_POOL, dim, width).to(dtype)
    return _filter(dtype, dim, width) | {"x": x, "state": state, "state_indices": _places()}


def _conv_drafts(dtype: torch.dtype, dim: int, width: int, *, by_token: bool) -> Tensors:
    """Four tokens a sequence. `by_token` lays a state out as vLLM does."""
    x = torch.randn(_PLACES, 4, dim).to(dtype)
    state = torch.randn(_POOL, width + 2, dim).to(dtype).mT
    places = {"state_indices": _places(), "accepted": torch.randint(1, 5, (_PLACES,))}
    pool = {"state": state if by_token else state.contiguous()}
    return _filter(dtype, dim, width) | places | pool | {"x": x}


def _norm(dtype: torch.dtype, rows: int, dim: int) -> Tensors:
    """Rows differ in size, so that each needs its own mean."""
    x, gate = torch.randn(rows, dim) * torch.randn(rows, 1).exp(), torch.randn(rows, dim)
    return {"x": x.to(dtype), "gate": gate.to(dtype), "weight": torch.randn(dim).to(dtype)}


def _rule(title: str, tensors: partial[Tensors], **options: bool) -> Comparison:
    """Of `_delta` or `_kda`. Only their kernels take longer to compile than a process to start."""
    dtype, seq, _, (dk, dv) = tensors.args

    def kernel(backward: bool, arch: str) -> Kernel:
        if tensors.func is _kda:
            return Kernel(kda_variant_for(backward, dtype, dv, seq is None, arch), arch)
        return Kernel(variant_for(backward, dtype, dk, dv, seq is None, arch), arch)

    return Comparison(
        title,
        fa_linear.gated_delta_rule,
        tensors,
        {"return_final_state": True, **options},
        returns=_WITH_STATE,
        kernels=lambda arch: [kernel(False, arch), kernel(True, arch)],
    )


DELTA = (
    _rule(
        "bf16, head dims 128, one sequence that is long enough to be split",
        partial(_delta, bfloat16, 2300, (1, 3), (128, 128)),
    ),
    _rule(
        "fp16, head dims 64, packed, normalize_qk, 32 heads",
        partial(_delta, float16, None, (16, 32), (64, 64)),
        normalize_qk=True,
    ),
)

# Apart, because the two suites together would take over a minute to compile.
WIDE_DELTA = (
    _rule(
        "bf16, head dims 256 and 96, packed",
        partial(_delta, bfloat16, None, (2, 2), (256, 96)),
    ),
)

KDA = (
    _rule(
        "bf16, head dims 128, one sequence that is long enough to be split",
        partial(_kda, bfloat16, 2300, (2, 2), (128, 128)),
    ),
    _rule(
        "fp16, head dims 64, packed, normalize_qk",
        partial(_kda, float16, None, (2, 4), (64, 64)),
        normalize_qk=True,
    ),
)

DELTA_STEPS = (
    Comparison(
        "bf16, head dims 128, normalize_qk, every state saved",
        fa_linear.gated_delta_rule_step,
        partial(_delta_drafts, bfloat16, (2, 4), (128, 128)),
        {"normalize_qk": True},
        updates=("state",),
    ),
    Comparison(
        "fp16, head dims 72 and 50, every state saved",
        fa_linear.gated_delta_rule_step,
        partial(_delta_drafts, float16, (8, 8), (72, 50)),
        updates=("state",),
    ),
    Comparison(
        "KDA in bf16, head dims 128, packed, a bf16 pool of transposed states",
        fa_linear.gated_delta_rule_step,
        partial(_kda_steps, bfloat16, (4, 4), (128, 128)),
        updates=("state",),
    ),
)

CONV_STEPS = (
    Comparison(
        "bf16, width 4, silu, drafts, contiguous channels",
        fa_linear.causal_conv1d_step,
        partial(_conv_drafts, bfloat16, 1000, 4, by_token=True),
        {"activation": "silu"},
        updates=("state",),
        exact=("state",),
    ),
    Comparison(
        "fp16, width 3, drafts, contiguous columns",
        fa_linear.causal_conv1d_step,
        partial(_conv_drafts, float16, 100, 3, by_token=False),
        updates=("state",),
        exact=("state",),
    ),
)

STEPS = (
    Comparison(
        "the delta rule in bf16, head dims 128, normalize_qk",
        fa_linear.gated_delta_rule_step,
        partial(_delta_step, bfloat16, (2, 4), (128, 128)),
        {"normalize_qk": True},
        updates=("state",),
    ),
    Comparison(
        "the delta rule in fp16, head dims 72 and 50",
        fa_linear.gated_delta_rule_step,
        partial(_delta_step, float16, (8, 8), (72, 50)),
        updates=("state",),
    ),
    Comparison(
        "the conv in bf16, width 4, silu",
        fa_linear.causal_conv1d_step,
        partial(_conv_step, bfloat16, 1000, 4),
        {"activation": "silu"},
        updates=("state",),
        exact=("state",),
    ),
    Comparison(
        "the conv in fp16, width 3, an odd number of channels",
        fa_linear.causal_conv1d_step,
        partial(_conv_step, float16, 301, 3),
        updates=("state",),
        exact=("state",),
    ),
)

CONV = (
    Comparison(
        "bf16, width 4, silu, more tiles than the backward has threads for",
        fa_linear.causal_conv1d,
        partial(_conv, bfloat16, (2, 1030), 2056, 4),
        {"activation": "silu", "return_final_state": True},
        returns=_WITH_STATE,
        exact=("final_state",),
    ),
    Comparison(
        "fp16, width 7, packed",
        fa_linear.causal_conv1d,
        partial(_conv, float16, None, 100, 7),
        {"return_final_state": True},
        returns=_WITH_STATE,
        exact=("final_state",),
    ),
)

NORM = (
    Comparison(
        "bf16, dim 128, silu, more rows than the backward has threads for",
        fa_linear.gated_rms_norm,
        partial(_norm, bfloat16, 20_001, 128),
    ),
    Comparison(
        "fp16, dim 1000, sigmoid, more rows than either direction has threads for",
        fa_linear.gated_rms_norm,
        partial(_norm, float16, 2500, 1000),
        {"activation": "sigmoid"},
    ),
)
