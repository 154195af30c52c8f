"""Hopper's fused kernels: the scan that solves, and the sums over a group of value heads.

Small calls would not choose the former. Other GPUs run these cases on their own kernels.
"""

import pytest
import torch

from fa_linear.delta import launch, ops
from fa_linear.delta.fused.variants import FusedVariant
from fa_linear.delta.kernels.variants import DeltaSizes

from . import compare, delta_oracle
from .delta_harness import (
    PER_TOKEN,
    assert_identical,
    call,
    check,
    make_inputs,
    run,
    schedule,
)
from .streaming_harness import launches

cuda_only = pytest.mark.cuda_only


@pytest.fixture
def solving(monkeypatch):
    schedule(monkeypatch, scan_solves=True)


@cuda_only
@pytest.mark.usefixtures("solving")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"length": 450, "heads": (2, 4)}, marks=pytest.mark.memcheck),
        {"length": 1, "states": False},
        {"length": 128, "normalize_qk": True},
        {"length": 321, "dtype": torch.float16, "heads": (1, 1), "normalize_qk": True},
        {"length": 200, "heads": (1, 16), "batch": 1, "normalize_qk": True},
    ],
    ids=str,
)
def test_the_solving_scan(device, options):
    with launches() as launched:
        check(make_inputs(device, **options))
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert [isinstance(variant, FusedVariant) for variant in launched] == 2 * [on_hopper]


@cuda_only
@pytest.mark.usefixtures("solving")
def test_strong_gates_and_nearly_parallel_keys(device):
    inputs = make_inputs(device, 1, 300)
    check(inputs._replace(g=2000 * inputs.g))
    k = torch.nn.functional.normalize(inputs.k[:, :1].float() + 0.1 * inputs.k.float(), dim=-1)
    check(inputs._replace(k=k.bfloat16(), beta=1 - inputs.beta / 50, g=inputs.g / 100))


@cuda_only
@pytest.mark.usefixtures("solving")
def test_nan_reaches_no_earlier_output(device):
    inputs = make_inputs(device, length=100, normalize_qk=True)
    before = inputs.map(torch.Tensor.cpu).map(lambda x: x[:, :90], PER_TOKEN)
    wide = before.map(torch.Tensor.double)
    exact, _ = delta_oracle.evaluate(delta_oracle.recurrence, wide, torch.float64)
    plain, _ = delta_oracle.evaluate(delta_oracle.chunked, before, torch.bfloat16)
    for name in PER_TOKEN:
        getattr(inputs, name)[:, 90:] = torch.nan
    compare.assert_matches({"out": call(inputs)[0][:, :90]}, {"out": exact}, {"out": plain})


@cuda_only
@pytest.mark.usefixtures("solving")
def test_every_byte_of_the_saved_records_is_written(device, monkeypatch):
    inputs = make_inputs(device, 2, 330)
    empty, saved = launch.empty_records, []
    for byte in (0, 255):
        monkeypatch.setattr(launch, "empty_records", lambda *x, b=byte: empty(*x).fill_(b))
        saved.append(ops.forward(*inputs[:5], None, None, None, False, False)[-1])
    assert torch.equal(*saved)


@cuda_only
@pytest.mark.parametrize("spacing", [None, 4])
def test_groups_that_span_waves_of_blocks_get_what_one_gets_alone(device, monkeypatch, spacing):
    schedule(monkeypatch, spacing, scan_solves=spacing is None)
    one = make_inputs(device, 1, 1000, heads=(1, 5), normalize_qk=True)
    many = one.map(lambda x: torch.cat([x] * 80, 2), PER_TOKEN)
    results = run(many.map(lambda x: torch.cat([x] * 80, 1), ("initial_state", "dfinal_state")))
    expected = {
        name: torch.cat([x] * 80, 1 if "state" in name else 2) for name, x in check(one).items()
    }
    assert_identical(results, expected)


@pytest.mark.parametrize(
    ("sizes", "spacing", "solves"),
    [
        ((512, 8, 32), 512, True),
        ((512, 1, 8), 32, False),
        ((128, 1, 32), 32, False),
        ((3, 1, 1), 3, False),
        ((11_000, 11_000, 6), 11_000, False),
    ],
    ids=str,
)
def test_the_schedule_fills_the_gpu_once(sizes, spacing, solves):
    for kernel in launch.kernels(torch.bfloat16, 128, 128, "sm_90a"):
        chosen = kernel.variant.schedule(DeltaSizes(*sizes, 132))
        is_refined = kernel.variant.packed and kernel.variant.backward and spacing < sizes[0]
        assert chosen.split_spacing == spacing // (2 if is_refined else 1)
        assert chosen.longest_unsplit < 2 * chosen.split_spacing
        assert chosen.scan_solves == (solves and not kernel.variant.packed)
