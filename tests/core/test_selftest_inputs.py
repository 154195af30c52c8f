"""The suites' inputs let right tiled arithmetic pass with room to spare, and show up its faults."""

import pytest
import torch

from fa_core.backend.selftest.judging import TOLERANCE
from fa_core.cli import selftest_cases, selftest_inputs
from fa_core.cli.selftest_cases import CASES
from fa_core.dispatch.selftest import Suite

from .tiled_model import FAULTS, TiledModel

FEW, MANY = 14, 192  # multiprocessors. An RTX PRO 6000 has 188.
SUITES = [Suite.ATTENTION, Suite.MODIFIERS, Suite.MASKS, Suite.KV_CACHE, Suite.FP8]
SUITES += [Suite.WIDE, Suite.KEY_INDICES]
CARRIED = [fault for fault in FAULTS if "carried" in fault]
IN_THE_FORWARD = FAULTS[:6]

PLAIN = CASES[Suite.ATTENTION][1]
PREFILL = next(x for x in CASES[Suite.KV_CACHE] if x.is_crowded and x.seq_q > 1)


@pytest.fixture
def model(install, monkeypatch):
    """`model(multiprocessors, fault)` installs one, and gives `worst_errors` for it."""

    def build(multiprocessors, fault=None):
        monkeypatch.setattr(selftest_inputs, "multiprocessors", lambda device: multiprocessors)
        install("model", TiledModel(multiprocessors or MANY, fault))
        return worst_errors

    return build


def worst_errors(case):
    torch.manual_seed(0)
    runs = selftest_cases.errors(case, "model", "cpu")
    return [torch.tensor([*run.values()]).nan_to_num(torch.inf).max().item() for run in runs]


@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.value)
def test_right_results_use_at_most_half_of_the_tolerance(model, suite):
    errors_of = model(0)
    for case in CASES[suite]:
        (error,) = errors_of(case)
        assert error < TOLERANCE / 2, case


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.value)
def test_so_do_the_copies_of_every_case(model, suite):
    errors_of = model(FEW)
    for case in CASES[suite]:
        errors = errors_of(case)
        assert len(errors) == 1 + case.is_crowded
        assert max(errors) < TOLERANCE / 2, case


@pytest.mark.parametrize(
    ("suite", "fault"),
    [
        pytest.param(suite, fault, marks=[] if suite is Suite.ATTENTION else pytest.mark.slow)
        for suite in SUITES
        for fault in (IN_THE_FORWARD if suite in (Suite.KV_CACHE, Suite.FP8) else FAULTS)
        # No case of the masks has a window, which is where the model loses that key.
        if fault not in CARRIED and (suite, fault) != (Suite.MASKS, "a row sees one key too few")
    ],
)
def test_a_fault_within_a_tile_is_far_beyond_the_tolerance(model, suite, fault):
    errors_of = model(0, fault)
    assert any(errors_of(case)[0] > 10 * TOLERANCE for case in CASES[suite])


@pytest.mark.parametrize("fault", FAULTS[:2])
def test_one_query_on_a_cache_moves_the_maximum_too(model, fault):
    (error,) = model(0, fault)(CASES[Suite.KV_CACHE][0])
    assert error > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("case", "fault", "multiprocessors"),
    [
        pytest.param(PLAIN, CARRIED[0], 24, id="few multiprocessors"),
        *(pytest.param(PLAIN, x, 24, id=x, marks=pytest.mark.slow) for x in CARRIED[1:]),
        pytest.param(PLAIN, CARRIED[0], MANY, id="many", marks=pytest.mark.slow),
        pytest.param(PREFILL, CARRIED[0], MANY, id="many, on a cache", marks=pytest.mark.slow),
    ],
)
def test_only_the_copies_show_a_fault_between_tiles(model, case, fault, multiprocessors):
    alone, crowded = model(multiprocessors, fault)(case)
    assert alone < TOLERANCE / 2
    assert crowded > 10 * TOLERANCE


@pytest.mark.parametrize("suite", list(Suite), ids=lambda suite: suite.value)
def test_every_suite_has_a_case_with_many_tiles(suite):
    assert any(case.is_crowded for case in CASES[suite])
