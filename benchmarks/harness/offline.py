"""Compiling flash-attn-4 without a GPU. Its import patches the DSL, hence a process of its own."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import Any

import torch

from harness.cases import AttentionCase

_MULTIPROCESSORS = {"sm_90a": 132, "sm_100a": 148}


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def import_fa4(arch: str) -> ModuleType:
    os.environ.update(
        CUTE_DSL_ARCH=arch,
        FLASH_ATTENTION_ARCH=arch,
        FLASH_ATTENTION_NUM_SMS=str(_MULTIPROCESSORS[arch]),
        FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
    )
    from flash_attn.cute import interface

    return interface


def compile_fa4(interface: ModuleType, case: AttentionCase) -> None:
    """Both passes. Given fake tensors, it launches nothing."""
    with torch._subclasses.FakeTensorMode():
        q, k, v, dout = (
            torch.empty(case.batch, case.seq_q, x, case.dim, dtype=torch.bfloat16, device="cuda")
            for x in (case.heads, case.kv_heads, case.kv_heads, case.heads)
        )
        out, lse, *_ = interface._flash_attn_fwd(q, k, v, causal=case.causal, return_lse=True)
        interface._flash_attn_bwd(q, k, v, out, dout, lse, causal=case.causal)
