"""`mask=`, and a boolean bias, which kernels turn into such a mask."""

import pytest
import torch

import fa_core as fa
from fa_core.backend import cells

from .harness import (
    MAIN_DIMS,
    assert_identical,
    assert_matches,
    attend,
    check,
    dense_inputs,
    differentiate,
    run,
    with_dlse,
    with_key_range,
    with_sinks,
)

RULES = {
    "first_keys_and_window": lambda i, j: (j <= i) & ((j < 3) | (i - j < 150)),
    "global_and_window": lambda i, j: (i < 5) | (j < 5) | ((i - j).abs() < 70),
    "neighbourhood": lambda i, j: ((i // 37 - j // 37).abs() < 3) & ((i % 37 - j % 37).abs() < 4),
    "checkerboard": lambda i, j: (i // 64 + j // 64) % 2 == 0,
    "holes": lambda i, j: (i % 5 != 0) & (i // 200 != 1) & (j // 300 != 1),
    "everything": lambda i, j: i + j >= 0,
    "nothing": lambda i, j: i + j < 0,
    "last_score": lambda i, j: (i == i.max()) & (j == j.max()),
}
main_dims = pytest.mark.parametrize("dim", MAIN_DIMS)
both_orders = pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "ordered"])


def ruled(inputs, name):
    i, j = (torch.arange(x.shape[1], device=x.device) for x in inputs[:2])
    return RULES[name](i[:, None], j)


def random_blocks(inputs, *leading, block=96, kept=0.4, seed=0):
    """Blocks that are empty, full or random, and that cells do not line up with."""
    draw, (rows, keys) = torch.Generator().manual_seed(seed), (x.shape[1] for x in inputs[:2])
    kinds = torch.rand(*leading, rows // block + 1, keys // block + 1, generator=draw) / kept
    kinds = kinds.repeat_interleave(block, -1).repeat_interleave(block, -2)[..., :rows, :keys]
    noise = torch.rand(rows, keys, generator=draw) < 0.5
    return ((kinds < 0.6) | ((kinds < 1) & noise)).to(inputs.q.device)


def check_mask(backend, inputs, visible, **options):
    __tracebackhide__ = True
    results = run(backend, inputs, mask=fa.block_mask(visible), **options)
    if inputs.bias is None:
        bias = visible
    elif inputs.bias.dtype == torch.bool:
        bias = inputs.bias & visible
    else:
        bias = inputs.bias.masked_fill(~visible, -torch.inf)
    assert_matches(results, inputs._replace(bias=bias), **options)
    return results


@pytest.mark.parametrize("name", RULES)
@both_orders
@main_dims
def test_rules(backend, dim, deterministic, name):
    inputs = dense_inputs(backend, *backend.size((2, 777, 900), cpu=(1, 410, 620)), dim=dim)
    check_mask(backend, inputs, ruled(inputs, name), deterministic=deterministic)


@pytest.mark.parametrize("scattered", [False, True], ids=["tall", "scattered"])
@pytest.mark.parametrize("dim", [64, 128])
def test_gaps_in_either_cell_of_a_step(backend, dim, scattered):
    """Pairs of cells have a gap in neither, the first, the second or both, in some rows only."""
    inputs = dense_inputs(backend, 1, *backend.size((800, 2100), cpu=(400, 1100)), dim=dim)
    i, j = (torch.arange(x.shape[1], device=x.device) for x in inputs[:2])
    i = i[:, None]
    has_gap = (j // 128 + i // 320) % 4 >> j // 64 % 2 & 1 == 1
    visible = ~has_gap | ((i + j) % 64 > 20)
    if scattered:
        visible &= j // 512 % 2 == i // 128 % 2
    mask = fa.block_mask(visible)
    assert cells.is_scattered(mask.cells, mask.bits) == scattered
    check_mask(backend, inputs, visible)


@both_orders
@pytest.mark.parametrize("dim", [64, 128])
def test_scattered_blocks(backend, dim, deterministic):
    """They may get tiles of their own."""
    inputs = dense_inputs(backend, *backend.size((2, 1100, 1300), cpu=(1, 520, 700)), dim=dim)
    visible = random_blocks(inputs, block=128, kept=0.3)
    mask = fa.block_mask(visible)
    assert cells.is_scattered(mask.cells, mask.bits)
    check_mask(backend, inputs, visible, deterministic=deterministic)


@pytest.mark.memcheck
@pytest.mark.parametrize("leading", [(3, 1), (1, 6), (3, 6)], ids=str)
@both_orders
@main_dims
def test_entries_and_heads_differ(backend, dim, deterministic, leading):
    inputs = with_dlse(dense_inputs(backend, 3, 300, 420, heads=6, kv_heads=2, dim=dim))
    check_mask(backend, inputs, random_blocks(inputs, *leading), deterministic=deterministic)


@pytest.mark.parametrize("leading", [(), (4, 12)], ids=str)
@both_orders
@main_dims
@pytest.mark.needs("cuda")
def test_more_tiles_than_multiprocessors(backend, dim, deterministic, leading):
    """With so many key tiles, a block of the backward also takes a whole group of heads."""
    inputs = dense_inputs(backend, 4, 900, 2200, heads=12, kv_heads=4, dim=dim)
    visible = random_blocks(inputs, *leading, block=160)
    first = check_mask(backend, inputs, visible, deterministic=deterministic)
    for _ in range(3 * deterministic):
        again = run(backend, inputs, mask=fa.block_mask(visible), deterministic=True)
        assert_identical(again, first)


@pytest.mark.parametrize("leading", [(), (16, 16)], ids=str)
@pytest.mark.needs("cuda")
def test_so_many_tiles_that_only_the_last_are_sorted(backend, leading):
    inputs = dense_inputs(backend, 16, 900, heads=16, kv_heads=16, dim=64)
    check_mask(backend, inputs, random_blocks(inputs, *leading, block=160, kept=0.8))


@pytest.mark.parametrize("lengths", [(70, 9000), (9000, 70)], ids=str)
@both_orders
def test_long_lists(backend, deterministic, lengths):
    inputs = dense_inputs(backend, 1, *lengths, dim=128)
    check_mask(backend, inputs, random_blocks(inputs, 1, 4, kept=0.7), deterministic=deterministic)


@pytest.mark.memcheck
@pytest.mark.parametrize("lengths", [(1, 1), (1, 700), (65, 63), (64, 128), (193, 129)], ids=str)
@main_dims
def test_edges_of_cells(backend, dim, lengths):
    inputs = dense_inputs(backend, 2, *lengths, dim=dim)
    check_mask(backend, inputs, random_blocks(inputs, 2, 1, block=7, kept=0.9))


@pytest.mark.parametrize(("dim", "dim_v"), [(104, 104), (192, 128), (20, 36)])
def test_other_head_dims(backend, dim, dim_v):
    inputs = dense_inputs(backend, 2, 330, 400, dim=dim, dim_v=dim_v, dtype=torch.float16)
    check_mask(backend, inputs, random_blocks(inputs, 2, 4))


@pytest.mark.parametrize("window", [(None, 0), (130, 20)], ids=str)
@pytest.mark.parametrize("lengths", [(500, 700), (700, 500)], ids=str)
@both_orders
def test_it_is_intersected_with_a_window(backend, deterministic, lengths, window):
    inputs = dense_inputs(backend, 2, *lengths)
    visible = random_blocks(inputs, kept=0.7)
    check_mask(backend, inputs, visible, window=window, deterministic=deterministic)


@both_orders
@main_dims
def test_with_key_ranges_a_cap_and_sinks(backend, dim, deterministic):
    inputs = with_sinks(with_key_range(dense_inputs(backend, 3, 450, dim=dim), "packing"))
    visible = random_blocks(inputs, kept=0.8)
    check_mask(backend, with_dlse(inputs), visible, softcap=8.0, deterministic=deterministic)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool], ids=str)
@main_dims
def test_with_a_bias_and_alibi(backend, dim, dtype):
    inputs = dense_inputs(backend, 2, 260, 330, dim=dim)
    bias = torch.randn(2, 4, 260, 330, generator=torch.Generator().manual_seed(1))
    bias = (bias > -1 if dtype == torch.bool else bias.to(dtype)).to(backend.device)
    slopes = torch.linspace(0.01, 0.1, 4, device=backend.device)
    inputs = inputs._replace(bias=bias.requires_grad_(dtype != torch.bool), alibi_slopes=slopes)
    check_mask(backend, inputs, random_blocks(inputs, 2, 4))


@pytest.mark.parametrize("factor", [4, 30])
@main_dims
def test_peaked_scores(backend, dim, factor):
    """Hidden keys have the largest scores as often as any, and must not move the maximum."""
    inputs = dense_inputs(backend, 1, 400, 1300, dim=dim)
    check_mask(backend, inputs._replace(q=inputs.q * factor), random_blocks(inputs, kept=0.8))


@both_orders
@main_dims
def test_empty_cells_are_not_read(backend, dim, deterministic):
    inputs = dense_inputs(backend, 1, 300, 1024, dim=dim)
    visible = random_blocks(inputs, kept=0.8)
    visible[:, 256:640] = False
    options = {"mask": fa.block_mask(visible), "deterministic": deterministic}
    expected = run(backend, inputs, **options)
    inputs.k[:, 256:640] = inputs.v[:, 256:640] = torch.nan
    for results in (
        run(backend, inputs, **options),
        run(backend, inputs._replace(bias=visible), deterministic=deterministic),
    ):
        torch.testing.assert_close(results, expected, atol=1e-3, rtol=2e-2)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape", [(2, 4, 300, 450), (2, 1, 1, 450), (4, 300, 1), (300, 450), (450,), ()], ids=str
)
@pytest.mark.parametrize("layout", ["contiguous", "expanded", "transposed"])
def test_a_boolean_bias_of_any_shape(backend, shape, layout):
    inputs = dense_inputs(backend, 2, 300, 450, dim=128)
    full = random_blocks(inputs, 2, 4, block=130, kept=0.8)
    bias = full[(0,) * (4 - len(shape)) + tuple(map(slice, shape))].clone()
    if layout != "contiguous":
        bias = bias.expand(full.shape)
    if layout == "transposed":
        bias = bias.mT.contiguous().mT
    check(backend, inputs._replace(bias=bias), causal=True)


def test_out(backend):
    inputs = dense_inputs(backend, 2, 200, 330)
    for seed in range(3):  # the later calls take the fast path, each with its own mask
        visible = random_blocks(inputs, block=1, seed=seed)
        mask, out = fa.block_mask(visible), torch.full_like(inputs.q, torch.nan)
        for masked, options in ((inputs, {"mask": mask}), (inputs._replace(bias=visible), {})):
            _, lse = attend(backend.name, masked, out=out, **options)
            assert_matches({"out": out, "lse": lse}, inputs._replace(bias=visible))


def test_another_mask_needs_no_new_trace(backend):
    torch.compiler.reset()
    inputs = dense_inputs(backend, 2, 200, 330)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(q, k, v, mask):
        return fa.attention(q, k, v, mask=mask, return_lse=True, backend=backend.name)

    for number, name in enumerate(("neighbourhood", "nothing", "holes")):
        visible = ruled(inputs, name)
        mask = fa.block_mask(visible)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            results = differentiate(lambda x, mask=mask: forward(*x[:3], mask), inputs)
        assert_matches(results, inputs._replace(bias=visible))


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("as_bias", [False, True], ids=["mask", "bias"])
def test_a_graph_replays_with_other_values(backend, as_bias):
    """A capture would fail if the call waited for the device."""
    inputs = dense_inputs(backend, 2, 500, dim=128)
    visible = random_blocks(inputs, 2, 1)
    options = {"deterministic": True} | ({} if as_bias else {"mask": fa.block_mask(visible)})
    given = inputs._replace(bias=visible if as_bias else None)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        run(backend, given, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(backend, given, fill_with_nan=False, **options)
    inputs.q.neg_()
    if as_bias:
        visible.logical_not_()
    graph.replay()
    assert_matches(results, inputs._replace(bias=visible))


def test_a_backward_in_slices_of_the_batch(backend, monkeypatch):
    if backend.device == "cuda":
        limit = f"{backend.package}._toolkit.attention.backward_launches._MAX_PADDING_BYTES"
        monkeypatch.setattr(limit, 1)
    inputs = dense_inputs(backend, 3, 150, 200)
    check_mask(backend, inputs, random_blocks(inputs, 3, 1, block=40))
