"""The kernels split long sequences to scan segments at once. Here they must split short ones."""

import pytest
import torch

from fa_linear.delta.kernels import launch

from .delta_harness import check, make_inputs
from .test_delta_packed import assert_nan_stays_in_its_sequence

pytestmark = pytest.mark.cuda_only


@pytest.fixture(params=[2, 3], ids="every_{}_chunks".format)
def frequent_splits(request, monkeypatch):
    monkeypatch.setattr(launch, "split_spacing", lambda *_: request.param)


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
    ],
    ids=str,
)
def test_splits_drop_no_history(device, options):
    check(with_long_memory(make_inputs(device, **({"batch": 1, "length": 450} | options))))


@pytest.mark.usefixtures("frequent_splits")
def test_nan_crosses_no_split_between_sequences(device):
    assert_nan_stays_in_its_sequence(make_inputs(device, 1, 900, cu_seqlens=[0, 300, 590, 900]))
