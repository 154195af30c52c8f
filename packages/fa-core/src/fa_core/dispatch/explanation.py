"""The result of `explain`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_SELFTEST_NOTES = {
    "pending": "  a self-test precedes the first call; if it fails, the next backend is used",
    "passed": "  it has passed the self-test on this GPU",
}


@dataclass(frozen=True)
class Explanation:
    """Which backend runs a call, how, and why the others do not."""

    backend: str | None  # None if no backend accepts the call
    plan: str  # empty if no backend accepts the call
    refusals: Mapping[str, str] = field(hash=False)  # by backend name
    selftest: str = ""  # "pending" or "passed" if the backend's kernels need the self-test

    def __str__(self) -> str:
        choice = f"{self.backend}: {self.plan}" if self.backend else "no backend accepts this call"
        notes = [_SELFTEST_NOTES[self.selftest]] if self.selftest else []
        refusals = (f"  {name} declines: {reason}" for name, reason in self.refusals.items())
        return "\n".join((choice, *notes, *refusals))
