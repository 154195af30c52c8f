"""Check that `fa_core.compat.fa4` agrees with flash-attn-4 in signatures, values and gradients.

Each library runs the same calls in a process of its own, because importing FlashAttention-4
patches the DSL. A call that flash-attn-4 refuses is listed and left out.
"""

import argparse
import importlib
import inspect
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from harness.contenders import WorkerSettings
from harness.worker import ContenderError, Worker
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


class CompatLibrary:
    """One library, in its worker's process."""

    def __init__(self, module_name: str, settings: WorkerSettings) -> None:
        module, self.device = importlib.import_module(module_name), settings.device
        self.functions = [getattr(module, name) for name in FUNCTIONS]

    def describe(self) -> list[list[str]]:
        signatures = map(inspect.signature, self.functions)
        return [[f"{x.name}={x.default}" for x in s.parameters.values()] for s in signatures]

    def run(self, case: CompatCall) -> dict[str, np.ndarray]:
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(self.device, torch.bfloat16)

        arguments = {
            "q": normal(*case.rows, HEADS, case.dims[0]),
            "k": normal(*case.keys, KV_HEADS, case.dims[0]),
            "v": normal(*case.keys, KV_HEADS, case.dims[1]),
        }
        for name, x in case.options.items():
            dtype = torch.bfloat16 if name in SINKS else torch.int32
            arguments[name] = torch.tensor(x).to(self.device, dtype) if isinstance(x, list) else x
        leaves = [arguments[name].requires_grad_() for name in case.gradients]
        is_varlen = "cu_seqlens_q" in arguments or "seqused_k" in arguments
        out, lse = self.functions[is_varlen](**arguments, return_lse=True)
        results = {"out": out, "lse": lse}
        if leaves:
            dlse = normal(*lse.shape).float() * lse.isfinite()
            gradients = torch.autograd.grad((out, lse), leaves, (normal(*out.shape), dlse))
            results |= {f"d{name}": x for name, x in zip(case.gradients, gradients, strict=True)}
        return {name: x.detach().cpu().double().numpy() for name, x in results.items()}


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    unequal = ours != theirs  # both may be -inf
    norm = np.linalg.norm(theirs[np.isfinite(theirs)])
    return float(np.linalg.norm(ours[unequal] - theirs[unequal]) / norm)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    settings = WorkerSettings(parser.parse_args().device, timeout_s=300)
    ours, theirs = (Worker(x, settings, CompatLibrary) for x in (OURS, THEIRS))
    verdicts = []
    for name, case in CASES.items():
        try:
            expected = theirs.call("run", case)
        except ContenderError as error:
            print(f"{name}: flash-attn-4 refuses it: {str(error).splitlines()[0][:200]}")
            continue
        gaps = {key: distance(x, expected[key]) for key, x in ours.call("run", case).items()}
        verdicts.append(all(gap <= TOLERANCE for gap in gaps.values()))
        figures = ", ".join(f"{key} {gap:.1e}" for key, gap in gaps.items())
        print(f"{name}: {'agrees' if verdicts[-1] else 'DIFFERS'}: {figures}")
    for worker in (ours, theirs):
        worker.close()
    same_signatures = ours.description == theirs.description
    print(f"signatures: {'agree' if same_signatures else 'DIFFER'}")
    print(f"{sum(verdicts)} of {len(verdicts)} compared calls agree")
    return 0 if same_signatures and verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
