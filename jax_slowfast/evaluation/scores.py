"""Scores answers by a task's own filters and metrics, with the standard error."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from numbers import Real
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean

from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.attempts import ballot
from jax_slowfast.evaluation.requests import response_of
from jax_slowfast.evaluation.tasks import Prompted
from jax_slowfast.io.tables import Row

FILTERED_TOGETHER = 64


class Scores:
    """Each metric's value for each problem, which is all that a run keeps in memory."""

    def __init__(self, n: int = 1) -> None:
        self.n = n
        """Answers to each request. A problem is scored once with each, and has their mean."""
        self.ballots: dict[str, list[str | None]] = defaultdict(list)
        """What each of those answers votes for, under each metric."""
        self._values: dict[str, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self.failures = 0
        """Answers on which the task's own scorer failed."""

    def add(self, prompted: Iterable[Prompted], answers: Iterator[Row]) -> Iterator[Row]:
        """Scores problems by their answers, which come in the same order. Yields the samples."""
        for task, own in groupby(prompted, lambda each: each.problem.task):
            # The harness would filter all of a task's at once, and some filters are slow to set up.
            while problems := list(islice(own, max(1, FILTERED_TOGETHER // self.n))):
                some, errors = zip(
                    *(pair for each in problems for pair in self._attempts(each, answers)),
                    strict=True,
                )
                task._instances = [instance for each in some for instance in each.instances]
                task.apply_filters()
                for number, sample in enumerate(map(self._sample, some, errors)):
                    yield sample | ({"sample": number % self.n} if self.n > 1 else {})

    def _attempts(
        self, prompted: Prompted, answers: Iterator[Row]
    ) -> Iterator[tuple[Prompted, str | None]]:
        """The problem with each of its n sets of responses, and the error if one of them failed."""
        own = list(islice(answers, self.n * sum(each.repeats for each in prompted.instances)))
        for sample in range(self.n):
            instances = [replace(each, resps=[], filtered_resps={}) for each in prompted.instances]
            error = _respond(instances, iter(own[sample :: self.n]))
            yield prompted._replace(instances=instances), error

    def _sample(self, prompted: Prompted, error: str | None) -> Row:
        (task, number, doc), context, instances = prompted
        metrics, extracted = {}, {}
        for name in instances[0].filtered_resps:
            extracted[name] = [instance.filtered_resps[name] for instance in instances]
            try:
                found = task.process_results(doc, extracted[name])
            except Exception as failure:  # The answer is stored, so a crash would come every time.
                self.failures += error is None
                error = error or f"cannot score the answer: {type(failure).__name__}: {failure}"
                found = {metric: 0 for metric in task.aggregation() if _is_mean(task, metric)}
            for metric, value in found.items():
                if _is_mean(task, metric):
                    value = metrics[f"{metric},{name}"] = 0.0 if error else float(value)
                self._values[f"{metric},{name}"][task].append(value)
                if self.n > 1:
                    vote = None if error else ballot(task, metric, extracted[name])
                    self.ballots[f"{metric},{name}"].append(vote)
        return {
            "task": task.task_name,
            "doc_id": number,
            "doc": doc,
            "prompt": context,
            "target": task.doc_to_target(doc),
            "responses": [response for instance in instances for response in instance.resps],
            "extracted": extracted,
            "metrics": metrics,
            **({"error": error} if error else {}),
        }

    def main_metric(self, preferred: str | None) -> str:
        """By default the first that is a mean over rows, since only those can be compared."""
        if not self._values:
            raise InputError("the task gave no metric for these rows")
        if preferred in self._values:
            return preferred
        return next(filter(self.by_row, self._values), next(iter(self._values)))

    def by_row(self, key: str) -> list[float] | None:
        attempts = self.attempts(key)
        return None if attempts is None else [statistics.fmean(each) for each in attempts]

    def attempts(self, key: str) -> list[list[float]] | None:
        """Each problem's n values, if the metric is a mean of them."""
        tasks = self._values[key]
        if not all(_is_mean(task, key.rpartition(",")[0]) for task in tasks):
            return None
        values = [value for values in tasks.values() for value in values]
        return [values[start : start + self.n] for start in range(0, len(values), self.n)]

    def figures(self, main: str) -> Row:
        """A group's score weighs each subtask by its rows."""
        by_task = {
            key: {
                task.task_name: (
                    _aggregate(task, key.rpartition(",")[0], values),
                    len(values) // self.n,
                )
                for task, values in tasks.items()
            }
            for key, tasks in self._values.items()
        }
        metrics = {key: _weighted(list(parts.values())) for key, parts in by_task.items()}
        rows = self.by_row(main) or []
        return {
            "score": metrics[main],
            "stderr": statistics.stdev(rows) / math.sqrt(len(rows)) if len(rows) > 1 else None,
            "rows": sum(rows for _, rows in by_task[main].values()),
            "metric": main,
            "is_share": bool(rows) and all(0 <= value <= 1 for value in rows),
            "metrics": metrics,
            "subtasks": {
                name: {"score": _weighted([part]), "rows": part[1]}
                for name, part in by_task[main].items()
            },
        }


def _respond(instances: list[Instance], answers: Iterator[Row]) -> str | None:
    """Gives a problem's instances their responses, and returns the error if one failed."""
    error = None
    for instance in instances:
        blank = "" if instance.request_type == "generate_until" else (-1e30, False)
        for row in islice(answers, instance.repeats):
            error = error or row.get("error")
            instance.resps.append(blank if "error" in row else response_of(row))
    return error


def _is_mean(task: Any, metric: str) -> bool:
    return task.aggregation().get(metric, mean) is mean


def _aggregate(task: Any, metric: str, values: list[Any]) -> Any:
    try:
        return task.aggregation().get(metric, mean)(values)
    except OverflowError:  # The perplexity of a continuation that could not be scored.
        return None


def _weighted(parts: list[tuple[Any, int]]) -> float | None:
    if not all(isinstance(value, Real) and math.isfinite(value) for value, _ in parts):
        return None
    return sum(float(value) * rows for value, rows in parts) / sum(rows for _, rows in parts)
