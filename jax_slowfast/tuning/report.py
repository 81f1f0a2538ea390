"""What a search found: the config, the verdict in words, and the frontier."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jax_slowfast.config.presets import FORMAT_VERSION
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.evaluation.report import save_speed_up_plot
from jax_slowfast.tuning.journal import Run
from jax_slowfast.tuning.loss import Loss
from jax_slowfast.tuning.search import HeldOut, Search

OPENING = "Tuned for "
"""How the description in one of our configs starts."""


class Report:
    def __init__(self, search: Search, winner: HeldOut | None) -> None:
        self.search, self.winner = search, winner
        self.settings = self.winner.settings if self.winner else search.space.plain
        self.checkpoint = search.evaluator.generator.checkpoint

    def config(self) -> str:
        values = resolve(self.settings, self.checkpoint.conventions).in_force()
        # These two follow gen_length unless they are set, as they must if a flag changes it.
        for name in ("steps", "block_length"):
            if getattr(self.settings, name) is None:
                values.pop(name, None)
        entries = {
            "format_version": FORMAT_VERSION,
            "description": " ".join(self.sentences()),
            **values,
        }
        return json.dumps(entries, indent=2) + "\n"

    def sentences(self) -> Iterator[str]:
        search, evaluator = self.search, self.search.evaluator
        searched, budget = len(evaluator.rows(held_out=False)), search.budget
        yield (
            f"{OPENING}{self.checkpoint.title} ({evaluator.generator.setup}), "
            f"to lose at most {budget:g} of 100 points in {evaluator.objective.measure}."
        )
        yield evaluator.objective.plain_result.format(evaluator.plain_points()) + "."
        yield f"The search tried {len(search.journal.candidates)} candidates on {searched} rows."
        if not self.winner:
            yield (
                "The time ran out on the held-out rows, so these are the plain sampler's "
                "settings: add --resume."
                if search.cut_short
                else "No faster one was shown to keep the budget, so these are the plain sampler's "
                "settings: raise --max-loss or --trials, and add --resume."
            )
            return
        score, repeats = losses = self.winner.loss
        yield (
            f"On {score.rows} held-out rows the winner is {self._speed_up(self.winner.run):.1f}× "
            f"as fast as the plain sampler, and loses {_in_points(score)}."
        )
        yield (
            f"Answers that repeat a word or a phrase rise by {_in_points(repeats)}."
            if repeats
            else "The release that began this search did not count repeats: --overwrite would."
        )
        if (count := len(search.journal.held_out)) > 1:
            yield f"{count} candidates were tested on those rows, so that interval is optimistic."
        if search.cut_short:
            yield "The time ran out on a faster one: add --resume to finish it."
        if all(loss.most <= budget for loss in losses.measured):
            yield "That confirms the budget."
        else:
            needed = max(loss.rows_needed(budget) for loss in losses.measured)
            yield "That is too few rows to tell whether it keeps the budget" + (
                f": at this loss, about {10 * math.ceil(needed / 10)} held-out rows would do."
                if needed < math.inf
                else "."
            )

    def plot(self, path: Path) -> None:
        search, figure = self.search, Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="speed-up over the plain sampler")
        measure = search.evaluator.objective.measure
        axes.set_ylabel(f"points lost in {measure},\nor to repeats if more", parse_math=False)
        points: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        for run in search.journal.candidates:
            if run.outcomes:
                place = self._speed_up(run), search.loss(run).points
                points[search.is_complete(run)].append(place)

        def draw(places: Sequence[tuple[float, float]], style: str, **how: Any) -> None:
            axes.plot([x for x, _ in places], [y for _, y in places], style, **how)

        draw(points[False], "x", color="grey", label="dropped early")
        draw(points[True], "o", color="C0", label="all the search's rows")
        line = frontier(points[True] + points[False])
        draw(line, "-", color="black", linewidth=1, label="frontier (rough at ×)")
        axes.axhline(search.budget, color="C3", linestyle="--", label="budget")
        if self.winner:
            loss, speed_up = max(self.winner.loss.measured), self._speed_up(self.winner.run)
            draw([(speed_up, loss.least), (speed_up, loss.most)], "-_", color="C1")
            draw(
                [(speed_up, loss.points)], "*", color="C1", markersize=14, label="winner, held out"
            )
        axes.set_yscale("symlog", linthresh=max(1, 2 * search.budget))
        axes.yaxis.set_major_formatter("{x:g}")
        save_speed_up_plot(figure, path)

    def _speed_up(self, run: Run) -> float:
        return self.search.evaluator.plain.seconds_per_row / run.seconds_per_row


def frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The pairs of speed and loss that no other beats in both, slowest first."""
    best: list[tuple[float, float]] = []
    for speed, loss in sorted(points, key=lambda point: (-point[0], point[1])):
        if not best or loss < best[-1][1]:
            best.append((speed, loss))
    return best[::-1]


def _in_points(loss: Loss) -> str:
    return f"{loss.points:.2f} points (95% interval {loss.least:.2f} to {loss.most:.2f})"
