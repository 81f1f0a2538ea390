"""Runs every benchmark under every config and model, and keeps the output folder current."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jax_slowfast.engine.generator import Generator
from jax_slowfast.evaluation import report
from jax_slowfast.evaluation.configs import Candidate
from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.evaluation.prompt_set import PromptSet
from jax_slowfast.evaluation.task_run import TaskRun
from jax_slowfast.io import gcs
from jax_slowfast.io.files import OutputFile

FORMAT_VERSION = 1
"""Of results.json. Answers are result rows, which have their own."""
OPENING = rb'[^}]*"kind": "slowfast evaluate"'


class Comparison:
    def __init__(self, folder: str, scratch: Path, *, overwrite: bool) -> None:
        self.folder, self.scratch, self.overwrite = folder, scratch, overwrite
        self._runs: dict[Generator, list[TaskRun]] = {}
        self._firsts: dict[str, TaskRun] = {}
        """For each task, the run that the others are compared with."""
        self._figures: dict[str, list[dict[str, Any]]] = {}
        if not gcs.is_remote(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
        self._results = self._file("results.json")
        self._results.check("--output", {})
        if not overwrite:
            self._results.check_replaceable("--output:", "results of evaluate", OPENING)

    def add(
        self, generator: Generator, prompts: PromptSet, candidates: Sequence[Candidate]
    ) -> None:
        """Resumes from the answers that the folder holds, or refuses them, before any work."""
        runs = self._runs.setdefault(generator, [])
        for candidate in candidates:
            answers, former = (
                self._file(f"{prompts.suite.name}.{label}.answers.jsonl")
                for label in (candidate.label, candidate.ascii_label or candidate.label)
            )
            owned = candidate.ascii_label in (each.label for each in candidates)
            if former.path.exists() and not (answers.path.exists() or owned):
                answers = former
            runs.append(TaskRun(prompts, candidate, generator, answers))
            if not self.overwrite:
                runs[-1].resume()

    def run(self, command: Sequence[str]) -> None:
        """One model at a time is in memory."""
        for generator, runs in self._runs.items():
            for run in runs:
                self._add_figures(run)
                self._write(command)
            generator.unload()
        picture = self._file("results.png")
        report.plot(self._figures, picture.path)
        picture.publish()

    @property
    def table(self) -> str:
        return report.markdown(
            ", ".join(each.checkpoint.title for each in self._runs), self._figures
        )

    @property
    def errors(self) -> int:
        return sum(figures["errors"] for configs in self._figures.values() for figures in configs)

    def _add_figures(self, run: TaskRun) -> None:
        task = run.prompts.suite.name
        figures = run.run(self._file(f"{task}.{run.candidate.label}.samples.jsonl"))
        self._figures.setdefault(task, []).append(figures)
        base, first = self._firsts.setdefault(task, run), self._figures[task][0]
        paired = run is not base and figures["is_share"] and first["is_share"]
        figures["difference"] = (
            paired_difference(run.by_row or [], base.by_row or []) if paired else None
        )
        figures.update(run.wording.compared_with(base.wording))
        figures["speed_up"] = (
            first["generate_seconds"] / figures["generate_seconds"]
            if run.failed == base.failed and len(run.failed) < figures["requests"]
            else None
        )

    def _write(self, command: Sequence[str]) -> None:
        compared: dict[str, Any] = {}
        for task, (_, *others) in self._figures.items():
            for figures in others:
                compared.setdefault(figures["config"], {})[task] = figures
        done = sum(map(len, self._figures.values()))
        checkpoint = next(iter(self._runs)).checkpoint  # Each run's figures name its own.
        results = {
            "format_version": FORMAT_VERSION,
            "kind": "slowfast evaluate",
            "complete": done == sum(map(len, self._runs.values())),
            "command": ["slowfast", "evaluate", *command],
            "model": checkpoint.name,
            "adapter": checkpoint.adapter,
            "model_fingerprint": checkpoint.fingerprint(),
            "harness": {name: version(name) for name in ("lm-eval", "datasets")},
            "tasks": {task: configs[0] for task, configs in self._figures.items()},
            "compared": compared,
        }
        self._results.write(json.dumps(results, indent=2) + "\n")
        self._file("results.md").write(self.table)

    def _file(self, name: str) -> OutputFile:
        return OutputFile(f"{self.folder.rstrip('/')}/{name}", self.scratch)
