"""A case's tensors, the same in every process. The shape alone does not set a kernel's speed."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, pad
from torch.nn.utils.rnn import pad_sequence

from harness.cases import CONV_WIDTH, AttentionCase, BenchmarkCase, LinearCase

ACTIVATIONS = Path("build/benchmarks/activations.pt")  # written by record_activations.py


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
        q, k, v, dout = map(_repeated, torch.load(ACTIVATIONS, q.device), (q, k, v, dout))
    elif kind != "randn":
        raise ValueError(f"attention has no values {case.values!r}")
    return {"q": q, "k": k, "v": v, "dout": dout}


def _repeated(recorded: Tensor, like: Tensor) -> Tensor:
    """Whole copies of the recorded sequence and heads. `view` refuses a shape that they miss."""
    batch, seq, heads, _ = like.shape
    return recorded[:seq].repeat(batch, 1, heads // recorded.shape[1], 1).view(like.shape).to(like)


def _linear(case: LinearCase, randn: Callable[..., Tensor]) -> dict[str, Tensor]:
    is_step, channels = case.op.endswith("_step"), case.heads * case.dim
    tokens = (case.batch,) if is_step else (case.batch, case.seq)
    if case.op == "gated_rms_norm":
        x, gate, dout = (randn(*tokens, case.heads, case.dim) for _ in range(3))
        return {"x": x, "gate": gate, "weight": randn(case.dim), "dout": dout}
    if case.op.startswith("causal_conv1d"):
        x, weight = randn(*tokens, channels), randn(channels, CONV_WIDTH)
        if is_step:
            return {"x": x, "state": randn(*tokens, channels, CONV_WIDTH - 1), "weight": weight}
        return {"x": x, "weight": weight, "bias": randn(channels), "dout": randn(*x.shape)}

    q, k = (randn(*tokens, case.heads, case.dim, dtype="float32") for _ in range(2))
    v = randn(*tokens, case.v_heads, case.dim)
    q, k = (normalize(x, dim=-1).to(v) for x in (q, k))
    g, beta = (randn(*tokens, case.v_heads, dtype="float32") for _ in range(2))
    inputs = {"q": q, "k": k, "v": v, "g": logsigmoid(g) / 16, "beta": beta.sigmoid()}
    if case.values == "repeated-keys":
        k.copy_(k[:, :1].clone())
        inputs |= {"g": g.fill_(-0.001), "beta": beta.fill_(0.835)}
    elif case.values != "randn":
        raise ValueError(f"the delta rule has no values {case.values!r}")
    if is_step:
        return inputs | {"state": randn(*v.shape, case.dim, dtype="float32")}
    return inputs | {"dout": randn(*v.shape)}


def boundaries(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def kv_cache(case: AttentionCase, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
    """The caches of k and v, their lengths, and the table of shuffled pages if it is paged."""
    lengths = case.lengths_k
    size = case.page_size if case.cache == "paged" else max(lengths)

    def pages(x: Tensor) -> Tensor:
        sequences = x.flatten(0, 1).split(lengths)
        padded = [pad(rows, (0, 0, 0, 0, 0, -len(rows) % size)) for rows in sequences]
        return torch.cat(padded).unflatten(0, (-1, size))

    k, v, seqlens = pages(k), pages(v), torch.tensor(lengths, dtype=torch.int32, device=k.device)
    if case.cache == "dense":
        return k, v, seqlens, None
    order = torch.randperm(len(k), generator=torch.Generator().manual_seed(0))
    rows = order.int().split([math.ceil(length / size) for length in lengths])
    table, source = pad_sequence(list(rows), batch_first=True), order.argsort().to(k.device)
    return k[source], v[source], seqlens, table.to(k.device)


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
        slots = torch.randperm(case.batch, generator=draw).to(device, torch.int32)
        options |= {"normalize_qk": True, "state_indices": slots}
    if case.sequences:
        cuts = sorted(torch.randint(case.seq, (case.sequences - 1,), generator=draw).tolist())
        options["cu_seqlens"] = torch.tensor([0, *cuts, case.seq], device=device).int()
    if case.final_state:
        options["return_final_state"] = True
    return options
