"""The drop-ins' KDA functions, and their spelling of vLLM's speculative steps."""

import pytest
import torch
from torch.nn.functional import softplus

from fa_linear import gated_delta_rule
from fa_linear.compat import fla, vllm

from . import compare, delta_harness, delta_oracle
from .delta_harness import make_inputs
from .streaming_harness import in_float64, run_step, sampler
from .test_compat_fla import flipped
from .test_several_tokens import TOKENS, conv_case, conv_oracle, delta_case, indices
from .test_several_tokens import delta_oracle as step_oracle


def chunk(x, v_first):
    options = (x.scale, flipped(x.initial_state, v_first), True, x.normalize_qk)
    switches = (False, False, False, False, None, False, False)
    out, state = fla.chunk_kda(*x[:5], *options, *switches, v_first, x.cu_seqlens)
    return out, flipped(state, v_first)


def recurrent(x, v_first):
    options = (x.scale, flipped(x.initial_state, v_first), True, x.normalize_qk)
    out, state = fla.fused_recurrent_kda(
        *x[:5], None, None, *options, False, False, False, None, v_first, x.cu_seqlens
    )
    return out, flipped(state, v_first)


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("function", [chunk, recurrent])
def test_kda_by_position(device, function, v_first):
    options = {"cu_seqlens": [0, 3, 20], "normalize_qk": True, "kda": True}
    inputs = make_inputs(device, length=20, **options)._replace(scale=0.3)
    results = delta_harness.differentiate(lambda x: function(x, v_first), inputs)
    compare.assert_matches(results, delta_harness.run(inputs))


@torch.no_grad()
def test_decoding_kda_leaves_the_initial_state_alone(device):
    inputs = make_inputs(device, length=1, dims=(64, 64), dtype=torch.float32, kda=True)
    before, on_cpu = inputs.initial_state.clone(), inputs.map(torch.Tensor.cpu)
    exact = delta_oracle.evaluate(delta_oracle.recurrence, on_cpu, torch.float64)
    for v_first in (False, True):
        compare.assert_matches(dict(enumerate(recurrent(inputs, v_first))), dict(enumerate(exact)))
    assert torch.equal(inputs.initial_state, before)


@pytest.mark.parametrize("function", [fla.chunk_kda, fla.fused_recurrent_kda])
@pytest.mark.parametrize("form", ["softplus", "bounded", "bare"])
def test_raw_gates(device, function, form):
    q, k, v, g, b = make_inputs(device, length=9, kda=True)[:5]
    randn, (v_heads, dk) = sampler(device), g.shape[2:]
    raw, A_log, dt_bias = 3 * randn(*g.shape), randn(v_heads), randn(v_heads * dk)
    rate, biased = A_log.exp()[:, None], raw + dt_bias.view(v_heads, dk)
    gates, g = {
        "softplus": ({"A_log": A_log, "dt_bias": dt_bias}, -rate * softplus(biased)),
        "bounded": (
            {"A_log": A_log.view(1, 1, -1, 1), "dt_bias": dt_bias, "lower_bound": -5.0},
            -5 * (rate * biased).sigmoid(),
        ),
        "bare": ({}, -softplus(raw)),
    }[form]
    switches = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    out, state = function(q, k, v, raw, b, **gates, **switches, allow_neg_eigval=True)
    assert state is None
    assert torch.equal(out, gated_delta_rule(q, k, v, g, 2 * b.sigmoid()))


TABLE = [[3, 4, 5, 6], [8, 9, -1, 11], [1, 2, 0, 7]]
RECURRENT = {False: fla.fused_recurrent_gated_delta_rule, True: fla.fused_recurrent_kda}
# vLLM's arguments, and the places that they stand for.
SPELLINGS = {
    "dense": (
        (3, 3),
        {"ssm_state_indices": TABLE, "num_accepted_tokens": [4, 2, 1]},
        {"state_indices": [6, 9, 1], "save_indices": [row[:3] for row in TABLE]},
    ),
    "packed": (
        (1, 9),
        {"ssm_state_indices": TABLE, "num_accepted_tokens": [2, 5, 3], "cu_seqlens": [0, 2, 3, 8]},
        {"state_indices": [4, -1, 0], "save_indices": [[3, 4, 8, 1, 2, 0, 7, -1, -1]]},
    ),
    "first_column": (
        (3, 2),
        {"ssm_state_indices": TABLE},
        {"state_indices": [3, 8, 1], "save_indices": [row[:2] for row in TABLE]},
    ),
    "decode": (
        (1, 3),
        {"ssm_state_indices": [5, -1, 2], "cu_seqlens": [0, 1, 2, 3]},
        {"state_indices": [5, -1, 2]},
    ),
}


@pytest.mark.parametrize(("kda", "v_first"), [(False, True), (True, False)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_vllms_pool_of_delta_states(device, name, kda, v_first):
    shape, theirs, ours = SPELLINGS[name]
    packing = {key: theirs[key] for key in theirs.keys() & {"cu_seqlens"}}
    case = delta_case(device, shape, kda=kda, **ours, **packing)
    exact = run_step(step_oracle, in_float64(case))
    pool = flipped(case["state"], v_first)
    out, returned = RECURRENT[kda](
        **{key: case[key] for key in TOKENS},
        **indices(device, **theirs),
        initial_state=pool,
        inplace_final_state=True,
        use_qk_l2norm_in_kernel=True,
        state_v_first=v_first,
    )
    assert returned is pool
    compare.assert_matches({"out": out, "state": flipped(pool, v_first)}, exact)


@pytest.mark.parametrize("accepted", [None, [2, 1, 3]])
@pytest.mark.parametrize("packed", [False, True])
def test_vllms_conv_state_fills_from_its_start(device, packed, accepted):
    lists = {"cu_seqlens": [0, 3, 4, 6]} if packed else {}
    lists |= {"accepted": accepted} if accepted else {}
    shape = (1, 6) if packed else (3, 2)
    case = conv_case(device, shape, dim=24, length=5, state_indices=[4, -1, 2], **lists)
    exact = in_float64(case)
    out = conv_oracle(**exact | {"state": exact["state"][..., : 5 if accepted else 3]})
    result = vllm.causal_conv1d_update(
        case["x"][0] if packed else case["x"].mT,
        *(case["state"], case["weight"], case["bias"], True, case["state_indices"].clamp(min=0)),
        *(case.get("accepted"), case.get("cu_seqlens"), 3, 0),
    )
    results = {"out": result[None] if packed else result.mT, "state": case["state"]}
    compare.assert_matches(results, {"out": out, "state": exact["state"]})


def test_wrong_and_unsupported_arguments_name_themselves():
    case, conv = delta_case("cpu", kda=True, state_indices=[0, 1, 2]), conv_case("cpu", (3,))
    tokens, pool = [case[name] for name in TOKENS], {"initial_state": case["state"]}
    table, raw = torch.tensor(TABLE), {"use_gate_in_kernel": True}
    for error, message, function, options in [
        (NotImplementedError, "cp_context", fla.chunk_kda, {"cp_context": object()}),
        (NotImplementedError, "intermediate", fla.chunk_kda, {"return_intermediate_states": True}),
        (ValueError, "needs lower_bound", fla.chunk_kda, raw | {"safe_gate": True}),
        (
            ValueError,
            "dt_bias must have 12 for each",
            fla.chunk_kda,
            raw | {"dt_bias": tokens[4][0, 0]},
        ),
        (
            ValueError,
            "initial_state must be",
            fla.fused_recurrent_kda,
            {"ssm_state_indices": table},
        ),
        (
            ValueError,
            "at least 4",
            fla.fused_recurrent_kda,
            pool | {"ssm_state_indices": table[:, :2]},
        ),
        (
            ValueError,
            "needs ssm",
            fla.fused_recurrent_kda,
            pool | {"num_accepted_tokens": table[0]},
        ),
        (
            NotImplementedError,
            "inplace_final_state=False",
            fla.fused_recurrent_kda,
            pool | {"ssm_state_indices": table, "inplace_final_state": False},
        ),
    ]:
        with pytest.raises(error, match=message):
            function(*tokens, **options)
    with pytest.raises(ValueError, match="g must have 4 dimensions"):
        fla.chunk_kda(*tokens[:3], tokens[4], tokens[4])
    with pytest.raises(NotImplementedError, match="initial_state_idx"):
        vllm.causal_conv1d_update(conv["x"], conv["state"], conv["weight"], initial_state_idx=table)
