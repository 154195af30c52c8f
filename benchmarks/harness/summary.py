"""The figures that a run's JSON comes to. The commands and the report both print these."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from harness.cases import PASSES
from harness.contenders import CONTENDERS, OURS
from harness.fp8 import FP8

RunRecord = dict[str, Any]
CaseRecord = dict[str, Any]  # one entry of run["cases"]

LEADING_PEERS, BEST = {"fa4", "cudnn"}, "best"

# Right bf16 results differ by about 0.5% of their norm.
AGREEMENT = 0.02
# Contenders share the quantised inputs. But FP8 products also round each probability, by up to
# half a step of the format, and independent errors of that size move the result by no more.
FP8_PRODUCTS_AGREEMENT = torch.finfo(FP8).eps / 2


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
        texts = [f"{x:.{3 if x < 10 else 1 if x < 100 else 0}f}" if x else "-" for x in numbers]
        if None in self.values and numbers[-1] is not None:
            texts[-1] += "*"
        return texts


def median(record: CaseRecord, name: str, key: str, scale: float) -> float | None:
    series = record["results"].get(name, {}).get(key)
    return scale * statistics.median(series) if series else None


def throughput(record: CaseRecord, name: str, pass_name: str, work: str = "work") -> float | None:
    picoseconds = median(record, name, f"{pass_name} GPU ms", 1e9)
    return picoseconds and record[work][pass_name] / picoseconds


def ratio(record: CaseRecord, peer: str, key: str, power: int = -1) -> float | None:
    """Ours over the peer's, inverted for times. Turn by turn, it cancels the card's drift."""
    ours, theirs = (record["results"].get(name, {}).get(key) for name in (OURS, peer))
    if peer == OURS or not (ours and theirs):
        return None
    return statistics.median(our / their for our, their in zip(ours, theirs, strict=True)) ** power


def ratio_to_best(record: CaseRecord, key: str) -> float | None:
    """To the faster in this case of the two peers that lead on training shapes."""
    ratios = (ratio(record, peer, key) for peer in LEADING_PEERS)
    return min(filter(None, ratios), default=None)


def columns(run: RunRecord) -> list[TableColumn]:
    """Those that hold a figure."""
    table = []

    def add(group: str, figure: Callable[..., float | None], *arguments: object) -> None:
        for name in run["contenders"]:
            if any(values := [figure(record, name, *arguments) for record in run["cases"]]):
                is_ratio = figure is ratio
                table.append(TableColumn(group, "/" * is_ratio + name, values, is_ratio))

    for pass_name in PASSES:
        add(f"{pass_name} {run['unit']}", throughput, pass_name)
        add(f"{pass_name} {run['unit']}", ratio, f"{pass_name} GPU ms")
        best = [ratio_to_best(record, f"{pass_name} GPU ms") for record in run["cases"]]
        if any(best) and run["contenders"].keys() >= LEADING_PEERS:
            table.append(TableColumn(f"{pass_name} {run['unit']}", f"/{BEST}", best, True))
        if unit := run.get("second unit"):
            add(f"{pass_name} {unit}", throughput, pass_name, "second work")
        for clock in run["clocks"]:
            add(f"{pass_name} {clock} µs", median, f"{pass_name} {clock} ms", 1e3)
            if clock != "GPU":
                add(f"{pass_name} {clock} µs", ratio, f"{pass_name} {clock} ms")
    add("peak MiB beyond the inputs", median, "peak bytes", 2**-20)
    add("peak MiB beyond the inputs", ratio, "peak bytes", 1)
    return table


def row_titles(run: RunRecord) -> list[str]:
    return [*(record["name"] for record in run["cases"]), "geometric mean"]


def allowance(record: CaseRecord) -> float:
    return FP8_PRODUCTS_AGREEMENT if "q" in record["case"].get("fp8", "") else AGREEMENT


def disagreements(record: CaseRecord, above: float | None = None) -> list[str]:
    above = allowance(record) if above is None else above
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
