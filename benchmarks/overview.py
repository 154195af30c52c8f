"""The README's plot: our speed over the best peer's, in every cell of every grid. Needs no GPU.

The ratios are kept in overview.csv. Each run that is given replaces those of its file's name.
"""

import argparse
import csv
import itertools
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from harness.cases import PASSES
from harness.contenders import CONTENDERS
from harness.summary import RunRecord, ratio

PEERS = ("fa4", "cudnn", "fa2", "sdpa", "flex", "fla")
LEADS, LOSES = "#0072b2", "#d55e00"


class Cell(NamedTuple):
    grid: str
    peer: str
    direction: str
    case: str
    ratio: float
    gpu: str


def cells_of(grid: str, run: RunRecord) -> list[Cell]:
    peers = [name for name in PEERS if name in run["contenders"]]
    label = " or ".join(CONTENDERS[name].label for name in peers)
    cells = []
    for record, direction in itertools.product(run["cases"], PASSES):
        if ratios := [x for peer in peers if (x := ratio(record, peer, f"{direction} GPU ms"))]:
            least, gpu = round(min(ratios), 2), run["machine"]["device"]
            cells.append(Cell(grid, label, direction, record["name"], least, gpu))
    return cells


def read(table: Path) -> dict[str, list[Cell]]:
    grids: dict[str, list[Cell]] = {}
    with table.open(newline="") as file:
        for row in csv.DictReader(file):
            grids.setdefault(row["grid"], []).append(Cell(**row | {"ratio": float(row["ratio"])}))
    return grids


def write(table: Path, grids: dict[str, list[Cell]]) -> None:
    with table.open("w", newline="") as file:
        rows = [Cell._fields, *itertools.chain(*grids.values())]
        csv.writer(file, lineterminator="\n").writerows(rows)


def plot(grids: dict[str, list[Cell]], image: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.3 + 0.42 * len(grids)), layout="constrained")
    panels = figure.subplots(1, len(PASSES), sharex=True, sharey=True)
    for panel, direction in zip(panels, PASSES, strict=True):
        for row, cells in enumerate(grids.values()):
            _draw_row(panel, row, [x.ratio for x in cells if x.direction == direction])
        panel.axvline(1, color="0.3", linewidth=0.8)
        panel.set(title=direction.capitalize(), xscale="log", xlabel="fa's speed over the peer's")
        panel.set_xticks(
            ticks := [0.75, 1, 1.5, 2, 3], [f"{x:g}\N{MULTIPLICATION SIGN}" for x in ticks]
        )
        panel.minorticks_off()
        panel.spines[["top", "right", "left"]].set_visible(False)
        panel.tick_params(left=False)
    titles = [f"{grid}\n{cells[0].peer}" for grid, cells in grids.items()]
    panels[0].set_yticks(range(len(grids)), titles, fontsize=8)
    panels[0].set_ylim(len(grids) - 0.5, -0.5)
    # Text stays text, and the same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fa"}):
        figure.savefig(image, metadata={"Date": None, "Creator": None})


def _draw_row(panel: Any, row: int, ratios: list[float]) -> None:
    if not ratios:
        return
    heights = [row + 0.11 * ((index + 2) % 5 - 2) for index in range(len(ratios))]
    colours = [LOSES if x < 1 else LEADS for x in ratios]
    panel.scatter(ratios, heights, 16, colours, alpha=0.8, linewidths=0)
    panel.vlines(
        statistics.geometric_mean(ratios), row - 0.36, row + 0.36, "0.2", linewidth=1, zorder=0
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json_files", type=Path, nargs="*")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    options = parser.parse_args()
    table = options.docs / "overview.csv"
    grids = read(table)
    for file in options.json_files:
        grids[file.stem] = cells_of(file.stem, json.loads(file.read_text()))
        if not grids[file.stem]:
            parser.error(f"no peer was timed in {file}")
    write(table, grids)
    plot(grids, table.with_suffix(".svg"))


if __name__ == "__main__":
    main()
