"""Strides, offsets and expansions of the inputs and of the incoming gradients."""

import pytest
import torch

from .harness import LAYOUTS, assert_matches, attend, check, dense_inputs, packed_inputs, with_dlse

TENSORS = ("q", "k", "v", "dout")


def make_inputs(backend, packed, **shape):
    if packed:
        return packed_inputs(backend, [0, 140, 200], [0, 90, 260], **shape)
    return dense_inputs(backend, 2, 140, 200, **shape)


def lay_out(inputs, layout, names=TENSORS):
    return inputs._replace(**{name: LAYOUTS[layout](getattr(inputs, name)) for name in names})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_all_tensors_in_one_layout(backend, packed, layout):
    check(backend, lay_out(make_inputs(backend, packed, dim=128), layout), causal=True)


@pytest.mark.parametrize("name", TENSORS)
def test_one_tensor_changes_layout_between_calls(backend, name):
    # Nothing that one call learns about alignment or strides may carry over to the next.
    inputs = make_inputs(backend, packed=False)
    for layout in ("expanded_over_batch", "contiguous", "offset_1", "heads_before_tokens"):
        check(backend, lay_out(inputs, layout, [name]), causal=True)


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("dim", [64, 100])
def test_layouts_change_between_calls_without_gradients(backend, dim, name):
    for seed, layout in enumerate([*LAYOUTS, "contiguous", "offset_1"]):
        inputs = lay_out(make_inputs(backend, packed=False, dim=dim, seed=seed), layout, [name])
        out, lse = attend(backend.name, inputs, causal=True)
        assert_matches({"out": out, "lse": lse}, inputs, causal=True)


@pytest.mark.parametrize("layout", ["rows_wider_by_8", "rows_wider_by_3", "heads_before_tokens"])
@pytest.mark.parametrize("dim", [40, 100, 104])
def test_odd_dims_do_not_read_past_a_row(backend, dim, layout):
    check(backend, lay_out(make_inputs(backend, packed=False, dim=dim), layout))


def test_views_of_one_fused_projection(backend):
    inputs = dense_inputs(backend, 2, 200, heads=8, dim=128)
    q, k, v = torch.cat(inputs[:3], dim=2).split([8, 2, 2], dim=2)
    check(backend, inputs._replace(q=q, k=k, v=v), causal=True)


def test_axes_of_size_one_may_have_any_stride(backend):
    inputs = dense_inputs(backend, 1, 200, heads=1, kv_heads=1)
    check(backend, inputs.map(lambda x: x.as_strided(x.shape, (3, 64, 5, 1))), causal=True)


def test_query_expanded_over_tokens(backend):
    inputs = dense_inputs(backend, 2, 200)
    check(backend, inputs._replace(q=inputs.q[:, :1].expand_as(inputs.q)), causal=True)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda dlse: dlse.mT.contiguous().mT, id="transposed"),
        pytest.param(lambda dlse: dlse.flatten()[0].expand_as(dlse), id="expanded"),
        pytest.param(LAYOUTS["offset_1"], id="offset_1"),
    ],
)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_layout_of_the_gradient_of_lse(backend, packed, convert):
    inputs = with_dlse(make_inputs(backend, packed))
    check(backend, inputs._replace(dlse=convert(inputs.dlse)), causal=True)
