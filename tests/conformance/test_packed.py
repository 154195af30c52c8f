"""Packed sequences: their boundaries, the rows outside them, and wrong boundaries."""

import random

import pytest
import torch

from .harness import (
    MAIN_DIMS,
    Inputs,
    assert_identical,
    assert_matches,
    attend,
    boundaries,
    check,
    dense_inputs,
    packed_inputs,
    run,
    with_dlse,
)

causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
main_dims = pytest.mark.parametrize("dim", MAIN_DIMS)


@causal_or_not
@main_dims
def test_lengths_at_tile_edges(backend, dim, causal):
    lengths = [1, 127, 128, 129, 64, 3, 193, 80, 400]
    inputs = packed_inputs(backend, boundaries(lengths), boundaries(lengths[::-1]), dim=dim)
    check(backend, inputs, causal=causal)


@causal_or_not
@main_dims
def test_more_tiles_than_multiprocessors(backend, dim, causal):
    rng = random.Random(0)
    count, kv_heads = backend.size((70, 4), cpu=(12, 1))
    cu_q, cu_k = (
        boundaries(rng.choice([0, 1, 50, 128, 300, 450]) for _ in range(count)) for _ in "qk"
    )
    inputs = packed_inputs(backend, cu_q, cu_k, heads=2 * kv_heads, kv_heads=kv_heads, dim=dim)
    check(backend, inputs, causal=causal)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_more_sequences_than_a_grid_axis_holds(backend, packed):
    count, length = backend.size(80_000, cpu=600), 16
    dense = dense_inputs(backend, count, length, heads=1, kv_heads=1)
    if packed:
        cu_seqlens = length * torch.arange(count + 1, dtype=torch.int32, device=backend.device)
        flat = (x.flatten(0, 1) for x in dense[:4])
        inputs = Inputs(*flat, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
        results = run(backend, inputs, causal=True)
        lse = results.pop("lse").unflatten(1, (count, length)).transpose(0, 1)
        results = {name: x.unflatten(0, (count, length)) for name, x in results.items()}
        results["lse"] = lse
    else:
        results = run(backend, dense, causal=True)

    for start in range(0, count, 10_000):  # in parts, to keep float64 small
        part = slice(start, start + 10_000)
        results_part = {name: x[part] for name, x in results.items()}
        assert_matches(results_part, Inputs(*(x[part] for x in dense[:4])), causal=True)


def fill_rows(inputs, rows, value):
    filled = inputs._replace(**{name: getattr(inputs, name).clone() for name in Inputs._fields[:4]})
    for tensor in filled[:4]:
        tensor[rows] = value
    return filled


@pytest.mark.parametrize("first", [0, 37])
@pytest.mark.parametrize(
    "causal",
    [pytest.param(False, id="full"), pytest.param(True, id="causal", marks=pytest.mark.memcheck)],
)
@main_dims
def test_rows_outside_every_sequence(backend, dim, causal, first):
    inputs = packed_inputs(backend, [first, 144, 432, 900], total_q=946, dim=dim)
    outside = [*range(first), *range(900, 946)]
    results = check(backend, with_dlse(fill_rows(inputs, outside, torch.nan)), causal=causal)
    assert torch.isneginf(results.pop("lse")[:, outside]).all()
    for name, tensor in results.items():
        assert not tensor[outside].any(), name


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@causal_or_not
@main_dims
def test_a_bad_sequence_leaves_its_neighbours_unchanged(backend, dim, causal, value):
    inputs = packed_inputs(backend, [0, 150, 250, 255, 420], dim=dim)
    bad = slice(150, 250)
    clean = run(backend, inputs, causal=causal)
    results = run(backend, fill_rows(inputs, bad, value), causal=causal)
    for name, tensor in results.items():
        index = (slice(None), bad) if name == "lse" else bad
        tensor[index] = clean[name][index]
    assert_matches(results, inputs, causal=causal)
    assert_identical({"out": results["out"]}, {"out": clean["out"]})


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda cu: cu.long(), id="int64"),
        pytest.param(lambda cu: torch.stack([-cu, cu], dim=1)[:, 1], id="strided"),
        pytest.param(lambda cu: torch.cat([cu[-1:], cu])[1:], id="offset_1"),
    ],
)
def test_forms_of_cu_seqlens(backend, convert):
    inputs = packed_inputs(backend, [0, 100, 130, 400], [0, 200, 210, 500])
    inputs = inputs._replace(
        cu_seqlens_q=convert(inputs.cu_seqlens_q), cu_seqlens_k=convert(inputs.cu_seqlens_k)
    )
    check(backend, inputs, causal=True)


@pytest.mark.parametrize("as_tensor", [False, True], ids=["int", "tensor"])
@pytest.mark.parametrize("hint", [0, 128, 300, 100_000])
def test_max_seqlen_is_only_a_hint(backend, hint, as_tensor):
    hint = torch.tensor(hint, device=backend.device) if as_tensor else hint
    inputs = packed_inputs(backend, [0, 300, 350])
    check(backend, inputs, causal=True, max_seqlen_q=hint, max_seqlen_k=hint)


GOOD_BOUNDARIES = [0, 100, 200, 250, 400]
BAD_BOUNDARIES = {
    "falling": [0, 300, 100, 350, 400],
    "seesaw": [0, 400, 0, 400, 0],
    "past_the_end": [0, 100, 380, 900, 5000],
    "negative": [-70, -5, 130, -1, 390],
    "extreme": [-(2**31), 150, 2**31 - 1, -(2**31), 2**31 - 1],
}


def inputs_with_bad_boundaries(backend, fault, sides, dim=64):
    cu_q, cu_k = (BAD_BOUNDARIES[fault] if side in sides else GOOD_BOUNDARIES for side in "qk")
    return packed_inputs(backend, cu_q, cu_k, total_q=400, total_k=400, dim=dim)


@pytest.mark.parametrize(
    "sides", ["q", "k", pytest.param("qk", marks=pytest.mark.memcheck)], ids=str
)
@pytest.mark.parametrize("fault", BAD_BOUNDARIES)
@main_dims
def test_bad_boundaries_are_clamped_and_never_fall(backend, dim, fault, sides, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    check(backend, inputs_with_bad_boundaries(backend, fault, sides, dim), causal=True)


@pytest.mark.parametrize("fault", BAD_BOUNDARIES)
@main_dims
def test_bad_boundaries_do_not_stall_the_deterministic_backward(backend, dim, fault, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    inputs = inputs_with_bad_boundaries(backend, fault, "qk", dim)
    check(backend, inputs, causal=True, deterministic=True)


@pytest.mark.parametrize("side", ["q", "k"])
@pytest.mark.parametrize("fault", ["falling", "past_the_end", "negative"])
def test_checking_inputs_names_the_bad_boundaries(backend, fault, side, monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match=f"cu_seqlens_{side}"):
        attend(backend.name, inputs_with_bad_boundaries(backend, fault, side), causal=True)


def test_checking_inputs_accepts_padding_and_empty_sequences(backend, monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    check(backend, packed_inputs(backend, [0, 100, 100, 250], total_q=300), causal=True)
