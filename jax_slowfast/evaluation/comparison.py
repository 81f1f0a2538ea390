"""Runs every benchmark under every config and model, and keeps the output folder current."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jax_slowfast.engine.generator import Generator
from jax_slowfast.evaluation import report
from jax_slowfast.evaluation.configs import Candidate, unique
from jax_slowfast.evaluation.prompt_set import PromptSet
from jax_slowfast.evaluation.sweep_report import SweepReport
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
        self._figures: dict[str, list[dict[str, Any]]] = {}
        """Of each task, under each config that has ended."""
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
        labels = [candidate.label for candidate in candidates]
        for candidate, former in zip(candidates, _labels_in_release_0_1(labels), strict=True):
            answers = self._file(f"{prompts.name}.{candidate.label}.answers.jsonl")
            if former not in labels and not answers.path.exists():
                earlier = self._file(f"{prompts.name}.{former}.answers.jsonl")
                answers = earlier if earlier.path.exists() else answers
            runs.append(TaskRun(prompts, candidate, generator, answers))
            if not self.overwrite:
                runs[-1].resume()

    def run(self, command: Sequence[str]) -> None:
        """One model at a time is in memory."""
        firsts: dict[str, TaskRun] = {}
        for generator, runs in self._runs.items():
            for run in runs:
                task = run.prompts.name
                run.run(self._file(f"{task}.{run.candidate.label}.samples.jsonl"))
                run.compare_with(firsts.setdefault(task, run))
                self._figures.setdefault(task, []).append(run.figures)
                self._write(command)
            generator.unload()
        picture = self._file("results.png")
        report.plot(self._figures, picture.path)
        picture.publish()
        if self._sweep:
            self._file("sweep.csv").write(self._sweep.csv())
            self._file("sweep.md").write(self._sweep.markdown())
            pictures = {kind: self._file(f"sweep.{kind}") for kind in ("png", "pdf")}
            self._sweep.plot({kind: file.path for kind, file in pictures.items()})
            for file in pictures.values():
                file.publish()

    @property
    def summary(self) -> str:
        return self._sweep.markdown() if self._sweep else self.table

    @cached_property
    def _sweep(self) -> SweepReport | None:
        """Once all runs have ended."""
        is_swept = any(run.candidate.point for runs in self._runs.values() for run in runs)
        return SweepReport(self._figures) if is_swept else None

    @property
    def table(self) -> str:
        titles = ", ".join(generator.checkpoint.title for generator in self._runs)
        return report.markdown(titles, self._figures)

    @property
    def errors(self) -> int:
        return sum(figures["errors"] for configs in self._figures.values() for figures in configs)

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


def _labels_in_release_0_1(labels: Sequence[str]) -> list[str]:
    """It named its files in ASCII alone, which is all that sets an older folder apart."""
    return unique(re.sub(r"[^\w.-]", "-", label, flags=re.ASCII) for label in labels)
