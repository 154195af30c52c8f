"""Compile kernels into the disk cache ahead of their first call. No GPU is needed."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from fa_core import dispatch, linear_package
from fa_core.backend import Device, Kernel, Problem
from fa_core.backend.store import cache_directory

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_BIASES = {**_DTYPES, "fp32": torch.float32, "bool": torch.bool}
_LAYOUTS = {"dense": False, "packed": True}
_MASKS = {"full": False, "causal": True}
_LAYERS = ("gdn", "kda")
_ONLY_FOR_ATTENTION = (
    *("key_range", "softcap", "sinks", "deterministic", "block_mask", "bias", "bias_grad"),
    *("alibi", "dropout", "kv_cache", "paged", "fp8_kv", "fp8_q", "backend"),
    *("latent", "key_indices"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", type=parse_target, required=True, help="the target, such as sm_90a")
    add("--head-dim", type=_head_dim, nargs="+", required=True, metavar="DIM")
    add("--head-dim-v", type=_head_dim, metavar="DIM", help="default: the head dim")
    add("--dtype", choices=_DTYPES, nargs="+", default=["bf16"], help="default: bf16")
    add("--layout", choices=_LAYOUTS, nargs="+", default=list(_LAYOUTS), help="default: both")
    add(
        "--mask",
        choices=_MASKS,
        nargs="+",
        default=list(_MASKS),
        help="either will do: one kernel serves both",
    )
    for option in ("key_range", "softcap", "sinks", "deterministic"):
        add(f"--{option.replace('_', '-')}", action="store_true", help=f"for calls with {option}")
    add("--block-mask", action="store_true", help="for dense calls with mask=")
    add("--bias", choices=_BIASES, help="for calls with a bias of this dtype")
    add("--bias-grad", action="store_true", help="with its gradient")
    add("--alibi", action="store_true", help="for calls with alibi_slopes")
    add("--dropout", action="store_true", help="for calls with dropout_p")
    add("--key-indices", action="store_true", help="for calls with key_indices")
    add("--latent", action="store_true", help="for calls with dim_v, which --head-dim-v gives")
    add("--forward-only", action="store_true", help="leave out the backward")
    add("--kv-cache", action="store_true", help="for attention_with_kvcache, on a dense cache")
    add("--paged", action="store_true", help="the same, on a paged cache")
    add("--fp8-kv", action="store_true", help="for FP8 keys and values")
    add("--fp8-q", action="store_true", help="for FP8 queries too; --dtype is then the output's")
    add("--linear", choices=_LAYERS, nargs="+", help="for these layers of fa-linear instead")
    add("--backend", help="default: the one that a call on the target would use")
    add("--ptx-dir", type=Path, metavar="DIR", help="also write each kernel's PTX here")


def run(options: argparse.Namespace) -> int:
    try:
        kernels = list(dict.fromkeys((_linear if options.linear else _attention)(options)))
    except (TypeError, ValueError) as error:
        return _fail(error)
    try:
        for number, kernel in enumerate(kernels, start=1):
            print(f"[{number}/{len(kernels)}] {kernel.name} ... ", end="", flush=True)
            start = time.perf_counter()
            compiled = _store(kernel, options.ptx_dir)
            print(f"compiled in {time.perf_counter() - start:.1f} s" if compiled else "cached")
    except (OSError, ValueError) as error:
        print("failed")
        return _fail(error)
    print(f"{len(kernels)} kernels are in {cache_directory()}")
    return 0


def _attention(options: argparse.Namespace) -> list[Kernel]:
    plans = [dispatch.plan(x, options.arch, options.backend) for x in _problems(options)]
    return [kernel for plan in plans for kernel in plan.kernels()]


def _linear(options: argparse.Namespace) -> Iterator[Kernel]:
    for name in _ONLY_FOR_ATTENTION:
        if getattr(options, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --linear")
    lists = linear_package.load() and linear_package.kernel_lists()
    if lists is None:
        raise ValueError(f"--linear needs a current fa-linear; {linear_package.INSTALL_ADVICE}")
    for layer, dtype, dk in itertools.product(options.linear, options.dtype, options.head_dim):
        yield from lists.layer_kernels(
            *(options.arch, _DTYPES[dtype], dk, options.head_dim_v or dk),
            kda=layer == "kda",
            packed=[_LAYOUTS[layout] for layout in options.layout],
            backward=not options.forward_only,
        )


def _problems(options: argparse.Namespace) -> Iterator[Problem]:
    kv_cache, fp8_kv = options.kv_cache or options.paged, options.fp8_kv or options.fp8_q
    only_infers = kv_cache or fp8_kv
    bias = _BIASES.get(options.bias)
    gradients = [False] if options.forward_only or only_infers else [False, True]
    for dtype, head_dim, layout, mask, needs_grad in itertools.product(
        options.dtype, options.head_dim, options.layout, options.mask, gradients
    ):
        yield Problem.of(
            dtype=_DTYPES[dtype],
            head_dim=head_dim,
            head_dim_v=options.head_dim_v or head_dim,
            packed=_LAYOUTS[layout],
            window=_MASKS[mask],
            key_range=options.key_range,
            block_mask=options.block_mask and not (_LAYOUTS[layout] or kv_cache),
            softcap=options.softcap,
            sinks=options.sinks,
            deterministic=options.deterministic,
            backward=needs_grad,
            kv_cache=kv_cache,
            paged=options.paged,
            bias=bias if bias in (None, torch.bool, _DTYPES[dtype]) else torch.float32,
            alibi=options.alibi,
            bias_grad=needs_grad and options.bias_grad and bias not in (None, torch.bool),
            dropout=options.dropout and not only_infers,
            fp8_kv=fp8_kv,
            fp8_q=options.fp8_q,
            latent=options.latent,
            key_indices=options.key_indices,
        )


def _store(kernel: Kernel, ptx_dir: Path | None) -> bool:
    """Return whether the kernel was compiled. The cache keeps no PTX, so PTX costs a compile."""
    if ptx_dir is None:
        return kernel.ensure_cached()
    ptx_dir.mkdir(parents=True, exist_ok=True)
    (ptx_dir / f"{kernel.name}.ptx").write_text(kernel.compile().ptx)
    return True


def _fail(error: Exception) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 1


def parse_target(arch: str) -> Device:
    match = re.fullmatch(r"sm_?([0-9]{1,2})([0-9])a?", arch)
    if match is None:
        raise argparse.ArgumentTypeError(f"must be a target such as sm_90a, got {arch!r}")
    return Device("cuda", (int(match[1]), int(match[2])))


def _head_dim(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)
