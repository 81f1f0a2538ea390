"""Runs a candidate on rows, and measures its loss against the plain sampler's answers."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request, Result
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.io.progress import progress
from jax_slowfast.jobs.tally import Tally
from jax_slowfast.tuning.journal import Run
from jax_slowfast.tuning.objectives import Objective, Outcome, baseline_score, score_of

FEWEST_ROWS = 6
HELD_OUT_EVERY = 3


class OutOfTime(Exception):
    pass


class Loss(NamedTuple):
    """Points lost against the plain sampler on the same rows, with the paired 95% interval."""

    points: float
    least: float
    most: float
    rows: int
    gains: float
    """The summed gain on the rows that scored better."""

    def clears(self, budget: float) -> bool:
        """Requires the whole interval within it, since the best of many is often lucky."""
        return self.most <= budget or self.points <= 0

    def is_hopeless(self, budget: float, all_rows: int) -> bool:
        """Whether the loss so far, less two standard errors, is over all rows' budget."""
        return self.points * self.rows - 200 * math.sqrt(self.gains) > budget * all_rows


@dataclass
class Evaluator:
    """Rows are shuffled. Only those that the plain sampler finished in time are used."""

    generator: Generator
    objective: Objective
    raw: bool
    plain: Run
    seed: int
    limit: int

    def __post_init__(self) -> None:
        count = len(self.objective.requests)
        self.order = random.Random(self.seed).sample(range(count), count)[: self.limit]
        if len(self.order) < FEWEST_ROWS:
            raise InputError(
                f"tune needs at least {FEWEST_ROWS} different rows, and a few hundred to be sure "
                f"of anything: it has {len(self.order)}"
            )
        self.round_size = max(32, 2 * self.generator.most_slots * len(self.generator.plan.replicas))
        self.failure: str | None = None
        """Why the latest request that failed did so."""

    def run_plain(self, settings: Settings, deadline: float, save: Callable[[], None]) -> None:
        done, total = len(self.plain.outcomes), len(self.order)
        with progress(title="plain sampler", total=total, initial=done) as bar:
            for _ in self.rounds(self.plain, settings, range(total), deadline):
                save()
                bar.update(len(self.plain.outcomes) - bar.n)

    def plain_points(self) -> float:
        """The plain sampler's score, or its share of answers with text."""
        return 100 * fmean(baseline_score(each) for each in self.plain.outcomes if each is not None)

    def rows(self, *, held_out: bool) -> list[int]:
        answered = (row for row, each in enumerate(self.plain.outcomes) if each is not None)
        return [row for n, row in enumerate(answered) if (n % HELD_OUT_EVERY == 1) == held_out]

    def rounds(
        self, run: Run, settings: Settings, rows: Sequence[int], deadline: float
    ) -> Iterator[None]:
        """Continues `run` on `rows`, and yields after each round. A round cut short is lost."""
        rows = rows[len(run.outcomes) :]

        def answer(requests: Sequence[Request], settings: Settings) -> list[Result]:
            results, coming = [], self.generator.generate_many(requests, settings, raw=self.raw)
            for result in tally.measure(coming):
                self.failure = result.error or self.failure
                results.append(result)
                if time.monotonic() > deadline:
                    raise OutOfTime
            return sorted(results, key=lambda result: result.index)

        # No round is short, since a short input gets a smaller batch, and so another program.
        parts = np.array_split(rows, max(1, len(rows) // self.round_size)) if rows else []
        for part in parts:
            asked, tally = [self.order[row] for row in part], Tally(self.generator)
            if time.monotonic() > deadline:
                raise OutOfTime
            found = self.objective.ask(sorted(asked), settings, answer)
            outcomes: dict[int, Outcome] = dict(zip(sorted(asked), found, strict=True))
            run.outcomes += [outcomes[each] for each in asked]
            run.seconds.append(tally.seconds)
            yield

    def loss(self, run: Run, rows: Sequence[int]) -> Loss:
        """On as many of `rows` as the run has done."""
        plain = [self.plain.outcomes[row] for row in rows[: len(run.outcomes)]]
        theirs, ours = list(map(score_of, plain, plain)), list(map(score_of, run.outcomes, plain))
        lost = paired_difference(theirs, ours)
        gains = sum(max(0, a - b) for a, b in zip(ours, theirs, strict=True))
        return Loss(100 * lost["mean"], 100 * lost["low"], 100 * lost["high"], len(ours), gains)
