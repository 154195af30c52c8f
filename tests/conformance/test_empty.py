"""Calls, sequences and rows with nothing in them."""

import pytest
import torch

from .harness import MAIN_DIMS, check, dense_inputs, packed_inputs, with_dlse, with_sinks


@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
@pytest.mark.parametrize(
    ("batch", "seq_q", "seq_k"), [(0, 5, 7), (2, 0, 7), (2, 5, 0), (2, 0, 0)], ids=str
)
def test_empty_dense_tensors(backend, batch, seq_q, seq_k, sinks):
    inputs = with_dlse(dense_inputs(backend, batch, seq_q, seq_k))
    check(backend, with_sinks(inputs) if sinks else inputs)


@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
@pytest.mark.parametrize(
    ("cu_q", "cu_k", "total_q", "total_k"),
    [
        pytest.param([0], [0], 0, 0, id="nothing"),
        pytest.param([0], [0], 5, 7, id="no_sequences"),
        pytest.param([0, 0, 0], [0, 3, 7], 0, 7, id="no_queries"),
        pytest.param([0, 2, 5], [0, 0, 0], 5, 0, id="no_keys"),
        pytest.param([1, 2, 5], [0, 0, 0], 8, 0, id="no_keys_and_padding"),
    ],
)
def test_empty_packed_tensors(backend, cu_q, cu_k, total_q, total_k, sinks):
    inputs = with_dlse(packed_inputs(backend, cu_q, cu_k, total_q=total_q, total_k=total_k))
    check(backend, with_sinks(inputs) if sinks else inputs)


@pytest.mark.memcheck
@pytest.mark.parametrize("dim", MAIN_DIMS)
def test_causal_rows_before_the_first_key(backend, dim):
    results = check(backend, dense_inputs(backend, 3, 4, 2, dim=dim), causal=True)
    assert not results["out"][:, :2].any()
    assert torch.isneginf(results["lse"][..., :2]).all()


@pytest.mark.parametrize(
    ("cu_q", "cu_k"),
    [
        pytest.param([0, 0, 0, 70, 70, 270, 270], None, id="first_middle_last"),
        pytest.param([0, 200, 200, 270], [0, 0, 200, 270], id="one_side_empty"),
        pytest.param([0, 270, 270], [0, 0, 270], id="never_both_sides"),
        pytest.param([0, 0, 0], None, id="all_empty"),
    ],
)
@pytest.mark.parametrize(
    "causal",
    [pytest.param(False, id="full"), pytest.param(True, id="causal", marks=pytest.mark.memcheck)],
)
@pytest.mark.parametrize("dim", MAIN_DIMS)
def test_empty_sequences(backend, dim, causal, cu_q, cu_k):
    inputs = packed_inputs(backend, cu_q, cu_k, total_q=270, total_k=270, dim=dim)
    check(backend, inputs, causal=causal)
