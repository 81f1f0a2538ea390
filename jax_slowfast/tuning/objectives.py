"""What a search must not lose: agreement with the plain sampler, or a benchmark's score."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, Protocol

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.request import Request, Result
from jax_slowfast.errors import InputError
from jax_slowfast.jobs.fingerprints import digest

if TYPE_CHECKING:  # Agreement needs no harness.
    from jax_slowfast.evaluation.prompt_set import PromptSet

Answer = Callable[[Sequence[Request], Settings], list[Result]]
Outcome = float | str | None
"""A score from 0 to 1, or a digest of the answer. None where a request failed."""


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
        self.requests = list({repr(replace(each, id=0)): [each] for each in requests}.values())

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        results = answer([self.requests[row][0] for row in rows], settings)
        return [None if result.error else digest(result.text.strip()) for result in results]


class TaskScore:
    """The problems of some benchmarks, pooled, each scored by its own main metric."""

    plain_result = "The plain sampler scores {:.1f}"

    def __init__(self, prompt_sets: Sequence[PromptSet], plain: Settings) -> None:
        self.measure = "score on " + ", ".join(prompts.suite.name for prompts in prompt_sets)
        self._problems: list[tuple[PromptSet, Any]] = []
        self.requests: list[list[Request]] = []
        for prompts in prompt_sets:
            if prompts.is_likelihood:
                raise InputError(
                    f"{prompts.suite.name} is a likelihood task, which uses no sampler"
                )
            prompts.settings(plain)  # This refuses a mix of kinds.
            requests = (row.request for row in prompts)
            for prompted in prompts.problems():
                self._problems.append((prompts, prompted))
                self.requests.append(
                    list(islice(requests, sum(i.repeats for i in prompted.instances)))
                )

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        by_task = groupby(rows, lambda row: self._problems[row][0])
        return [
            each
            for prompts, own in by_task
            for each in self._score(prompts, [*own], settings, answer)
        ]

    def _score(
        self, prompts: PromptSet, rows: list[int], settings: Settings, answer: Answer
    ) -> list[Outcome]:
        from jax_slowfast.evaluation.scores import Scores

        requests = [request for row in rows for request in self.requests[row]]
        answers = (
            {"error": result.error} if result.error else {"text": result.text}
            for result in answer(requests, prompts.settings(settings))
        )
        # Made anew, since scoring stores the answers in a problem's instances.
        prompted = (self._problems[row][1] for row in rows)
        scorer = Scores()
        samples = list(
            scorer.add((p.problem.with_prompt(p.context, prompts.chat) for p in prompted), answers)
        )
        scores = scorer.by_row(scorer.main_metric(prompts.suite.metric))
        if scores is None or not all(0 <= score <= 1 for score in scores):
            raise InputError(f"{prompts.suite.name} has no score from 0 to 1 for each row")
        return [None if "error" in s else score for s, score in zip(samples, scores, strict=True)]
