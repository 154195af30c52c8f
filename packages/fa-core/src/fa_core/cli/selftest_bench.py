"""`selftest --bench`: times a few calls beside PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fa_core.api.attention import attention, attention_with_kvcache, explain

_SECONDS = 0.1  # at least, for each figure
_COLUMNS = ("Call", "Batch", "Keys", "Heads", "Dim", "fa, ms", "SDPA, ms", "Speed-up")
_WIDTHS = (15, 5, 5, 5, 3, 9, 9, 8)


class TimedCall(NamedTuple):
    kind: Literal["forward", "training", "decode"]  # training is a forward and a backward
    causal: bool
    batch: int
    keys: int
    heads: int
    kv_heads: int
    dim: int


_ON_A_GPU = (
    TimedCall("forward", False, 4, 4096, 16, 16, 64),
    TimedCall("forward", True, 2, 8192, 32, 8, 128),
    TimedCall("training", False, 4, 4096, 16, 16, 64),
    TimedCall("training", True, 2, 8192, 32, 8, 128),
    TimedCall("decode", False, 16, 8192, 32, 8, 128),
)
_ON_THE_CPU = tuple(call._replace(batch=1, keys=call.keys // 64) for call in _ON_A_GPU)


def report(backend: str, device: str) -> None:
    """Print a table that reads as text and as Markdown."""
    print(f"\nTimes of {backend} on {device}, in bf16\n")
    _print_row(*_COLUMNS)
    _print_row(*("-" * width for width in _WIDTHS))
    for call in _ON_THE_CPU if device == "cpu" else _ON_A_GPU:
        try:
            figures = _figures(call, backend, device)
        except torch.OutOfMemoryError:
            figures = ("no memory", "", "")
        name = f"causal {call.kind}" if call.causal else call.kind
        _print_row(name, call.batch, call.keys, f"{call.heads}/{call.kv_heads}", call.dim, *figures)


def _print_row(*cells: object) -> None:
    padded = (f"{cell:<{width}}" for cell, width in zip(cells, _WIDTHS, strict=True))
    print(f"| {' | '.join(padded)} |", flush=True)


def _figures(call: TimedCall, backend: str, device: str) -> tuple[str, str, str]:
    contenders = _contenders(call, backend, device)
    if contenders is None:
        return "declined", "", ""
    ours, theirs = map(_milliseconds, contenders)
    return f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.2f}"


def _contenders(
    call: TimedCall, backend: str, device: str
) -> list[Callable[[], tuple[Tensor, ...]]] | None:
    """Ours and PyTorch's, on the same tensors. Each returns the output and any gradients."""
    trains, decodes = call.kind == "training", call.kind == "decode"

    def draw(rows: int, heads: int) -> Tensor:
        shape = (call.batch, rows, heads, call.dim)
        return torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=trains)

    q, dout = (draw(1 if decodes else call.keys, call.heads) for _ in range(2))
    k, v = (draw(call.keys, call.kv_heads) for _ in range(2))
    lengths = q.new_full((call.batch,), call.keys, dtype=torch.int32) if decodes else None
    if not explain(q, k, v, cache_seqlens=lengths, causal=call.causal, backend=backend).backend:
        return None

    def ours() -> Tensor:
        if lengths is None:
            return attention(q, k, v, causal=call.causal, backend=backend)
        return attention_with_kvcache(q, k, v, cache_seqlens=lengths, backend=backend)

    def theirs() -> Tensor:
        heads_first = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return scaled_dot_product_attention(
            *heads_first, is_causal=call.causal, enable_gqa=call.heads != call.kv_heads
        ).transpose(1, 2)

    def step(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        out = forward()
        return (out, *torch.autograd.grad(out, (q, k, v), dout)) if trains else (out,)

    return [partial(step, ours), partial(step, theirs)]


def _milliseconds(work: Callable[[], object]) -> float:
    from torch.utils.benchmark import Timer  # slow to import, and no other command needs it

    work()  # which compiles
    timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange(min_run_time=_SECONDS).median
