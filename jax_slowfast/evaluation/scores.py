"""Scores answers by a task's own filters and metrics, with the standard error."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice, starmap
from numbers import Real
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean
from lm_eval.filters import build_filter_ensemble

from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.attempts import ballot, majority_vote, pass_at_k
from jax_slowfast.evaluation.paired import wilson_interval
from jax_slowfast.evaluation.prompt_set import Problem
from jax_slowfast.evaluation.requests import response_of
from jax_slowfast.evaluation.tasks.benchmarks import Benchmark
from jax_slowfast.io.tables import Row

FILTERED_TOGETHER = 64
"""Not one answer at a time, as some filters are slow to set up."""
NO_FILTER = {"name": "none", "filter": [{"function": "take_first"}]}
"""The harness's default."""


class Scores:
    """Each metric's value for each problem, which is all that a run keeps in memory."""

    def __init__(self, benchmark: Benchmark, n: int = 1) -> None:
        self.benchmark, self.n = benchmark, n
        """Answers to each request. A problem is scored once with each, and has their mean."""
        self._ballots: dict[str, list[str | None]] = defaultdict(list)
        """What each of those answers votes for, under each metric."""
        self._values: dict[str, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self.failures = 0
        """Answers on which the task's own scorer failed."""

    def add(self, problems: Iterable[Problem], answers: Iterator[Row]) -> Iterator[Row]:
        """Scores problems by their answers, which come in the same order. Yields the samples."""
        for task, group in groupby(problems, lambda problem: problem.task):
            while chunk := list(islice(group, max(1, FILTERED_TOGETHER // self.n))):
                attempts = [pair for problem in chunk for pair in self._answered(problem, answers)]
                _apply_filters(task, [i for problem, _ in attempts for i in problem.instances])
                for number, sample in enumerate(starmap(self._sample, attempts)):
                    yield sample | ({"sample": number % self.n} if self.n > 1 else {})

    def _answered(
        self, problem: Problem, answers: Iterator[Row]
    ) -> Iterator[tuple[Problem, str | None]]:
        """The problem with each of its n sets of responses, and the error if one of them failed."""
        rows = list(islice(answers, self.n * sum(i.repeats for i in problem.instances)))
        for sample in range(self.n):
            instances = [replace(i, resps=[], filtered_resps={}) for i in problem.instances]
            error = _respond(instances, iter(rows[sample :: self.n]))
            yield problem._replace(instances=instances), error

    def _sample(self, problem: Problem, error: str | None) -> Row:
        task, number, doc, context, instances = problem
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
                    vote = None if error else ballot(self.benchmark, task, metric, extracted[name])
                    self._ballots[f"{metric},{name}"].append(vote)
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

    def main_metric(self) -> str:
        """By default the first that is a mean over rows, since only those can be compared."""
        if not self._values:
            raise InputError("the task gave no metric for these rows")
        if self.benchmark.metric in self._values:
            return self.benchmark.metric
        return next(filter(self.by_row, self._values), next(iter(self._values)))

    def other_filters(self) -> list[str]:
        """Of the main metric."""
        metric, _, main = self.main_metric().rpartition(",")
        names = (key.rpartition(",") for key in self._values)
        return [name for other, _, name in names if other == metric and name != main]

    def by_row(self, key: str) -> list[float]:
        return [*map(statistics.fmean, self._attempts(key))]

    def _attempts(self, key: str) -> list[list[float]]:
        """Each problem's n values. Empty unless the metric is a mean of them."""
        tasks = self._values[key]
        if not all(_is_mean(task, key.rpartition(",")[0]) for task in tasks):
            return []
        values = [value for values in tasks.values() for value in values]
        return [values[start : start + self.n] for start in range(0, len(values), self.n)]

    def figures(self) -> Row:
        main = self.main_metric()
        rows, attempts = self.by_row(main), self._attempts(main)
        subtasks: Row = {
            task.task_name: {"score": _score(main, {task: values}), "rows": len(values) // self.n}
            for task, values in self._values[main].items()
        }
        metrics = {key: _score(key, tasks) for key, tasks in self._values.items()}
        figures: Row = {
            "score": metrics[main],
            "stderr": statistics.stdev(rows) / math.sqrt(len(rows)) if len(rows) > 1 else None,
            "rows": sum(subtask["rows"] for subtask in subtasks.values()),
            "metric": main,
            "is_share": bool(rows) and all(0 <= value <= 1 for value in rows),
            "metrics": metrics,
            "subtasks": subtasks,
        }
        # Where all rows score alike, a standard error of 0 would claim certainty.
        if figures["is_share"] and not figures["stderr"]:
            figures["interval"] = wilson_interval(statistics.fmean(rows), len(rows))
        if self.n > 1 and attempts:
            figures["pass_at_k"] = pass_at_k(attempts)
            figures["majority_vote"] = majority_vote(attempts, self._ballots[main])
        return figures


def _apply_filters(task: Any, instances: list[Instance]) -> None:
    """The task's own `apply_filters` needs all of its instances in memory at once."""
    for pipeline in task.config.filter_list or [NO_FILTER]:
        steps = [(step.pop("function"), step) for step in map(dict, pipeline["filter"])]
        build_filter_ensemble(pipeline["name"], steps).apply(instances)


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


def _score(key: str, tasks: dict[Any, list[Any]]) -> float | None:
    """Each subtask aggregates its own values, and is weighed by their number."""
    metric = key.rpartition(",")[0]
    try:
        scores = [task.aggregation().get(metric, mean)(values) for task, values in tasks.items()]
    except OverflowError:  # The perplexity of a continuation that could not be scored.
        return None
    if not all(isinstance(score, Real) and math.isfinite(score) for score in scores):
        return None
    return statistics.fmean(map(float, scores), [*map(len, tasks.values())])
