"""Building a `BlockMask`, passing it around, and what is refused."""

import io
from importlib import import_module

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import fa_core as fa
from fa_core import reference
from fa_core.backend import Call, Device, cells
from fa_core.backend.cells import EMPTY, FIRST_MIXED, FULL
from fa_core.ops.attention import attention

from .helpers import dense, int32, packed

building = import_module("fa_core.api.block_mask")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def causal(b, h, i, j):
    return j <= i


def mixed_rule(b, h, i, j):
    """With empty, full and mixed cells, and other ones for each entry and head."""
    return (j <= i + 70 * b) & ((j < 3 + h) | (i - j < 140))


def of_rule(rule, *sizes):
    return fa.block_mask(rule, *sizes, device="cpu")


def evaluated(rule, *shape):
    return rule(*torch.meshgrid(*map(torch.arange, shape), indexing="ij"))


def assert_holds(mask, visible):
    __tracebackhide__ = True
    assert mask.shape == visible.shape
    assert_close(mask.to_dense(), visible)


@pytest.mark.parametrize("lengths", [(1, 1), (63, 65), (64, 128), (300, 257)], ids=str)
@pytest.mark.parametrize(("batch", "heads"), [(None, None), (2, None), (None, 3), (2, 3)])
def test_a_rule(batch, heads, lengths):
    visible = evaluated(mixed_rule, batch or 1, heads or 1, *lengths)
    assert_holds(of_rule(mixed_rule, batch, heads, *lengths), visible)


def test_a_rule_that_indexes_tensors():
    """They end with the sequence, so no index may run on to the end of a cell."""
    documents, reach = torch.randint(0, 3, (2, 70)), torch.tensor([5, 90, 0])

    def rule(b, h, i, j):
        return (documents[b, i] == documents[b][j]) & (i - j <= reach[h])

    i, same = torch.arange(70), documents[:, None, :, None] == documents[:, None, None]
    assert_holds(of_rule(rule, 2, 3, 70, 70), same & (i[:, None] - i <= reach[:, None, None]))


@pytest.mark.parametrize("value", [False, True])
def test_a_rule_that_ignores_its_arguments(value):
    mask = of_rule(lambda *_: torch.tensor(value), 2, None, 70, 130)
    assert_holds(mask, torch.full((2, 1, 70, 130), value))
    assert (mask.cells == (FULL if value else EMPTY)).all()


def test_only_mixed_cells_keep_bits():
    mask = of_rule(causal, None, None, 150, 150)
    kinds = [[FIRST_MIXED, EMPTY, EMPTY], [FULL, FIRST_MIXED, EMPTY], [FULL, FULL, FIRST_MIXED]]
    assert mask.cells.clamp(max=FIRST_MIXED).tolist() == [[kinds]]
    assert len(mask.bits) == FIRST_MIXED + 3


@pytest.mark.parametrize("length", [1000, 1030])  # an even and an odd number of mixed cells
@pytest.mark.parametrize(
    ("rule", "is_scattered"),
    [
        (causal, False),
        (lambda b, h, i, j: (i - j).abs() < 400, False),
        (lambda b, h, i, j: (i // 128 == j // 128) & (j <= i), True),
    ],
    ids=["causal", "window", "short-documents"],
)
def test_a_mask_knows_whether_it_is_scattered(rule, is_scattered, length):
    mask = of_rule(rule, None, None, length, length)
    assert cells.is_scattered(mask.cells, mask.bits) == is_scattered
    index = torch.arange(length)
    assert torch.equal(mask.to_dense()[0, 0], rule(0, 0, index[:, None], index))


@pytest.mark.parametrize("most", [1, 7, 30, 80], ids="{}-cells".format)
def test_building_in_several_chunks(monkeypatch, most):
    whole = of_rule(mixed_rule, 2, 3, 300, 257)
    monkeypatch.setattr(building, "_CELLS_AT_ONCE", most)
    assert_close(*map(pytree.tree_leaves, (of_rule(mixed_rule, 2, 3, 300, 257), whole)))


@pytest.mark.parametrize("leading", [(), (3,), (2, 1), (2, 3)], ids=str)
def test_a_tensor(leading):
    visible = (torch.rand(*leading, 130, 70) < 0.5).mT
    mask = fa.block_mask(visible)
    assert_holds(mask, visible[(None,) * (2 - len(leading))])
    assert_holds(fa.block_mask(mask.to_dense()), mask.to_dense())


def test_a_tensor_broadcasts_to_the_sizes_given():
    keys = torch.rand(2, 1, 1, 70) < 0.5
    assert_holds(fa.block_mask(keys, heads=3, seq_q=65), keys.expand(2, 3, 65, 70))


@pytest.mark.parametrize("block_size", [128, 48, (32, 100)], ids=str)
def test_a_flex_mask(block_size):
    sizes = (2, 3, 300, 257)
    flex = flex_attention.create_block_mask(mixed_rule, *sizes, "cpu", BLOCK_SIZE=block_size)
    assert_holds(fa.block_mask(flex), evaluated(mixed_rule, *sizes))


def test_a_flex_masks_lists_and_rule_both_count():
    def lists(counts, indices):
        return int32(*counts).view(1, 1, 2), int32(*indices).view(1, 1, 2, 3)

    flex = flex_attention.BlockMask.from_kv_blocks(
        *lists([1, 1], [0, 1, 2, 1, 0, 2]),
        *lists([1, 0], [2, 0, 1, 0, 1, 2]),
        BLOCK_SIZE=40,
        mask_mod=causal,
        seq_lengths=(75, 110),
    )
    visible = evaluated(causal, 2, 1, 75, 110)
    visible[..., 40:, :40] = False  # not listed
    visible[..., :40, 80:] = True  # listed as full
    assert_holds(fa.block_mask(flex, batch=2), visible)


def test_a_flex_mask_of_lists_alone():
    flex = flex_attention.BlockMask.from_kv_blocks(
        int32(1, 1).view(1, 1, 2), int32(1, 0, 0, 1).view(1, 1, 2, 2), BLOCK_SIZE=50
    )
    assert_holds(
        fa.block_mask(flex), evaluated(lambda b, h, i, j: i // 50 != j // 50, 1, 1, 100, 100)
    )


@pytest.mark.parametrize("shape", [(0, 4, 5, 7), (2, 4, 0, 7), (2, 4, 5, 0)], ids=str)
def test_no_scores(shape):
    qkv = dense(*shape[2:], batch=shape[0])
    for mask in (of_rule(causal, *shape), fa.block_mask(torch.ones(shape, dtype=torch.bool))):
        assert_holds(mask, torch.ones(shape, dtype=torch.bool))
        assert repr(mask) == f"BlockMask(shape={shape}, device=cpu)"
        assert_close(fa.attention(*qkv, mask=mask), fa.attention(*qkv))


def test_printing_shows_the_shape_and_the_density():
    assert str(of_rule(causal, 2, None, 256, 256)) == (
        "BlockMask(shape=(2, 1, 256, 256), device=cpu, density=62.5% of its 64x64 cells, "
        "25.0% mixed)"
    )


def test_it_is_a_pytree_of_tensors():
    mask = of_rule(mixed_rule, 2, 1, 70, 130)
    leaves, spec = pytree.tree_flatten(mask)
    assert all(isinstance(x, torch.Tensor) for x in leaves)
    assert_holds(pytree.tree_unflatten([x.clone() for x in leaves], spec), mask.to_dense())


def test_saving_and_loading():
    mask = of_rule(mixed_rule, 2, 1, 70, 130)
    torch.save(mask, file := io.BytesIO())
    file.seek(0)
    assert_holds(torch.load(file, weights_only=True), mask.to_dense())


def test_another_device():
    mask = of_rule(causal, 2, None, 5, 7)
    assert_holds(mask.to("cpu"), mask.to_dense())
    built = [fa.block_mask(x, 2, 1, 5, 7, device="meta") for x in (causal, mask.to_dense())]
    for moved in (mask.to("meta"), *built):
        assert all(x.is_meta for x in pytree.tree_leaves(moved))
        assert repr(moved) == "BlockMask(shape=(2, 1, 5, 7), device=meta)"
        assert fa.attention(*dense(device="meta"), mask=moved).shape == (2, 5, 4, 6)


def some_masks(seq_q=130, seq_k=200):
    """With many, some and no mixed cells."""
    visible = evaluated(mixed_rule, 2, 4, seq_q, seq_k)
    return [torch.rand(visible.shape) < 0.5, visible, torch.ones_like(visible)]


class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return fa.attention(q, k, v, mask=mask)


@pytest.mark.parametrize("moved", [False, True], ids=["built", "moved"])
def test_another_mask_needs_no_new_trace(moved):
    qkv, compiled = dense(130, 200), torch.compile(Attention(), fullgraph=True, backend="aot_eager")
    for number, visible in enumerate(some_masks()):
        mask = fa.block_mask(visible)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            out = compiled(*qkv, mask.to("cpu") if moved else mask)
        assert_close(out, fa.attention(*qkv, bias=visible))


def test_other_lengths_need_no_new_trace_if_they_are_dynamic():
    compiled = torch.compile(Attention(), fullgraph=True, dynamic=True, backend="aot_eager")
    for number, lengths in enumerate([(130, 400), (333, 140)]):
        qkv, visible = dense(*lengths), some_masks(*lengths)[1]
        mask = fa.block_mask(visible)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(compiled(*qkv, mask), fa.attention(*qkv, bias=visible))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_another_mask(strict):
    qkv, (first, *others) = dense(130, 200), some_masks()
    mask, shapes = fa.block_mask(first), torch.export.ShapesCollection()
    shapes[mask.bits] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Attention(), (*qkv, mask), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file).module()
    for visible in others:
        assert_close(loaded(*qkv, fa.block_mask(visible)), fa.attention(*qkv, bias=visible))


@pytest.mark.parametrize("source", ["rule", "tensor", "flex"])
def test_building_inside_a_compiled_function(source):
    visible = evaluated(mixed_rule, 2, 4, 300, 257)
    flex = flex_attention.create_block_mask(mixed_rule, *visible.shape, "cpu")
    given = {"rule": mixed_rule, "tensor": visible, "flex": flex}[source]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(q, k, v, given):
        mask = fa.block_mask(given, 2, 4, q.shape[1], k.shape[1], device=q.device)
        return fa.attention(q, k, v, mask=mask), mask

    qkv = dense(300, 257, requires_grad=True)
    (out, mask), expected = forward(*qkv, given), fa.attention(*qkv, bias=visible)
    assert_holds(mask, visible)
    assert_close(*(x.cells.clamp(max=FIRST_MIXED) for x in (mask, fa.block_mask(visible))))
    assert_close(*((x, torch.autograd.grad(x.square().sum(), qkv)) for x in (out, expected)))


def test_a_compiled_builder_takes_other_lengths_and_values():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def build(documents):
        batch, seq = documents.shape
        return of_rule(lambda b, h, i, j: documents[b, i] == documents[b, j], batch, 1, seq, seq)

    for number, shape in enumerate([(2, 130), (3, 70)]):
        documents = torch.randint(0, 3, shape)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            mask = build(documents)
        assert_holds(mask, documents[:, None, :, None] == documents[:, None, None])


def test_opcheck():
    mask = fa.block_mask(torch.rand(2, 1, 5, 7) < 0.5)
    tensors = {"mask_cells": mask.cells, "mask_bits": mask.bits}
    call = Call(*dense(requires_grad=True), needs_grad=True, **tensors)
    forward = torch.library.opcheck(attention.forward, tuple(call))
    call = Call(*dense(), **tensors)
    out, lse, _, _ = attention.forward(*call)
    arguments = (out, lse, None, torch.randn_like(out), None, *call)
    backward = torch.library.opcheck(attention.backward, arguments)
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


@pytest.mark.parametrize("as_bias", [False, True], ids=["mask", "bias"])
def test_the_reference_skips_empty_blocks(spy, as_bias):
    def products(visible):
        options = {"bias": visible} if as_bias else {"mask": fa.block_mask(visible)}
        fa.attention(*dense(512, 512, requires_grad=True), **options).sum().backward()
        plan, given = reference.backend.plan(spy.problems[-1], Device("cpu")), spy.backwards[-1]
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            plan.backward(given.call, plan.forward(given.call), given.dout, None)
        return counter.get_total_flops()

    quarter = (torch.arange(512) // 64 % 4 == 1).expand(512, -1)
    assert products(torch.ones(512, 512, dtype=torch.bool)) == 4 * products(quarter) > 0


BOOLEANS = torch.ones(5, 7, dtype=torch.bool)
SIZES = {"seq_q": 5, "seq_k": 7, "device": "cpu"}


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (lambda b, h, i, j: i - j, SIZES, TypeError, "return a boolean tensor, got torch.int64"),
        (lambda b, h, i, j: True, SIZES, TypeError, "return a boolean tensor, got bool"),
        (lambda b, h, i, j: None, SIZES, TypeError, "return a boolean tensor, got NoneType"),
        (lambda b, h, i, j: BOOLEANS[i], SIZES, ValueError, r"one boolean, got shape \(7,\)"),
        (causal, {"seq_q": 5}, ValueError, "seq_q and seq_k must be given with a rule"),
        (causal, {**SIZES, "batch": -1}, ValueError, "batch must not be negative"),
        (causal, {**SIZES, "heads": 2.0}, TypeError, "heads must be an integer or None"),
        ("causal", SIZES, TypeError, "source must be a rule .* got str"),
        (BOOLEANS.float(), {}, TypeError, "must be boolean to be a mask, got torch.float32"),
        (BOOLEANS[0], {}, ValueError, "2 to 4 dimensions"),
        (BOOLEANS[None, None, None], {}, ValueError, "2 to 4 dimensions"),
        (BOOLEANS, {"seq_k": 8}, ValueError, "seq_k must be the source's, 7, or None, got 8"),
    ],
)
def test_a_wrong_source(source, options, error, message):
    with pytest.raises(error, match=message):
        fa.block_mask(source, **options)


@pytest.mark.parametrize("function", [fa.attention, fa.explain])
@pytest.mark.parametrize(
    ("shape", "device", "message"),
    [
        ((1, 1, 6, 7), "cpu", r"mask must be for \(seq_q, seq_k\) = \(5, 7\), got \(6, 7\)"),
        ((1, 1, 5, 1), "cpu", r"mask must be for \(seq_q, seq_k\) = \(5, 7\), got \(5, 1\)"),
        ((3, 1, 5, 7), "cpu", r"mask must broadcast to \(batch, heads\), \(2, 4\), got \(3, 1\)"),
        ((1, 2, 5, 7), "cpu", r"mask must broadcast to \(batch, heads\), \(2, 4\), got \(1, 2\)"),
        ((1, 1, 5, 7), "meta", "mask must be on q's device, cpu, got meta"),
    ],
)
def test_a_mask_for_another_call(function, shape, device, message):
    function(*dense(), mask=fa.block_mask(BOOLEANS))  # no fast path may skip the checks
    with pytest.raises(ValueError, match=message):
        function(*dense(), mask=of_rule(causal, *shape).to(device))


def test_a_source_is_no_mask():
    for source in (flex_attention.create_block_mask(causal, 1, 1, 5, 7, "cpu"), BOOLEANS, causal):
        with pytest.raises(TypeError, match=r"build one with fa_core\.block_mask"):
            fa.attention(*dense(), mask=source)


def test_only_a_dense_call_is_explained_with_a_mask():
    mask = fa.block_mask(BOOLEANS)
    assert fa.explain(*dense(), mask=mask).backend == "reference"
    with pytest.raises(ValueError, match="mask is only for `attention`"):
        fa.explain(*packed(5, 7), int32(0, 5), int32(0, 7), mask=mask)
    with pytest.raises(ValueError, match="mask is only for `attention`"):
        fa.explain(*dense(), cache_seqlens=int32(3, 7), mask=mask)
