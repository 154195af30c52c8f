"""The rotary embedding and the indexing that model code imports from `flash_attn`."""

import pytest
import torch
from torch.testing import assert_close

from fa_core.compat.padding import index_first_axis, unpad_input
from fa_core.compat.rotary_layer import RotaryEmbedding, apply_rotary, apply_rotary_emb

from .helpers import int32

ANGLES = torch.arange(12)[:, None] * torch.tensor([1.0, 0.01])
TABLES = ANGLES.cos(), ANGLES.sin()


def turned(x, positions, interleaved=False):
    """The first four columns as two complex numbers."""
    order = [0, 1, 2, 3] if interleaved else [0, 2, 1, 3]
    numbers = torch.view_as_complex(x[..., order].unflatten(-1, (2, 2)).contiguous())
    pairs = torch.view_as_real(numbers * (1j * ANGLES[positions]).exp().unsqueeze(-2))
    return torch.cat([pairs.flatten(-2)[..., order], x[..., 4:]], -1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_part_of_qkv_and_its_gradient(interleaved, inplace):
    qkv, offsets = torch.randn(2, 5, 3, 2, 6, requires_grad=True), int32(0, 7)
    expected = turned(qkv[:, :, 0], offsets[:, None] + torch.arange(5), interleaved)
    q = qkv.clone().unbind(2)[0]
    out = apply_rotary_emb(q, *TABLES, interleaved, inplace, offsets)
    assert_close((out, q), (expected, expected if inplace else qkv[:, :, 0]))
    dout = torch.randn_like(out)
    assert_close(*(torch.autograd.grad(x, qkv, dout) for x in (out, expected)))


def test_packed_rows_there_and_back():
    x, where = torch.randn(5, 2, 6), {"seqlen_offsets": 1, "cu_seqlens": int32(0, 2, 5)}
    out = apply_rotary(x, *TABLES, **where)
    assert_close(out, turned(x, [1, 2, 1, 2, 3]))
    assert_close(apply_rotary(out, *TABLES, **where, conjugate=True), x)


def test_the_module_leaves_values_alone():
    module, qkv = RotaryEmbedding(4), torch.randn(2, 5, 3, 2, 6)
    q, k, v = qkv.unbind(2)
    expected = torch.stack([*(turned(x, torch.arange(3, 8)) for x in (q, k)), v], 2)
    module(qkv.clone())  # its tables must grow afterwards
    assert_close(module(qkv.clone(), seqlen_offset=3), expected)
    assert_close(module(qkv.flatten(2, 3).clone(), None, 3, num_heads_q=2), expected.flatten(2, 3))
    assert_close(module(q, qkv[:, :, 1:], int32(3, 3)), (expected[:, :, 0], expected[:, :, 1:]))
    assert_close(qkv, expected)


def test_wrong_arguments():
    x = torch.randn(1, 5, 2, 6)
    with pytest.raises(ValueError, match="must have 13 positions, got 12"):
        apply_rotary_emb(x, *TABLES, seqlen_offsets=8)
    with pytest.raises(ValueError, match="at most 1"):
        apply_rotary_emb(x[..., :2], *TABLES)
    with pytest.raises(ValueError, match="max_seqlen must be given"):
        RotaryEmbedding(4)(x, seqlen_offset=int32(1))
    with pytest.raises(NotImplementedError, match="scale_base"):
        RotaryEmbedding(4, scale_base=512)


def test_index_first_axis_selects_what_unpad_input_does():
    x, mask = torch.randn(2, 3, 4), torch.tensor([[1, 1, 0], [0, 1, 1]])
    assert torch.equal(index_first_axis(x.flatten(0, 1), unpad_input(x, mask)[1]), x[mask.bool()])
