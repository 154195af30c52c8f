"""Lengths, head counts, head dims and dtypes."""

import pytest
import torch

from .harness import MAIN_DIMS, boundaries, check, dense_inputs, packed_inputs

causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
main_dims = pytest.mark.parametrize("dim", MAIN_DIMS)

# On and beside multiples of the usual tile sizes: 64, 80, 96, 128, 176 and 192.
EDGE_LENGTHS = (1, 2, 63, 64, 65, 80, 81, 97, 127, 128, 129, 176, 177, 192, 193, 257, 385)


@pytest.mark.parametrize("length", EDGE_LENGTHS)
@causal_or_not
@main_dims
def test_lengths_at_tile_edges(backend, dim, causal, length):
    check(backend, dense_inputs(backend, 2, length, dim=dim), causal=causal)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 700), (700, 1), (130, 515), (515, 130)])
@causal_or_not
@main_dims
def test_unequal_lengths(backend, dim, causal, seq_q, seq_k):
    check(backend, dense_inputs(backend, 2, seq_q, seq_k, dim=dim), causal=causal)


@causal_or_not
@main_dims
def test_long_sequence(backend, dim, causal):
    length = backend.size(4099, cpu=1100)
    check(backend, dense_inputs(backend, 1, length, heads=2, kv_heads=1, dim=dim), causal=causal)


@pytest.mark.needs("kernels")
@pytest.mark.parametrize("batch", [7, 20, 110])
@pytest.mark.parametrize("length", [49, 100, 230, 500])
@causal_or_not
@pytest.mark.parametrize("dim", [64, 128, 160])
def test_batches_of_short_sequences(backend, dim, causal, length, batch):
    # On Hopper these reach every shape of tile, dealt in one and two rounds and claimed.
    check(
        backend, dense_inputs(backend, batch, length, heads=4, kv_heads=4, dim=dim), causal=causal
    )


@pytest.mark.parametrize("group", [1, 3])
@causal_or_not
@main_dims
def test_more_tiles_than_multiprocessors(backend, dim, causal, group):
    # A persistent block then takes several tiles, and carries its pipelines from one to the next.
    batch, kv_heads = backend.size((13, 7), cpu=(2, 1))
    shape = {"heads": group * kv_heads, "kv_heads": kv_heads, "dim": dim}
    check(backend, dense_inputs(backend, batch, 400, 530, **shape), causal=causal)


@main_dims
def test_more_key_tiles_in_one_head_than_multiprocessors(backend, dim):
    # A tile that waits for another before it adds to dQ must not wait for one yet to start.
    seq_k = backend.size(40_000, cpu=3000)
    check(backend, dense_inputs(backend, 1, 150, seq_k, heads=2, kv_heads=1, dim=dim), causal=True)


@pytest.mark.parametrize("keys", [700, 1300, 2300])
@main_dims
def test_a_long_sequence_with_windows_of_each_width(backend, dim, keys):
    # How many keys a query sees can decide how a backend finds dQ.
    length, heads = backend.size((3000, 6), cpu=(keys + 100, 1))
    inputs = dense_inputs(backend, 1, length, heads=heads, kv_heads=heads, dim=dim)
    check(backend, inputs, window=(keys - keys // 3, keys // 3))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (8, 2), (14, 2), (16, 1)])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@main_dims
def test_grouped_heads(backend, dim, packed, heads, kv_heads):
    shape = {"heads": heads, "kv_heads": kv_heads, "dim": dim}
    if packed:
        inputs = packed_inputs(backend, [0, 5, 155, 200], [0, 90, 290, 310], **shape)
    else:
        inputs = dense_inputs(backend, 2, 150, 200, **shape)
    check(backend, inputs, causal=True)


@main_dims
def test_group_larger_than_a_tile(backend, dim):
    check(backend, dense_inputs(backend, 2, 3, 140, heads=200, kv_heads=1, dim=dim), causal=True)


@main_dims
def test_float16(backend, dim):
    check(backend, dense_inputs(backend, 2, 300, 450, dim=dim, dtype=torch.float16))


ODD_DIMS = [(dim, dim) for dim in (1, 8, 40, 57, 72, 80, 100, 104, 121, 160, 192, 255)]
UNEQUAL_DIMS = [(192, 128), (64, 256), (256, 64), (128, 64)]
MEMCHECKED_DIMS = [(1, 1), (40, 40), (72, 72), (100, 100), (104, 104), (160, 160), (192, 128)]


@pytest.mark.parametrize(("dim", "dim_v"), ODD_DIMS + UNEQUAL_DIMS)
def test_head_dims_dense(backend, dim, dim_v):
    check(backend, dense_inputs(backend, 2, 270, 410, dim=dim, dim_v=dim_v))


@pytest.mark.parametrize(
    ("dim", "dim_v"),
    [
        pytest.param(*dims, marks=[pytest.mark.memcheck] if dims in MEMCHECKED_DIMS else [])
        for dims in ODD_DIMS + UNEQUAL_DIMS
    ],
)
def test_head_dims_packed_causal(backend, dim, dim_v):
    cu_q, cu_k = boundaries([131, 0, 3, 270]), boundaries([70, 9, 200, 333])
    inputs = packed_inputs(backend, cu_q, cu_k, heads=6, dim=dim, dim_v=dim_v)
    check(backend, inputs, causal=True)


@pytest.mark.memcheck
@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1), (129, 67), (67, 259)])
@main_dims
def test_last_tile_hangs_over_the_end(backend, dim, seq_q, seq_k):
    check(backend, dense_inputs(backend, 2, seq_q, seq_k, heads=6, dim=dim), causal=True)
