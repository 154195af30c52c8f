"""The part of a problem that every attention kernel has compiled in."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fa_core.backend import Problem

DTYPES = (torch.bfloat16, torch.float16)
MAX_HEAD_DIM = 256
DIM_MULTIPLE = 8  # rows are moved 16 bytes at a time


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Features:
    dtype: str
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

    @staticmethod
    def of(problem: Problem) -> Features:
        return Features(
            _name(problem.dtype),
            round_up(problem.head_dim, DIM_MULTIPLE),
            round_up(problem.head_dim_v, DIM_MULTIPLE),
            problem.packed,
            problem.key_range,
            problem.softcap,
            problem.sinks,
            "" if problem.bias is None else _name(problem.bias),
            problem.alibi,
            problem.dropout,
            problem.bias_needs_grad,
        )

    @property
    def modified(self) -> bool:
        return bool(self.bias) or self.alibi or self.dropout

    @property
    def name(self) -> str:
        switches = [name for name, value in vars(self).items() if value is True]
        switches += [f"{self.bias}_bias"] if self.bias else []
        return "-".join([self.dtype, f"d{self.head_dim}", f"v{self.head_dim_v}", *switches])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def unsupported(problem: Problem) -> str | None:
    """Why no 16-bit tensor-core kernel can run this problem, if so."""
    if problem.dtype not in DTYPES:
        return f"the dtype of q, k and v is {problem.dtype}, but must be bfloat16 or float16"
    for name, dim in (("q and k", problem.head_dim), ("v", problem.head_dim_v)):
        if not 1 <= dim <= MAX_HEAD_DIM:
            return f"the head dim of {name} is {dim}, but must be from 1 to {MAX_HEAD_DIM}"
    return None
