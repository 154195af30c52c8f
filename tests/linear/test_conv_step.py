"""`causal_conv1d_step` against a float64 loop over the rows."""

import pytest
import torch

from fa_linear import causal_conv1d, causal_conv1d_step

from . import compare
from .streaming_harness import (
    LAYOUTS,
    assert_passes_opcheck,
    assert_step_compiles,
    check_step,
    launches,
    mapped,
    run_step,
    sampler,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def make_case(
    device, batch=4, dim=300, *, slots=None, width=4, length=None, dtypes=(BF16,) * 3, seed=0
):
    randn, (dtype, state_dtype, weight_dtype) = sampler(device, seed), dtypes
    pool, batch = (batch, batch) if slots is None else (7, len(slots))
    return {
        "x": randn(batch, dim, dtype=dtype),
        "state": randn(pool, dim, length or width - 1, dtype=state_dtype),
        "weight": randn(dim, width, dtype=weight_dtype) / 2,
        "bias": randn(dim, dtype=weight_dtype),
        "activation": "silu",
        "state_indices": None if slots is None else torch.tensor(slots, device=device),
    }


def oracle(x, state, weight, bias, activation, state_indices):
    out = torch.zeros_like(x)
    for row, slot in enumerate(range(len(x)) if state_indices is None else state_indices.tolist()):
        if 0 <= slot < len(state):
            tokens = torch.column_stack([state[slot], x[row].flatten()])
            state[slot] = tokens[:, 1:]
            sums = torch.einsum("cw,cw->c", tokens[:, -weight.shape[1] :], weight)
            sums = sums if bias is None else sums + bias
            out[row] = sums * sums.sigmoid() if activation else sums
    return out


def check(case):
    __tracebackhide__ = True
    return check_step(causal_conv1d_step, oracle, case)


@pytest.mark.memcheck
@pytest.mark.parametrize("length", [3, 4, 9])
@pytest.mark.parametrize("slots", [None, [0, -1], [6, 7, 2, -2, 2**40, 0]], ids=str)
def test_states_and_indices(device, length, slots):
    check(make_case(device, slots=slots, length=length))


@pytest.mark.parametrize(
    ("width", "dtypes", "activation"),
    [(1, (FP32,) * 3, "silu"), (2, (FP16, FP16, FP32), None), (5, (BF16, FP32, BF16), "swish")],
)
def test_widths_dtypes_and_activations(device, width, dtypes, activation):
    for length in (None, width + 1):
        case = make_case(device, dim=13, width=width, length=length, dtypes=dtypes)
        assert check(case | {"activation": activation})["out"].dtype == dtypes[0]


@pytest.mark.memcheck
@pytest.mark.parametrize("by_token", [False, True], ids=["by_channel", "by_token"])
@pytest.mark.parametrize(
    ("width", "length", "dtypes"),
    [
        (4, 3, (BF16,) * 3),
        (4, 4, (FP16, FP32, FP16)),
        (2, 7, (FP32, BF16, FP32)),
        (8, 8, (BF16,) * 3),
    ],
    ids=str,
)
def test_layouts_that_move_as_vectors(device, width, length, dtypes, by_token):
    slots = [6, 7, 2, -2, 0]
    case = make_case(device, dim=1048, slots=slots, width=width, length=length, dtypes=dtypes)
    if by_token:
        case["state"] = case["state"].mT.contiguous().mT
    with launches() as launched:
        check(case)
    assert {variant.by_token for variant in launched} == (set() if device == "cpu" else {by_token})


def test_a_sequence_axis_of_1_and_no_bias(device):
    case = make_case(device)
    check(case | {"x": case["x"].unsqueeze(1), "bias": None})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_updated_in_place(device, layout):
    case = make_case(device, length=5)
    check(mapped(LAYOUTS[layout], case))


def test_steps_continue_the_conv(device):
    case = make_case(device)
    tokens, filter_ = sampler(device, 1)(4, 9, 300, dtype=BF16), (case["weight"], case["bias"])
    options = {"activation": "silu", "return_final_state": True}
    out, final_state = causal_conv1d(tokens, *filter_, **options)
    _, state = causal_conv1d(tokens[:, :2], *filter_, **options)
    steps = [
        causal_conv1d_step(x, state, *filter_, activation="silu") for x in tokens.unbind(1)[2:]
    ]
    compare.assert_matches({"out": torch.stack(steps, 1)}, {"out": out[:, 2:].double()})
    assert torch.equal(state, final_state)


def test_empty(device):
    check(make_case(device, batch=0))
    check(make_case(device, dim=0))
    case = make_case(device, slots=[0, -1])
    check(case | {"state": case["state"][:0]})


@pytest.mark.cuda_only
@pytest.mark.usefixtures("most_of_the_gpu")
def test_a_pool_past_2_to_the_31(device):
    case = make_case(device, dim=1024)
    pool = case["state"].new_zeros(2**31 // 3072 + 9, 1024, 3)
    pool[-4:] = case["state"]
    slots = torch.arange(len(pool) - 4, len(pool), device=device)
    out = causal_conv1d_step(**case | {"state": pool, "state_indices": slots})
    compare.assert_identical({"out": out, "state": pool[-4:]}, run_step(causal_conv1d_step, case))


def test_opcheck(device):
    case = make_case(device, slots=[3, -1, 0])
    assert_passes_opcheck(lambda: causal_conv1d_step(**case), calls=1)


def test_one_graph_serves_every_batch(device):
    cases = [make_case(device, slots=list(range(batch))) for batch in (5, 2, 6)]
    assert_step_compiles(causal_conv1d_step, cases, device, backend="aot_eager", dynamic=True)


def test_reduce_overhead(device):
    cases = [make_case(device, slots=[seed, -1, 6], seed=seed) for seed in range(4)]
    assert_step_compiles(causal_conv1d_step, cases, device, mode="reduce-overhead")


def test_autograd_notices_the_update(device):
    case = make_case(device)
    saved = (case["state"] * torch.ones((), device=device, requires_grad=True)).sum()
    causal_conv1d_step(**case)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_gradients_are_refused():
    case = make_case("cpu")
    case["weight"].requires_grad_()
    with pytest.raises(RuntimeError, match="for inference, but weight requires a gradient"):
        causal_conv1d_step(**case)
    with torch.no_grad():
        assert not causal_conv1d_step(**case).requires_grad


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.zeros(4, 1, 2, 300), ValueError),
        ("state", torch.zeros(4, 300, 2), ValueError),
        ("state", torch.zeros(4, 3, 300), ValueError),
        ("state", torch.zeros(5, 300, 3), ValueError),
        ("state", torch.zeros(300, 3).expand(4, 300, 3), ValueError),
        ("state_indices", torch.zeros(4), TypeError),
        ("state_indices", torch.arange(3), ValueError),
    ],
)
def test_a_wrong_call_names_the_argument(name, value, error):
    with pytest.raises(error, match=rf"^{name} "):
        causal_conv1d_step(**make_case("cpu") | {name: value})
