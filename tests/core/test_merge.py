import math

import pytest
import torch

import fa_core as fa

from .helpers import dense, int32, packed

DOUBLE = {"dtype": torch.float64, "requires_grad": True}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_merged_parts_equal_the_whole(layout, stacked):
    # Under the causal mask the first rows see no key at all, and later ones only some parts.
    qkv = dense(12, 9, **DOUBLE) if layout == "dense" else packed(12, 9, **DOUBLE)

    def attend(lo, hi):
        key_range = int32(lo, hi).expand(*qkv[0].shape[:-2], 2)
        options = {"causal": True, "key_range": key_range, "return_lse": True}
        if layout == "dense":
            return fa.attention(*qkv, **options)
        return fa.attention_varlen(*qkv, int32(0, 12), int32(0, 9), **options)

    outs, lses = zip(attend(0, 2), attend(2, 2), attend(2, 9), strict=True)
    if stacked:
        outs, lses = torch.stack(outs), torch.stack(lses)
    merged, whole = fa.merge_attention(outs, lses), attend(0, 9)
    torch.testing.assert_close(merged, whole)
    incoming = [torch.randn_like(x) for x in whole]
    torch.testing.assert_close(*(torch.autograd.grad(x, qkv, incoming) for x in (merged, whole)))


def test_an_empty_part_is_ignored_whatever_its_output_holds():
    outs, lses = (
        torch.randn(2, 3, 1, 4),
        torch.tensor([[[500, -500, -math.inf]], [[-math.inf] * 3]]),
    )
    outs[1] = outs[0, 2] = math.nan
    out, lse = fa.merge_attention(outs.requires_grad_(), lses.requires_grad_())
    assert torch.equal(out, outs[0].nan_to_num(0)) and torch.equal(lse, lses[0])
    (out.sum() + lse.sum()).backward()
    assert torch.equal(outs.grad, outs.isfinite().float())
    torch.testing.assert_close(lses.grad, lses.isfinite().float())


def test_gradcheck():
    inputs = (torch.randn(3, 2, 4, 2, 3, **DOUBLE), torch.randn(3, 2, 2, 4, **DOUBLE))
    assert torch.autograd.gradcheck(fa.merge_attention, inputs, fast_mode=True)


def test_low_precision_is_rounded_once():
    outs, lses = torch.randn(8, 5, 2, 4).bfloat16(), torch.randn(8, 2, 5)
    out, lse = fa.merge_attention(outs, lses)
    assert lse.dtype == torch.float32
    assert torch.equal(out, fa.merge_attention(outs.float(), lses)[0].bfloat16())


OUT, LSE = torch.zeros(5, 2, 4), torch.zeros(2, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs must have at least one part"),
        (None, [LSE], TypeError, "outs must be a sequence .* got NoneType"),
        ([OUT], [1.0], TypeError, r"lses\[0\] must be a tensor, got float"),
        ([OUT, OUT], [LSE], ValueError, "lses must have as many parts as outs, 2, got 1"),
        (OUT, LSE[0], ValueError, r"outs\[0\] must have shape .* got \(2, 4\)"),
        ([OUT], [LSE.T], ValueError, r"lses\[0\] must have shape \(2, 5\), got \(5, 2\)"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] must have shape \(5, 2, 4\)"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, r"outs\[1\] must have the dtype of outs\[0\]"),
        ([OUT], [LSE.int()], TypeError, r"lses\[0\] must have a floating-point dtype"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] must be on the device"),
    ],
)
def test_a_wrong_call_names_the_argument(outs, lses, error, message):
    with pytest.raises(error, match=message):
        fa.merge_attention(outs, lses)
