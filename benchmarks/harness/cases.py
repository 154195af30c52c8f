"""What one row of a benchmark computes, and the work that it stands for."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from harness.masks import MASK_RULES

PASSES = ("forward", "backward")
CONV_WIDTH = 4
SMOKE_DIVISOR = 256
COUNTED_SCORES = 1 << 25  # beyond, a mask's area is estimated from evenly spread rows

Lengths = int | tuple[int, ...]


def _shortened(lengths: Lengths) -> Lengths:
    if isinstance(lengths, tuple):
        return tuple(map(_shortened, lengths))
    return math.ceil(lengths / SMOKE_DIVISOR)


def _joined(*parts: object) -> str:
    return "-".join(str(part) for part in parts if part)


class AttentionCase(NamedTuple):
    """Softmax attention. A tuple gives each sequence its length, and packs them end to end."""

    dim: int
    heads: int
    kv_heads: int
    causal: bool
    seq_q: Lengths
    batch: int = 1  # of even sequences; a tuple of lengths sets it
    seq_k: Lengths = 0  # 0: as seq_q
    dim_v: int = 0  # 0: as dim
    dtype: str = "bfloat16"
    window: int = 0  # how many keys a causal row sees, if not all
    mask: str = ""  # one of MASK_RULES, on top of `causal` and `window`
    modifier: str = ""  # "alibi", "bias", "dropout", or "gaps": a boolean bias over the keys
    cache: str = ""  # "dense" or "paged": a forward only, replayed as a CUDA graph
    page_size: int = 16
    append: bool = False  # the call itself writes each sequence's last seq_q keys to the cache
    fp8: str = ""  # the tensors in FP8, "kv" or "qkv": a forward only
    values: str = "randn"  # see inputs.py
    inference: bool = False  # a forward only, without gradients
    label: str = ""  # starts the name
    latent: bool = False  # there is no v: the values are the keys' first dim_v columns
    top_k: int = 0  # each row sees so many of its visible keys, drawn at random

    @property
    def name(self) -> str:
        mask = f"window{self.window}" if self.window else "causal" if self.causal else "full"
        if self.uneven:
            mask = _joined("packed", mask != "causal" and mask)
        rows, keys = (sum(x) if isinstance(x, tuple) else x for x in (self.seq_q, self.seq_k))
        return _joined(
            self.label,
            f"d{self.dim}/{self.dim_v}" if self.dim_v else f"d{self.dim}",
            self.latent and "latent",
            f"h{self.heads}/{self.kv_heads}",
            _joined(mask, self.mask, self.modifier, rows, keys and f"k{keys}"),
            self.top_k and f"top{self.top_k}",
            self.cache and f"b{len(self.lengths_q)}",
            f"paged{self.page_size}" if self.cache == "paged" else self.cache,
            self.append and "append",
            self.fp8 and f"fp8{self.fp8}",
            self.dtype != "bfloat16" and self.dtype,
            self.values != "randn" and self.values,
        )

    @property
    def uneven(self) -> bool:
        return isinstance(self.seq_q, tuple) or isinstance(self.seq_k, tuple)

    @property
    def lengths_q(self) -> list[int]:
        if isinstance(self.seq_q, tuple):
            return list(self.seq_q)
        return [self.seq_q] * (len(self.seq_k) if self.uneven else self.batch)

    @property
    def lengths_k(self) -> list[int]:
        if isinstance(self.seq_k, tuple):
            return list(self.seq_k)
        return [self.seq_k or rows for rows in self.lengths_q]

    @property
    def passes(self) -> tuple[str, ...]:
        return PASSES[:1] if self.cache or self.fp8 or self.inference else PASSES

    def kernel_key(self) -> object:
        """Equal for cases that are likely to run the same kernels."""
        sizes = {"heads": self.heads // self.kv_heads, "kv_heads": 1, "batch": 1, "seq_k": 0}
        rows = self.cache and min(max(self.lengths_q), 128)  # few rows have kernels of their own
        return self._replace(
            **sizes, seq_q=(self.uneven, rows), mask=bool(self.mask), values="", label=""
        )

    def for_compiling(self) -> AttentionCase:
        """Many processes compile at once, and their caches must fit on the GPU together."""
        return self._replace(batch=min(self.batch, 16)) if self.cache else self

    def for_smoke(self) -> AttentionCase:
        names = ("seq_q", "seq_k", "window", "top_k")
        lengths = {name: _shortened(getattr(self, name)) for name in names}
        return self._replace(**lengths, batch=min(self.batch, 2))

    def visible(self, seq_q: int, seq_k: int, device: torch.device | str = "cpu") -> torch.Tensor:
        """The mask of one sequence, whose last row sits at its last key."""
        rows = torch.arange(seq_k - seq_q, seq_k, device=device)
        return self.sees(rows[:, None], torch.arange(seq_k, device=device), seq_k)

    def sees(self, row: torch.Tensor, key: torch.Tensor, seq_k: int) -> torch.Tensor:
        if self.mask and not self.causal:
            return MASK_RULES[self.mask](row, key, seq_k)
        visible = (key <= row) | (not self.causal)
        if self.window:
            visible = visible & (key > row - self.window)
        return visible & MASK_RULES[self.mask](row, key, seq_k) if self.mask else visible

    def flops(self, pass_name: str) -> float:
        """Two matmuls in the forward and five in the backward, over the unmasked scores."""
        scores = self.heads * sum(map(self._area, self.lengths_q, self.lengths_k))
        over_dim, over_dim_v = {"forward": (1, 1), "backward": (3, 2)}[pass_name]
        return 2 * scores * (over_dim * self.dim + over_dim_v * (self.dim_v or self.dim))

    def tflops(self, pass_name: str, milliseconds: float) -> float:
        return self.flops(pass_name) / milliseconds / 1e9

    def moved_bytes(self, pass_name: str) -> int:
        """Of all keys and values, and in the backward of their gradients too."""
        itemsize = 1 if self.fp8 else getattr(torch, self.dtype).itemsize
        columns = self.dim if self.latent else self.dim + (self.dim_v or self.dim)
        row = self.kv_heads * columns * itemsize
        return sum(self.lengths_k) * row * (1 if pass_name == "forward" else 2)

    @functools.cache  # noqa: B019 (cases are few and small)
    def _area(self, seq_q: int, seq_k: int) -> float:
        if self.mask or self.top_k:
            rows = torch.arange(seq_k - seq_q, seq_k, seq_q * seq_k // COUNTED_SCORES | 1).int()
            seen = self.sees(rows[:, None], torch.arange(seq_k).int(), seq_k).count_nonzero(-1)
            return int(seen.clamp(max=self.top_k or seq_k).sum()) * seq_q / len(rows)
        if not self.causal:
            return seq_q * seq_k

        def band(n: int) -> float:
            return (n**2 - max(n - (self.window or n), 0) ** 2) / 2

        return band(seq_k) - band(max(seq_k - seq_q, 0))


class LinearCase(NamedTuple):
    """One of fa-linear's operations. The conv and the norm have `heads * dim` channels."""

    op: str  # the function's name in fa_linear
    batch: int
    seq: int
    heads: int
    v_heads: int = 0
    dim: int = 128
    dtype: str = "bfloat16"
    sequences: int = 0  # packed into a batch of one, at random cuts
    final_state: bool = False
    values: str = "randn"  # see inputs.py
    kda: bool = False  # a decay for each channel
    drafts: bool = False  # a step of `seq` tokens that can be rolled back
    pool: str = ""  # of drafts: "vllm" swaps its last two axes, and "bfloat16" is its dtype
    inference: bool = False  # a forward only, without gradients

    @property
    def name(self) -> str:
        return _joined(
            f"{self.op}-{self.batch}x{self.seq}",
            f"h{self.heads}/{self.v_heads}" if self.v_heads else f"h{self.heads}",
            f"d{self.dim}",
            self.sequences and f"packed{self.sequences}",
            _joined(self.kda and "kda", self.drafts and "drafts", self.pool),
            self.dtype != "bfloat16" and self.dtype,
            self.values != "randn" and self.values,
        )

    @property
    def passes(self) -> tuple[str, ...]:
        return PASSES[:1] if self.op.endswith("_step") or self.inference else PASSES

    def kernel_key(self) -> object:
        return self

    def for_compiling(self) -> LinearCase:
        return self

    def for_smoke(self) -> LinearCase:
        seq = self.seq if self.drafts else _shortened(self.seq)
        return self._replace(seq=seq, batch=min(self.batch, 2))

    def moved_bytes(self, pass_name: str) -> int:
        """Each large input read once, and each large result written once."""
        head = self.batch * self.seq * self.dim * getattr(torch, self.dtype).itemsize
        x, v = self.heads * head, self.v_heads * head
        state = self.batch * self.v_heads * self.dim**2 * (2 if self.pool == "bfloat16" else 4)
        g = self.kda * self.batch * self.seq * self.v_heads * self.dim * torch.float32.itemsize
        return {
            "gated_delta_rule": (2 * x + 2 * v + g, 4 * x + 3 * v + 2 * g),
            "gated_delta_rule_step": ((1 + self.seq) * state + 2 * (x + v) + g,),
            "causal_conv1d": (2 * x, 3 * x),
            "causal_conv1d_step": (3 * x + (2 * CONV_WIDTH - 3) * x // self.seq,),
            "gated_rms_norm": (3 * x, 5 * x),
        }[self.op][PASSES.index(pass_name)]


BenchmarkCase = AttentionCase | LinearCase
