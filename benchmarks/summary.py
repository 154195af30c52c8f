"""The figures that a run's JSON comes to. The driver and the report both print these."""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple

from contenders import OURS
from grid import PASSES, Cell

Run = dict[str, Any]
Record = dict[str, Any]  # one entry of run["cells"]


class Column(NamedTuple):
    group: str
    title: str
    values: list[float | None]  # one for each cell; None where a contender failed
    is_ratio: bool

    def geometric_mean(self) -> float | None:
        known = [value for value in self.values if value is not None]
        return statistics.geometric_mean(known) if known else None

    def texts(self) -> list[str]:
        """The values and then their mean, starred if it lacks some cells."""
        digits = 2 if self.is_ratio else 0
        numbers = [*self.values, self.geometric_mean()]
        texts = ["-" if number is None else f"{number:.{digits}f}" for number in numbers]
        if None in self.values and numbers[-1] is not None:
            texts[-1] += "*"
        return texts


def cell_of(record: Record) -> Cell:
    return Cell(**record["cell"])


def tflops(record: Record, name: str, pass_name: str) -> float | None:
    if name not in record["results"]:
        return None
    milliseconds = statistics.median(record["results"][name]["milliseconds"][pass_name])
    return cell_of(record).tflops(pass_name, milliseconds)


def speedup(record: Record, peer: str, pass_name: str) -> float | None:
    """Our speed over the peer's. Taken round by round, it cancels drift in the card's clock."""
    if not {OURS, peer} <= record["results"].keys():
        return None
    ours, theirs = (record["results"][name]["milliseconds"][pass_name] for name in (OURS, peer))
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=True))


def peak_mib(record: Record, name: str) -> float | None:
    peak_bytes = record["results"].get(name, {}).get("peak_bytes")
    return None if peak_bytes is None else peak_bytes / 2**20


def memory_ratio(record: Record, peer: str) -> float | None:
    ours, theirs = peak_mib(record, OURS), peak_mib(record, peer)
    return None if ours is None or theirs is None else ours / theirs


def columns(run: Run) -> list[Column]:
    names, records = list(run["contenders"]), run["cells"]
    peers = [name for name in names if name != OURS] if OURS in names else []
    table = []
    for pass_name in PASSES:
        group = f"{pass_name} TFLOP/s"
        for name in names:
            table.append(Column(group, name, [tflops(r, name, pass_name) for r in records], False))
        for peer in peers:
            ratios = [speedup(record, peer, pass_name) for record in records]
            table.append(Column(group, f"/{peer}", ratios, True))
    group = "peak MiB beyond the inputs"
    for name in names:
        table.append(Column(group, name, [peak_mib(record, name) for record in records], False))
    for peer in peers:
        table.append(Column(group, f"/{peer}", [memory_ratio(r, peer) for r in records], True))
    return table


def row_titles(run: Run) -> list[str]:
    return [*(cell_of(record).name for record in run["cells"]), "geometric mean"]


def problems(run: Run) -> list[str]:
    """A line for each distinct failure, and for each pair of contenders that disagree."""
    failed: dict[tuple[str, str], list[str]] = {}
    lines = []
    for record in run["cells"]:
        cell = cell_of(record).name
        for name, error in record["errors"].items():
            failed.setdefault((name, error.splitlines()[0][:200]), []).append(cell)
        lines += [f"{cell}: {disagreement}" for disagreement in record["disagreements"]]
    for (name, error), cells in failed.items():
        where = cells[0] + (f" and {len(cells) - 1} more" if len(cells) > 1 else "")
        lines.append(f"{name} failed in {where}: {error}")
    return lines


def text_table(run: Run) -> str:
    groups: dict[str, list[list[str]]] = {}
    for column in columns(run):
        groups.setdefault(column.group, []).append([column.title, *column.texts()])
    blocks = [["", "", *row_titles(run)]]
    for group, texts in groups.items():
        rows = zip(*texts, strict=True)
        blocks.append([group, *("".join(f"{text:>7}" for text in row) for row in rows)])
    padded = [[line.ljust(max(map(len, block))) for line in block] for block in blocks]
    return "\n".join(" | ".join(row).rstrip() for row in zip(*padded, strict=True))
