"""The layers, against the same layers in plain PyTorch around the recurrence."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import conv1d, pad, silu, softplus

from fa_linear.nn import GatedDeltaNet, GatedDeltaNetState, GatedRMSNorm

from . import compare, delta_oracle
from .delta_harness import Inputs, on_device

HIDDEN = 96


def make_layer(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    layer = GatedDeltaNet(HIDDEN, 2, 4, *on_device(device, (128, 128), cpu=(16, 24)))
    with torch.no_grad():
        layer.norm.weight.uniform_(0.5, 1.5)
        layer.A_log -= 1  # so that the states matter
    return layer.to(device, dtype)


def random_like_input(device, *shape, dtype=torch.bfloat16, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, HIDDEN, generator=generator).to(device, dtype)


def plain_norm(x, gate, weight, eps=1e-6, activation=silu):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight * activation(gate)


def plain_layer(layer, x):
    qkv = pad(layer.in_proj_qkv(x).mT, (3, 0))
    qkv = silu(conv1d(qkv, layer.conv1d.weight, groups=qkv.shape[1])).mT
    keys = layer.heads * layer.dk
    q, k = qkv[..., : 2 * keys].unflatten(-1, (2, layer.heads, -1)).unbind(2)
    v = qkv[..., 2 * keys :].unflatten(-1, (layer.v_heads, -1))
    g = -layer.A_log.exp() * softplus(layer.in_proj_a(x) + layer.dt_bias)
    inputs = Inputs(q, k, v, g, layer.in_proj_b(x).sigmoid(), None, normalize_qk=True)
    method = delta_oracle.recurrence if x.dtype == torch.float64 else delta_oracle.chunked
    mixed, _ = delta_oracle.evaluate(method, inputs, x.dtype)
    gated = plain_norm(mixed, layer.in_proj_z(x).view(v.shape), layer.norm.weight)
    return layer.out_proj(gated.flatten(2))


def differentiate(forward, layer, x):
    """The output of `forward(layer, x)` and the gradients of x and of every parameter."""
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    out = forward(layer, leaves["x"])
    dout = random_like_input(x.device, *x.shape[:-1], seed=2).to(out.dtype)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    results = {"out": out.detach()} | {f"d{n}": dx for n, dx in zip(leaves, gradients, strict=True)}
    # Apart, these have too few elements for their errors to be compared.
    results["ddecay"] = torch.cat([results.pop("dA_log"), results.pop("ddt_bias")])
    return results


def assert_matches(results, layer, x, plain_forward=plain_layer, dtype=None):
    __tracebackhide__ = True
    exact, plain = (
        differentiate(plain_forward, copy.deepcopy(layer).to("cpu", dtype), x.to("cpu", dtype))
        for dtype in (torch.float64, dtype or x.dtype)
    )
    # The decay's parameters sum a signed term for each token. Terms cancel; their errors do not.
    floors = {"ddecay": torch.finfo(plain["out"].dtype).eps * float(exact["ddecay"].norm())}
    results = {name: x.to(plain[name].dtype) if dtype else x for name, x in results.items()}
    compare.assert_matches(results, {n: exact[n] for n in results}, plain, floors=floors)


def each_sequence(cu_seqlens):
    def forward(layer, x):
        pieces = x.tensor_split(cu_seqlens[1:], 1)[:-1]
        out = torch.cat([plain_layer(layer, piece) for piece in pieces if piece.shape[1]], 1)
        return pad(out, (0, 0, 0, x.shape[1] - cu_seqlens[-1]))

    return forward


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_rms_norm(device, activation):
    norm = GatedRMSNorm(HIDDEN, eps=0.5, activation=activation, device=device)
    assert torch.equal(norm.weight, torch.ones(HIDDEN, device=device))
    x, gate = random_like_input(device, 2, 50)
    function = {"silu": silu, "sigmoid": torch.sigmoid}[activation]
    exact = plain_norm(x.double(), gate.double(), 1, 0.5, function)
    out = norm(x, gate)
    out.sum().backward()
    results = {"out": out, "dweight": norm.weight.grad}
    compare.assert_matches(results, {"out": exact, "dweight": exact.sum(0)}, dtype=x.dtype)


def test_dense(device):
    layer, x = make_layer(device), random_like_input(device, 2, 100)
    assert_matches(differentiate(GatedDeltaNet.__call__, layer, x), layer, x)


def test_float64_is_exact():
    layer = make_layer("cpu", torch.float64)
    x = random_like_input("cpu", 2, 70, dtype=torch.float64)
    results = differentiate(GatedDeltaNet.__call__, layer, x)
    compare.assert_matches(results, differentiate(plain_layer, layer, x))


def test_fp32_parameters_under_autocast(device):
    def forward(layer, x):
        with torch.autocast(device, torch.bfloat16):
            return layer(x)

    layer, x = make_layer(device).float(), random_like_input(device, 2, 100).float()
    results = differentiate(forward, layer, x)
    assert results["out"].dtype == torch.bfloat16
    assert_matches(results, layer, x, dtype=torch.bfloat16)


def test_continuing_from_a_state(device):
    def in_pieces(layer, x):
        outputs, state = [], layer.zero_state(len(x))
        for piece in x.tensor_split([2, 3, 70], 1):
            out, state = layer(piece, initial_state=state, return_final_state=True)
            outputs.append(out)
        return torch.cat(outputs, 1)

    layer, x = make_layer(device), random_like_input(device, 2, 100)
    assert_matches(differentiate(in_pieces, layer, x), layer, x)


def test_decoding_from_a_pool_after_a_packed_prefill(device):
    layer, x = make_layer(device), random_like_input(device, 2, 76)
    prompts, places, steps = [70, 2], [3, 1], 6
    packed = torch.cat([x[0, :70], x[1, :2]])[None]
    with torch.no_grad():
        cu_seqlens = torch.tensor([0, 70, 72], device=device)
        _, state = layer(packed, cu_seqlens=cu_seqlens, return_final_state=True)
    pool = layer.zero_state(4)
    for slots, values in zip(pool, state, strict=True):
        slots[places] = values

    def continuations(x):
        return torch.stack([x[row, start : start + steps] for row, start in enumerate(prompts)], 1)

    indices = torch.tensor([*places, -1], device=device)
    tokens = pad(continuations(x), (0, 0, 0, 1), value=1)
    decoded = torch.stack([layer.step(token, pool, state_indices=indices) for token in tokens])
    exact, plain = (
        continuations(plain_layer(copy.deepcopy(layer).to("cpu", dtype), x.to("cpu", dtype)))
        for dtype in (torch.float64, x.dtype)
    )
    compare.assert_matches({"out": decoded[:, :2]}, {"out": exact}, {"out": plain})
    assert not decoded[:, 2].any()
    assert not any(slots[[0, 2]].any() for slots in pool)


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_sequences_stay_apart_as_the_packing_changes(device, compiled):
    torch.compiler.reset()
    counters.clear()
    layer, x = make_layer(device), random_like_input(device, 1, 130)
    options = on_device(device, {"mode": "reduce-overhead"}, cpu={"backend": "aot_eager"})
    module = torch.compile(layer, fullgraph=True, **options) if compiled else layer
    for bounds in ([0, 64, 66, 130], [0, 1, 1, 120], [0, 100, 103, 130]):
        cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=device)
        torch.compiler.cudagraph_mark_step_begin()
        results = differentiate(lambda _, x, at=cu_seqlens: module(x, cu_seqlens=at), layer, x)
        assert_matches(results, layer, x, each_sequence(bounds))
        del results  # a CUDA graph's outputs must be dead before its next replay
    assert counters["stats"]["unique_graphs"] == compiled
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_states_and_steps_compile_as_one_graph_each(device):
    def generate(prefill, step):
        with torch.no_grad():
            out, state = prefill(x[:, :-1], return_final_state=True)
        assert isinstance(state, GatedDeltaNetState)
        return {"out": out, "next": step(x[:, -1], state), **state._asdict()}

    torch.compiler.reset()
    layer, x = make_layer(device), random_like_input(device, 2, 20)
    compiled = (torch.compile(f, fullgraph=True, backend="aot_eager") for f in (layer, layer.step))
    compare.assert_identical(generate(*compiled), generate(layer, layer.step))


def test_parameters_have_the_names_and_shapes_of_qwen3_5():
    layer = GatedDeltaNet(4096, 16, 32, device="meta")
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "A_log": (32,),
        "dt_bias": (32,),
        "in_proj_qkv.weight": (8192, 4096),
        "in_proj_z.weight": (4096, 4096),
        "in_proj_b.weight": (32, 4096),
        "in_proj_a.weight": (32, 4096),
        "conv1d.weight": (8192, 1, 4),
        "norm.weight": (128,),
        "out_proj.weight": (4096, 4096),
    }


def test_initial_decay_rates():
    layer = GatedDeltaNet(8, 1, 500, 1, 1)
    rates = layer.A_log.exp() * softplus(layer.dt_bias)
    assert 0.999e-3 < rates.min() < 0.01
    assert 0.5 < rates.max() < 1.601


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match="v_heads must be a positive multiple of heads, 2, got 3"):
        GatedDeltaNet(HIDDEN, 2, 3)
    with pytest.raises(ValueError, match=r"x must have 3 dimensions \(batch, seq, hidden_size\)"):
        make_layer("cpu")(random_like_input("cpu", 5))
