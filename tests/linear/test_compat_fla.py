"""`fa_linear.compat.fla`: its conventions, against the oracles of the functions behind it."""

import pytest
import torch
from torch.nn.functional import pad, softplus

from fa_linear import gated_delta_rule
from fa_linear.compat import fla

from . import compare, delta_harness, delta_oracle, test_conv, test_norm
from .delta_harness import make_inputs
from .streaming_harness import check_gradients, differentiate, in_float64, mapped, sampler


def flipped(state, v_first):
    return state.mT.contiguous() if v_first and state is not None else state


def chunk(x, v_first=False):
    options = (x.scale, flipped(x.initial_state, v_first), x.dfinal_state is not None)
    out, state = fla.chunk_gated_delta_rule(
        *x[:5], *options, x.normalize_qk, False, False, v_first, x.cu_seqlens
    )
    return out, flipped(state, v_first)


def recurrent(x, v_first=False):
    options = (x.scale, flipped(x.initial_state, v_first), x.dfinal_state is not None)
    gates = (False, None, None, False, False)
    out, state = fla.fused_recurrent_gated_delta_rule(
        *x[:4], None, None, x.beta, *options, x.normalize_qk, *gates, v_first, x.cu_seqlens
    )
    return out, flipped(state, v_first)


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("function", [chunk, recurrent])
def test_the_delta_rule_by_position(device, function, v_first):
    inputs = make_inputs(device, length=70, cu_seqlens=[0, 3, 70], normalize_qk=True)
    inputs = inputs._replace(scale=0.3)
    results = delta_harness.differentiate(lambda x: function(x, v_first), inputs)
    delta_harness.assert_identical(results, delta_harness.run(inputs))


@pytest.mark.parametrize("function", [chunk, recurrent])
def test_the_state_is_none_unless_asked_for(device, function):
    inputs = make_inputs(device, length=5, states=False)
    out, state = function(inputs)
    assert state is None
    assert torch.equal(out, gated_delta_rule(*inputs[:5]))


@pytest.mark.parametrize("v_first", [False, True])
@torch.no_grad()
def test_decoding_leaves_the_initial_state_alone(device, v_first):
    # In fp32, which on a GPU only the step takes. With dk = dv no shape hides a transposition.
    inputs = make_inputs(device, length=1, dims=(64, 64), dtype=torch.float32, normalize_qk=True)
    before = inputs.initial_state.clone()
    results = recurrent(inputs, v_first)
    on_cpu = inputs.map(lambda x: x.cpu())
    exact = delta_oracle.evaluate(delta_oracle.recurrence, on_cpu, torch.float64)
    compare.assert_matches(dict(enumerate(results)), dict(enumerate(exact)))
    assert torch.equal(inputs.initial_state, before)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
@pytest.mark.parametrize("factor", [1, 2])
def test_gates_from_their_logits(device, name, factor):
    q, k, v, a, b = make_inputs(device, length=9)[:5]
    A_log, dt_bias = sampler(device)(2, v.shape[2])
    out, _ = getattr(fla, name)(
        *(q, k, v, a),
        beta=b,
        use_gate_in_kernel=True,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=factor == 2,
    )
    g = -A_log.exp() * softplus(a + dt_bias)
    assert torch.equal(out, gated_delta_rule(q, k, v, g, factor * b.sigmoid()))


def test_absent_gates_neither_decay_nor_damp(device):
    q, k, v, g, _ = make_inputs(device, length=9)[:5]
    expected = gated_delta_rule(q, k, v, torch.zeros_like(g), torch.ones_like(g))
    assert torch.equal(fla.fused_recurrent_gated_delta_rule(q, k, v)[0], expected)


def test_tuning_arguments_are_ignored():
    inputs = make_inputs("cpu", length=9)[:5]
    tuning = {"chunk_size": 16, "disable_recompute": True, "use_graph": True, "max_num_seqs": 9}
    out, _ = fla.chunk_gated_delta_rule(*inputs, **tuning, head_first=False)
    assert torch.equal(out, gated_delta_rule(*inputs))


def test_unsupported_arguments_name_themselves():
    q, k, v, g, beta = make_inputs("cpu", length=3)[:5]
    x, weight = torch.ones(1, 3, 8), torch.ones(8, 4)
    calls = {
        "cp_context": lambda: fla.chunk_gated_delta_rule(q, k, v, g, beta, cp_context=object()),
        "head_first": lambda: fla.chunk_gated_delta_rule(q, k, v, g, beta, head_first=True),
        "return_intermediate_states": lambda: fla.chunk_gated_delta_rule(
            q, k, v, g, beta, return_intermediate_states=True
        ),
        "gk": lambda: fla.fused_recurrent_gated_delta_rule(q, k, v, g, beta),
        "gv": lambda: fla.fused_recurrent_gated_delta_rule(q, k, v, gv=v),
        "cp_context in causal_conv1d": lambda: fla.causal_conv1d(x, weight, cp_context=object()),
        "seq_idx": lambda: fla.causal_conv1d(x, weight, seq_idx=torch.zeros(1, 3).int()),
        "weight": lambda: fla.causal_conv1d(x),
        "bias": lambda: fla.rms_norm_gated(x, x, None, weight[:, 0]),
    }
    for name, call in calls.items():
        with pytest.raises(NotImplementedError, match=f"support {name}"):
            call()
    with pytest.raises(ValueError, match="allow_neg_eigval"):
        fla.chunk_gated_delta_rule(q, k, v, g, beta, allow_neg_eigval=True)
    with pytest.raises(ValueError, match="A_log"):
        fla.chunk_gated_delta_rule(q, k, v, g, beta, use_gate_in_kernel=True)


def last_tokens(x, state):
    return torch.cat([state, x.mT], 2)[..., -state.shape[2] :]


@pytest.mark.parametrize("output_final_state", [False, True])
def test_the_convolution_keeps_width_columns(device, output_final_state):
    lengths = [2, 0, 9]
    case = test_conv.packed_case(device, [0, 2, 2, 11], dtype=torch.float32, states=False)
    randn = sampler(device, seed=1)
    case |= {"residual": randn(1, 11, 72), "state": randn(3, 72, 4)}
    if output_final_state:
        case["dfinal_state"] = randn(3, 72, 4)

    def forward(x, weight, bias, activation, cu_seqlens, residual, state):
        options = (state, output_final_state, activation, "cuda", cu_seqlens)
        out, final = fla.causal_conv1d(x, weight, bias, residual, *options)
        return {"out": out} if final is None else {"out": out, "final_state": final}

    def oracle(residual, state, **conv):
        results = {"out": test_conv.oracle(**conv, initial_state=state[..., 1:])["out"] + residual}
        if output_final_state:
            parts = map(last_tokens, conv["x"].split(lengths, 1), state.split(1))
            results["final_state"] = torch.cat(list(parts))
        return results

    compare.assert_matches(differentiate(forward, case), differentiate(oracle, in_float64(case)))


@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_a_short_convolution_decodes_in_place(device, packed):
    torch.manual_seed(0)
    conv = fla.ShortConvolution(72, 4, True, device=device)
    assert {name: x.shape for name, x in conv.state_dict().items()} == {
        "weight": (72, 1, 4),
        "bias": (72,),
    }
    x = sampler(device)(3, 7, 72)
    mask = pad(torch.ones(3, 5, device=device), (1, 0))
    prefill, cache = conv(x[:, :6], None, mask, None, True)
    if packed:
        token, after = conv(x[:, 6][None], cache=cache, cu_seqlens=torch.arange(4, device=device))
    else:
        token, after = conv(x[:, 6:], cache=cache)
    assert after is None
    assert torch.equal(cache, x[:, 3:].mT)

    x[:, 0] = 0
    case = {"x": x, "weight": conv.weight[:, 0], "bias": conv.bias, "activation": "silu"}
    out = torch.cat([prefill, token.view(3, 1, 72)], 1)
    compare.assert_matches({"out": out}, {"out": test_conv.oracle(**in_float64(case))["out"]})


@pytest.mark.parametrize("shape", [(3, 72), (3, 1, 72), (1, 3, 72)])
def test_an_update_returns_its_cache(device, shape):
    randn = sampler(device)
    x, residual, cache, weight = randn(*shape), randn(*shape), randn(3, 72, 4), randn(72, 4)
    window = last_tokens(x.view(3, 1, 72), cache)
    out, returned = fla.causal_conv1d_update(x, cache, residual, weight.requires_grad_())
    assert returned is cache
    assert torch.equal(cache, window)
    exact = (window.double() * weight).sum(2).view(shape) + residual
    compare.assert_matches({"out": out}, {"out": exact})


@pytest.mark.parametrize(("kind", "eps"), [("function", 1e-6), ("module", 1e-5)])
def test_the_norm_and_its_two_defaults(device, kind, eps):
    case = test_norm.make_case(device, (3, 5, 128))
    case["x"] /= 300  # so that eps matters

    def forward(x, gate, weight):
        if kind == "function":
            return {"out": fla.rms_norm_gated(x, gate, weight, None)}
        module = fla.FusedRMSNormGated(128)
        return {"out": torch.func.functional_call(module, {"weight": weight}, (x, gate))}

    check_gradients(forward, lambda **case: test_norm.oracle(**case, eps=eps), case)


@pytest.mark.parametrize("residual_dtype", [None, torch.bfloat16, torch.float32])
def test_the_norm_with_a_residual(device, residual_dtype):
    randn = sampler(device)
    x, gate = randn(2, 3, 5, 128, dtype=torch.bfloat16)
    residual = None if residual_dtype is None else randn(3, 5, 128, dtype=residual_dtype)
    module = fla.FusedRMSNormGated(128, False, 1e-5, "sigmoid", device)
    assert not module.state_dict()
    out, total = module(x, gate, residual, True, True)
    assert (out.dtype, total.dtype) == (x.dtype, residual_dtype or torch.float32)
    case = mapped(torch.Tensor.double, {"x": x, "gate": gate})
    case["x"] += 0 if residual is None else residual
    exact = test_norm.oracle(**case, weight=1, eps=1e-5, activation="sigmoid")
    compare.assert_matches({"out": out, "total": total}, {**exact, "total": case["x"]})


@pytest.mark.parametrize("length", [1, 70])
@torch.no_grad()
def test_the_recurrent_call_takes_fp32_q_and_k_beside_bf16_v(device, length):
    inputs = make_inputs(device, length=length)
    out, state = recurrent(inputs.map(torch.Tensor.float, ("q", "k")))
    on_cpu = inputs.map(torch.Tensor.cpu)
    wide = on_cpu.map(torch.Tensor.double)
    exact = delta_oracle.evaluate(delta_oracle.recurrence, wide, torch.float64)
    plain = delta_oracle.evaluate(delta_oracle.chunked, on_cpu, torch.bfloat16)
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    results = (dict(enumerate(x)) for x in ((out, state), exact, plain))
    compare.assert_matches(*results, dtype=torch.bfloat16)


def test_l2norm(device):
    x = torch.tensor([[3.0, 4.0], [0.0, 0.0]], dtype=torch.bfloat16, device=device)
    expected = torch.tensor([[0.5, 2 / 3], [0, 0]], device=device)
    torch.testing.assert_close(fla.l2norm(x, 11, torch.float32), expected)
    assert fla.l2norm(x).dtype == x.dtype
