"""A case's tensors, the same in every process. The shape alone does not set a kernel's speed."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import logsigmoid, normalize
from torch.nn.utils.rnn import pad_sequence

from harness.cases import CONV_WIDTH, AttentionCase, BenchmarkCase, LinearCase

ACTIVATIONS = Path("build/benchmarks/activations.pt")  # written by record_activations.py
STRIPE_ROWS = 2048  # a multiple of FlexAttention's blocks


def make_inputs(case: BenchmarkCase, device: str = "cuda") -> dict[str, Tensor]:
    """The call's tensors in its order, and then `dout` if it can have a backward."""
    generator = torch.Generator(device).manual_seed(0)

    def randn(*shape: int, dtype: str = case.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=getattr(torch, dtype), device=device)

    return (_linear if isinstance(case, LinearCase) else _attention)(case, randn)


def _attention(case: AttentionCase, randn: Callable[..., Tensor]) -> dict[str, Tensor]:
    """All are (batch, seq, heads, dim). Packed sequences make a batch of one."""
    batch, dim_v = len(case.lengths_q), case.dim_v or case.dim
    rows, keys = (
        (1, sum(seq)) if isinstance(seq, tuple) else (batch, seq)
        for seq in (case.seq_q, case.seq_k or case.seq_q)
    )
    q, k = randn(*rows, case.heads, case.dim), randn(*keys, case.kv_heads, case.dim)
    v, dout = randn(*keys, case.kv_heads, dim_v), randn(*rows, case.heads, dim_v)
    kind, _, amount = case.values.partition(":")
    if kind == "times":
        q, k = q * float(amount), k * float(amount)
    elif kind == "last-key-ahead":
        q[..., 0], k[..., 0] = math.sqrt(case.dim), 0
        k[:, -1, :, 0] = float(amount)
        v.fill_(1.9)
    elif kind == "trained":
        recorded = (x[: k.shape[1]] for x in torch.load(ACTIVATIONS, q.device))
        q, k, v, dout = map(_repeated, recorded, (q, k, v, dout))
    elif kind != "randn":
        raise ValueError(f"attention has no values {case.values!r}")
    return {"q": q, "k": k, **({} if case.latent else {"v": v}), "dout": dout}


def _repeated(recorded: Tensor, like: Tensor) -> Tensor:
    """Whole copies of the recorded heads' last rows. `view` refuses a shape that they miss."""
    batch, seq, heads, _ = like.shape
    return recorded[-seq:].repeat(batch, 1, heads // recorded.shape[1], 1).view(like.shape).to(like)


def _linear(case: LinearCase, randn: Callable[..., Tensor]) -> dict[str, Tensor]:
    is_step, channels = case.op.endswith("_step"), case.heads * case.dim
    tokens = (case.batch,) if is_step and not case.drafts else (case.batch, case.seq)
    if case.op == "gated_rms_norm":
        x, gate, dout = (randn(*tokens, case.heads, case.dim) for _ in range(3))
        return {"x": x, "gate": gate, "weight": randn(case.dim), "dout": dout}
    if case.op.startswith("causal_conv1d"):
        x, weight = randn(*tokens, channels), randn(channels, CONV_WIDTH)
        if is_step:
            state = randn(case.batch, channels, CONV_WIDTH - 2 + case.seq)
            return {"x": x, "state": _pool(case, state), "weight": weight}
        return {"x": x, "weight": weight, "bias": randn(channels), "dout": randn(*x.shape)}

    q, k = (randn(*tokens, case.heads, case.dim, dtype="float32") for _ in range(2))
    v = randn(*tokens, case.v_heads, case.dim)
    q, k = (normalize(x, dim=-1).to(v) for x in (q, k))
    g, beta = (randn(*tokens, case.v_heads, dtype="float32") for _ in range(2))
    g = randn(*v.shape, dtype="float32") if case.kda else g
    inputs = {"q": q, "k": k, "v": v, "g": logsigmoid(g) / 16, "beta": beta.sigmoid()}
    if case.values == "repeated-keys":
        k.copy_(k[:, :1].clone())
        inputs |= {"g": g.fill_(-0.001), "beta": beta.fill_(0.835)}
    elif case.values == "strong-decay":  # many are below -5, as in Kimi Linear
        inputs["g"] = 8 * logsigmoid(g)
    elif case.values != "randn":
        raise ValueError(f"the delta rule has no values {case.values!r}")
    if is_step:
        state = randn(_places(case), *v.shape[-2:], case.dim, dtype="float32")
        return inputs | {"state": _pool(case, state)}
    return inputs | {"dout": randn(*v.shape)}


def _places(case: LinearCase) -> int:
    """Of a delta step's pool. Drafts are saved apart from their source, so that calls repeat."""
    return case.batch * (1 + case.seq * case.drafts)


def _pool(case: LinearCase, state: Tensor) -> Tensor:
    if case.pool == "vllm":
        return state.mT.contiguous().mT
    return state.to(getattr(torch, case.pool)) if case.pool else state


def mask_arguments(case: AttentionCase) -> tuple[Any, ...]:
    """Those that `fa.block_mask` and FlexAttention's `create_block_mask` begin with."""
    seq_q, seq_k = case.lengths_q[0], case.lengths_k[0]
    return lambda b, h, i, j: case.sees(i + seq_k - seq_q, j, seq_k), None, None, seq_q, seq_k


def flex_mask(case: AttentionCase, device: torch.device) -> BlockMask:
    """What `create_block_mask` returns, built from stripes of rows.

    Whole, it needs eight bytes a score. Compiled, its sort can take minutes to compile at about
    16,384 tokens: https://github.com/pytorch/pytorch/issues/182060
    """
    rule, _, _, seq_q, seq_k = mask_arguments(case)

    def stripe(first: int) -> BlockMask:
        rows = min(STRIPE_ROWS, seq_q - first)
        return create_block_mask(
            lambda b, h, i, j: rule(b, h, i + first, j), None, None, rows, seq_k, device
        )

    stripes = [stripe(first) for first in range(0, seq_q, STRIPE_ROWS)]
    names = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    lists = (torch.cat([getattr(x, name) for x in stripes], 2) for name in names)
    return BlockMask.from_kv_blocks(*lists, mask_mod=rule, seq_lengths=(seq_q, seq_k))


def key_indices(case: AttentionCase, device: torch.device) -> Tensor:
    """For even lengths: (batch, seq_q, 1, top_k) in no order, and -1 where too few are visible."""
    seq_q, seq_k = case.lengths_q[0], case.lengths_k[0]
    draw = torch.Generator(device).manual_seed(2)
    ranks = torch.rand(case.batch, seq_q, seq_k, generator=draw, device=device)
    best, keys = ranks.masked_fill_(~case.visible(seq_q, seq_k, device), -1).topk(case.top_k)
    return keys.masked_fill_(best < 0, -1).int()[:, :, None]


def modifier_options(case: AttentionCase, q: Tensor) -> dict[str, object]:
    draw, seq_k = torch.Generator(q.device).manual_seed(1), case.lengths_k[0]
    if case.modifier == "alibi":
        heads = torch.arange(1, case.heads + 1, device=q.device)
        return {"alibi_slopes": 2 ** (-8 * heads / case.heads)}
    if case.modifier == "bias":  # of relative positions, so the same for the whole batch
        return {"bias": q.new_empty(1, case.heads, case.seq_q, seq_k).normal_(generator=draw)}
    if case.modifier == "gaps":  # turns of a chat, each padded: a tenth of the keys, in runs of 20
        runs = torch.rand(case.batch, 1, 1, seq_k // 20 + 1, generator=draw, device=q.device)
        return {"bias": (runs > 0.1).repeat_interleave(20, -1)[..., :seq_k].contiguous()}
    return {"dropout_p": 0.1} if case.modifier == "dropout" else {}


def boundaries(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def kv_cache(case: AttentionCase, k: Tensor, v: Tensor | None) -> tuple[Tensor | None, ...]:
    """The caches of k and v, their lengths, and the table of shuffled pages if it is paged.

    The rows that the case appends are left out.
    """
    lengths, paged, device = case.lengths_k, case.cache == "paged", k.device
    size = case.page_size if paged else max(lengths)
    counts = [math.ceil(length / size) for length in lengths]
    total, draw = sum(counts), torch.Generator().manual_seed(0)
    pages = (torch.randperm(total, generator=draw) if paged else torch.arange(total)).split(counts)
    slots = torch.cat(
        [
            (own[:, None] * size + torch.arange(size)).flatten()[:length]
            for own, length in zip(pages, lengths, strict=True)
        ]
    ).to(device)

    def filled(x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        if x.element_size() == 1:  # FP8 lacks most operations
            rows = rows.view(torch.uint8)
        cache = rows.new_zeros(total * size, *rows.shape[1:])
        cache[slots] = rows
        if case.append:
            cache[slots[_appended(case, device)]] = 0
        return cache.view(total, size, *rows.shape[1:]).view(x.dtype)

    held = [n - new * case.append for n, new in zip(lengths, case.lengths_q, strict=True)]
    table = pad_sequence(list(pages), batch_first=True).to(device, torch.int32) if paged else None
    v_cache = None if v is None else filled(v)
    return filled(k), v_cache, torch.tensor(held, dtype=torch.int32, device=device), table


def rows_to_append(case: AttentionCase, x: Tensor) -> Tensor:
    """Those of k or v, packed if the queries are."""
    rows = x.flatten(0, 1)[_appended(case, x.device)]
    return rows if isinstance(case.seq_q, tuple) else rows.unflatten(0, (-1, case.seq_q))


def _appended(case: AttentionCase, device: torch.device) -> Tensor:
    """The places of each sequence's last seq_q keys among all keys."""
    ends = zip(itertools.accumulate(case.lengths_k), case.lengths_q, strict=True)
    return torch.cat([torch.arange(end - new, end) for end, new in ends]).to(device)


def key_range(case: AttentionCase, device: torch.device) -> Tensor:
    """The packing, causality and window of self-attention, as each row's interval of keys."""
    bounds = boundaries(case.lengths_q if case.uneven else [case.seq_q], device)
    lo, hi = (ends.repeat_interleave(bounds.diff()) for ends in (bounds[:-1], bounds[1:]))
    if case.causal:
        hi = torch.arange(1, len(lo) + 1, dtype=torch.int32, device=device)
    if case.window:
        lo = lo.maximum(hi - case.window)
    return torch.stack((lo, hi), -1).repeat(1 if case.uneven else case.batch, 1, 1)


def linear_options(case: LinearCase, device: torch.device) -> dict[str, object]:
    """The keyword arguments of the case's function."""
    draw, options = torch.Generator().manual_seed(0), {}
    if case.op.startswith("causal_conv1d"):
        options["activation"] = "silu"
    if case.op == "gated_delta_rule_step":
        slots = torch.randperm(_places(case), generator=draw).to(device, torch.int32)
        options |= {"normalize_qk": True, "state_indices": slots[: case.batch]}
        if case.drafts:
            options["save_indices"] = slots[case.batch :].view(case.batch, case.seq)
    elif case.drafts:
        accepted = torch.randint(1, case.seq + 1, (case.batch,), generator=draw)
        options["accepted"] = accepted.to(device, torch.int32)
    if case.sequences:
        cuts = sorted(torch.randint(case.seq, (case.sequences - 1,), generator=draw).tolist())
        options["cu_seqlens"] = torch.tensor([0, *cuts, case.seq], device=device).int()
    if case.final_state:
        options["return_final_state"] = True
    return options
