"""What counts as a repeat. It rests on PyTorch's private guards, which a release may change."""

import pytest
import torch

from fa_core.backend import repeats
from fa_core.backend.repeats import Repeats, signature_of


def knowing(*arguments):
    known = Repeats()
    known.remember(signature_of("key", arguments), "value")
    return lambda *others: known.recall(signature_of("key", others))


CHANGES = {
    "shape": lambda x: x.view(2, 8),
    "rank": lambda x: x[None],
    "strides": lambda x: x.mT,
    "dtype": lambda x: x.int(),
    "device": lambda x: x.to("meta"),
    "address": lambda x: x.new_empty(17)[1:].view(4, 4),
    "gradient": lambda x: x.requires_grad_(),
    "type": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "negation": lambda x: x._neg_view(),
    "absence": lambda x: None,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("position", range(3))
def test_any_change_to_any_tensor_is_no_repeat(device, position, change):
    first, second = ([torch.zeros(4, 4, device=device) for _ in range(3)] for _ in range(2))
    recall = knowing(*first)
    assert recall(*second) == "value"
    second[position] = CHANGES[change](second[position])
    assert recall(*second) is None


def test_scalars_count_with_their_types():
    x, y = torch.zeros(2), torch.zeros(2)
    recall = knowing(x, y, 0, "a")
    assert recall(y, x, 0, "a") == "value"
    for scalars in ((False, "a"), (0.0, "a"), (1, "a"), (0, "b"), (None, "a")):
        assert recall(x, y, *scalars) is None


def test_a_tuple_counts_only_if_it_holds_integers():
    x, y = torch.zeros(2), torch.zeros(2)
    recall = knowing(x, y, (1, None))
    assert (recall(x, y, (1, None)), recall(x, y, (2, None))) == ("value", None)
    for window in ((True, None), (1.0, None), ([1], None)):
        assert signature_of(None, (x, y, window)) is None


def test_one_tensor_in_two_places():
    x, y, z = (torch.zeros(2) for _ in range(3))
    assert knowing(x, y, y)(z, x, x) == "value"
    assert knowing(x, y, y)(x, y, torch.zeros(3)) is None


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_has_no_signature():
    x = torch.zeros(2)
    nested = torch.nested.nested_tensor([x, torch.zeros(3)])
    for other in (nested, x.to_sparse(), x.as_subclass(type("Sub", (torch.Tensor,), {})), [1]):
        assert signature_of(None, (x, x, other)) is None
    assert signature_of(None, (x, None)) is None


def test_layouts_with_one_key_are_bounded(monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_ALIKE", 2)
    known, x = Repeats(), torch.zeros(2)
    signatures = [signature_of(None, (x, x, torch.zeros(size))) for size in range(1, 4)]
    for number, signature in enumerate(signatures):
        known.remember(signature, number)
    assert ([known.recall(x) for x in signatures], len(known)) == ([None, 1, 2], 2)
