"""The rows that settings are judged on, and what an answer to one is worth."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, Protocol

from jax_slowfast.errors import InputError
from jax_slowfast.jobs.job import digest

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.engine.request import Request, Result
    from jax_slowfast.evaluation.trial import Exam

    Answer = Callable[[Sequence[Request], Settings], list[Result]]

Outcome = float | str | None
"""A score from 0 to 1, or a digest of the answer. None where a request failed."""


class Questions(Protocol):
    measure: str
    standing: str
    """What the plain sampler achieves, with a place for its points."""
    requests: list[list[Request]]
    """Each row's."""

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        """The outcome of each of `rows`, which are in ascending order."""


def mark(outcome: Outcome, plain: Outcome) -> float:
    return outcome if isinstance(outcome, float) else float(outcome == plain)


def worth(plain: Outcome) -> float:
    return plain if isinstance(plain, float) else float(plain != digest(""))


class Prompts:
    """An answer counts if it is the plain sampler's, to the letter. No score can lose more."""

    measure = "agreement with the plain sampler"
    standing = "The plain sampler gives {:.1f}% of the rows an answer that is not empty"

    def __init__(self, requests: Iterable[Request]) -> None:
        # A prompt that came twice could be both searched on and held out.
        self.requests = list({repr(replace(each, id=0)): [each] for each in requests}.values())

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        results = answer([self.requests[row][0] for row in rows], settings)
        return [None if result.error else digest(result.text.strip()) for result in results]


class Tasks:
    """The problems of some benchmarks, pooled, each marked by its own main metric."""

    standing = "The plain sampler scores {:.1f}"

    def __init__(self, exams: Sequence[Exam], plain: Settings) -> None:
        self.measure = "score on " + ", ".join(exam.suite.name for exam in exams)
        self._problems: list[tuple[Exam, Any]] = []
        self.requests: list[list[Request]] = []
        for exam in exams:
            if exam.scores:
                raise InputError(f"{exam.suite.name} is a likelihood task, which uses no sampler")
            exam.settings(plain)  # This refuses a mix of kinds.
            requests = (row.request for row in exam)
            for posed in exam.posed_again():
                self._problems.append((exam, posed))
                self.requests.append(
                    list(islice(requests, sum(i.repeats for i in posed.instances)))
                )

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        by_exam = groupby(rows, lambda row: self._problems[row][0])
        return [
            each for exam, own in by_exam for each in self._marks(exam, [*own], settings, answer)
        ]

    def _marks(
        self, exam: Exam, rows: list[int], settings: Settings, answer: Answer
    ) -> list[Outcome]:
        from jax_slowfast.evaluation.scores import Marks

        requests = [request for row in rows for request in self.requests[row]]
        answers = (
            {"error": result.error} if result.error else {"text": result.text}
            for result in answer(requests, exam.settings(settings))
        )
        # Anew, since marking leaves its answers in a posed problem.
        posed = (self._problems[row][1] for row in rows)
        marks = Marks()
        samples = list(marks.add((p.problem.pose(p.context, exam.chat) for p in posed), answers))
        scores = marks.by_row(marks.main_metric(exam.suite.metric))
        if scores is None or not all(0 <= score <= 1 for score in scores):
            raise InputError(f"{exam.suite.name} has no score from 0 to 1 for each row")
        return [None if "error" in s else score for s, score in zip(samples, scores, strict=True)]
