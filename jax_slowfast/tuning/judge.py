"""Runs settings on rows, and holds them against the plain sampler's answers."""

from __future__ import annotations

import math
import random
import time
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.io.progress import progress
from jax_slowfast.tuning.questions import mark, worth

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.engine.generator import Generator
    from jax_slowfast.engine.request import Request, Result
    from jax_slowfast.tuning.journal import Run
    from jax_slowfast.tuning.questions import Outcome, Questions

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
    """What the rows that came out better add up to, in rows."""

    def clears(self, budget: float) -> bool:
        """By its whole interval, since the fastest of many candidates is often a lucky one."""
        return self.most <= budget or self.points <= 0

    def is_hopeless(self, budget: float, all_rows: int) -> bool:
        """Whether more is lost than all rows may lose, beyond the chance that the gains show."""
        return self.points * self.rows - 200 * math.sqrt(self.gains) > budget * all_rows


@dataclass
class Judge:
    """Rows count in a shuffled order, of which the plain sampler answers as many as it can."""

    generator: Generator
    questions: Questions
    raw: bool
    plain: Run
    seed: int
    limit: int

    def __post_init__(self) -> None:
        count = len(self.questions.requests)
        self.order = random.Random(self.seed).sample(range(count), count)[: self.limit]
        if len(self.order) < FEWEST_ROWS:
            raise InputError(
                f"tune needs at least {FEWEST_ROWS} different rows, and a few hundred to be sure "
                f"of anything: it has {len(self.order)}"
            )
        self.round_size = max(32, 2 * self.generator.most_slots * len(self.generator.plan.replicas))
        self.failure: str | None = None
        """Why the latest request that failed did so."""

    def answer_plainly(self, settings: Settings, deadline: float, save: Callable[[], None]) -> None:
        done, total = len(self.plain.outcomes), len(self.order)
        with progress(title="plain sampler", total=total, initial=done) as bar:
            for _ in self.rounds(self.plain, settings, range(total), deadline):
                save()
                bar.update(len(self.plain.outcomes) - bar.n)

    def plain_points(self) -> float:
        """The plain sampler's score, or its share of answers with text."""
        return 100 * fmean(worth(each) for each in self.plain.outcomes if each is not None)

    def rows(self, *, held_out: bool) -> list[int]:
        answered = (row for row, each in enumerate(self.plain.outcomes) if each is not None)
        return [row for n, row in enumerate(answered) if (n % HELD_OUT_EVERY == 1) == held_out]

    def rounds(
        self, run: Run, settings: Settings, rows: Sequence[int], deadline: float
    ) -> Iterator[None]:
        """Takes `run` on through `rows`, a round before each yield. One that is cut is left out."""
        rows, seconds = rows[len(run.outcomes) :], 0.0

        def answer(requests: Sequence[Request], settings: Settings) -> list[Result]:
            nonlocal seconds
            began, results = self.generator.usage.clock(), []
            for result in self.generator.generate_many(requests, settings, raw=self.raw):
                self.failure = result.error or self.failure
                results.append(result)
                if time.monotonic() > deadline:
                    raise OutOfTime
            seconds += self.generator.usage.clock() - began
            return sorted(results, key=lambda result: result.index)

        # No round is short, since a short input gets a smaller batch, and so another program.
        parts = np.array_split(rows, max(1, len(rows) // self.round_size)) if rows else []
        for part in parts:
            asked, seconds = [self.order[row] for row in part], 0.0
            if time.monotonic() > deadline:
                raise OutOfTime
            found = self.questions.ask(sorted(asked), settings, answer)
            outcomes: dict[int, Outcome] = dict(zip(sorted(asked), found, strict=True))
            run.outcomes += [outcomes[each] for each in asked]
            run.seconds.append(seconds)
            yield

    def loss(self, run: Run, rows: Sequence[int]) -> Loss:
        """On as many of `rows` as the run has done."""
        plain = [self.plain.outcomes[row] for row in rows[: len(run.outcomes)]]
        theirs, ours = list(map(mark, plain, plain)), list(map(mark, run.outcomes, plain))
        lost = paired_difference(theirs, ours)
        gains = sum(max(0, a - b) for a, b in zip(ours, theirs, strict=True))
        return Loss(100 * lost["mean"], 100 * lost["low"], 100 * lost["high"], len(ours), gains)
