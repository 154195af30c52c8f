import pytest
import torch

from fa_sm90._toolkit.primitives.layout import readable, trimmed


def rows(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "view",
    [
        rows(2, 5, 3, 104),
        rows(2, 3, 5, 64).transpose(1, 2),
        rows(1, 5, 3, 64).expand(4, -1, -1, -1),
        rows(2, 5, 3, 192)[..., 64:128],
    ],
    ids=["contiguous", "transposed", "expanded", "split"],
)
def test_aligned_rows_are_read_in_place(view):
    assert readable(view, view.shape[-1]) is view


@pytest.mark.parametrize(
    "view",
    [
        rows(2 * 5 * 3 * 64 + 1)[1:].view(2, 5, 3, 64),
        rows(2, 5, 3, 68)[..., :64],
        rows(2, 5, 3, 128)[..., ::2],
        rows(1).expand(2, 5, 3, 64),
        rows(2, 5, 3, 60),
    ],
    ids=["offset", "odd_stride", "strided", "scalar", "odd_dim"],
)
def test_other_views_are_copied_and_padded_with_zeros(view):
    copy, dim = readable(view, 64), view.shape[-1]
    assert copy.is_contiguous()
    assert copy.shape[-1] == 64
    assert not copy[..., dim:].any()
    assert torch.equal(trimmed(copy, dim), view)
    assert trimmed(copy, dim).is_contiguous()
