"""ring-flash-attn, unchanged, after `fa_core.compat.install()`. gloo's ring needs CPU tensors."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fa_core

from ..conformance.harness import assert_matches, dense_inputs, packed_inputs
from .world import assert_kernels_ran

CPU = SimpleNamespace(device="cpu")
BOUNDS = [0, 16, 48]


def on_rank(name, x):
    fa_core.compat.install(shadow=True)
    # Its adapter for transformers imports a name that transformers 5 no longer has there.
    sys.modules["ring_flash_attn.adapters"] = SimpleNamespace(
        substitute_hf_flash_attn=None, update_ring_flash_attn_params=None
    )
    import ring_flash_attn

    qkv, ranks = [t.requires_grad_() for t in x[:3]], dist.get_world_size()
    lengths, options = (), {"causal": True}
    if name.startswith("llama3"):
        prepare = ring_flash_attn.llama3_flash_attn_prepare_cu_seqlens
        *lengths, keys = prepare(x.cu_seqlens_q, True, dist.get_rank(), ranks)
        options |= {"heads_k_stride": 1, "local_k_slice": keys}
    elif "varlen" in name:
        lengths = (x.cu_seqlens_q // ranks, 32 // ranks)
    out = getattr(ring_flash_attn, name)(*qkv, *lengths, **options)
    assert_kernels_ran(out)
    gradients = torch.autograd.grad(out, qkv, x.dout)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=True))


def rows_of(name, rank, ranks):
    rows = torch.arange(BOUNDS[-1])
    if name.startswith("stripe"):
        return rows[rank::ranks]
    cut_apart = "varlen" in name and not name.startswith("llama3")
    parts = rows.tensor_split(BOUNDS[1:-1]) if cut_apart else [rows]
    chosen = [rank, -1 - rank] if name.startswith("zigzag") else [rank]
    return torch.cat([part.chunk(len(chosen) * ranks)[i] for part in parts for i in chosen])


@pytest.mark.parametrize(
    "name",
    [
        "ring_flash_attn_func",
        "zigzag_ring_flash_attn_func",
        "stripe_flash_attn_func",
        "ring_flash_attn_varlen_func",
        "zigzag_ring_flash_attn_varlen_func",
        "llama3_flash_attn_varlen_func",
    ],
)
def test_it_matches_one_device(four_cpus, name):
    x = packed_inputs(CPU, BOUNDS) if "varlen" in name else dense_inputs(CPU, 2, BOUNDS[-1])
    rows = [rows_of(name, rank, 4) for rank in range(4)]
    shards = four_cpus.run(on_own_rows, name, x, rows)
    order = torch.cat(rows).argsort()
    results = {n: torch.cat([s[n] for s in shards], -3).index_select(-3, order) for n in shards[0]}
    assert_matches(results, x, causal=True)


def on_own_rows(name, x, rows):
    own = rows[dist.get_rank()]
    shards = {n: getattr(x, n).index_select(-3, own) for n in ("q", "k", "v", "dout")}
    return on_rank(name, x._replace(**shards))
