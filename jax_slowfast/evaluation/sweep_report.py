"""A sweep's table and figure, in which the runs that differ only in their seed are one point."""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from jax_slowfast.evaluation.report import (
    FILTERS,
    drawable,
    error_bar,
    escaped,
    listed,
    other_filters,
)
from jax_slowfast.io import tables
from jax_slowfast.io.tables import Row

LEGEND = (
    "A score is the mean over the seeds, ± their standard deviation where they differ. Its range "
    "over the rows is one standard error each way or, where all rows score alike, the 95% "
    "interval. The figure's bars are the deviation, or else that range. Repeats are the percentage "
    "of answers that repeat a word or a phrase. Steps and positions are means for an answer. "
    "results.md has each run."
)
COSTS = {"steps": "steps per answer", "rows_computed": "positions computed per answer"}
FOR_A_PAPER: Any = {
    "font.size": 8,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
"""Journals refuse the fonts that a PDF gets by default."""
LABEL_CORNERS: Any = {"xytext": (-3, 3), "ha": "right"}, {"xytext": (4, -8), "ha": "left"}


class SweepReport:
    def __init__(self, tasks: Mapping[str, Sequence[Row]]) -> None:
        """`tasks` holds each task's figures for each run."""
        runs = [(task, figures) for task, configs in tasks.items() for figures in configs]
        swept = (name for _, figures in runs for name in figures["sweep"]["values"])
        self._settings = [name for name in dict.fromkeys(swept) if name != "seed"]
        groups = defaultdict(list)
        for task, figures in runs:
            values = map(figures["sweep"]["values"].get, self._settings)
            groups[task, figures["sweep"]["config"], *values].append(figures)
        self._points = [self._point(*key, runs=runs) for key, runs in groups.items()]
        self._scales = {task: 100 if runs[0]["is_share"] else 1 for task, runs in tasks.items()}
        self._metrics = {task: runs[0]["metric"] for task, runs in tasks.items()}

    def csv(self) -> str:
        # The column steps is the answers' mean, so a swept setting of that name needs another.
        rows = [
            {f"{k}_setting" if k in COSTS else k: v for k, v in point["values"].items()}
            | {name: value for name, value in point.items() if name not in ("values", "runs")}
            for point in self._points
        ]
        writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def markdown(self) -> str:
        cells = [*map(self._cells, self._points)]
        shown = [name for name in cells[0] if any(row[name] for row in cells)]
        table = tables.markdown({name: row[name] for name in shown} for row in cells)
        legend = f"{LEGEND} {FILTERS}" if "other filters" in shown else LEGEND
        return "\n".join([*table, "", legend, ""])

    def plot(self, paths: Mapping[str, Path]) -> None:
        """Writes the figure in each format."""
        with matplotlib.rc_context(FOR_A_PAPER):
            figure = Figure(figsize=(6.5, 2.4 * len(self._scales) + 0.4), layout="constrained")
            grid = figure.subplots(len(self._scales), len(COSTS), sharey="row", squeeze=False)
            for row, (task, scale) in zip(grid, self._scales.items(), strict=True):
                row[0].set_ylabel(f"{task}: {self._metric(task)}" + (" (%)" if scale > 1 else ""))
                for axes, (cost, title) in zip(row, COSTS.items(), strict=True):
                    axes.set_xlabel(title)
                    axes.grid(alpha=0.25, linewidth=0.5)
                    self._draw(axes, task, cost)
            figure.legend(
                *grid[0, 0].get_legend_handles_labels(),
                loc="outside lower center",
                ncols=2,
                frameon=False,
            )
            for kind, path in paths.items():
                figure.savefig(path, format=kind, dpi=300)

    def _point(self, task: str, config: str, *values: Any, runs: Sequence[Row]) -> Row:
        scores = [run["score"] for run in runs if run["score"] is not None]
        return {
            "values": dict(zip(self._settings, values, strict=True)),
            "runs": runs,
            "config": config,
            "task": task,
            "metric": runs[0]["metric"],
            "score": fmean(scores) if scores else None,
            "score_std": stdev(scores) if len(scores) > 1 else None,
            **{cost: fmean(run[f"{cost}_per_answer"] or 0 for run in runs) for cost in COSTS},
            "stderr": fmean(run["stderr"] or 0 for run in runs),
            "seeds": len(runs),
            "rows": runs[0]["rows"],
            "errors": sum(run["errors"] for run in runs),
        }

    def _metric(self, task: str) -> str:
        metric, _, filter_name = self._metrics[task].rpartition(",")
        return metric.replace("_", " ") + ("" if filter_name == "none" else f", {filter_name}")

    def _cells(self, point: Row) -> dict[str, str]:
        scale, runs = self._scales[point["task"]], point["runs"]
        figures = point["score"], point["score_std"] or None
        low, high = (scale * end for end in _over_rows(point))
        metric = point["metric"].rpartition(",")[0]
        others = {
            name: fmean(run["metrics"][f"{metric},{name}"] or 0 for run in runs)
            for run in runs
            for name in other_filters(run)
        }
        repeats = [run["repeats"] for run in runs if run["repeats"] is not None]
        return {
            "task": point["task"],
            "metric": escaped(self._metric(point["task"])),
            "config": point["config"],
            **{k: "" if v is None else escaped(str(v)) for k, v in point["values"].items()},
            "seeds": str(point["seeds"]),
            "score": " ± ".join(f"{scale * value:.2f}" for value in figures if value is not None),
            "mean steps": f"{point['steps']:.1f}",
            "positions computed": f"{point['rows_computed']:.0f}",
            "over the rows": f"{low:.2f} to {high:.2f}" if low < high else "",
            "other filters": listed(others, scale),
            "repeats": f"{100 * fmean(repeats):.1f}" if repeats else "",
            "errors": str(point["errors"] or ""),
        }

    def _curves(self, task: str) -> dict[str, list[tuple[Any, Row]]]:
        """Each runs along its first swept number, so each value of another setting has its own."""
        curves = defaultdict(list)
        for point in self._points:
            if point["task"] == task and point["score"] is not None:
                values = {k: v for k, v in point["values"].items() if v is not None}
                along = next((k for k, v in values.items() if type(v) in (int, float)), None)
                value = values.pop(along, None)
                name = ", ".join([point["config"], *(f"{k} {v}" for k, v in values.items())])
                curves[f"{name} (by {along})" if along else name].append((value, point))
        return {name: sorted(pairs, key=lambda pair: pair[0]) for name, pairs in curves.items()}

    def _draw(self, axes: Any, task: str, cost: str) -> None:
        scale = self._scales[task]
        for number, (name, pairs) in enumerate(self._curves(task).items()):
            values, points = zip(*pairs, strict=True)
            x, y = [point[cost] for point in points], [scale * point["score"] for point in points]
            bars = scale * np.transpose([*map(_bar, points)])
            label = f" {drawable(name, number)}"  # One that starts with _ would be left out.
            marker = "osD^vP*X"[number % 8]
            line, *_ = axes.errorbar(x, y, bars, label=label, marker=marker, capsize=2)
            # Curves mostly rise to the right, so these two corners are clear.
            corner = LABEL_CORNERS[number % 2] | {"textcoords": "offset points", "fontsize": 6}
            for value, place in zip(values, zip(x, y, strict=True), strict=True):
                axes.annotate(
                    "" if value is None else str(value), place, color=line.get_color(), **corner
                )
        axes.margins(x=0.12, y=0.1)


def _over_rows(point: Row) -> list[float]:
    return np.mean([*map(error_bar, point["runs"])], 0).tolist()


def _bar(point: Row) -> list[float]:
    """Its lengths below and above. Seeds that agree, as greedy ones do, give no certainty."""
    return [point["score_std"] or abs(end - point["score"]) for end in _over_rows(point)]
