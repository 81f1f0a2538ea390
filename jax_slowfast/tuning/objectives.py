"""What a search must not lose: agreement with the plain sampler, or a benchmark's score."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Protocol

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.request import Request, Result
from jax_slowfast.errors import InputError
from jax_slowfast.jobs.fingerprints import digest

if TYPE_CHECKING:  # Agreement needs no harness.
    from jax_slowfast.evaluation.prompt_set import Problem, PromptSet

Answer = Callable[[Sequence[Request], Settings], list[Result]]
Outcome = float | str | None
"""A score from 0 to 1, or a digest of the answer. None where a request failed."""

log = logging.getLogger(__name__)


class Objective(Protocol):
    measure: str
    plain_result: str
    """A sentence on the plain sampler's result, with a place for its points."""
    requests: list[list[Request]]
    """For each row."""

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        """The outcome of each of `rows`, which are in ascending order."""


def score_of(outcome: Outcome, plain: Outcome) -> float:
    """From 0 to 1, given the plain sampler's outcome on the same row."""
    return outcome if isinstance(outcome, float) else float(outcome == plain)


def baseline_score(plain: Outcome) -> float:
    """The plain sampler's score, or 1 for an answer that is not empty."""
    return plain if isinstance(plain, float) else float(plain != digest(""))


class Agreement:
    """An answer counts if it equals the plain sampler's. That bounds the loss in any score."""

    measure = "agreement with the plain sampler"
    plain_result = "The plain sampler gives {:.1f}% of the rows an answer that is not empty"

    def __init__(self, requests: Iterable[Request]) -> None:
        # A prompt that came twice could be both searched on and held out.
        self.requests = list(
            {repr(replace(request, id=0)): [request] for request in requests}.values()
        )

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        results = answer([self.requests[row][0] for row in rows], settings)
        return [None if result.error else digest(result.text.strip()) for result in results]


class TaskScore:
    """The problems of some benchmarks, pooled, each scored by its own main metric."""

    plain_result = "The plain sampler scores {:.1f}"

    def __init__(self, prompt_sets: Sequence[PromptSet], plain: Settings) -> None:
        self.measure = "score on " + ", ".join(prompts.name for prompts in prompt_sets)
        self._named: set[str] = set()
        """The tasks whose filter a notice has named."""
        self._problems: list[tuple[PromptSet, Problem]] = []
        self.requests: list[list[Request]] = []
        for prompts in prompt_sets:
            if prompts.is_likelihood:
                raise InputError(f"{prompts.name} is a likelihood task, which uses no sampler")
            prompts.settings(plain)  # This refuses a mix of kinds.
            self._problems += [(prompts, problem) for problem in prompts.problems()]
            self.requests += prompts.requests()

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        outcomes = []
        for prompts, task_rows in groupby(rows, lambda row: self._problems[row][0]):
            outcomes += self._score(prompts, [*task_rows], settings, answer)
        return outcomes

    def _score(
        self, prompts: PromptSet, rows: list[int], settings: Settings, answer: Answer
    ) -> list[Outcome]:
        from jax_slowfast.evaluation.scores import Scores

        requests = [request for row in rows for request in self.requests[row]]
        answers = (
            {"error": result.error} if result.error else {"text": result.text}
            for result in answer(requests, prompts.settings(settings))
        )
        scorer = Scores(prompts.benchmark)
        samples = list(scorer.add((self._problems[row][1] for row in rows), answers))
        scores = scorer.by_row(scorer.main_metric())
        if prompts.name not in self._named and (others := scorer.other_filters()):
            self._named.add(prompts.name)
            log.warning(
                "%s is scored by %s; slowfast evaluate also shows %s, which may differ widely",
                *(prompts.name, scorer.main_metric(), " and ".join(others)),
            )
        if not (scores and all(0 <= score <= 1 for score in scores)):
            raise InputError(f"{prompts.name} has no score from 0 to 1 for each row")
        return [None if "error" in s else score for s, score in zip(samples, scores, strict=True)]
