"""Windows and key ranges, alone and together."""

import pytest
import torch

from .harness import (
    KEY_RANGES,
    MAIN_DIMS,
    check,
    dense_inputs,
    packed_inputs,
    with_key_range,
)

main_dims = pytest.mark.parametrize("dim", MAIN_DIMS)

WINDOWS = [(0, 0), (1, 0), (0, 1), (63, 64), (128, 0), (200, 37), (None, 50), (50, None)]


@pytest.mark.parametrize(("seq_q", "seq_k"), [(300, 650), (650, 300)])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
@main_dims
def test_window(backend, dim, window, seq_q, seq_k):
    check(backend, dense_inputs(backend, 1, seq_q, seq_k, dim=dim), window=window)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    "window",
    [(None, None), (-1, -1), (-1, 20), (20, -7), (30, 30), (2**31 - 1, 2**31 - 1), (2**40, 5)],
    ids=str,
)
def test_open_and_huge_window_sides(backend, window, causal):
    check(backend, dense_inputs(backend, 2, 200, 260), window=window, causal=causal)


@pytest.mark.parametrize("window", [(0, 0), (100, 0), (17, 140)], ids=str)
@main_dims
def test_window_packed(backend, dim, window):
    inputs = packed_inputs(backend, [0, 400, 403, 600], [0, 150, 550, 747], heads=6, dim=dim)
    check(backend, inputs, window=window)


@main_dims
def test_window_leaves_most_tiles_without_work(backend, dim):
    batch, heads = backend.size((12, 8), cpu=(1, 2))
    for seq_q, seq_k in [(1200, 200), (200, 1200)]:
        inputs = dense_inputs(backend, batch, seq_q, seq_k, heads=heads, kv_heads=heads, dim=dim)
        check(backend, inputs, window=(70, 0))


@pytest.mark.parametrize("pattern", KEY_RANGES)
@main_dims
def test_key_range(backend, dim, pattern):
    inputs = dense_inputs(backend, backend.size(4, cpu=2), 420, 550, heads=3, kv_heads=1, dim=dim)
    check(backend, with_key_range(inputs, pattern))


@pytest.mark.parametrize("pattern", KEY_RANGES)
@main_dims
def test_key_range_packed_with_a_window(backend, dim, pattern):
    cu_q, cu_k = [0, 300, 300, 310, 600], [0, 420, 450, 600, 800]
    inputs = packed_inputs(backend, cu_q, cu_k, total_q=620, dim=dim)
    check(backend, with_key_range(inputs, pattern), window=(250, 60))


@pytest.mark.parametrize("pattern", ["left_padding", "packing", "scattered"])
def test_key_range_with_causal(backend, pattern):
    inputs = dense_inputs(backend, 3, 400, dim=128)
    check(backend, with_key_range(inputs, pattern), causal=True)


@pytest.mark.parametrize("pattern", ["packing", "empty_middle", "lone_far_rows"])
@main_dims
def test_key_range_over_more_tiles_than_multiprocessors(backend, dim, pattern):
    batch, heads = backend.size((6, 8), cpu=(1, 1))
    inputs = dense_inputs(backend, batch, 1100, heads=heads, kv_heads=heads, dim=dim)
    check(backend, with_key_range(inputs, pattern))


@pytest.mark.parametrize("pattern", ["packing", "lone_far_rows"])
def test_key_range_over_hundreds_of_query_tiles(backend, pattern):
    # A key tile's search for the rows that see it then takes several rounds.
    inputs = dense_inputs(backend, 1, backend.size(20_000, cpu=700), 600, heads=2, kv_heads=2)
    check(backend, with_key_range(inputs, pattern))


@pytest.mark.parametrize("deterministic", [False, True])
def test_key_range_whose_last_tiles_are_held_back(backend, deterministic):
    # With 12 heads of over 24 tiles, the schedule has both of its parts in both directions.
    length = backend.size(5100, cpu=200)
    inputs = dense_inputs(backend, 3, length, length, heads=4, kv_heads=4)
    check(backend, with_key_range(inputs, "packing"), deterministic=deterministic)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda ranges: ranges.long(), id="int64"),
        pytest.param(lambda ranges: ranges.long() * 2**32 + 3, id="int64_beyond_int32"),
        pytest.param(lambda ranges: ranges.mT.contiguous().mT, id="transposed"),
        pytest.param(lambda ranges: ranges[:1].expand_as(ranges), id="expanded"),
        pytest.param(
            lambda ranges: torch.cat([ranges.new_zeros(1), ranges.flatten()])[1:].view_as(ranges),
            id="offset_1",
        ),
    ],
)
def test_forms_of_key_range(backend, convert):
    inputs = with_key_range(dense_inputs(backend, 2, 200, 260), "packing")
    check(backend, inputs._replace(key_range=convert(inputs.key_range)))
