"""The self-test itself, and real child processes behind the gate."""

import sys
from types import SimpleNamespace

import pytest
import torch

import fa_core as fa
from fa_core import reference
from fa_core.backend import Problem
from fa_core.backend.selftest import child
from fa_core.backend.selftest.child import Outcome
from fa_core.cli import main, selftest_bench, selftest_cases
from fa_core.dispatch import selftest
from fa_core.dispatch.selftest import Suite

from .helpers import FakeBackend, dense

# An unproven backend that does to the reference's results what `change` says.
BACKEND = """
import copy, os, time
from fa_core import reference
from fa_core.backend import Gradients, Plan

class Changed(Plan):
    def __init__(self, problem, device):
        self.plain = reference.backend.plan(problem, device)

    def forward(self, call):
        return self.plain.forward(call)

    def backward(self, *arguments):
        dq, dk, dv, dsinks, dbias = self.plain.backward(*arguments)
        {change}
        return Gradients(dq, dk, dv, dsinks, dbias)

backend = copy.copy(reference.backend)
backend.priority, backend.is_proven, backend.plan = 2, lambda *_: False, Changed
"""
ATTENTION_CASES = len(selftest_cases.CASES[Suite.ATTENTION])


@pytest.fixture
def faulty(install):
    return lambda change: install("faulty", BACKEND.format(change=change))


def test_the_report_of_one_suite_with_times(capsys, monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")  # which would refuse some of the cases
    monkeypatch.setattr(selftest_bench, "_SECONDS", 0.001)
    assert main(["selftest", "--backend", "reference", "--suite", "fp8", "--bench"]) == 0
    report = capsys.readouterr().out
    assert report.count("ok: out") == len(selftest_cases.CASES[Suite.FP8])
    header, _, *rows = (line.split("|")[1:-1] for line in report.splitlines() if line[:1] == "|")
    assert [x.strip() for x in header[-3:]] == ["fa, ms", "SDPA, ms", "Speed-up"]
    assert {row[0].split()[-1] for row in rows} == {"forward", "training", "decode"}
    for ours, theirs, ratio in (map(float, row[-3:]) for row in rows):
        assert ratio == pytest.approx(theirs / ours, rel=0.05, abs=0.01)


@pytest.mark.parametrize("call", selftest_bench._ON_THE_CPU, ids=lambda call: call.kind)
def test_both_contenders_do_the_same_work(call):
    ours, theirs = (run() for run in selftest_bench._contenders(call, "reference", "cpu"))
    assert len(ours) == (4 if call.kind == "training" else 1)
    for x, y in zip(ours, theirs, strict=True):
        assert (x - y).float().norm() < 0.02 * y.float().norm()


def test_a_call_that_is_declined_is_not_timed(install, capsys):
    install("idle", FakeBackend(decline=lambda problem, device: "no"))
    selftest_bench.report("idle", "cpu")
    assert capsys.readouterr().out.count("declined") == len(selftest_bench._ON_THE_CPU)


@pytest.mark.slow
def test_the_report_of_a_right_backend(capsys):
    assert main(["selftest", "--backend", "reference"]) == 0
    report = capsys.readouterr().out
    assert report.count("ok: out") == sum(map(len, selftest_cases.CASES.values()))
    for fact in ("Versions", "NVIDIA driver", "dsinks", "key_range", "reference passed"):
        assert fact in report


@pytest.mark.parametrize(
    ("change", "time_limit", "cause"),
    [
        ("dk = dk * 1.03", 300, "gave wrong results"),
        ("time.sleep(3600)", 3, "did not finish in time"),
        ("raise RuntimeError('bad opcode')", 300, r"could not run \(RuntimeError: bad opcode\)"),
    ],
    ids=["mismatch", "hang", "exception"],
)
def test_a_failure_gives_a_warning_and_the_next_backend(
    faulty, spy, monkeypatch, change, time_limit, cause
):
    faulty(change)
    monkeypatch.setattr(child, "TIME_LIMIT", time_limit)
    with pytest.warns(RuntimeWarning, match=f"backend spy and not faulty, .* {cause}"):
        fa.attention(*dense())
    assert len(spy.forwards) == 1


def test_the_report_of_a_crash_shows_the_case(faulty, capsys):
    faulty("os._exit(9)")
    assert main(["selftest", "--backend", "faulty", "--suite", "attention", "--bench"]) == 1
    report = capsys.readouterr().out
    assert "head dims 64 and 64" in report
    assert report.endswith("the process ended with 9\nfaulty could not run\n")


def test_a_crash_does_not_excuse_a_wrong_result(tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text(f"print({child.MISMATCH_MARK!r}); raise MemoryError")
    monkeypatch.syspath_prepend(tmp_path)
    assert child.run(["crashing"], "cpu", time_limit=300).outcome is Outcome.MISMATCH


@pytest.mark.parametrize(
    ("change", "wrong"),
    [
        ("dk.view(-1)[5] = float('nan')", ATTENTION_CASES),
        ("dsinks = None if dsinks is None else dsinks * 1.03", 1),
    ],
)
def test_a_small_fault_is_a_mismatch(faulty, capsys, change, wrong):
    faulty(change)
    assert selftest_cases.main("faulty", "cpu", "attention") == child.MISMATCH_STATUS
    assert capsys.readouterr().out.count("WRONG") == wrong


def stray_write(call, out):
    call.v[-1, -1, 0, 0] += 1


def wrong_long_sequence(call, out):
    out[0] *= 1.03


@pytest.mark.parametrize("spoil", [stray_write, wrong_long_sequence])
def test_a_small_fault_on_a_cache_is_a_mismatch(install, capsys, spoil):
    def cache_plan(problem, device):
        def forward(call):
            results = reference.backend.plan(problem, device).forward(call)
            spoil(call, results.out)
            return results

        return SimpleNamespace(forward=forward, describe=lambda: "")

    install("faulty", FakeBackend()).plan = cache_plan
    assert selftest_cases.main("faulty", "cpu", "kv-cache") == child.MISMATCH_STATUS
    assert "ok" not in capsys.readouterr().out


def test_what_a_backend_declines_is_left_out(install, capsys):
    def decline(problem, device):
        lacks_backward = problem.has("backward") and problem.head_dim > 128
        return "no" if lacks_backward or problem.dtype == torch.float16 else None

    picky = install("picky", FakeBackend(decline=decline))
    assert selftest_cases.main("picky", "cpu", "attention") == 0
    assert (len(picky.forwards), len(picky.backwards)) == (ATTENTION_CASES - 1, ATTENTION_CASES - 2)
    assert capsys.readouterr().out.count("declined") == 1


def test_declining_every_case_is_no_pass(install):
    install("idle", FakeBackend(decline=lambda problem, device: "no"))
    for suite in Suite:
        assert selftest_cases.main("idle", "cpu", suite.value) == child.DECLINED_STATUS


@pytest.mark.parametrize(
    ("dim", "feature", "suite"),
    [
        (64, "fp8_kv", Suite.FP8),
        (264, "latent", Suite.WIDE),
        (576, "key_indices", Suite.KEY_INDICES),
    ],
)
def test_a_suite_of_its_own_covers_the_cache_too(dim, feature, suite):
    for on_cache in (False, True):
        problem = Problem.of(torch.bfloat16, dim, 64, kv_cache=on_cache, **{feature: True})
        assert Suite.covering(problem) is suite


def test_an_interpreter_that_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    outcome, log = child.run(selftest.command("reference", Suite.FP8), "cpu", time_limit=300)
    assert outcome is Outcome.COULD_NOT_RUN
    assert "cannot start" in log


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--time-limit", "must be a positive number"), ("--suite", "must be one of attention, ")],
)
def test_a_bad_value_is_refused(capsys, flag, message):
    with pytest.raises(SystemExit):
        main(["selftest", flag, "0"])
    assert message in capsys.readouterr().err
