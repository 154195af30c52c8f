"""The SDPA hook, on the GPU if there is one. `launches` says whether a kernel backend ran."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa  # before any `register`

from .sdpa_checks import (
    assert_accurate,
    assert_matches_pytorch,
    assert_model_matches_pytorch,
    results,
)

BOTH = ["forward", "backward"]
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Q, KV = (2, 4, 5, 64), (2, 4, 7, 64)


@pytest.fixture
def inputs(device):
    def inputs(q=Q, k=KV, v=None, dtype=torch.bfloat16, grad=True):
        options = {"device": device, "dtype": dtype, "requires_grad": grad}
        return [torch.randn(shape, **options) for shape in (q, k, v or k)]

    return inputs


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ((Q, KV), {}),
        ((Q, KV), {"scale": 0.3}),
        ((Q, Q), {"is_causal": True}),
        ((Q, KV), {"is_causal": True}),
        ((KV, Q), {"is_causal": True}),
        ((Q, (2, 2, 7, 64)), {"enable_gqa": True}),
        ((Q, (2, 1, 7, 64)), {}),
        ((Q, KV, (2, 4, 7, 32)), {}),
        ((Q, (1, 4, 7, 64)), {}),
        (((1, 4, 5, 64), KV), {}),
        ((Q[1:], KV[1:]), {"is_causal": True}),
        ((Q[1:], (2, 7, 64)), {"enable_gqa": True}),
        (((3, *Q), (3, 1, 4, 7, 64)), {}),
    ],
    ids=str,
)
def test_shapes_and_options(sdpa_hook, launches, inputs, shapes, options):
    assert_matches_pytorch(sdpa_hook, functools.partial(sdpa, **options), inputs(*shapes))
    assert launches == BOTH


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("batch", "shape"),
    [((), (5, 7)), ((), (2, 1, 1, 7)), ((), (4, 5, 7)), ((3,), (2, 1, 5, 7))],
    ids=str,
)
def test_masks(sdpa_hook, launches, inputs, device, batch, shape, dtype):
    mask = torch.randn(shape, device=device)
    mask = mask > 0 if dtype == torch.bool else mask.to(dtype).requires_grad_()
    assert_matches_pytorch(sdpa_hook, sdpa, [*inputs(batch + Q, batch + KV), mask])
    assert launches == BOTH


@pytest.mark.parametrize("fill", [False, -math.inf, torch.finfo(torch.bfloat16).min])
def test_a_fully_masked_row(sdpa_hook, launches, inputs, device, fill):
    mask = torch.ones(5, 7, device=device, dtype=torch.bool if fill is False else torch.bfloat16)
    mask[1] = mask[:, 2] = fill
    tensors = [*inputs(), mask.expand(2, 4, 5, 7)]
    assert_matches_pytorch(sdpa_hook, sdpa, tensors)
    assert launches == BOTH
    assert sdpa(*tensors)[:, :, 1].any() == (fill not in (False, -math.inf))


def test_dropout(sdpa_hook, launches, inputs, device):
    q, k, _ = inputs(k=(2, 4, 64, 64), grad=False)
    v = torch.eye(64, device=device, dtype=q.dtype).expand_as(k)  # so out holds the weights
    sdpa_hook.register()
    weights, dropped = sdpa(q, k, v), sdpa(q, k, v, dropout_p=0.25)
    kept = dropped != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
    torch.testing.assert_close(dropped[kept], weights[kept] / 0.75)
    assert launches == ["forward"] * 2


def test_the_result_is_laid_out_as_the_query(sdpa_hook, launches, inputs):
    sdpa_hook.register()
    assert sdpa(*inputs()).is_contiguous()
    assert sdpa(*(x.transpose(1, 2) for x in inputs(Q, Q))).transpose(1, 2).is_contiguous()
    assert launches == ["forward"] * 2


def test_autocast(sdpa_hook, launches, inputs, device):
    tensors = inputs(dtype=torch.float32)
    assert_matches_pytorch(sdpa_hook, torch.autocast(device, torch.bfloat16)(sdpa), tensors)
    assert launches == BOTH


def test_the_aten_op_and_inference_mode(sdpa_hook, launches, inputs):
    with torch.inference_mode():
        op = torch.ops.aten.scaled_dot_product_attention
        assert_matches_pytorch(sdpa_hook, op, inputs(grad=False))
    assert launches == ["forward"]


def test_multihead_attention(sdpa_hook, launches, inputs, device):
    padding = torch.arange(6, device=device) >= torch.tensor([[6], [4]], device=device)

    def run(model, x):
        return model(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    model = torch.nn.MultiheadAttention(128, 2, batch_first=True)
    assert_model_matches_pytorch(sdpa_hook, model, run, inputs((2, 6, 128))[0])
    assert launches == BOTH


def test_per_sample_gradients(sdpa_hook, launches, inputs):
    tensors = inputs((3, *Q), (3, *KV))

    def loss(*tensors):
        return sdpa(*tensors, is_causal=True).square().sum()

    exact = torch.autograd.grad(loss(*(x.double() for x in tensors)), tensors)
    plain = torch.autograd.grad(loss(*tensors), tensors)
    sdpa_hook.register()
    assert_accurate(torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*tensors), plain, exact)
    assert launches == BOTH


def nested(layout):
    def call(inputs):
        rows = [inputs((length, 4, 64), grad=False)[0] for length in (3, 5)]
        x = torch.nested.nested_tensor(rows, layout=layout).transpose(1, 2)
        x = x.contiguous() if layout == torch.strided else x
        return sdpa(x, x, x).values()

    return call


def with_kernels(*backends, **options):
    return lambda inputs: sdpa_kernel(list(backends), **options)(sdpa)(*inputs())


def tangent(inputs):
    """Only the math kernel has a forward mode. PyTorch's flash kernel declines these head dims."""
    q, k, v = inputs(v=(2, 4, 7, 32), grad=False)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return torch.func.jvp(lambda q: sdpa(q, k, v), (q,), (q,))[1]


class OtherTensor(torch.Tensor):
    pass


DECLINED = {
    "fp32": lambda inputs: sdpa(*inputs(dtype=torch.float32)),
    "wide heads": lambda inputs: sdpa(*inputs((1, 1, 3, 640), (1, 1, 3, 640))),
    "no keys": lambda inputs: sdpa(*inputs(k=(2, 4, 0, 64))),
    "two axes": lambda inputs: sdpa(*inputs(Q[2:], KV[2:])),
    "one query head": lambda inputs: sdpa(*inputs((2, 1, 5, 64))),
    "all dropped": lambda inputs: sdpa(*inputs(Q[1:], KV[1:]), dropout_p=1.0),
    "math": with_kernels(SDPBackend.MATH),
    "math first": with_kernels(SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, set_priority=True),
    "strided nested": nested(torch.strided),
    "jagged nested": nested(torch.jagged),
    "forward mode": tangent,
    "a subclass": lambda inputs: sdpa(*(x.as_subclass(OtherTensor) for x in inputs())),
    "vmap": lambda inputs: torch.vmap(sdpa)(*inputs((3, *Q), (3, *KV))),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", DECLINED)
def test_a_declined_call_is_pytorchs(sdpa_hook, launches, inputs, name):
    expected = DECLINED[name](inputs)
    sdpa_hook.register()
    torch.manual_seed(0)
    assert torch.equal(DECLINED[name](inputs), expected)
    assert not launches


def test_a_declined_call_has_gradients(sdpa_hook, launches, inputs):
    assert_matches_pytorch(sdpa_hook, sdpa, inputs(dtype=torch.float32))
    assert not launches


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: sdpa(q, k[:, :2], v[:, :2]),
        lambda q, k, v: sdpa(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda q, k, v: sdpa(q, k.half(), v),
        # PyTorch 2.11 keeps the graph that cuDNN has refused, and crashes if the call is repeated.
        sdpa_kernel(WITHOUT_CUDNN)(lambda q, k, v: sdpa(q, k[..., :8], v)),
        lambda q, k, v: sdpa(q, k, v, q.new_ones(5, 7, dtype=torch.int32)),
        lambda q, k, v: sdpa(q, k, v, q.new_ones(5, 6)),
    ],
)
def test_a_faulty_call_gets_pytorchs_error(sdpa_hook, inputs, call):
    with pytest.raises(RuntimeError) as before:
        call(*inputs())
    sdpa_hook.register()
    with pytest.raises(RuntimeError) as after:
        call(*inputs())
    assert str(after.value).splitlines()[0] == str(before.value).splitlines()[0]


def test_we_are_the_flash_kernel(sdpa_hook, launches, inputs):
    sdpa_hook.register()
    with_kernels(SDPBackend.FLASH_ATTENTION)(inputs)
    assert launches == ["forward"]


def test_registering_twice_and_unregistering(sdpa_hook, launches, inputs):
    tag = torch.compiler.config.cache_key_tag
    for switch in ("unregister", "register", "register", "unregister", "register", "unregister"):
        getattr(sdpa_hook, switch)()
        launches.clear()
        sdpa(*inputs())
        assert bool(launches) == (switch == "register")
    assert torch.compiler.config.cache_key_tag == tag


def test_the_hook_holds_in_other_threads(sdpa_hook, launches, inputs):
    sdpa_hook.register()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sdpa, *inputs()).result()
        assert "fa_core" in thread.submit(lambda: torch.compiler.config.cache_key_tag).result()
    assert launches == ["forward"]


def test_an_exported_program_still_says_sdpa(sdpa_hook, inputs):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return sdpa(q, k, v)

    sdpa_hook.register()
    graph = torch.export.export(Attention(), tuple(inputs(grad=False))).graph
    called = [node.target for node in graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.aten.scaled_dot_product_attention.default]


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True)


def test_a_compiled_function_follows_the_switch(sdpa_hook, launches, inputs):
    """With Inductor, whose disk cache must not mistake one graph for the other."""
    compiled = torch.compile(causal, fullgraph=True)
    tensors = [x.transpose(1, 2) for x in inputs(Q, Q, grad=False)]  # leaves no copy to compile
    plain, exact = results(compiled, tensors), results(causal, tensors, torch.float64)
    sdpa_hook.register()
    assert_accurate(results(compiled, tensors), plain, exact)
    assert launches == ["forward"]
    sdpa_hook.unregister()
    assert torch.equal(compiled(*tensors), plain[0])
    assert launches == ["forward"]


def test_compiled_training_with_dynamic_sizes(sdpa_hook, launches, inputs):
    compiled = torch.compile(causal, backend="aot_eager", fullgraph=True, dynamic=True)
    sdpa_hook.register()
    for seq_q, seq_k, stance in ((5, 7, "default"), (6, 9, "fail_on_recompile"), (9, 6, "default")):
        tensors = inputs((2, 4, seq_q, 64), (2, 4, seq_k, 64))
        with sdpa_kernel(SDPBackend.MATH):
            plain, exact = results(causal, tensors), results(causal, tensors, torch.float64)
        with torch.compiler.set_stance(stance):
            assert_accurate(results(compiled, tensors), plain, exact)
    assert launches == BOTH * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_compiled_in_inference_mode(sdpa_hook, launches, inputs, device, dtype):
    def masked(*tensors):
        return sdpa(*tensors)

    with torch.inference_mode():
        tensors = [*inputs(dtype=dtype, grad=False), torch.randn(5, 7, device=device).to(dtype)]
        compiled = torch.compile(masked, backend="aot_eager", fullgraph=True)
        assert_matches_pytorch(sdpa_hook, compiled, tensors, masked)
    assert launches == (["forward"] if dtype == torch.bfloat16 else [])
