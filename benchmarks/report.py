"""Turn the JSON of a timed grid into Markdown tables and a plot. Needs matplotlib, but no GPU."""

import argparse
import itertools
import json
from pathlib import Path

import matplotlib
from harness.contenders import CONTENDERS, OURS
from harness.summary import BEST, RunRecord, TableColumn, columns, problems, row_titles
from matplotlib.figure import Figure

COLOURS = {OURS: "#d55e00", "fa4": "#0072b2", "cudnn": "#009e73", "fa2": "#999999"}


def conditions(run: RunRecord) -> str:
    machine = run["machine"]
    versions = [
        f"{name} {version}"
        for name, version in (
            ("PyTorch", machine["torch"]),
            ("CuTe DSL", machine["cutlass_dsl"]),
            *((CONTENDERS[name].label, version) for name, version in run["contenders"].items()),
        )
        if version
    ]
    dtypes = " and ".join(sorted({record["case"]["dtype"] for record in run["cases"]}))
    return (
        f"Measured on {run['date']} ({machine['device']}; {', '.join(versions)}) in {dtypes}, "
        f"over {run['rounds']} rounds. Beside times, too, a ratio is of speeds: the median of the "
        "ratios of turns taken side by side."
    )


def heading(column: TableColumn) -> str:
    name = column.title.lstrip("/")
    label = "the better" if name == BEST else CONTENDERS[name].label
    return f"{CONTENDERS[OURS].label} ÷ {label}" if column.is_ratio else label


def markdown_table(titles: list[str], group: list[TableColumn]) -> str:
    *cells, means = zip(titles, *(column.texts() for column in group), strict=True)
    rows = [
        ["shape", *map(heading, group)],
        ["---", *["---:"] * len(group)],
        *cells,
        ["**" + text.replace("*", r"\*") + "**" for text in means],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(run: RunRecord, plot_name: str) -> str:
    method = "See [Benchmarks](benchmarks.md) for the method and the rows' names."
    parts = [
        f"# {run['grid'].capitalize()} benchmark",
        f"{conditions(run)} {method}",
        f"![{run['unit']} for each shape]({plot_name})",
    ]
    for title, group in itertools.groupby(columns(run), key=lambda column: column.group):
        parts += [f"## {title[0].upper()}{title[1:]}", markdown_table(row_titles(run), list(group))]
    if lines := problems(run["cases"]):
        parts += ["## Problems", "A starred mean leaves out the shapes that did not run."]
        parts.append("\n".join(f"- {line}" for line in lines))
    return "\n\n".join(parts) + "\n"


def plot(run: RunRecord) -> Figure:
    titles, unit = row_titles(run), run["unit"]
    figure = Figure(figsize=(10, 1.4 + 0.34 * len(titles)), layout="constrained")
    figures = [c for c in columns(run) if c.group.endswith(unit) and not c.is_ratio]
    passes = {key: list(x) for key, x in itertools.groupby(figures, lambda c: c.group.split()[0])}
    (panels,) = figure.subplots(1, len(passes), sharey=True, squeeze=False)
    for panel, (pass_name, speeds) in zip(panels, passes.items(), strict=True):
        height = 0.8 / len(speeds)
        for index, column in enumerate(speeds):
            panel.barh(
                [row - 0.4 + (index + 0.5) * height for row in range(len(titles))],
                [value or 0 for value in (*column.values, column.geometric_mean())],
                height,
                color=COLOURS.get(column.title),
                label=heading(column),
            )
        panel.axhline(len(titles) - 1.5, color="0.6", linewidth=0.8)
        panel.set(title=pass_name.capitalize(), xlabel=unit, axisbelow=True)
        panel.grid(axis="x", color="0.9")
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].set_yticks(range(len(titles)), titles)
    panels[0].set_ylim(len(titles) - 0.4, -0.6)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"{run['grid'].capitalize()}: {run['machine']['device']}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json_file", type=Path)
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: beside the JSON")
    options = parser.parse_args()
    run = json.loads(options.json_file.read_text())
    if not run["rounds"] or not columns(run):
        parser.error(f"nothing was timed in {options.json_file}")
    directory = options.output or options.json_file.parent
    directory.mkdir(parents=True, exist_ok=True)
    page, image = (directory / f"{options.json_file.stem}.{suffix}" for suffix in ("md", "svg"))

    page.write_text(markdown(run, image.name), encoding="utf-8")
    # Text stays text, and the same run gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fa"}):
        plot(run).savefig(image, metadata={"Date": None, "Creator": None})
    print(f"wrote {page} and {image}")


if __name__ == "__main__":
    main()
