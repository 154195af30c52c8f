"""`gated_delta_rule_step` against the float64 recurrence, one head at a time."""

import pytest
import torch

from fa_linear import gated_delta_rule_step

from . import compare
from .streaming_harness import (
    LAYOUTS,
    assert_passes_opcheck,
    assert_step_compiles,
    check_step,
    mapped,
    run_step,
    sampler,
    sliced,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOKENS = ("q", "k", "v", "g", "beta")


def make_case(device, batch=3, *, slots=None, heads=(2, 4), dims=(128, 128), dtype=BF16, seed=0):
    randn, (dk, dv) = sampler(device, seed), dims
    pool, batch = (batch, batch) if slots is None else (7, len(slots))
    return {
        "q": randn(batch, heads[0], dk, dtype=dtype),
        "k": randn(batch, heads[0], dk, dtype=dtype) / 4,
        "v": randn(batch, heads[1], dv, dtype=dtype),
        "g": -randn(batch, heads[1]).abs(),
        "beta": randn(batch, heads[1], dtype=dtype).sigmoid(),
        "state": randn(pool, heads[1], dk, dv, dtype=torch.promote_types(dtype, FP32)),
        "normalize_qk": True,
        "state_indices": None if slots is None else torch.tensor(slots, device=device),
    }


def oracle(q, k, v, g, beta, state, normalize_qk, state_indices, scale=None):
    if normalize_qk:
        q, k = (x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    out, scale = torch.zeros_like(v), q.shape[-1] ** -0.5 if scale is None else scale
    for row, slot in enumerate(range(len(q)) if state_indices is None else state_indices.tolist()):
        for head in range(v.shape[1] if 0 <= slot < len(state) else 0):
            query, key = (x[row, head * q.shape[1] // v.shape[1]] for x in (q, k))
            memory = state[slot, head]
            memory *= g[row, head].exp()
            memory += torch.outer(key, beta[row, head] * (v[row, head] - memory.T @ key))
            out[row, head] = scale * memory.T @ query
    return out


def check(case):
    __tracebackhide__ = True
    return check_step(gated_delta_rule_step, oracle, case)


@pytest.mark.memcheck
@pytest.mark.parametrize("normalize_qk", [False, True])
@pytest.mark.parametrize("slots", [None, [0, -1], [6, 7, 2, -2, 2**40, 0]], ids=str)
def test_indices(device, slots, normalize_qk):
    check(make_case(device, slots=slots) | {"normalize_qk": normalize_qk})


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("dims", "heads", "dtype"),
    [
        ((128, 256), (1, 3), BF16),
        ((128, 4), (3, 3), BF16),
        ((128, 77), (3, 6), BF16),
        ((256, 200), (2, 2), FP16),
        ((100, 72), (1, 2), FP32),
        ((3, 1), (2, 4), BF16),
    ],
    ids=str,
)
def test_dims_heads_and_dtypes(device, dims, heads, dtype):
    results = check(make_case(device, slots=[4, -1, 1], dims=dims, heads=heads, dtype=dtype))
    assert results["out"].dtype == dtype


@pytest.mark.parametrize("scale", [0.0, -0.3, 2])
def test_scale(device, scale):
    check(make_case(device) | {"scale": scale})


@pytest.mark.parametrize("log_decay", [0.0, -16.0, -torch.inf])
def test_extreme_gates_and_a_key_of_zeros(device, log_decay):
    case = make_case(device)
    case["k"][1] = 0
    check(case | {"g": case["g"].fill_(log_decay), "beta": case["beta"] * 2})


def test_a_sequence_axis_of_1(device):
    case = make_case(device)
    with_axis = case | {name: case[name].unsqueeze(1) for name in TOKENS}
    results = run_step(gated_delta_rule_step, mapped(torch.clone, with_axis))
    expected = check(case)
    compare.assert_identical(results, expected | {"out": expected["out"].unsqueeze(1)})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_updated_in_place(device, layout):
    check(mapped(LAYOUTS[layout], make_case(device)))


@pytest.mark.parametrize("dv", [72, 77])
def test_nothing_beside_a_state_is_written(device, dv):
    case = make_case(device, dims=(128, dv))
    state = sliced(case["state"])
    check(case | {"state": state})
    assert state._base.isnan().sum() == state._base.numel() - state.numel()


def test_empty(device):
    check(make_case(device, batch=0))
    check(make_case(device, heads=(0, 0)))
    case = make_case(device, slots=[0, -1])
    check(case | {"state": case["state"][:0]})


def test_the_reference_takes_float64_and_any_dim():
    check(make_case("cpu", dims=(260, 3), dtype=torch.float64))


@pytest.mark.cuda_only
@pytest.mark.usefixtures("most_of_the_gpu")
def test_a_pool_past_2_to_the_31(device):
    case = make_case(device)
    pool = case["state"].new_zeros(2**15 + 9, 4, 128, 128)
    pool[-3:] = case["state"]
    slots = torch.arange(len(pool) - 3, len(pool), device=device)
    out = gated_delta_rule_step(**case | {"state": pool, "state_indices": slots})
    compare.assert_identical({"out": out, "state": pool[-3:]}, check(case))


def test_opcheck(device):
    case = make_case(device, slots=[3, -1, 0])
    assert_passes_opcheck(lambda: gated_delta_rule_step(**case), calls=1)


def test_one_graph_serves_every_batch(device):
    cases = [make_case(device, slots=list(range(batch))) for batch in (5, 3, 6)]
    assert_step_compiles(gated_delta_rule_step, cases, device, backend="aot_eager", dynamic=True)


def test_reduce_overhead(device):
    cases = [make_case(device, slots=[seed, -1, 6], seed=seed) for seed in range(4)]
    assert_step_compiles(gated_delta_rule_step, cases, device, mode="reduce-overhead")


def test_autograd_notices_the_update(device):
    case = make_case(device)
    saved = (case["state"] * torch.ones((), device=device, requires_grad=True)).sum()
    gated_delta_rule_step(**case)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_gradients_are_refused():
    case = make_case("cpu")
    case["g"].requires_grad_()
    with pytest.raises(RuntimeError, match="for inference, but g requires a gradient"):
        gated_delta_rule_step(**case)
    with torch.no_grad():
        assert not gated_delta_rule_step(**case).requires_grad


@pytest.mark.cuda_only
def test_the_kernel_refuses_a_dim_above_256(device):
    with pytest.raises(ValueError, match="q must have a head dim of at most 256 on a GPU, got 260"):
        gated_delta_rule_step(**make_case(device, dims=(260, 8)))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("q", None, TypeError),
        ("v", torch.zeros(3, 4, 128), TypeError),
        ("g", torch.zeros(3, 2), ValueError),
        ("state", torch.zeros(3, 4, 128, 128, dtype=torch.float64), TypeError),
        ("state", torch.zeros(3, 2, 128, 128), ValueError),
        ("state", torch.zeros(4, 4, 128, 128), ValueError),
        ("state", torch.zeros(128).expand(3, 4, 128, 128), ValueError),
        ("state_indices", torch.arange(2), ValueError),
        ("scale", torch.nan, ValueError),
        ("normalize_qk", None, TypeError),
    ],
)
def test_a_wrong_call_names_the_argument(name, value, error):
    with pytest.raises(error, match=rf"^{name} "):
        gated_delta_rule_step(**make_case("cpu") | {name: value})
