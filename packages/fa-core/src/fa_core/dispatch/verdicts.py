"""The self-test's verdicts, kept in memory and on disk beside the kernel cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import time

import torch

from fa_core.backend.compiler import source_digest
from fa_core.backend.forking import ThreadLock
from fa_core.backend.store import Entry, cache_directory
from fa_core.dispatch import machine, registry, selftest
from fa_core.dispatch.selftest import Outcome, Suite, Verdict
from fa_core.version import __version__

# In seconds. A full GPU or a busy host can cause these outcomes, so they are not final. They
# are stored all the same, or the ranks of one job would each wait for a test of their own.
_LIFETIMES = {Outcome.COULD_NOT_RUN: 10 * 60, Outcome.HANG: 24 * 60 * 60}

_in_use: dict[str, Verdict] = {}  # these never expire, so a process keeps to one backend
_testing = ThreadLock()


class Record(Entry):
    """The verdict on one suite of one installed backend, for a device's model and driver."""

    def __init__(self, backend: str, device: torch.device, suite: Suite) -> None:
        self._test = (backend, str(device), suite)
        key = hashlib.sha256(repr(_circumstances(backend, device)).encode()).hexdigest()
        self._name = f"{backend}-{suite.value}-{key[:24]}"
        self.path = cache_directory().with_name("selftest") / f"{self._name}.verdict"

    def known(self) -> Verdict | None:
        """The verdict, if there is one already."""
        return _in_use.get(self._name) or self._read()

    def obtain(self) -> Verdict:
        """The verdict, from a test if need be. Of several processes one tests and the rest wait."""
        with _testing.held():
            verdict = self.known()
            if verdict is None:
                with self.locked():
                    verdict = self._read() or self._test_and_store(selftest.TIME_LIMIT)
            _in_use[self._name] = verdict
            return verdict

    def refresh(self, time_limit: float) -> Verdict:
        """Test again, whatever is known."""
        with _testing.held(), self.locked():
            _in_use.pop(self._name, None)
            return self._test_and_store(time_limit)

    def _test_and_store(self, time_limit: float) -> Verdict:
        verdict = selftest.run(*self._test, time_limit)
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


def _circumstances(backend: str, device: torch.device) -> tuple[str, ...]:
    entry = registry.entry_points()[backend]
    registry.load(backend)
    return (
        machine.model(device),
        machine.driver_version(),
        machine.package_version("nvidia-cutlass-dsl"),
        __version__,
        entry.dist.version if entry.dist else "",
        # An install from git changes the kernels without a new version.
        source_digest(entry.module.partition(".")[0]),
    )
