"""The limit that docs/linear.md gives for repeated keys, on the input that it was measured with."""

from functools import partial

import pytest
import torch
from torch.nn.functional import normalize

from . import delta_harness, delta_oracle

SHAPE = (1, 256, 2, 128)


def repeated_keys(device):
    """Drawn as benchmarks/delta_accuracy.py draws them, so that a GPU gets the same values."""
    generator = torch.Generator(device).manual_seed(0)
    randn = partial(torch.randn, SHAPE, generator=generator, device=device)
    q, k = (normalize(randn(), dim=-1).bfloat16() for _ in range(2))
    v = randn(dtype=torch.bfloat16)
    g, beta = (torch.full(SHAPE[:3], value, device=device) for value in (-0.001, 0.835))
    k = k[:, :1].expand_as(k).contiguous()
    return delta_harness.Inputs(q, k, v, g, beta, dout=torch.zeros_like(v))


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.bfloat16, 0.06), (torch.float16, 0.01)], ids=["bf16", "fp16"]
)
def test_repeated_keys_stay_within_the_documented_error(device, dtype, limit):
    inputs = repeated_keys(device).map(lambda x: x.to(dtype), ("q", "k", "v"))
    wide = inputs.map(lambda x: x.cpu().double())
    exact, _ = delta_oracle.evaluate(delta_oracle.recurrence, wide, torch.float64)
    out, _ = delta_harness.call(inputs)
    assert out.dtype == dtype
    assert (out.cpu().double() - exact).norm() / exact.norm() < limit
