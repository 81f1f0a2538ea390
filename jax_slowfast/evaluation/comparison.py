"""Runs every benchmark under every config with one model, and keeps the output folder current."""

from __future__ import annotations

import json
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax_slowfast.errors import InputError
from jax_slowfast.evaluation import report
from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.evaluation.trial import Trial
from jax_slowfast.io import gcs
from jax_slowfast.io.files import OutputFile

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jax_slowfast.engine.generator import Generator
    from jax_slowfast.evaluation.configs import Contender
    from jax_slowfast.evaluation.trial import Exam

FORMAT_VERSION = 1
"""Of results.json. Answers are result rows, which have their own."""


class Comparison:
    def __init__(
        self, generator: Generator, folder: str, scratch: Path, *, overwrite: bool
    ) -> None:
        self.generator, self.folder, self.scratch = generator, folder, scratch
        self.overwrite = overwrite
        self._trials: dict[str, list[Trial]] = {}
        self._figures: dict[str, list[dict[str, Any]]] = {}
        if not gcs.is_remote(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
        self._results = self._file("results.json")
        self._results.check("--output", {})
        if self._results.is_foreign(rb'[^}]*"kind": "slowfast evaluate"') and not overwrite:
            raise InputError(f"{self._results.name} is not from this command: use another --output")

    def add(self, exam: Exam, contenders: Sequence[Contender]) -> None:
        """Takes up the answers that the folder holds, or refuses them, before any work is done."""
        trials = self._trials[exam.suite.name] = []
        for contender in contenders:
            answers = self._file(f"{exam.suite.name}.{contender.label}.answers.jsonl")
            trials.append(Trial(exam, contender, self.generator, answers))
            if not self.overwrite:
                trials[-1].resume()

    def run(self, command: Sequence[str]) -> None:
        for task, trials in self._trials.items():
            for trial in trials:
                figures = trial.run(self._file(f"{task}.{trial.contender.label}.samples.jsonl"))
                self._figures.setdefault(task, []).append(figures)
                first = self._figures[task][0]
                paired = trial is not trials[0] and figures["is_share"] and first["is_share"]
                figures["difference"] = (
                    paired_difference(trial.by_row or [], trials[0].by_row or [])
                    if paired
                    else None
                )
                figures["speed_up"] = first["generate_seconds"] / figures["generate_seconds"]
                self._write(command)
        picture = self._file("results.png")
        report.plot(self._figures, picture.path)
        picture.publish()

    @property
    def table(self) -> str:
        return report.markdown(self.generator.checkpoint.title, self._figures)

    @property
    def errors(self) -> int:
        return sum(figures["errors"] for configs in self._figures.values() for figures in configs)

    def _write(self, command: Sequence[str]) -> None:
        compared: dict[str, Any] = {}
        for task, (_, *others) in self._figures.items():
            for figures in others:
                compared.setdefault(figures["config"], {})[task] = figures
        done = sum(map(len, self._figures.values()))
        results = {
            "format_version": FORMAT_VERSION,
            "kind": "slowfast evaluate",
            "complete": done == sum(map(len, self._trials.values())),
            "command": ["slowfast", "evaluate", *command],
            "model": self.generator.checkpoint.name,
            "adapter": self.generator.checkpoint.adapter,
            "model_fingerprint": self.generator.checkpoint.fingerprint(),
            "harness": {name: version(name) for name in ("lm-eval", "datasets")},
            "tasks": {task: configs[0] for task, configs in self._figures.items()},
            "compared": compared,
        }
        self._results.write(json.dumps(results, indent=2) + "\n")
        self._file("results.md").write(self.table)

    def _file(self, name: str) -> OutputFile:
        return OutputFile(f"{self.folder.rstrip('/')}/{name}", self.scratch)
