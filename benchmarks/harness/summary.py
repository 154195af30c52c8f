"""The figures that a run's JSON comes to. The commands and the report both print these."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from harness.cases import PASSES
from harness.contenders import CONTENDERS, OURS

RunRecord = dict[str, Any]
CaseRecord = dict[str, Any]  # one entry of run["cases"]

# Right bf16 results differ by about 0.5% of their norm.
AGREEMENT = 0.02


class TableColumn(NamedTuple):
    group: str
    title: str
    values: list[float | None]  # one for each case; None where a contender did not run
    is_ratio: bool

    def geometric_mean(self) -> float | None:
        known = [value for value in self.values if value]
        return statistics.geometric_mean(known) if known else None

    def texts(self) -> list[str]:
        """The values and then their mean, starred if it lacks some cases."""
        numbers = [*self.values, self.geometric_mean()]
        texts = ["-" if x is None else f"{x:.{self._decimals(x)}f}" for x in numbers]
        if None in self.values and numbers[-1] is not None:
            texts[-1] += "*"
        return texts

    def _decimals(self, number: float) -> int:
        return 3 if self.is_ratio else 2 if number < 10 else 1 if number < 100 else 0


def _times(record: CaseRecord, name: str, pass_name: str, clock: str) -> list[float]:
    result = record["results"].get(name, {"milliseconds": {}})
    return result["milliseconds"].get(pass_name, {}).get(clock, [])


def microseconds(record: CaseRecord, name: str, pass_name: str, clock: str) -> float | None:
    times = _times(record, name, pass_name, clock)
    return 1e3 * statistics.median(times) if times else None


def throughput(record: CaseRecord, name: str, pass_name: str) -> float | None:
    time = microseconds(record, name, pass_name, "GPU")
    return time and record["work"][pass_name] / time / 1e6


def speedup(record: CaseRecord, peer: str, pass_name: str, clock: str) -> float | None:
    """Our speed over the peer's. Taken turn by turn, it cancels drift in the card's clock."""
    ours, theirs = (_times(record, name, pass_name, clock) for name in (OURS, peer))
    if not (ours and theirs):
        return None
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=True))


def peak_mib(record: CaseRecord, name: str) -> float | None:
    peak_bytes = record["results"].get(name, {}).get("peak_bytes")
    return None if peak_bytes is None else peak_bytes / 2**20


def memory_ratio(record: CaseRecord, peer: str) -> float | None:
    ours, theirs = peak_mib(record, OURS), peak_mib(record, peer)
    return ours / theirs if ours and theirs else None


def columns(run: RunRecord) -> list[TableColumn]:
    """Those that hold a figure."""
    names, table = list(run["contenders"]), []

    def add(group: str, figure: Callable[..., float | None], is_ratio: bool = False) -> None:
        for name in names:
            values = [figure(record, name) for record in run["cases"]]
            if any(values) and not (is_ratio and name == OURS):
                table.append(TableColumn(group, "/" * is_ratio + name, values, is_ratio))

    for pass_name in PASSES:
        group = f"{pass_name} {run['unit']}"
        add(group, partial(throughput, pass_name=pass_name))
        add(group, partial(speedup, pass_name=pass_name, clock="GPU"), is_ratio=True)
        for clock in run["clocks"]:
            group = f"{pass_name} {clock} µs"
            add(group, partial(microseconds, pass_name=pass_name, clock=clock))
            if clock != "GPU":
                add(group, partial(speedup, pass_name=pass_name, clock=clock), is_ratio=True)
    add("peak MiB beyond the inputs", peak_mib)
    add("peak MiB beyond the inputs", memory_ratio, is_ratio=True)
    return table


def row_titles(run: RunRecord) -> list[str]:
    return [*(record["name"] for record in run["cases"]), "geometric mean"]


def disagreements(record: CaseRecord, above: float = AGREEMENT) -> list[str]:
    lines = []
    for pair, gaps in record.get("differences", {}).items():
        if wide := [f"{name} by {gap:.2%}" for name, gap in gaps.items() if not gap <= above]:
            lines.append(f"{record['name']}: {pair} differ: {', '.join(wide)}")
    return lines


def problems(records: Sequence[CaseRecord]) -> list[str]:
    """A line for each distinct failure or refusal, and for each pair that disagrees."""
    lines = [line for record in records for line in disagreements(record)]
    for key, verb in (("errors", "failed in"), ("declined", "cannot run")):
        found: dict[tuple[str, str], list[str]] = {}
        for record in records:
            for name, reason in record[key].items():
                found.setdefault((name, reason.splitlines()[0][:200]), []).append(record["name"])
        for (name, reason), (first, *others) in found.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"{name} {verb} {first}{more}: {reason}")
    return lines


def text_tables(run: RunRecord) -> list[str]:
    """One for each pass, and one for memory."""
    tables = []
    for _, section in itertools.groupby(columns(run), lambda column: column.group.split()[0]):
        blocks = [["", "", *row_titles(run)]]
        for title, group in itertools.groupby(section, lambda column: column.group):
            texts = ([x.rjust(max(7, len(c.title))) for x in (c.title, *c.texts())] for c in group)
            blocks.append([title, *map(" ".join, zip(*texts, strict=True))])
        padded = [[line.ljust(max(map(len, block))) for line in block] for block in blocks]
        tables.append("".join(" | ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True)))
    return tables


def error_lines(records: Sequence[CaseRecord], names: Sequence[str]) -> list[str]:
    """Errors in thousandths, with a dash where the exact result is 0."""

    def text(key: str, error: float | None) -> str:
        return "-" if error is None else f"{error:.2%}" if key == "not v" else f"{1e3 * error:.3g}"

    width = max(len(record["name"]) for record in records) + 2
    return [
        f"{record['name']:{width}}{CONTENDERS[name].label:19}"
        + "  ".join(f"{key} {text(key, error)}" for key, error in record["results"][name].items())
        for name, record in itertools.product(names, records)
        if name in record["results"]
    ]
