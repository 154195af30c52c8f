"""The kernels split long sequences to scan segments at once. Here they must split short ones."""

import pytest
import torch

from .delta_harness import check, make_inputs, schedule
from .test_delta_packed import assert_nan_stays_in_its_sequence

pytestmark = pytest.mark.cuda_only


@pytest.fixture(params=[2, 3], ids="every_{}_chunks".format)
def frequent_splits(request, monkeypatch):
    schedule(monkeypatch, request.param)


def with_long_memory(inputs):
    return inputs._replace(g=inputs.g / 4, beta=inputs.beta / 4)


@pytest.mark.usefixtures("frequent_splits")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"batch": 2, "heads": (2, 4)}, marks=pytest.mark.memcheck),
        {"dims": (64, 64), "states": False},
        {"dims": (256, 256), "heads": (1, 1)},
        {"dtype": torch.float16},
        pytest.param({"cu_seqlens": [70, 71, 71, 330, 400]}, marks=pytest.mark.memcheck),
        {"cu_seqlens": [0, 128, 450], "dims": (64, 256), "normalize_qk": True},
        {"cu_seqlens": [0, 10, 440], "dims": (256, 64)},
        {"cu_seqlens": [0, 128, 450], "heads": (1, 3), "normalize_qk": True, "states": False},
        {"kda": True, "batch": 2},
        {"kda": True, "dtype": torch.float16, "states": False},
        {"kda": True, "cu_seqlens": [70, 71, 71, 330, 400], "normalize_qk": True},
    ],
    ids=str,
)
def test_splits_drop_no_history(device, options):
    check(with_long_memory(make_inputs(device, **({"batch": 1, "length": 450} | options))))


@pytest.mark.parametrize("kda", [False, True], ids=["delta", "kda"])
def test_short_sequences_stay_whole_beside_a_split_one(device, monkeypatch, kda):
    schedule(monkeypatch, 2, longest_unsplit=3)
    inputs = make_inputs(device, 1, 750, cu_seqlens=[0, 190, 520, 700], kda=kda)
    check(with_long_memory(inputs))


@pytest.mark.usefixtures("frequent_splits")
@pytest.mark.parametrize("kda", [False, True], ids=["delta", "kda"])
def test_nan_crosses_no_split_between_sequences(device, kda):
    inputs = make_inputs(device, 1, 900, cu_seqlens=[0, 300, 590, 900], kda=kda)
    assert_nan_stays_in_its_sequence(inputs)
