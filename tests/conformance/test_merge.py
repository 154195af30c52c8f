"""Attention over parts of the keys, merged, is attention over all of them."""

from itertools import pairwise

import pytest
import torch

import fa_core as fa

from .harness import (
    MAIN_DIMS,
    assert_matches,
    attend,
    dense_inputs,
    differentiate,
    packed_inputs,
    with_dlse,
)


def merged(parts):
    outs, lses = zip(*parts, strict=True)
    return fa.merge_attention(list(outs), list(lses))


@pytest.mark.parametrize("dim", MAIN_DIMS)
def test_slices_of_the_keys(backend, dim):
    def forward(inputs):
        return merged(
            attend(backend.name, inputs._replace(k=inputs.k[:, lo:hi], v=inputs.v[:, lo:hi]))
            for lo, hi in pairwise([0, 130, 130, 131, 400])
        )

    inputs = with_dlse(dense_inputs(backend, 2, 200, 400, dim=dim))
    assert_matches(differentiate(forward, inputs), inputs)


def test_ranges_of_the_keys_where_rows_lack_some_parts_or_all(backend):
    def forward(inputs):
        ranges = torch.tensor([[0, 100], [100, 1000]], device=backend.device)
        return merged(
            attend(backend.name, inputs._replace(key_range=bounds.expand(400, 2)), causal=True)
            for bounds in ranges
        )

    inputs = with_dlse(packed_inputs(backend, [0, 200, 380], [0, 150, 450], total_q=400))
    assert_matches(differentiate(forward, inputs), inputs, causal=True)
