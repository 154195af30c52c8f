"""KDA's kernels compile for every target, in 99 KB and without spills; and their scalar algebra."""

import pytest
import torch

from fa_core.backend import Kernel
from fa_linear.delta.kda.decays import LEVELS, TOKENS, ChannelGradients
from fa_linear.delta.kda_launch import kda_variant_for

from ..machine_code import machine_code

CASES = [
    (torch.bfloat16, 256, False, "sm_90a"),
    (torch.float16, 256, True, "sm_80"),
    (torch.bfloat16, 64, True, "sm_120a"),
]
KERNELS = [
    Kernel(kda_variant_for(backward, *problem, arch), arch)
    for *problem, arch in CASES
    for backward in (False, True)
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code = machine_code(kernel)
    assert kernel.variant.shared_bytes <= 101_376
    for name, function in code.functions.items():
        assert function.stack_bytes == 0, f"{name} spills"
        assert function.static_shared_bytes <= 1024
        assert function.count("ATOM") + function.count("RED.") + function.count("REDG") == 0
    own = ["kda_prepare", "kda_gradients"] if kernel.variant.backward else ["kda_prepare"]
    for name in ("delta_summarize", "delta_scan", *own):
        assert code.function(name).count("HMMA") and code.function(name).count("LDGSTS")


def test_a_subchunks_gradients_are_those_of_autograd():
    """The kernel runs this code on a lane's registers. Here a number is a tensor of channels."""
    torch.manual_seed(0)
    q, k, written, g, dq, dk, dwritten = torch.randn(7, len(TOKENS), 5, dtype=torch.float64)
    dscores, dsystem = torch.randn(2, len(TOKENS), len(TOKENS), dtype=torch.float64)
    g = -g.abs() * torch.tensor([0.0, 0.1, 1, 10, 1])
    g[6, -1] = -torch.inf
    leaves = [x.clone().requires_grad_() for x in (q, k, written, g)]

    def loss(q, k, written, g):
        total = 0
        for i in TOKENS:
            total += g[: i + 1].sum(0).exp() * (q[i] * dq[i] + k[i] * dk[i])
            total += g[i + 1 :].sum(0).exp() * written[i] * dwritten[i]
            for j in range(i + 1):
                reader = dscores[i, j] * q[i] + (j < i) * dsystem[i, j] * k[i]
                total += reader * g[j + 1 : i + 1].sum(0).exp() * written[j]
        return total.sum()

    def pair_gradients(later, earlier):
        return [list(x[later, earlier.start : earlier.stop]) for x in (dscores, dsystem)]

    results = q.new_zeros(4, *q.shape)
    sums = ChannelGradients(q, k, written, g.exp(), *results)
    sums.add_arriving(dq, dk)
    sums.add_leaving(dwritten)
    sums.add_own_scores(pair_gradients)
    for level in LEVELS:
        sums.add_level(level, pair_gradients)
    torch.testing.assert_close(results, torch.stack(torch.autograd.grad(loss(*leaves), leaves)))
