"""The delta rule with a decay for each channel, against the float64 recurrence."""

import pytest
import torch
from torch.nn.functional import normalize, softplus
from torch.utils._pytree import tree_map_only

from fa_core.backend.selftest import KernelFamily
from fa_linear import gated_delta_rule

from ..conformance.harness import LAYOUTS
from ..conformance.test_compile import CustomOpCalls
from ..conformance.test_streams import synchronising_is_an_error
from . import compare, delta_oracle
from .delta_harness import (
    PER_TOKEN,
    assert_identical,
    assert_matches,
    call,
    differentiate,
    make_inputs,
    model,
    on_device,
    per_token,
    run,
    schedule,
)
from .streaming_harness import launches
from .test_delta import in_pieces
from .test_delta_graphs import compile_counting_graphs, overwrite
from .test_delta_packed import BAD_CU_SEQLENS, assert_nan_stays_in_its_sequence, assert_zero

BF16, FP16, FP64 = torch.bfloat16, torch.float16, torch.float64
memcheck = pytest.mark.memcheck


def kda_inputs(device, batch=1, length=None, **options):
    length = length or on_device(device, 200, cpu=40)
    return make_inputs(device, batch, length, kda=True, **options)


def check(inputs):
    __tracebackhide__ = True
    with launches() as launched:
        results = run(inputs)
    names = [variant.name.split("-")[:2] for variant in launched]
    assert names == ([["kda", "forward"], ["kda", "backward"]] if inputs.q.is_cuda else [])
    assert_matches(results, inputs)
    return results


def uniform(like):
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(1)).to(like)


@pytest.mark.parametrize(
    ("dtype", "dims", "heads"),
    [
        pytest.param(BF16, (128, 128), (2, 2), marks=memcheck),
        (FP16, (128, 128), (1, 1)),
        (BF16, (64, 256), (1, 3)),
        pytest.param(BF16, (72, 7), (2, 4), marks=memcheck),
        (BF16, (1, 1), (1, 1)),
    ],
    ids=str,
)
def test_dims_and_heads(device, dtype, dims, heads):
    length = on_device(device, 131, cpu=19)
    check(kda_inputs(device, 2, length, dims=dims, heads=heads, dtype=dtype))


@pytest.mark.parametrize("length", [1, 16, 17, 65])
@pytest.mark.parametrize("states", [False, True])
def test_lengths(device, length, states):
    check(kda_inputs(device, 2, length, states=states, normalize_qk=states)._replace(scale=-0.3))


def kimi_linears_gate(g, u):
    """Rates from 1 to 16 on logits far from 0, so that it goes below -100."""
    return -torch.linspace(1, 16, g.shape[-1]).to(g) * softplus(20 * u - 11)


GATES = {
    "no_decay": lambda g, u: 0 * g,
    "strong": lambda g, u: -4 - 12 * u,
    "kimi_linear": kimi_linears_gate,
    "some_channels_forget_at_once": lambda g, u: torch.where(u[:, :1] < 0.3, -1e30, g),
    "sudden_resets": lambda g, u: torch.where(u < 0.05, -1e4, g),
    "minus_infinity": lambda g, u: torch.where((u < 0.05) | (u[..., :1] < 0.05), -torch.inf, g),
}


@pytest.mark.parametrize("gate", GATES)
def test_any_gate(device, gate):
    inputs = kda_inputs(device, normalize_qk=True)
    results = check(inputs := inputs._replace(g=GATES[gate](inputs.g, uniform(inputs.g))))
    assert not results["dg"][inputs.g < -1e3].any()


@pytest.mark.parametrize("gate", ["kimi_linear", "minus_infinity"])
def test_the_reference_and_the_yardstick_are_exact_in_float64(gate):
    options = {"cu_seqlens": [2, 21, 21, 38], "heads": (2, 4), "normalize_qk": True}
    inputs = kda_inputs("cpu", dims=(6, 5), dtype=FP64, **options)
    inputs = inputs._replace(g=GATES[gate](inputs.g, uniform(inputs.g)), beta=2 * inputs.beta)
    exact = model(delta_oracle.recurrence, inputs, FP64)
    compare.assert_matches(run(inputs), exact)
    compare.assert_matches(model(delta_oracle.chunked, inputs, FP64), exact)


def test_an_error_of_3_percent_in_any_result_is_caught():
    inputs = kda_inputs("cpu")
    wrong = {name: 1.03 * x for name, x in run(inputs).items()}
    with pytest.raises(pytest.fail.Exception, match="right: none"):
        assert_matches(wrong, inputs)


def test_equal_channels_give_the_scalar_rule():
    inputs = make_inputs("cpu", 1, 40, dtype=FP64)
    results = run(inputs._replace(g=inputs.g[..., None].expand(-1, -1, -1, inputs.q.shape[3])))
    compare.assert_matches(results | {"dg": results["dg"].sum(-1)}, run(inputs))


def test_nearly_parallel_keys_and_beta_near_1(device):
    inputs = kda_inputs(device)
    k = normalize(inputs.k[:, :1].float() + 0.1 * inputs.k.float(), dim=-1).to(BF16)
    check(inputs._replace(k=k, beta=1 - inputs.beta / 50, g=inputs.g / 100))


@pytest.mark.cuda_only
@pytest.mark.parametrize("cu_seqlens", [None, [0, 70, 4000, 4200]], ids=["dense", "packed"])
def test_history_lasts_through_a_sequence_that_is_split(device, cu_seqlens):
    inputs = kda_inputs(device, 1, 4200, heads=(1, 1), cu_seqlens=cu_seqlens)
    state = inputs.initial_state / 4
    check(inputs._replace(g=inputs.g / 50, beta=inputs.beta / 16, initial_state=state))


def test_a_cut_sequence_continues_from_its_state(device):
    inputs = kda_inputs(device)
    assert_matches(differentiate(in_pieces([1, 21, 21]), inputs), inputs)


@memcheck
def test_packing_with_an_empty_sequence_and_rows_outside(device):
    inputs = kda_inputs(device, length=100, cu_seqlens=[3, 4, 4, 70, 90], normalize_qk=True)
    results, outside = check(inputs), [0, 1, 2, *range(90, 100)]
    assert torch.equal(results["final_state"][1], inputs.initial_state[1])
    assert_zero(per_token(results, outside))
    for name in PER_TOKEN:
        getattr(inputs, name)[:, outside] = torch.nan
    assert_identical(run(inputs), results)


@memcheck
@pytest.mark.cuda_only
@pytest.mark.parametrize("fault", BAD_CU_SEQLENS)
def test_bad_cu_seqlens_are_clamped(device, fault, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    check(kda_inputs(device, length=150, cu_seqlens=BAD_CU_SEQLENS[fault]))


def test_nan_stays_in_its_sequence(device):
    assert_nan_stays_in_its_sequence(kda_inputs(device, 1, 100, cu_seqlens=[0, 20, 90, 100]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf], ids=str)
@pytest.mark.parametrize("name", PER_TOKEN[:5])
def test_values_that_are_not_finite_reach_no_earlier_output(device, name, value):
    first_bad = on_device(device, 90, cpu=22)
    inputs = kda_inputs(device, length=first_bad + 10)
    before = inputs.map(torch.Tensor.cpu).map(lambda x: x[:, :first_bad], PER_TOKEN)
    exact, _ = delta_oracle.evaluate(delta_oracle.recurrence, before.map(torch.Tensor.double), FP64)
    plain, _ = delta_oracle.evaluate(delta_oracle.chunked, before, BF16)
    getattr(inputs, name)[:, first_bad:] = value
    out, _ = call(inputs)
    compare.assert_matches({"out": out[:, :first_bad]}, {"out": exact}, {"out": plain})


@pytest.mark.parametrize("layout", ["offset_1", "heads_before_tokens"])
def test_layouts_and_a_16_bit_gate(device, layout):
    inputs = kda_inputs(device, 2, heads=(2, 2)).map(torch.Tensor.bfloat16, ["g"])
    expected = run(inputs.map(torch.Tensor.float, ["g"]))
    laid_out = inputs.map(LAYOUTS[layout], ("q", "k", "v", "g", "dout", "initial_state"))
    compare.assert_matches(run(laid_out), expected | {"dg": expected["dg"].bfloat16()}, dtype=BF16)


def test_no_tokens(device):
    inputs = make_inputs(device, 2, 0, kda=True)
    results = run(inputs)
    assert results["dg"].shape == inputs.g.shape
    assert torch.equal(results["final_state"], inputs.initial_state)


def packed_case(device, ends=(7, 20), seed=0):
    return kda_inputs(device, 1, ends[-1] + 5, cu_seqlens=[0, *ends], normalize_qk=True, seed=seed)


def test_opcheck(device):
    with CustomOpCalls() as recorder:
        run(packed_case(device), fill_with_nan=False)
    forward, backward = recorder.calls
    for op_call in (forward, tree_map_only(torch.Tensor, torch.Tensor.detach, backward)):
        checks = ("test_schema", "test_faketensor")
        assert set(torch.library.opcheck(*op_call, test_utils=checks).values()) == {"SUCCESS"}


def test_one_graph_serves_every_length(device):
    forward, graphs = compile_counting_graphs(call, "aot_eager", dynamic=True)
    for ends in [(7, 9, 20), (1, 2, 3, 4, 70)]:
        inputs = packed_case(device, ends)
        assert_identical(differentiate(forward, inputs), run(inputs))
    assert len(graphs) == 1


def test_vmap_of_grad_equals_a_loop(device):
    samples = [kda_inputs(device, length=20, seed=seed) for seed in range(2)]

    def loss(*tensors):
        return gated_delta_rule(*tensors).float().square().sum()

    gradient = torch.func.grad(loss, argnums=(0, 3))
    stacked = [torch.stack(pair) for pair in zip(*(x[:5] for x in samples), strict=True)]
    looped = [torch.stack(pair) for pair in zip(*(gradient(*x[:5]) for x in samples), strict=True)]
    torch.testing.assert_close(list(torch.vmap(gradient)(*stacked)), looped)


@pytest.mark.cuda_only
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_cuda_graph_replays_on_new_boundaries_and_results_repeat(device, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    inputs = packed_case(device, (64, 250))
    with synchronising_is_an_error():
        run(inputs, fill_with_nan=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(inputs, fill_with_nan=False)
    for seed in (1, 2, 130):
        overwrite(inputs, packed_case(device, (seed, 250), seed))
        graph.replay()
        assert_identical(results, run(inputs))


@pytest.mark.cuda_only
def test_a_full_gpu_gives_each_head_what_it_gets_alone(device, monkeypatch):
    schedule(monkeypatch)  # alone, a head might be split, and so round differently
    one = kda_inputs(device, 1, 600, heads=(1, 1), normalize_qk=True)
    many = one.map(lambda x: torch.cat([x] * 300, 2), PER_TOKEN)
    results = run(many.map(lambda x: torch.cat([x] * 300, 1), ("initial_state", "dfinal_state")))
    expected = {name: x.expand_as(results[name]) for name, x in check(one).items()}
    assert_identical(results, expected)


@pytest.mark.cuda_only
def test_failed_kernels_give_way_to_the_reference(device, monkeypatch):
    monkeypatch.setattr(KernelFamily, "works", lambda family, device: False)
    inputs = packed_case(device)
    with launches() as launched:
        assert_matches(differentiate(call, inputs), inputs)
    assert not launched


@pytest.mark.cuda_only
def test_a_gpu_refuses_a_head_dim_above_128(device):
    with pytest.raises(ValueError, match="at most 128 on a GPU if g has a decay for each channel"):
        call(kda_inputs(device, dims=(136, 8)))


def test_a_gate_with_another_last_axis_is_named():
    inputs = kda_inputs("cpu")
    with pytest.raises(ValueError, match=r"g must have shape \(batch, seq, v_heads, dk\)"):
        call(inputs._replace(g=inputs.g[..., :1]))
