"""`FlopCounterMode`, against what it counts for the definitions in plain PyTorch."""

import torch
from torch.nn.functional import conv1d

import fa_linear

from ..core.test_flops import counted
from .delta_harness import make_inputs


def test_the_delta_rule(device):
    q, k, v, g, beta, _, _, state = make_inputs(device, length=3)[:8]
    key = state.new_ones((*state.shape[:2], 1, state.shape[2]))
    token = counted(lambda: key @ (state + key.mT @ (key @ state)))
    first = (x[:, 0] for x in (q, k, v, g, beta))
    assert counted(lambda: fa_linear.gated_delta_rule_step(*first, state)) == token > 0
    assert counted(lambda: fa_linear.gated_delta_rule(q, k, v, g, beta)) == 3 * token
    out = fa_linear.gated_delta_rule(q.requires_grad_(), k, v, g, beta)
    assert counted(out.sum().backward) == 2 * 3 * token


def test_the_conv(device):
    x, weight = torch.ones(2, 5, 64, device=device), torch.ones(64, 4, device=device)
    plain = counted(lambda: conv1d(torch.ones(2, 64, 8), torch.ones(64, 1, 4), groups=64))
    state = x.new_zeros(2, 64, 3)
    assert 5 * counted(lambda: fa_linear.causal_conv1d_step(x[:, 0], state, weight)) == plain > 0
    assert counted(lambda: fa_linear.causal_conv1d(x, weight)) == plain
    assert counted(fa_linear.causal_conv1d(x.requires_grad_(), weight).sum().backward) == 2 * plain
