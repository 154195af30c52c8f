"""`KimiDeltaAttention` against plain PyTorch around the recurrence, and steps of several tokens."""

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from fa_linear.nn import KimiDeltaAttention

from . import compare, delta_oracle
from .delta_harness import Inputs, on_device
from .test_nn import HIDDEN, plain_norm, random_like_input
from .test_nn import make_layer as make_gated_delta_net


def make_layer(device, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    layer = KimiDeltaAttention(HIDDEN, 2, on_device(device, 128, cpu=16), **options)
    with torch.no_grad():
        layer.o_norm.weight.uniform_(0.5, 1.5)
        layer.forget_gate.f_b_proj.weight *= 10  # so that some gates are strong
    return layer.to(device, dtype)


def plain_layer(layer, x):
    qkv = pad(torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1).mT, (3, 0))
    qkv = silu(conv1d(qkv, layer.conv1d.weight, groups=qkv.shape[1])).mT
    q, k, v = qkv.unflatten(-1, (3, layer.heads, -1)).unbind(2)
    gate = layer.forget_gate
    raw, rate = (gate.f_b_proj(gate.f_a_proj(x)) + gate.dt_bias).view(k.shape), gate.A_log.exp()
    bound = gate.lower_bound
    g = -rate * softplus(raw) if bound is None else bound * (rate * raw).sigmoid()
    inputs = Inputs(q, k, v, g, layer.b_proj(x).sigmoid(), None, normalize_qk=True)
    mixed, _ = delta_oracle.evaluate(delta_oracle.recurrence, inputs, x.dtype)
    z = layer.g_b_proj(layer.g_a_proj(x)).view(v.shape)
    return layer.o_proj(plain_norm(mixed, z, layer.o_norm.weight, 1e-6, torch.sigmoid).flatten(2))


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_results_and_gradients(lower_bound):
    layer = make_layer("cpu", torch.float64, lower_bound=lower_bound)
    x = random_like_input("cpu", 2, 20, dtype=torch.float64)

    def differentiate(out):
        gradients = torch.autograd.grad(out.sin().sum(), list(layer.parameters()))
        return {"out": out} | dict(zip(dict(layer.named_parameters()), gradients, strict=True))

    compare.assert_matches(differentiate(layer(x)), differentiate(plain_layer(layer, x)))


@pytest.mark.parametrize("make", [make_layer, make_gated_delta_net], ids=["kda", "gdn"])
@torch.no_grad()
def test_steps_of_any_length_continue_a_prefill(device, make):
    layer, x = make(device), random_like_input(device, 2, 27)
    exact = make(device).to("cpu", torch.float64)(x.cpu().double())
    prefill, state = layer(x[:, :20], return_final_state=True)
    one, three = layer.step(x[:, 20], state), layer.step(x[:, 21:24], state)
    packing = {"cu_seqlens": [0, 3, 6], "state_indices": [1, 0]}
    packing = {name: torch.tensor(values, device=device) for name, values in packing.items()}
    packed = layer.step(x[:, 24:].flip(0).reshape(1, 6, -1), state, **packing)
    out = torch.cat([prefill, one[:, None], three, packed.view(2, 3, -1).flip(0)], 1)
    compare.assert_matches({"out": out}, {"out": exact}, {"out": make(device).cpu()(x.cpu())})


@pytest.mark.parametrize("options", [{"heads": 0}, {"lower_bound": 5.0}], ids=str)
def test_a_wrong_size_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KimiDeltaAttention(HIDDEN, **{"heads": 2} | options)
