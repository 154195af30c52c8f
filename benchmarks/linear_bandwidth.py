"""How near the conv, the norm and the decode steps come to the bandwidth of a plain copy.

    python benchmarks/linear_bandwidth.py

Bytes are those that must move: each input read once and each result written once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from timing import gpu_milliseconds

import fa_linear

TOKENS, CHANNELS, WIDTH, HEAD_DIM = 32_768, 8_192, 4, 128
STEP_BATCH, HEADS, V_HEADS = 256, 16, 32
TARGET = 0.8


class Case(NamedTuple):
    name: str
    call: Callable[[], object]
    moved_bytes: int
    has_target: bool = True

    def terabytes_per_second(self, budget_ms: float = 30) -> float:
        self.call()  # compiles
        return self.moved_bytes / gpu_milliseconds(self.call, budget_ms) / 1e9


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def copy_case() -> Case:
    source = randn(TOKENS, CHANNELS)
    target = torch.empty_like(source)
    return Case("copy", lambda: target.copy_(source), 2 * source.nbytes, has_target=False)


def both_directions(
    name: str,
    function: Callable[..., torch.Tensor],
    inputs: list[torch.Tensor],
    passes: tuple[int, int],
) -> Iterator[Case]:
    """`passes` is how many tensors of the output's size each direction moves."""
    out = function(*(x.requires_grad_() for x in inputs))
    dout = torch.randn_like(out)

    def backward() -> object:
        return torch.autograd.grad(out, inputs, dout, retain_graph=True)

    yield Case(f"{name}, forward", lambda: function(*inputs), passes[0] * out.nbytes)
    yield Case(f"{name}, backward", backward, passes[1] * out.nbytes)


def conv_cases(packed: bool) -> Iterator[Case]:
    cu_seqlens = None
    if packed:
        cuts = torch.randint(TOKENS, (31,), generator=torch.Generator().manual_seed(0)).tolist()
        cu_seqlens = torch.tensor([0, *sorted(cuts), TOKENS], dtype=torch.int32, device="cuda")

    def conv(*inputs: torch.Tensor) -> torch.Tensor:
        return fa_linear.causal_conv1d(*inputs, activation="silu", cu_seqlens=cu_seqlens)

    inputs = [randn(1, TOKENS, CHANNELS), randn(CHANNELS, WIDTH), randn(CHANNELS)]
    return both_directions("conv, 32 sequences" if packed else "conv", conv, inputs, (2, 3))


def norm_cases(width: int) -> Iterator[Case]:
    shape = (TOKENS, CHANNELS // width, width)
    inputs = [randn(*shape), randn(*shape), randn(width)]
    return both_directions(f"norm, rows of {width}", fa_linear.gated_rms_norm, inputs, (3, 5))


def delta_step_case() -> Case:
    q, k = (randn(STEP_BATCH, HEADS, HEAD_DIM) for _ in range(2))
    v, beta = randn(STEP_BATCH, V_HEADS, HEAD_DIM), randn(STEP_BATCH, V_HEADS).sigmoid()
    g = -randn(STEP_BATCH, V_HEADS, dtype=torch.float32).abs()
    state = randn(STEP_BATCH, V_HEADS, HEAD_DIM, HEAD_DIM, dtype=torch.float32)
    slots = torch.randperm(STEP_BATCH, dtype=torch.int32, device="cuda")

    def step() -> torch.Tensor:
        return fa_linear.gated_delta_rule_step(
            q, k, v, g, beta, state, normalize_qk=True, state_indices=slots
        )

    return Case("delta step", step, 2 * (state.nbytes + q.nbytes + v.nbytes))


def conv_step_case() -> Case:
    """This one moves too little to fill the bus."""
    x, state = randn(STEP_BATCH, CHANNELS), randn(STEP_BATCH, CHANNELS, WIDTH - 1)
    weight = randn(CHANNELS, WIDTH)

    def step() -> torch.Tensor:
        return fa_linear.causal_conv1d_step(x, state, weight, activation="silu")

    return Case("conv step", step, 2 * (x.nbytes + state.nbytes), has_target=False)


def cases() -> Iterator[Case]:
    for packed in (False, True):
        yield from conv_cases(packed)
    for width in (HEAD_DIM, CHANNELS):
        yield from norm_cases(width)
    yield delta_step_case()
    yield conv_step_case()


def main() -> None:
    copy = copy_case().terabytes_per_second()
    print(f"{torch.cuda.get_device_name()}, bf16: a copy moves {copy:.2f} TB/s")
    print(f"{TOKENS} tokens by {CHANNELS} channels; steps at batch {STEP_BATCH}\n")
    print(f"{'':32}{'ms':>8}{'TB/s':>8}{'of copy':>9}")
    for case in cases():
        speed = case.terabytes_per_second()
        note = f"  below {TARGET:.0%}" if case.has_target and speed < TARGET * copy else ""
        milliseconds = case.moved_bytes / speed / 1e9
        print(f"{case.name:32}{milliseconds:8.3f}{speed:8.2f}{speed / copy:9.0%}{note}", flush=True)


if __name__ == "__main__":
    main()
