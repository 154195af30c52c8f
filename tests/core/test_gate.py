"""When the self-test runs and what follows from its verdict. A stand-in gives the verdicts."""

import logging
import multiprocessing
import time
import warnings

import pytest
import torch

import fa_core as fa
from fa_core.backend.compiler import source_digest
from fa_core.backend.selftest import child, machine, verdicts
from fa_core.backend.selftest.child import Outcome, Verdict
from fa_core.cli import main
from fa_core.dispatch.selftest import Suite, trial_of

from .helpers import FakeBackend, cache_call, dense, forget

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FAILURES = [outcome for outcome in Outcome if outcome is not Outcome.PASSED]


class Examiner:
    def __init__(self):
        self.outcomes, self.runs = dict.fromkeys(Suite, Outcome.PASSED), []

    def __call__(self, command, device, time_limit):
        _, backend, suite = command
        self.runs.append((backend, Suite(suite)))
        return Verdict(self.outcomes[Suite(suite)], "a case\nout of memory\n")


@pytest.fixture
def examiner(monkeypatch):
    monkeypatch.setattr(child, "run", Examiner())
    return child.run


@pytest.fixture
def new(install, on_hopper, examiner):
    """The first choice, which is unproven."""
    return install("new", FakeBackend(2, proven=False))


def call_in_a_new_process():
    forget()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fa.attention(*dense())


def test_a_pass_gives_no_warning_and_serves_every_problem_and_process(new, spy, examiner):
    fa.attention(*dense())
    fa.attention(*dense(dim=16), causal=True)
    call_in_a_new_process()
    assert examiner.runs == [("new", Suite.ATTENTION)]
    assert (len(new.forwards), len(spy.forwards)) == (3, 0)


def test_it_says_that_it_is_running_before_it_waits(new, examiner, caplog, monkeypatch):
    def run(*arguments):
        (said,) = caplog.records
        assert (said.name, said.levelno) == ("fa_core.selftest", logging.WARNING)
        assert "running the attention self-test of new" in said.message
        assert "FA_SKIP_SELFTEST=1" in said.message
        return examiner(*arguments)

    monkeypatch.setattr(child, "run", run)
    fa.attention(*dense())
    call_in_a_new_process()
    assert (len(examiner.runs), len(caplog.records)) == (1, 1)


def test_the_waiver_skips_the_test_and_ignores_a_failure(new, spy, examiner, monkeypatch):
    examiner.outcomes[Suite.ATTENTION] = Outcome.MISMATCH
    monkeypatch.setenv("FA_SKIP_SELFTEST", "1")
    fa.attention(*dense())
    assert not examiner.runs
    assert main(["selftest", "--backend", "new", "--suite", "attention"]) == 1
    forget()
    fa.attention(*dense())
    assert len(new.forwards) == 2
    assert "waived by FA_SKIP_SELFTEST" in str(fa.explain(*dense()))
    monkeypatch.setenv("FA_SKIP_SELFTEST", "0")
    assert fa.explain(*dense()).backend == "spy"


def test_kernels_that_may_run_untested_do_so_with_one_warning(new, spy, examiner):
    new.may_run_untested = lambda problem, device: problem.head_dim == 8
    examiner.outcomes = dict.fromkeys(Suite, Outcome.COULD_NOT_RUN)
    with pytest.warns(RuntimeWarning, match=r"uses new untested, .*\(out of memory\)") as caught:
        fa.attention(*dense())
        fa.attention_with_kvcache(**cache_call())
    assert (len(caught), len(new.forwards)) == (1, 2)
    assert fa.explain(*dense()).selftest == "untested"
    assert "used untested" in str(fa.explain(*dense()))
    with pytest.warns(RuntimeWarning, match="backend spy and not new"):
        fa.attention(*dense(dim=16))


@pytest.mark.parametrize("outcome", [Outcome.MISMATCH, Outcome.HANG, Outcome.DECLINED])
def test_no_other_failure_is_let_through(new, spy, examiner, outcome):
    new.may_run_untested = lambda problem, device: True
    examiner.outcomes[Suite.ATTENTION] = outcome
    call_in_a_new_process()
    assert (len(new.forwards), len(spy.forwards)) == (0, 1)


def test_each_suite_has_its_own_verdict(new, spy, examiner):
    examiner.outcomes[Suite.KV_CACHE] = Outcome.MISMATCH
    with pytest.warns(RuntimeWarning, match="kv-cache self-test"):
        fa.attention_with_kvcache(**cache_call())
    fa.attention(*dense())
    assert examiner.runs == [("new", Suite.KV_CACHE), ("new", Suite.ATTENTION)]
    on_cache = [[x.has("kv_cache") for x in backend.problems] for backend in (new, spy)]
    assert on_cache == [[False], [True]]


def test_a_repeated_call_does_not_reach_the_gate(new):
    fa.attention(*dense())
    new.is_proven = None
    fa.attention(*dense(9))
    assert len(new.forwards) == 2


def test_only_the_backend_that_would_run_is_tested(install, new, examiner):
    best = install("best", FakeBackend(3))
    fa.attention(*dense())
    assert best.forwards and not examiner.runs


@pytest.mark.parametrize("outcome", FAILURES)
def test_a_failure_warns_once_in_each_process(new, spy, examiner, outcome):
    examiner.outcomes[Suite.ATTENTION] = outcome
    for _ in range(2):
        forget()
        with pytest.warns(RuntimeWarning, match=outcome.value) as caught:
            fa.attention(*dense(requires_grad=True)).sum().backward()
            fa.attention(*dense(dim=16))
        assert len(caught) == 1
    assert (len(examiner.runs), len(new.forwards), len(spy.forwards)) == (1, 0, 4)


def test_with_no_backend_left_the_error_lists_the_causes(install, new, examiner):
    install("old", FakeBackend(proven=False))
    examiner.outcomes[Suite.ATTENTION] = Outcome.COULD_NOT_RUN
    for _ in range(2):
        with pytest.raises(RuntimeError, match="`backend=` forces") as raised:
            fa.attention(*dense())
    for name in ("new", "old"):
        cause = f"{name}: its attention self-test on this GPU could not run (out of memory)"
        assert cause in str(raised.value)
    assert len(examiner.runs) == 2


def test_a_forced_backend_is_not_tested_and_ignores_a_failure(new, spy, examiner):
    examiner.outcomes[Suite.ATTENTION] = Outcome.MISMATCH
    fa.attention(*dense(), backend="new")
    assert not examiner.runs
    call_in_a_new_process()
    fa.attention(*dense(), backend="new")
    assert len(new.forwards) == 2
    explanation = fa.explain(*dense(), backend="new")
    assert (explanation.backend, explanation.selftest) == ("new", "")


def test_explain_tells_what_is_known_and_tests_nothing(new, spy, examiner):
    before = fa.explain(*dense())
    assert (before.backend, before.selftest, examiner.runs) == ("new", "pending", [])
    assert "a self-test precedes" in str(before)
    fa.attention(*dense())
    assert fa.explain(*dense()).selftest == "passed"


def test_the_command_replaces_the_verdict(new, spy, examiner):
    fa.attention(*dense())
    examiner.outcomes[Suite.ATTENTION] = Outcome.MISMATCH
    assert main(["selftest", "--backend", "new"]) == 1
    forget()
    explanation = fa.explain(*dense())
    assert (explanation.backend, explanation.selftest) == ("spy", "")
    assert "gave wrong results" in explanation.refusals["new"]

    examiner.outcomes |= {Suite.ATTENTION: Outcome.PASSED, Suite.KV_CACHE: Outcome.DECLINED}
    assert main(["selftest", "--backend", "new"]) == 0
    assert main(["selftest", "--backend", "new", "--suite", "kv-cache"]) == 1
    forget()
    assert fa.explain(*dense()).selftest == "passed"


def test_precompile_needs_no_verdict(new, examiner):
    assert main(["precompile", "--arch", "sm_90a", "--head-dim", "64"]) == 0
    assert new.cache and not examiner.runs


def digest_with_a_change_to(changed):
    return lambda package: "another" if package == changed else source_digest(package)


@pytest.mark.parametrize("change", ["model", "driver", "core", "backend", "sources", "cases"])
def test_a_change_of_circumstances_tests_again(new, examiner, monkeypatch, tmp_path, change):
    fa.attention(*dense())
    if change == "backend":
        (tmp_path / "fake_new-1.2.dist-info/METADATA").write_text("Name: fake_new\nVersion: 1.3\n")
    else:
        target, name, value = {
            "model": (machine, "model", lambda device: "another"),
            "driver": (machine, "driver_version", lambda: "another"),
            "core": (verdicts, "__version__", "another"),
            "sources": (verdicts, "source_digest", digest_with_a_change_to("fake_new")),
            "cases": (verdicts, "source_digest", digest_with_a_change_to("fa_core")),
        }[change]
        monkeypatch.setattr(target, name, value)
    call_in_a_new_process()
    assert len(examiner.runs) == 2


@pytest.mark.parametrize(
    ("outcome", "hours", "runs"),
    [
        (Outcome.COULD_NOT_RUN, 1, 2),
        (Outcome.HANG, 1, 1),
        (Outcome.HANG, 25, 2),
        (Outcome.MISMATCH, 9999, 1),
        (Outcome.PASSED, 9999, 1),
    ],
)
def test_only_what_may_be_bad_luck_expires(new, spy, examiner, monkeypatch, outcome, hours, runs):
    examiner.outcomes[Suite.ATTENTION] = outcome
    call_in_a_new_process()
    later = time.time() + hours * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    fa.attention(*dense(dim=16))
    assert len(examiner.runs) == 1  # a running process keeps its verdict
    call_in_a_new_process()
    assert len(examiner.runs) == runs


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_corrupt_entry_is_replaced(new, examiner, tmp_path, kept):
    fa.attention(*dense())
    (entry,) = tmp_path.glob("cache/selftest/*.verdict")
    entry.write_bytes(entry.read_bytes()[:kept])
    call_in_a_new_process()
    call_in_a_new_process()
    assert len(examiner.runs) == 2


def test_without_a_directory_each_process_tests_once(new, examiner, tmp_path):
    (tmp_path / "cache").touch()  # unlike a mode, this stops root too
    fa.attention(*dense())
    fa.attention(*dense(dim=16))
    call_in_a_new_process()
    assert (len(examiner.runs), len(new.forwards)) == (2, 3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("outcome", [Outcome.PASSED, Outcome.COULD_NOT_RUN])
def test_of_eight_ranks_one_runs_the_test(new, monkeypatch, outcome):
    context = multiprocessing.get_context("fork")
    runs, agreeing, start = context.Value("i"), context.Value("i"), context.Barrier(8)

    def slow_test(*arguments):
        with runs.get_lock():
            runs.value += 1
        time.sleep(0.3)
        return Verdict(outcome, "")

    def rank():
        record = verdicts.Record(trial_of("new", Suite.ATTENTION), torch.device("cpu"))
        start.wait(60)
        verdict = record.obtain()
        with agreeing.get_lock():
            agreeing.value += verdict.outcome is outcome

    monkeypatch.setattr(child, "run", slow_test)
    ranks = [context.Process(target=rank) for _ in range(8)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert (runs.value, agreeing.value) == (1, 8)
