"""The result of `explain`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_SELFTEST_NOTES = {
    "pending": "  a self-test precedes the first call; if it fails, the next backend is used",
    "passed": "  it has passed the self-test on this GPU",
    "waived": "  its self-test is waived by FA_SKIP_SELFTEST",
    "untested": "  its self-test could not run on this GPU, so it is used untested",
}


@dataclass(frozen=True)
class Explanation:
    """Which backend runs a call, how, and why the others do not."""

    backend: str | None  # None if no backend accepts the call
    plan: str  # empty if no backend accepts the call
    refusals: Mapping[str, str] = field(hash=False)  # by backend name
    selftest: str = ""  # if the kernels need it: "pending", "passed", "waived" or "untested"

    def __str__(self) -> str:
        choice = f"{self.backend}: {self.plan}" if self.backend else "no backend accepts this call"
        notes = [_SELFTEST_NOTES[self.selftest]] if self.selftest else []
        refusals = (f"  {name} declines: {reason}" for name, reason in self.refusals.items())
        return "\n".join((choice, *notes, *refusals))
