import sys

import pytest

from fa_core import selftest
from fa_core.cli import main
from fa_core.selftest import Outcome

# A backend that does to the reference's results what `change` says.
BACKEND = """
import os, time
from types import SimpleNamespace
from fa_core import reference

def plan(problem, device):
    plain = reference.backend.plan(problem, device)

    def backward(*arguments):
        dq, dk, dv, dsinks = plain.backward(*arguments)
        {change}
        return dq, dk, dv, dsinks

    return SimpleNamespace(forward=plain.forward, backward=backward, describe=lambda: "")

backend = SimpleNamespace(priority=1, decline=lambda problem, device: None, plan=plan)
"""


@pytest.fixture
def faulty(install, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return lambda change: install("faulty", BACKEND.format(change=change))


def test_the_report_of_a_right_backend(capsys):
    assert main(["selftest", "--backend", "reference"]) == 0
    report = capsys.readouterr().out
    assert report.count("ok: out") == 4
    assert report.endswith("reference passed\n")
    assert "Versions" in report


@pytest.mark.parametrize("change", ["dk = dk * 1.03", "dk.view(-1)[5] = float('nan')"])
def test_a_mismatch(faulty, capsys, change):
    faulty(change)
    assert main(["selftest", "--backend", "faulty"]) == 1
    report = capsys.readouterr().out
    assert report.count("WRONG") == 4
    assert report.endswith("faulty gave wrong results\n")


def test_a_hang(faulty):
    faulty("time.sleep(3600)")
    assert selftest.run("faulty", "cpu", time_limit=5).outcome is Outcome.HANG


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("raise RuntimeError('no such instruction')", "no such instruction"),
        ("os._exit(9)", "with 9"),
    ],
)
def test_a_crash(faulty, change, cause):
    faulty(change)
    outcome, log = selftest.run("faulty", "cpu", time_limit=300)
    assert outcome is Outcome.COULD_NOT_RUN
    assert "head dims 64 and 64" in log
    assert cause in log


def test_an_interpreter_that_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    outcome, log = selftest.run("reference", "cpu", time_limit=300)
    assert outcome is Outcome.COULD_NOT_RUN
    assert "cannot start" in log


def test_a_bad_time_limit_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["selftest", "--time-limit", "0"])
    assert "must be a positive number" in capsys.readouterr().err
