"""Optuna proposes settings. A candidate runs until it is clearly too slow or too wrong."""

import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import optuna
from optuna.trial import create_trial

from jax_slowfast.config.settings import Settings
from jax_slowfast.errors import InputError
from jax_slowfast.io.progress import progress
from jax_slowfast.io.terminal import notice
from jax_slowfast.tuning.evaluator import FEWEST_ROWS, Evaluator, OutOfTime
from jax_slowfast.tuning.journal import Journal, Run
from jax_slowfast.tuning.loss import Losses
from jax_slowfast.tuning.space import STATIC, Point, Space

PLAIN_ENDS, SEARCH_ENDS = 0.5, 0.9
"""As shares of the time limit."""
TOO_SLOW = 1.3
"""A candidate is dropped at this multiple of the leader's time on the same rows."""
MOST_MISSES = 4
"""Candidates that may fail on the held-out rows. Each test makes a false pass more likely."""


class HeldOut(NamedTuple):
    """A candidate's result on the held-out rows."""

    settings: Settings
    run: Run
    loss: Losses


@dataclass
class Search:
    evaluator: Evaluator
    space: Space
    journal: Journal
    budget: float
    """In points."""
    began: float
    time_limit: float
    """In seconds from `began`, which is on the monotonic clock."""
    cut_short: bool = field(default=False, init=False)
    """Whether the time ran out on the held-out rows."""

    def run(self, trials: int) -> HeldOut | None:
        """The fastest candidate that kept the budget on the held-out rows too."""
        self._run_plain()
        with suppress(OutOfTime):
            self._retry_dropped()
            self._explore(trials)
        tested = filter(None, map(self._confirm, self.leaders()))
        return next((result for result in tested if result.loss.points <= self.budget), None)

    def loss(self, candidate: Run) -> Losses:
        return self.evaluator.loss(candidate, self.evaluator.rows(held_out=False))

    def is_complete(self, candidate: Run) -> bool:
        return len(candidate.outcomes) == len(self.evaluator.rows(held_out=False))

    def leaders(self) -> list[Run]:
        """The candidates that cleared the budget on all the search's rows, fastest first."""
        complete = filter(self.is_complete, self.journal.candidates)
        cleared = (run for run in complete if self.loss(run).clears(self.budget))
        plain = self.evaluator.plain
        faster = (run for run in cleared if run.seconds_per_row < plain.seconds_per_row)
        return sorted(faster, key=lambda run: run.seconds_per_row)

    def _deadline(self, share: float) -> float:
        return self.began + share * self.time_limit

    def _search_ends(self) -> float:
        """Early enough for the leader to do the held-out rows, with a margin of 50%."""
        rows = len(self.evaluator.rows(held_out=True))
        needed = max((1.5 * rows * run.seconds_per_row for run in self.leaders()[:1]), default=0)
        return min(self._deadline(SEARCH_ENDS), self._deadline(1) - needed)

    def _run_plain(self) -> None:
        evaluator, plain = self.evaluator, self.evaluator.plain
        if not self.journal.candidates:  # More rows would make the earlier ones incomparable.
            with suppress(OutOfTime):
                evaluator.run_plain(self.space.plain, self._deadline(PLAIN_ENDS), self.journal.save)
        done, failed = len(plain.outcomes), plain.outcomes.count(None)
        if failed:
            reason = f": {evaluator.failure}" if evaluator.failure else ""
            notice(f"note: {failed} rows are left out, as they fail{reason}")
        if out_of_time := done < len(evaluator.order):
            notice(
                f"note: the plain sampler had time for {done} of the {len(evaluator.order)} rows"
            )
        if done - failed < FEWEST_ROWS:
            advice = "; raise --time-limit, and add --resume" if out_of_time else ""
            raise InputError(f"too few rows have an answer from the plain sampler{advice}")
        if (points := evaluator.plain_points()) <= self.budget:
            found = evaluator.objective.plain_result.format(points)
            raise InputError(
                f"{found}, so any settings would keep the budget: "
                "check --gen-length and --raw, or try --block-length 32"
            )

    def _retry_dropped(self) -> None:
        """Goes on with the candidates that a smaller budget dropped."""
        dropped = (c for c in self.journal.candidates if c.outcomes and not self.is_complete(c))
        for run in sorted(dropped, key=lambda run: run.seconds_per_row):
            if not self._is_beaten(run, self.leaders()):
                self._try(run)
                self.journal.save()

    def _explore(self, trials: int) -> None:
        candidates, usage = self.journal.candidates, self.evaluator.generator.usage
        study, compiled_before = self._study(), usage.compile_seconds
        began, longest_compile = time.monotonic(), 0.0
        numbers = range(len(candidates), trials)
        for number in progress(
            numbers, title="search", total=trials, initial=numbers.start, unit="trial"
        ):
            compiling, now = usage.compile_seconds, time.monotonic()
            no_time_to_compile = now + longest_compile > self._search_ends()
            mostly_compiling = 2 * (compiling - compiled_before) > now - began
            is_start = number < len(self.space.starts)
            if candidates and (no_time_to_compile or (mostly_compiling and not is_start)):
                study.enqueue_trial(self._compiled_shape(number))
            elif is_start:
                study.enqueue_trial(self.space.starts[number])
            trial = study.ask()
            candidates.append(self._try(Run(point=self.space.draw(trial))))
            study.tell(trial, self._cost(candidates[-1]))
            self.journal.save()
            longest_compile = max(longest_compile, usage.compile_seconds - compiling)

    def _study(self) -> optuna.Study:
        """A study that knows the journal's candidates."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = (self.evaluator.seed + len(self.journal.candidates)) % 2**32
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        for run in self.journal.candidates:
            ranges = {name: self.space.ranges[name] for name in run.point}
            cost = self._cost(run)
            study.add_trial(create_trial(params=run.point, distributions=ranges, value=cost))
        return study

    def _compiled_shape(self, number: int) -> Point:
        """The static settings of one of the two best so far, which need no new program."""
        shapes: dict[object, Point] = {}
        for run in sorted(self.journal.candidates, key=self._cost):
            shape = {name: run.point[name] for name in STATIC if name in run.point}
            shapes.setdefault(self.space.program(run.point), shape)
        return random.Random(number).choice(list(shapes.values())[:2])

    def _try(self, run: Run) -> Run:
        rows, settings = self.evaluator.rows(held_out=False), self.space.settings(run.point)
        leaders = self.leaders()
        try:
            for _ in self.evaluator.rounds(run, settings, rows, self._search_ends()):
                if self._is_beaten(run, leaders):
                    break
        except InputError as error:  # Its KV cache may not fit in memory, for one.
            notice(f"note: a candidate cannot run: {error}")
        return run

    def _is_beaten(self, run: Run, leaders: list[Run]) -> bool:
        rounds, all_rows = len(run.seconds), len(self.evaluator.rows(held_out=False))
        limits = (TOO_SLOW * sum(leader.seconds[:rounds]) for leader in leaders[:1])
        slow = any(sum(run.seconds) > limit for limit in limits)
        return slow or self.loss(run).is_hopeless(self.budget, all_rows)

    def _cost(self, candidate: Run) -> float:
        """What Optuna minimises. A candidate that misses the budget is behind all that do not."""
        if not candidate.outcomes:
            return math.inf
        loss = self.loss(candidate)
        return math.log(candidate.seconds_per_row) + (
            0 if loss.clears(self.budget) else 100 + loss.points
        )

    def _confirm(self, candidate: Run) -> HeldOut | None:
        """None if there is no time for it, or the held-out rows have been used too often."""
        tried = self.journal.held_out
        rows, settings = self.evaluator.rows(held_out=True), self.space.settings(candidate.point)
        run = next((run for run in tried if self.space.settings(run.point) == settings), None)
        if run is None:
            misses = sum(self.evaluator.loss(run, rows).points > self.budget for run in tried)
            if misses >= MOST_MISSES:
                return None
            run = Run(point=candidate.point)
        try:
            for _ in self.evaluator.rounds(run, settings, rows, self._deadline(1)):
                if len(run.seconds) == 1:
                    tried.append(run)
                self.journal.save()
        except OutOfTime:
            self.cut_short = True
            return None
        return HeldOut(settings, run, self.evaluator.loss(run, rows))
