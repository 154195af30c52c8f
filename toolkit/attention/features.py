"""The part of a problem that every attention kernel has compiled in."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fa_core.backend import Problem

from ..primitives.layout import DIM_MULTIPLE, FP8_DIM_MULTIPLE
from ..primitives.shared_memory import panel_count, tile_bytes
from ..primitives.sizes import round_up

# The sources of K and V of a kernel that serves requests. One of `PAGED` has pages that whole boxes
# of `PAGE_BOX_ROWS` fit, and one of `SCATTERED` pages of any size.
DENSE, PACKED, PAGED, SCATTERED = "dense", "packed", "paged", "scattered"
PAGE_BOX_ROWS = 16


@dataclass(frozen=True)
class Features:
    dtype: str  # of the output, and of what is not FP8
    head_dim: int
    head_dim_v: int
    packed: bool
    key_range: bool
    softcap: bool
    sinks: bool
    bias: str = ""  # its dtype
    alibi: bool = False
    dropout: bool = False
    dbias: bool = False
    fp8_kv: bool = False
    fp8_q: bool = False
    kv_source: str = ""
    block_mask: bool = False
    # Only the kernels of `wide/` know of these two. The others take latent values as a view.
    latent: bool = False
    key_indices: bool = False

    @staticmethod
    def of(problem: Problem) -> Features:
        """For the forward and backward kernels."""
        features = Features.as_given(problem)
        return replace(features, bias="", block_mask=True) if packs_bias(problem) else features

    @staticmethod
    def as_given(problem: Problem) -> Features:
        multiple = FP8_DIM_MULTIPLE if problem.has("fp8_kv") else DIM_MULTIPLE
        return Features(
            _name(problem.dtype),
            round_up(problem.head_dim, multiple),
            round_up(problem.head_dim_v, multiple),
            problem.has("packed"),
            problem.has("key_range"),
            problem.has("softcap"),
            problem.has("sinks"),
            "" if problem.bias_dtype is None else _name(problem.bias_dtype),
            problem.has("alibi"),
            problem.has("dropout"),
            problem.has("bias_grad"),
            problem.has("fp8_kv"),
            problem.has("fp8_q"),
            block_mask=problem.has("block_mask"),
        )

    @property
    def modified(self) -> bool:
        return bool(self.bias) or self.alibi or self.dropout

    @property
    def aligned_bias(self) -> bool:
        """Whether the host aligns the bias's rows to 16 bytes, for TMA and vector loads."""
        return self.bias == self.dtype and not (self.packed or self.kv_source or self.block_mask)

    @property
    def has_gaps(self) -> bool:
        """Whether keys within a row's interval may be hidden."""
        return self.block_mask or bool(self.bias)

    @property
    def panels(self) -> int:
        """Of the larger head dim. Tile tables are indexed by it."""
        return panel_count(max(self.head_dim, self.head_dim_v))

    @property
    def packed_keys(self) -> bool:
        return self.kv_source == PACKED if self.kv_source else self.packed

    @property
    def has_pages(self) -> bool:
        return self.kv_source in (PAGED, SCATTERED)

    @property
    def columns(self) -> tuple[int, int, int]:
        """The 16-bit columns of q, k and v in memory. Two FP8 values make one."""
        of_q, of_kv = 1 + self.fp8_q, 1 + self.fp8_kv
        return self.head_dim // of_q, self.head_dim // of_kv, self.head_dim_v // of_kv

    def kv_rings(self, keys: int, stages: int) -> dict[str, tuple[int, int]]:
        """For the `SharedMemory` of a kernel that streams tiles of K and V."""
        dims = dict(zip("kv", self.columns[1:], strict=True))
        return {name: (stages, tile_bytes(keys, dim)) for name, dim in dims.items()}

    @property
    def name(self) -> str:
        switches = [name for name, value in vars(self).items() if value is True]
        switches += [f"{self.bias}_bias"] if self.bias else []
        switches += [f"{self.kv_source}_kv"] if self.kv_source else []
        return "-".join([self.dtype, f"d{self.head_dim}", f"v{self.head_dim_v}", *switches])


def packs_bias(problem: Problem) -> bool:
    """Whether its bias becomes a block mask."""
    others = {"packed", "kv_cache", "fp8_kv", "block_mask"}
    return problem.bias_dtype == torch.bool and not problem.features & others


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
