"""Both steps with several tokens, against float64 loops over sequences and tokens."""

from itertools import accumulate, pairwise

import pytest
import torch

from fa_core.backend.selftest import KernelFamily
from fa_linear import causal_conv1d, causal_conv1d_step, gated_delta_rule_step
from fa_linear.compat.causal_conv1d import causal_conv1d_update

from ..core.test_flops import counted
from . import compare
from .streaming_harness import (
    LAYOUTS,
    assert_passes_opcheck,
    assert_step_compiles,
    describe,
    in_float64,
    launches,
    mapped,
    on_device,
    run_step,
    sampler,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOKENS = ("q", "k", "v", "g", "beta")
POOL = 12
PACKED = {"cu_seqlens": [1, 4, 4, 5, 7, 9], "state_indices": [3, 1, 0, -1, 7]}
memcheck = pytest.mark.memcheck


def indices(device, **lists):
    return {name: torch.tensor(values, device=device) for name, values in lists.items()}


def sequences_of(x, state, state_indices, cu_seqlens):
    """The number, the place and the tokens of each sequence that has a state and tokens."""
    batch, seq = x.shape[:2]
    tokens = [[(row, t) for t in range(seq)] for row in range(batch)]
    if cu_seqlens is not None:
        bounds = accumulate((min(max(x, 0), seq) for x in cu_seqlens.tolist()), max)
        tokens = [tokens[0][start:end] for start, end in pairwise(bounds)]
    slots = range(len(tokens)) if state_indices is None else state_indices.tolist()
    sequences = enumerate(zip(slots, tokens, strict=True))
    return [(n, slot, own) for n, (slot, own) in sequences if 0 <= slot < len(state) and own]


def delta_oracle(
    q, k, v, g, beta, state, normalize_qk, state_indices=None, cu_seqlens=None, save_indices=None
):
    if normalize_qk:
        q, k = (x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    out, decays = torch.zeros_like(v), (g if g.ndim == 4 else g[..., None]).exp()
    for _, slot, tokens in sequences_of(q, state, state_indices, cu_seqlens):
        memory = state[slot].clone()
        for at in tokens:
            memory *= decays[at][..., None]
            error = v[at] - torch.einsum("hkv,hk->hv", memory, k[at])
            memory += torch.einsum("hk,h,hv->hkv", k[at], beta[at], error)
            out[at] = torch.einsum("hkv,hk->hv", memory, q[at]) * q.shape[-1] ** -0.5
            target = slot if save_indices is None else int(save_indices[at])
            if 0 <= target < len(state):
                state[target] = memory
    return out


def conv_oracle(
    x, state, weight, bias, activation, state_indices=None, cu_seqlens=None, accepted=None
):
    out, width, length = torch.zeros_like(x), weight.shape[1], state.shape[2]
    for number, slot, tokens in sequences_of(x, state, state_indices, cu_seqlens):
        tape = list(state[slot].T.clone())
        if accepted is not None:
            count = int(accepted[number])
            if count < 1 or max(count, len(tokens)) + width - 2 > length:
                continue
            tape = tape[count - 1 : count + width - 2]
        for at in tokens:
            tape.append(x[at])
            sums = (torch.stack(tape[-width:], 1) * weight).sum(1) + (0 if bias is None else bias)
            out[at] = sums * sums.sigmoid() if activation else sums
        for column, values in enumerate(tape[len(tape) - length if accepted is None else 1 :]):
            state[slot, :, column] = values
    return out


def delta_case(
    device, shape=(3, 4), *, kda=False, dims=None, dtype=BF16, pool_dtype=FP32, seed=0, **lists
):
    randn, (dk, dv) = sampler(device, seed), dims or on_device(device, (128, 128), cpu=(12, 8))
    return indices(device, **lists) | {
        "q": randn(*shape, 2, dk, dtype=dtype),
        "k": randn(*shape, 2, dk, dtype=dtype) / dk**0.5,
        "v": randn(*shape, 4, dv, dtype=dtype),
        "g": -randn(*shape, 4, *[dk] * kda).abs() / 2,
        "beta": randn(*shape, 4, dtype=dtype).sigmoid(),
        "state": randn(POOL if "state_indices" in lists else shape[0], 4, dk, dv, dtype=pool_dtype),
        "normalize_qk": True,
    }


def conv_case(
    device, shape=(3, 4), *, dim=1040, width=4, length=None, dtypes=(BF16,) * 3, seed=0, **lists
):
    randn, pool = sampler(device, seed), POOL if "state_indices" in lists else shape[0]
    return indices(device, **lists) | {
        "x": randn(*shape, dim, dtype=dtypes[0]),
        "state": randn(pool, dim, width - 1 if length is None else length, dtype=dtypes[1]),
        "weight": randn(dim, width, dtype=dtypes[2]) / 2,
        "bias": randn(dim, dtype=dtypes[2]),
        "activation": "silu",
    }


def last_two_axes_swapped(case):
    """vLLM's layout of either pool."""
    return case | {"state": case["state"].mT.contiguous().mT}


def step_of(case):
    return (
        (gated_delta_rule_step, delta_oracle) if "q" in case else (causal_conv1d_step, conv_oracle)
    )


def check(case, kernels=True):
    """What the oracle leaves alone, in the pool or in the output, is the same bit for bit."""
    __tracebackhide__ = True
    (step, oracle), before = step_of(case), case["state"].clone()
    exact = run_step(oracle, in_float64(case))
    with launches() as launched:
        results = run_step(step, case)
    names = [variant.name for variant in launched]
    assert ["-steps-" in name for name in names] == [True] * (before.is_cuda and kernels)
    compare.assert_matches(results, exact, context=f"{describe(case)}\n{names}")
    idle = (exact["state"] == before.cpu()).flatten(1).all(1)
    assert torch.equal(results["state"][idle], before[idle])
    assert not results["out"][(exact["out"] == 0).flatten(2).all(2)].any()
    return results


SAVES = [[5, -1, 3, 2**40], [8, 9, 10, 11], [1, 2, 2, POOL]]
DELTA_CASES = {
    "dense": {},
    "pooled": {"state_indices": [3, POOL, 0]},
    "saved": {"state_indices": [3, -1, 0], "save_indices": SAVES},
    "forked": {"state_indices": [6, 6, 6], "save_indices": SAVES},
    "packed": {"shape": (1, 10), **PACKED},
    "packed_and_saved": {
        "shape": (1, 10),
        "save_indices": [[1, 3, 4, 5, 0, 6, 6, 8, -1, 9]],
        **PACKED,
    },
    "bad_boundaries": {
        "shape": (1, 10),
        "cu_seqlens": [-5, 6, 2, 8, 2**40, 9],
        "state_indices": [0, 1, 2, 3, 4],
    },
}


@memcheck
@pytest.mark.parametrize("kda", [False, True], ids=["scalar", "kda"])
@pytest.mark.parametrize("name", DELTA_CASES)
def test_the_delta_step(device, name, kda, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    check(delta_case(device, kda=kda, **DELTA_CASES[name]))


@memcheck
@pytest.mark.parametrize("keys_last", [False, True])
@pytest.mark.parametrize(
    ("dims", "dtype", "pool_dtype"),
    [
        ((128, 128), BF16, BF16),
        ((64, 72), FP16, FP16),
        ((256, 20), FP32, FP32),
        ((100, 7), BF16, BF16),
    ],
    ids=str,
)
def test_the_delta_steps_dims_and_pools(device, dims, dtype, pool_dtype, keys_last):
    options = {"dims": dims, "dtype": dtype, "pool_dtype": pool_dtype}
    case = delta_case(device, kda=True, **options, **DELTA_CASES["saved"]) | {"normalize_qk": False}
    check(last_two_axes_swapped(case) if keys_last else case)


def test_strong_gates_for_each_channel(device):
    case = delta_case(device, kda=True)
    g = (case["g"] * 60).masked_fill(case["g"] < -1, -torch.inf)
    check(case | {"g": g, "beta": 2 * case["beta"]})


@pytest.mark.parametrize(
    "options", [{"kda": True}, {"pool_dtype": BF16}, {"save_indices": [2, 0, -1]}]
)
def test_one_token_may_lack_its_axis(device, options):
    case = delta_case(device, (3,), state_indices=[2, 5, 4], **options)
    names = [name for name in (*TOKENS, "save_indices") if name in case]
    expected = check(mapped(torch.clone, case | {name: case[name][:, None] for name in names}))
    results = run_step(gated_delta_rule_step, case)
    compare.assert_identical(results, expected | {"out": expected["out"][:, 0]})


CONV_CASES = {
    "dense": {},
    "fewer_tokens_than_columns": {"shape": (3, 2), "length": 7, "state_indices": [3, POOL, 0]},
    "packed": {"shape": (1, 10), **PACKED},
    "bad_boundaries": DELTA_CASES["bad_boundaries"],
    "drafts": {"length": 6, "accepted": [1, 4, 2]},
    "one_draft": {"shape": (3, 1), "length": 9, "accepted": [7, 1, 3]},
    "packed_drafts": {"shape": (1, 10), "length": 5, "accepted": [3, 0, 2, 1, 1], **PACKED},
    "accepted_out_of_range": {"length": 6, "accepted": [0, 5, -(2**40)]},
    "too_many_drafts": {"shape": (1, 10), "length": 4, "accepted": [1, 1, 2, 1, 2], **PACKED},
    "width_1": {"width": 1, "dim": 13, "dtypes": (FP32,) * 3},
    "width_1_drafts": {"width": 1, "length": 3, "accepted": [1, 4, 2]},
    "width_8": {"width": 8, "length": 10, "accepted": [4, 1, 3], "dtypes": (FP16, FP32, FP32)},
}


@memcheck
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", CONV_CASES)
def test_the_conv_step(device, name, channels_last, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    case = conv_case(device, **CONV_CASES[name])
    check(last_two_axes_swapped(case) if channels_last else case | {"bias": None})


def test_rejected_drafts_leave_no_trace_in_the_conv(device):
    case = conv_case(device, (1, 20), dim=16, length=6)
    filters, state = (case["weight"], case["bias"]), case["state"].zero_()
    kept, outputs, accepted = [], [], 1
    for drafts, count in zip(case["x"].split(4, 1), [2, 4, 1, 3, 4], strict=True):
        out = causal_conv1d_step(drafts, state, *filters, **indices(device, accepted=[accepted]))
        kept.append(drafts[:, :count])
        outputs.append(out[:, :count])
        accepted = count
    exact = causal_conv1d(*(x.cpu().double() for x in (torch.cat(kept, 1), *filters)))
    compare.assert_matches({"out": torch.cat(outputs, 1)}, {"out": exact})


@memcheck
@pytest.mark.parametrize(("length", "seq"), [(3, 1), (7, 2), (4, 9)])
def test_a_circular_state_is_a_rolled_one(device, length, seq):
    case = conv_case(device, (4, seq), dim=24, length=length, state_indices=[2, 0, -1, 5])
    positions = [0, 2**40 + 5, 1, -2]
    straight = in_float64(case)
    for slot, position in ((2, 0), (0, 2**40 + 5), (5, -2)):
        straight["state"][slot] = straight["state"][slot].roll(-(position % length), 1)
    exact = run_step(conv_oracle, straight)
    for slot, position in ((2, 0), (0, 2**40 + 5), (5, -2)):
        exact["state"][slot] = exact["state"][slot].roll((position + seq) % length, 1)
    x, state, weight, bias = (case[name] for name in ("x", "state", "weight", "bias"))
    places = torch.tensor(positions, device=device), case["state_indices"]
    out = causal_conv1d_update(x.mT, state, weight, bias, "silu", *places)
    compare.assert_matches({"out": out.mT, "state": state}, exact)


both_steps = pytest.mark.parametrize("make_case", [delta_case, conv_case])


def speculative(make_case, device, seed=0):
    if make_case is delta_case:
        return delta_case(device, kda=True, seed=seed, **DELTA_CASES["packed_and_saved"])
    return conv_case(device, seed=seed, **CONV_CASES["packed_drafts"])


@both_steps
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_updated_in_place(device, make_case, layout):
    case = speculative(make_case, device)
    check(mapped(lambda x: LAYOUTS[layout](x) if x.is_floating_point() else x, case))


@both_steps
@pytest.mark.parametrize(
    "sizes",
    [
        {"shape": (0, 4)},
        {"shape": (3, 0)},
        {"shape": (1, 4), "cu_seqlens": [2, 2]},
        {"state_indices": [-1, POOL, -1]},
    ],
    ids=str,
)
def test_no_tokens_change_nothing(device, make_case, sizes):
    case = make_case(device, **sizes)
    before = case["state"].clone()
    assert not step_of(case)[0](**case).any()
    assert torch.equal(case["state"], before)


@both_steps
def test_opcheck_and_one_graph(device, make_case):
    cases = [speculative(make_case, device, seed) for seed in range(2)]
    step = step_of(cases[0])[0]
    assert_passes_opcheck(lambda: step(**cases[0]), calls=1)
    assert_step_compiles(step, cases, device, backend="aot_eager")


@both_steps
@pytest.mark.cuda_only
def test_reduce_overhead(device, make_case):
    cases = [speculative(make_case, device, seed) for seed in range(4)]
    assert_step_compiles(step_of(cases[0])[0], cases, device, mode="reduce-overhead")


@both_steps
@pytest.mark.cuda_only
def test_failed_kernels_give_way_to_the_reference(device, make_case, monkeypatch):
    monkeypatch.setattr(KernelFamily, "works", lambda family, device: False)
    check(speculative(make_case, device), kernels=False)
    cases = [make_case(device, state_indices=[seed, -1, 7], seed=seed) for seed in range(4)]
    assert_step_compiles(step_of(cases[0])[0], cases, device, mode="reduce-overhead")


@pytest.mark.cuda_only
@pytest.mark.usefixtures("most_of_the_gpu")
def test_a_pool_past_2_to_the_31(device):
    case = delta_case(device, kda=True)
    pool = case["state"].new_zeros(2**15 + 9, 4, 128, 128)
    pool[-3:] = case["state"]
    slots = torch.arange(len(pool) - 3, len(pool), device=device)
    out = gated_delta_rule_step(**case | {"state": pool, "state_indices": slots})
    compare.assert_identical({"out": out, "state": pool[-3:]}, check(case))


@both_steps
def test_flops_count_every_token_and_autograd_notices_the_update(device, make_case):
    case = make_case(device)
    step, first = step_of(case)[0], {n: case[n][:, 0] for n in (*TOKENS, "x") if n in case}
    assert counted(lambda: step(**case)) == 4 * counted(lambda: step(**case | first)) > 0
    saved = (case["state"] * torch.ones((), device=device, requires_grad=True)).sum()
    step(**case)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


@pytest.mark.parametrize(
    ("make_case", "options", "message"),
    [
        (delta_case, {"state_indices": [3, 8, 0], "save_indices": SAVES[::-1]}, "saves to place 3"),
        (delta_case, {"save_indices": [[-1, 0, -1, -1]] * 3}, "sequence 2 saves to place 0"),
        (delta_case, {"state_indices": [3, 3, 0]}, "both have place 3"),
        (delta_case, DELTA_CASES["bad_boundaries"], "cu_seqlens must not be negative"),
        (conv_case, CONV_CASES["accepted_out_of_range"], r"from 1 to 4 .* accepted\[0\] is 0"),
        (conv_case, CONV_CASES["too_many_drafts"], "room for 2 tokens .* sequence 0 has 3"),
    ],
)
def test_bad_values_are_named_before_any_write(device, make_case, options, message, monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    check(speculative(make_case, device))
    case = make_case(device, **options)
    before = case["state"].clone()
    with pytest.raises(ValueError, match=message):
        step_of(case)[0](**case)
    assert torch.equal(case["state"], before)


@pytest.mark.parametrize(
    ("make_case", "options", "error", "message"),
    [
        (delta_case, {"save_indices": [0, 1, 2]}, ValueError, "save_indices must have shape"),
        (delta_case, {"save_indices": [[0.0] * 4] * 3}, TypeError, "save_indices must have an int"),
        (delta_case, {"cu_seqlens": [0, 4]}, ValueError, "batch size must be 1"),
        (delta_case, {"shape": (1, 4), "cu_seqlens": [0, 1, 4]}, ValueError, "each of the 2 seq"),
        (conv_case, {"accepted": [1, 1, 1], "length": 5}, ValueError, "at least 6"),
        (conv_case, {"accepted": [1, 1], "length": 6}, ValueError, "accepted must have shape"),
        (conv_case, {"shape": (1,), "cu_seqlens": [0, 1]}, ValueError, "x must have 3 dim"),
    ],
)
def test_a_wrong_call_names_the_argument(make_case, options, error, message):
    case = make_case("cpu", **options)
    with pytest.raises(error, match=message):
        step_of(case)[0](**case)
