"""Check that `fa_core.compat.fa4` agrees with flash-attn-4 in signatures, values and gradients.

Each library runs the same calls in a process of its own, because importing FlashAttention-4
patches the DSL. A call that flash-attn-4 refuses is listed and left out.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import inspect
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from harness.contenders import WorkerSettings
from harness.worker import Worker
from torch import Tensor

OURS, THEIRS = "fa_core.compat.fa4", "flash_attn.cute"
FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func")

# Each library's bf16 results differ from the exact ones by about 0.3% of their norm.
TOLERANCE = 0.01
HEADS, KV_HEADS = 8, 2


class CompatCall(NamedTuple):
    rows: tuple[int, ...]
    keys: tuple[int, ...]
    options: dict[str, Any]  # a list becomes a tensor
    dims: tuple[int, int] = (128, 128)
    gradients: tuple[str, ...] = ("q", "k", "v")


PACKED = {
    "cu_seqlens_q": [0, 1, 1, 300, 700],
    "cu_seqlens_k": [0, 200, 250, 549, 900],
    "max_seqlen_q": 400,
    "max_seqlen_k": 351,
}
SINKS = {"learnable_sink": [2.0 + 0.5 * head for head in range(HEADS)]}
PAGES = {"page_table": [[5, 0, 3], [1, 4, 2]], "seqused_k": [300, 77], "causal": True}
CASES = {
    "defaults": CompatCall((2, 500), (2, 500), {}),
    "causal, rows without keys": CompatCall((2, 500), (2, 300), {"causal": True}),
    "window": CompatCall(
        (2, 300), (2, 500), {"window_size": (100, 20), "softmax_scale": 0.1}, (64, 64)
    ),
    "negative window side": CompatCall((2, 300), (2, 500), {"window_size": (-1, 20)}, (64, 64)),
    "softcap": CompatCall((2, 500), (2, 500), {"causal": True, "softcap": 3.0}),
    "sinks": CompatCall((2, 500), (2, 500), SINKS, gradients=("q", "k", "v", "learnable_sink")),
    "dims 192 and 128": CompatCall((2, 500), (2, 500), {"causal": True}, (192, 128)),
    "packed": CompatCall((700,), (900,), {**PACKED, "causal": True}),
    # FlashAttention-4 does not promise a gradient for unused keys.
    "seqused_k": CompatCall(
        (700,), (900,), {**PACKED, "seqused_k": [90, 0, 299, 7]}, gradients=("q",)
    ),
    "dense cache": CompatCall(
        (2, 3), (2, 500), {"seqused_k": [300, 77], "causal": True}, gradients=()
    ),
    "paged cache": CompatCall((2, 3), (6, 128), PAGES, gradients=()),
}


def run_case(module: Any, case: CompatCall, device: str) -> dict[str, np.ndarray]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    arguments = {
        "q": normal(*case.rows, HEADS, case.dims[0]),
        "k": normal(*case.keys, KV_HEADS, case.dims[0]),
        "v": normal(*case.keys, KV_HEADS, case.dims[1]),
    }
    for name, value in case.options.items():
        dtype = torch.bfloat16 if name in SINKS else torch.int32
        is_tensor = isinstance(value, list)
        arguments[name] = torch.tensor(value, dtype=dtype, device=device) if is_tensor else value
    leaves = [arguments[name].requires_grad_() for name in case.gradients]
    is_varlen = "cu_seqlens_q" in arguments or "seqused_k" in arguments
    out, lse = getattr(module, FUNCTIONS[is_varlen])(**arguments, return_lse=True)
    results = {"out": out, "lse": lse}
    if leaves:
        dlse = normal(*lse.shape).float() * lse.isfinite()
        gradients = torch.autograd.grad((out, lse), leaves, (normal(*out.shape), dlse))
        results |= {f"d{name}": x for name, x in zip(case.gradients, gradients, strict=True)}
    return {name: x.detach().cpu().double().numpy() for name, x in results.items()}


class CompatLibrary:
    def __init__(self, module_name: str, settings: WorkerSettings) -> None:
        self.module, self.device = importlib.import_module(module_name), settings.device

    def record(self) -> dict[str, Any]:
        """The signatures, and the results or the error for each case."""
        found: dict[str, Any] = {}
        for name in FUNCTIONS:
            parameters = inspect.signature(getattr(self.module, name)).parameters.values()
            found[name] = [f"{x.name}={x.default}" for x in parameters]
        for name, case in CASES.items():
            try:
                found[name] = run_case(self.module, case, self.device)
            except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
                found[name] = repr(error)[:200]
        return found


def in_own_process(module_name: str, device: str) -> dict[str, Any]:
    settings = WorkerSettings(device, timeout_s=1800)
    with contextlib.closing(Worker(module_name, settings, "compare_fa4:CompatLibrary")) as worker:
        return worker.call("record")


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    unequal = ours != theirs  # both may be -inf
    norm = np.linalg.norm(theirs[np.isfinite(theirs)])
    return float(np.linalg.norm(ours[unequal] - theirs[unequal]) / norm)


def agree(name: str, ours: dict[str, np.ndarray] | str, theirs: dict[str, np.ndarray]) -> bool:
    if isinstance(ours, str):
        print(f"{name}: DIFFERS: only flash-attn-4 accepts it: {ours}")
        return False
    distances = {result: distance(ours[result], x) for result, x in theirs.items()}
    close = all(x <= TOLERANCE for x in distances.values())
    figures = ", ".join(f"{result} {x:.1e}" for result, x in distances.items())
    print(f"{name}: {'agrees' if close else 'DIFFERS'}: {figures}")
    return close


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    ours, theirs = (in_own_process(name, device) for name in (OURS, THEIRS))
    same_signatures = all(ours[name] == theirs[name] for name in FUNCTIONS)
    print(f"signatures: {'agree' if same_signatures else 'DIFFER'}")
    verdicts = []
    for name in CASES:
        if isinstance(theirs[name], str):
            print(f"{name}: flash-attn-4 refuses it: {theirs[name]}")
        else:
            verdicts.append(agree(name, ours[name], theirs[name]))
    print(f"{sum(verdicts)} of {len(verdicts)} compared calls agree")
    return 0 if same_signatures and verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
