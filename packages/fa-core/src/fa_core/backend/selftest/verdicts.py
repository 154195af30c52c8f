"""The self-test's verdicts, kept in memory and on disk beside the kernel cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import math
import time
from typing import NamedTuple

import torch

from fa_core.backend.compiler import source_digest
from fa_core.backend.forking import ThreadLock
from fa_core.backend.selftest import child, machine
from fa_core.backend.selftest.child import WAIVER, Outcome, Verdict
from fa_core.backend.store import Entry, cache_directory
from fa_core.version import __version__

# In seconds. A full GPU or a busy host can cause these outcomes, so they are not final. They
# are stored all the same, or the ranks of one job would each wait for a test of their own.
_LIFETIMES = {Outcome.COULD_NOT_RUN: 10 * 60, Outcome.HANG: 24 * 60 * 60}

_in_use: dict[str, Verdict] = {}  # these never expire, so a process keeps to one backend
_testing = ThreadLock()
_logger = logging.getLogger("fa_core.selftest")


class Trial(NamedTuple):
    """One suite for one subject."""

    subject: str  # a backend, or a package that is none
    suite: str
    command: tuple[str, ...]  # for `child.run`
    package: str  # that holds the kernels, and is imported already
    version: str = ""  # of that package, if its sources do not say


class Record(Entry):
    """The verdict on one trial, for a device's model and driver."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        self._trial, self._device = trial, device
        key = hashlib.sha256(repr(_circumstances(trial, device)).encode()).hexdigest()
        self._name = f"{trial.subject}-{trial.suite}-{key[:24]}"
        self.path = cache_directory().with_name("selftest") / f"{self._name}.verdict"

    def known(self) -> Verdict | None:
        """The verdict, if there is one already."""
        return _in_use.get(self._name) or self._read()

    def obtain(self) -> Verdict:
        """The verdict, from a test if need be. Of several processes one tests and the rest wait."""
        with _testing.held():
            verdict = self.known() or self._wait_for_test()
            _in_use[self._name] = verdict
            return verdict

    def refresh(self, time_limit: float) -> Verdict:
        """Test again, whatever is known."""
        with _testing.held(), self.locked():
            _in_use.pop(self._name, None)
            return self._test_and_store(time_limit)

    def _wait_for_test(self) -> Verdict:
        test = f"the {self._trial.suite} self-test of {self._trial.subject} on {self._device}"
        # Python shows no lower level by default, and the wait would look like a hang.
        _logger.warning(
            "fa is running %s, and will keep the verdict. "
            "`python -m fa_core selftest` does this ahead of a job, and %s=1 waives it.",
            test,
            WAIVER,
        )
        with self.locked():
            verdict = self._read() or self._test_and_store(child.TIME_LIMIT)
        _logger.info("%s %s", test, verdict.outcome.value)
        return verdict

    def _test_and_store(self, time_limit: float) -> Verdict:
        verdict = child.run(self._trial.command, str(self._device), time_limit)
        fields = {"outcome": verdict.outcome.name, "time": time.time(), "log": verdict.log}
        with contextlib.suppress(OSError):  # the kernel cache warns of such a directory
            self.write(json.dumps(fields).encode())
        return verdict

    def _read(self) -> Verdict | None:
        if not self.is_intact():
            return None
        try:
            fields = json.loads(self.path.read_bytes()[: -hashlib.sha256().digest_size])
        except OSError:
            return None
        outcome = Outcome[fields["outcome"]]
        expired = abs(time.time() - fields["time"]) > _LIFETIMES.get(outcome, math.inf)
        return None if expired else Verdict(outcome, fields["log"])


def _circumstances(trial: Trial, device: torch.device) -> tuple[object, ...]:
    return (
        trial,
        machine.model(device),
        machine.driver_version(),
        machine.package_version("nvidia-cutlass-dsl"),
        __version__,
        # An install from git changes the kernels or the cases without a new version.
        source_digest(trial.package),
        source_digest("fa_core"),
    )
