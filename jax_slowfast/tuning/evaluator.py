"""Runs a candidate on rows, and measures its loss against the plain sampler's answers."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

import numpy as np

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request, Result
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.wording import has_repeat
from jax_slowfast.io.progress import progress
from jax_slowfast.jobs.tally import Tally
from jax_slowfast.tuning.journal import Run
from jax_slowfast.tuning.loss import Loss, Losses
from jax_slowfast.tuning.objectives import Objective, Outcome, baseline_score, score_of

FEWEST_ROWS = 6
HELD_OUT_EVERY = 3


class OutOfTime(Exception):
    pass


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
        return 100 * fmean(baseline_score(self.plain.outcomes[row]) for row in self._answered())

    def rows(self, *, held_out: bool) -> list[int]:
        numbered = enumerate(self._answered())
        return [row for n, row in numbered if (n % HELD_OUT_EVERY == 1) == held_out]

    def rounds(
        self, run: Run, settings: Settings, rows: Sequence[int], deadline: float
    ) -> Iterator[None]:
        """Continues `run` on `rows`, and yields after each round. A round cut short is lost."""
        rows = rows[len(run.outcomes) :]
        # A short round would get a smaller batch, and so compile another program.
        for part in np.array_split(rows, max(1, len(rows) // self.round_size)) if rows else []:
            self._round(run, settings, [self.order[row] for row in part], deadline)
            yield

    def loss(self, run: Run, rows: Sequence[int]) -> Losses:
        """On as many of `rows` as the run has done."""
        rows = rows[: len(run.outcomes)]
        plain = [self.plain.outcomes[row] for row in rows]
        score = Loss.of([*map(score_of, run.outcomes, plain)], [*map(score_of, plain, plain)])
        if not (run.knows_repeats and self.plain.knows_repeats):
            return Losses(score, None)
        clean = [not repeat for repeat in run.repeats]
        return Losses(score, Loss.of(clean, [not self.plain.repeats[row] for row in rows]))

    def _answered(self) -> list[int]:
        return [row for row, outcome in enumerate(self.plain.outcomes) if outcome is not None]

    def _round(self, run: Run, settings: Settings, asked: list[int], deadline: float) -> None:
        tally, ascending = Tally(self.generator), sorted(asked)
        texts: list[str] = []

        def answer(requests: Sequence[Request], settings: Settings) -> list[Result]:
            results, coming = [], self.generator.generate_many(requests, settings, raw=self.raw)
            for result in tally.measure(coming):
                self.failure = result.error or self.failure
                results.append(result)
                if time.monotonic() > deadline:
                    raise OutOfTime
            results.sort(key=lambda result: result.index)
            texts.extend(result.text for result in results)
            return results

        if time.monotonic() > deadline:
            raise OutOfTime
        found = self.objective.ask(ascending, settings, answer)
        outcomes: dict[int, Outcome] = dict(zip(ascending, found, strict=True))
        flags, requests = map(has_repeat, texts), self.objective.requests
        repeats = {row: any([*islice(flags, len(requests[row]))]) for row in ascending}
        run.outcomes.extend(outcomes[row] for row in asked)
        run.repeats.extend(repeats[row] for row in asked)
        run.seconds.append(tally.seconds)
