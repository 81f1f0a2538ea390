"""Plots quality against work, from the two tables in docs/presets.md."""

import argparse
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

WORK = "positions computed"
PANELS = {
    "wholly right (%)": "The demo: higher is better",
    "perplexity": "ModernBERT-base: lower is better",
}


def read_rows(page: Path) -> Iterator[dict[str, str]]:
    lines = page.read_text(encoding="utf-8").splitlines()
    for is_table, table in groupby(lines, lambda line: line.startswith("|")):
        if is_table:
            names, _, *rows = ([cell.strip("` ") for cell in line.split("|")] for line in table)
            yield from (dict(zip(names, row, strict=True)) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    rows = [row for row in read_rows(arguments.page) if row.get(WORK) and "config" in row]
    configs = [name for name in dict.fromkeys(row["config"] for row in rows) if " " not in name]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for place, (quality, title) in enumerate(PANELS.items(), 1):
        axes = figure.add_subplot(1, len(PANELS), place, title=title, xlabel=WORK, ylabel=quality)
        for row in (row for row in rows if quality in row):
            point, name = (float(row[WORK]), float(row[quality])), row["config"]
            if name in configs:
                number = configs.index(name)
                axes.plot(*point, "osD^vP*X"[number % 8], color=f"C{number}", ms=9, label=name)
            else:
                axes.plot(*point, ".", color="grey", label="with other flags", zorder=1)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    legend = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(legend.values()), loc="outside right upper")
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
