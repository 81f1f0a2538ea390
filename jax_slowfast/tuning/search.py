"""Optuna proposes settings. A candidate runs until it is clearly too slow or too wrong."""

from __future__ import annotations

import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import optuna
from optuna.trial import create_trial

from jax_slowfast.commands.progress import progress
from jax_slowfast.commands.shell import notice
from jax_slowfast.errors import InputError
from jax_slowfast.tuning.journal import Run
from jax_slowfast.tuning.judge import FEWEST_ROWS, OutOfTime
from jax_slowfast.tuning.space import SHAPING

if TYPE_CHECKING:
    from jax_slowfast.settings import Settings
    from jax_slowfast.tuning.journal import Journal
    from jax_slowfast.tuning.judge import Judge, Loss
    from jax_slowfast.tuning.space import Point, Space

PLAIN_ENDS, SEARCH_ENDS = 0.5, 0.9
"""As shares of the time limit."""
TOO_SLOW = 1.3
"""Times the leader's seconds on the same rows."""
MOST_FINALISTS = 4


class Finalist(NamedTuple):
    """A candidate on the held-out rows."""

    settings: Settings
    run: Run
    loss: Loss


@dataclass
class Search:
    judge: Judge
    space: Space
    journal: Journal
    budget: float
    """In points."""
    began: float
    time_limit: float
    """In seconds from `began`, which is on the monotonic clock."""

    def run(self, trials: int) -> list[Finalist]:
        """Gives the finalists in the order of their trial. Only the last can be within budget."""
        self._answer_plainly()
        with suppress(OutOfTime):
            self._explore(trials)
        finalists: list[Finalist] = []
        with suppress(OutOfTime):
            for candidate in self.leaders()[:MOST_FINALISTS]:
                finalists.append(self._confirm(candidate.point))
                if finalists[-1].loss.points <= self.budget:
                    break
        return finalists

    def loss(self, candidate: Run) -> Loss:
        return self.judge.loss(candidate, self.judge.rows(held_out=False))

    def is_complete(self, candidate: Run) -> bool:
        return len(candidate.outcomes) == len(self.judge.rows(held_out=False))

    def leaders(self) -> list[Run]:
        """The candidates that cleared the budget on all the search's rows, fastest first."""
        complete = filter(self.is_complete, self.journal.candidates)
        cleared = (each for each in complete if self.loss(each).clears(self.budget))
        faster = (each for each in cleared if each.pace < self.judge.plain.pace)
        return sorted(faster, key=lambda each: each.pace)

    def _deadline(self, share: float) -> float:
        return self.began + share * self.time_limit

    def _answer_plainly(self) -> None:
        judge, plain = self.judge, self.judge.plain
        if not self.journal.candidates:  # More rows would make the earlier ones incomparable.
            with suppress(OutOfTime):
                judge.answer_plainly(
                    self.space.plain, self._deadline(PLAIN_ENDS), self.journal.save
                )
        done, failed = len(plain.outcomes), plain.outcomes.count(None)
        if failed:
            notice(f"note: {failed} rows are left out, as they fail" + _because(judge.failure))
        if done < len(judge.order):
            notice(f"note: the plain sampler had time for {done} of the {len(judge.order)} rows")
        if done - failed < FEWEST_ROWS:
            advice = "; raise --time-limit, and add --resume" * (done < len(judge.order))
            raise InputError(f"too few rows have an answer from the plain sampler{advice}")

    def _explore(self, trials: int) -> None:
        candidates, usage = self.journal.candidates, self.judge.generator.usage
        study, compiled_before = self._study(), usage.compile_seconds
        began, deadline, longest_compile = time.monotonic(), self._deadline(SEARCH_ENDS), 0.0
        numbers = range(len(candidates), trials)
        for number in progress(
            numbers, title="search", total=trials, initial=numbers.start, unit="trial"
        ):
            compiling, now = usage.compile_seconds, time.monotonic()
            if candidates and (
                now + longest_compile > deadline
                or (
                    number >= len(self.space.starts)
                    and 2 * (compiling - compiled_before) > now - began
                )
            ):
                study.enqueue_trial(self._compiled_shape(number))
            elif number < len(self.space.starts):
                study.enqueue_trial(self.space.starts[number])
            trial = study.ask()
            candidates.append(self._try(self.space.draw(trial), deadline))
            study.tell(trial, self._cost(candidates[-1]))
            self.journal.save()
            longest_compile = max(longest_compile, usage.compile_seconds - compiling)

    def _study(self) -> optuna.Study:
        """A study that knows the journal's candidates."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = (self.judge.seed + len(self.journal.candidates)) % 2**32
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        for each in self.journal.candidates:
            ranges = {name: self.space.ranges[name] for name in each.point}
            cost = self._cost(each)
            study.add_trial(create_trial(params=each.point, distributions=ranges, value=cost))
        return study

    def _compiled_shape(self, number: int) -> Point:
        """One of the two best so far, for a trial that needs no new program."""
        shapes: dict[object, Point] = {}
        for each in sorted(self.journal.candidates, key=self._cost):
            shape = {name: each.point[name] for name in SHAPING if name in each.point}
            shapes.setdefault(self.space.program(each.point), shape)
        return random.Random(number).choice(list(shapes.values())[:2])

    def _try(self, point: Point, deadline: float) -> Run:
        rows, settings, run = (
            self.judge.rows(held_out=False),
            self.space.settings(point),
            Run(point),
        )
        leader = next(iter(self.leaders()), None)
        try:
            for _ in self.judge.rounds(run, settings, rows, deadline):
                slow = leader and sum(run.seconds) > TOO_SLOW * sum(
                    leader.seconds[: len(run.seconds)]
                )
                if slow or self.loss(run).is_hopeless(self.budget, len(rows)):
                    break
        except InputError as error:  # Its store may not fit in memory, for one.
            notice(f"note: a candidate cannot run{_because(str(error))}")
            return Run(point)
        return run

    def _cost(self, candidate: Run) -> float:
        """What Optuna minimises. A candidate that misses the budget is behind all that do not."""
        if not candidate.outcomes:
            return math.inf
        loss = self.loss(candidate)
        return math.log(candidate.pace) + (0 if loss.clears(self.budget) else 100 + loss.points)

    def _confirm(self, point: Point) -> Finalist:
        rows, settings, run = self.judge.rows(held_out=True), self.space.settings(point), Run(point)
        list(self.judge.rounds(run, settings, rows, self._deadline(1)))
        return Finalist(settings, run, self.judge.loss(run, rows))


def _because(reason: str | None) -> str:
    return f": {reason}" if reason else ""
