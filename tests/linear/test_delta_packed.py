"""The delta rule on packed sequences, and on none."""

import pytest
import torch

from .delta_harness import (
    PER_TOKEN,
    STATE_RESULTS,
    assert_identical,
    check,
    make_inputs,
    on_device,
    per_token,
    run,
)

BF16, FP16 = torch.bfloat16, torch.float16
memcheck = pytest.mark.memcheck


def assert_zero(results):
    __tracebackhide__ = True
    assert_identical(results, {name: torch.zeros_like(x) for name, x in results.items()})


@pytest.mark.parametrize(
    ("dtype", "dk", "dv", "normalize_qk"),
    [
        (BF16, 128, 128, False),
        pytest.param(BF16, 128, 128, True, marks=memcheck),
        (BF16, 64, 256, True),
        (BF16, 256, 64, False),
        (BF16, 192, 72, True),
        (FP16, 64, 128, True),
    ],
    ids=str,
)
def test_dims(device, dtype, dk, dv, normalize_qk):
    options = {"dims": (dk, dv), "dtype": dtype, "normalize_qk": normalize_qk}
    check(make_inputs(device, length=230, cu_seqlens=[0, 1, 66, 66, 201, 230], **options))


@pytest.mark.parametrize("states", [True, False])
@pytest.mark.parametrize(
    "cu_seqlens", [[0, 200], [0, 64, 192, 256], [0, 63, 128, 130, 257], list(range(0, 121, 3))]
)
def test_boundaries(device, cu_seqlens, states):
    options = {"cu_seqlens": cu_seqlens, "heads": (2, 4), "states": states}
    check(make_inputs(device, length=cu_seqlens[-1], **options))


@memcheck
@pytest.mark.parametrize(
    ("cu_seqlens", "empty"),
    [([0, 64, 64, 128], [1]), ([0, 0, 0, 128, 128], [0, 1, 3]), ([0, 0], [0])],
    ids=str,
)
def test_an_empty_sequence_passes_its_state_through(device, cu_seqlens, empty):
    inputs = make_inputs(device, length=128, cu_seqlens=cu_seqlens)
    results = check(inputs)
    given = dict(zip(STATE_RESULTS, (inputs.initial_state, inputs.dfinal_state), strict=True))
    assert_identical({n: results[n][empty] for n in given}, {n: given[n][empty] for n in given})
    from_nothing = run(inputs._replace(initial_state=None))
    assert_zero({"final_state": from_nothing["final_state"][empty]})


@pytest.mark.parametrize(
    ("length", "cu_seqlens"),
    [pytest.param(128, [0, 100], marks=memcheck), (400, [0, 30, 64]), (260, [70, 100, 190])],
    ids=str,
)
def test_rows_outside_all_sequences_give_0_whatever_they_hold(device, length, cu_seqlens):
    inputs = make_inputs(device, length=length, cu_seqlens=cu_seqlens)
    results = check(inputs)
    outside = [*range(cu_seqlens[0]), *range(cu_seqlens[-1], length)]
    assert_zero(per_token(results, outside))
    for name in PER_TOKEN:
        getattr(inputs, name)[:, outside] = torch.nan
    assert_identical(run(inputs), results)


def assert_nan_stays_in_its_sequence(inputs):
    """Of three sequences, the second is filled with NaN."""
    _, start, end, total = inputs.cu_seqlens.tolist()

    def neighbours(results):
        states = {name: results[name][[0, 2]] for name in STATE_RESULTS}
        return per_token(results, [*range(start), *range(end, total)]) | states

    expected = neighbours(run(inputs))
    for name in PER_TOKEN:
        getattr(inputs, name)[:, start:end] = torch.nan
    inputs.initial_state[1] = inputs.dfinal_state[1] = torch.nan
    assert_identical(neighbours(run(inputs)), expected)


@pytest.mark.parametrize("normalize_qk", [False, True])
def test_nan_stays_in_its_sequence(device, normalize_qk):
    options = {"cu_seqlens": [0, 70, 150, 250], "normalize_qk": normalize_qk}
    assert_nan_stays_in_its_sequence(make_inputs(device, 1, 250, **options))


def test_many_short_sequences(device):
    count = on_device(device, 1500, cpu=60)
    lengths = torch.randint(3, (count,), generator=torch.Generator().manual_seed(0))
    lengths[count // 2] = 70
    cu_seqlens = [0, *lengths.cumsum(0).tolist()]
    options = {"dims": on_device(device, (72, 72), cpu=(8, 8)), "heads": (1, 1), "states": False}
    check(make_inputs(device, length=cu_seqlens[-1], cu_seqlens=cu_seqlens, **options))


def test_cu_seqlens_of_any_integer_dtype_and_stride(device):
    inputs = make_inputs(device, cu_seqlens=[0, 50, 120])
    expected, bounds = run(inputs), inputs.cu_seqlens
    for other in (bounds.long(), bounds.to(torch.uint8), bounds.repeat_interleave(2)[::2]):
        assert_identical(run(inputs._replace(cu_seqlens=other)), expected)


BAD_CU_SEQLENS = {
    "must not decrease": [0, 100, 30, 20, 150],
    "must not run past": [0, 70, 2**31 - 1, 100],
    "must not be negative": [-(2**31), -5, 90, 150],
}


@memcheck
@pytest.mark.parametrize("fault", BAD_CU_SEQLENS)
def test_bad_cu_seqlens_are_clamped_or_named(device, fault, monkeypatch):
    inputs = make_inputs(device, cu_seqlens=BAD_CU_SEQLENS[fault])
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    check(inputs)
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match=f"cu_seqlens {fault}"):
        run(inputs)


def test_int64_cu_seqlens_do_not_wrap(device, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    inputs = make_inputs(device, cu_seqlens=[0, 70, 150])
    huge = torch.tensor([0, 70, 2**32 + 80], device=device)
    assert_identical(run(inputs._replace(cu_seqlens=huge)), run(inputs))


@pytest.mark.parametrize(
    "shape",
    [
        {"batch": 0},
        {"length": 0},
        {"heads": (0, 0)},
        {"heads": (2, 0)},
        {"cu_seqlens": [0]},
        {"length": 0, "cu_seqlens": [0, 0, 0]},
    ],
    ids=str,
)
def test_calls_without_tokens_or_sequences(device, shape):
    inputs = make_inputs(device, **shape)
    results = run(inputs)
    expected = {f"d{name}": torch.zeros_like(getattr(inputs, name)) for name in PER_TOKEN[:5]}
    expected |= {"final_state": inputs.initial_state, "dinitial_state": inputs.dfinal_state}
    assert_identical(results, expected | {"out": torch.zeros_like(inputs.v)})
    assert results["final_state"] is not inputs.initial_state
    assert_zero({"final_state": run(inputs._replace(initial_state=None))["final_state"]})
