"""One benchmark under one config: its answers, its scores and its speed."""

import json
from collections import Counter
from pathlib import PurePath

from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError, PromptTooLong
from jax_slowfast.evaluation.configs import Candidate
from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.evaluation.prompt_set import PromptSet
from jax_slowfast.evaluation.scores import Scores
from jax_slowfast.evaluation.wording import Wording
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.progress import progress
from jax_slowfast.io.tables import Row
from jax_slowfast.io.text import read_json_lines
from jax_slowfast.jobs.job import Job
from jax_slowfast.jobs.outputs import ResultFile
from jax_slowfast.jobs.samples import Samples
from jax_slowfast.jobs.tally import Tally, counts_of


class TaskRun:
    def __init__(
        self, prompts: PromptSet, candidate: Candidate, generator: Generator, answers: OutputFile
    ) -> None:
        self.prompts, self.candidate, self.generator = prompts, candidate, generator
        self.settings = prompts.settings(candidate.settings)
        for name, value in candidate.point.values.items() if candidate.point else ():
            if getattr(self.settings, name) != getattr(candidate.settings, name):
                found = getattr(self.settings, name)
                raise InputError(
                    f"{prompts.name} sets {name} to {found}, so {value} cannot be swept"
                )
        self.job = Job(
            generator,
            self.settings,
            Samples(prompts, self.settings),
            raw=True,
            likelihoods=prompts.is_likelihood,
        )
        self.answers = _TimedFile(answers, self.job.tally)
        self.figures: Row = {}
        self.by_row: list[float] = []
        """The main metric's value for each problem."""
        self.wording = Wording([])
        self.failed: set[tuple[str, int]] = set()
        """The ids and samples of the requests that have no answer."""

    def resume(self) -> None:
        if self.answers.path.exists():
            self.job.resume(self.answers)

    def run(self, samples: OutputFile) -> None:
        """Computes the answers that are missing, scores them all, and sets the figures."""
        prompts, title = self.prompts, f"{self.prompts.name}, {self.candidate.label}"
        scores = Scores(prompts.benchmark, self.settings.n or 1)
        self.job.run(self.answers, prompts.request_count * scores.n, title)
        scored = scores.add(prompts.problems(), read_json_lines(self.answers.path))
        total = prompts.problem_count * scores.n
        with samples.path.open("w") as file:
            for sample in progress(scored, title=f"{title}: scoring", total=total, leave=False):
                print(json.dumps(sample, default=str), file=file)
        samples.publish()
        self.by_row = scores.by_row(scores.main_metric())
        self.wording = Wording(map(self._text, read_json_lines(self.answers.path)))
        self.figures = {
            "config": self.candidate.label,
            **self.job.stats(),
            **self._totals(scores.failures),
            **scores.figures(),
            "repeats": self.wording.repeats,
            **prompts.record(),
            "released": self.candidate.released,
            "published": self._published(),
            **({"sweep": point._asdict()} if (point := self.candidate.point) else {}),
        }

    def compare_with(self, first: "TaskRun") -> None:
        """Adds the figures that are relative to the task's first run, which may be this one."""
        ours, theirs = self.figures, first.figures
        paired = first is not self and ours["is_share"] and theirs["is_share"]
        ours["difference"] = paired_difference(self.by_row, first.by_row) if paired else None
        ours.update(self.wording.compared_with(first.wording))
        alike = self.failed == first.failed and len(self.failed) < ours["requests"]
        ours["speed_up"] = theirs["generate_seconds"] / ours["generate_seconds"] if alike else None

    def _text(self, row: Row) -> str | None:
        return None if self.prompts.is_likelihood or "error" in row else row["text"]

    def _totals(self, unscored: int) -> Row:
        """The stats over all answers, with those of earlier runs."""
        totals: Counter[str] = Counter()
        setups, positions, stepped = set(), 0, 0
        for row in read_json_lines(self.answers.path):
            stepped += row["steps"] > 0
            totals.update(counts_of(row), generate_seconds=row["seconds"])
            # Rows of earlier releases have no code, but a run always retries those that failed.
            totals["too_long"] += row.get("error_code") == PromptTooLong.code
            if "error" in row:
                self.failed.add((row["id"], row.get("sample", 0)))
            setups.add(row["timed_on"])
            positions += len(row["token_ids"])
        totals["requests"] = totals.pop("rows")
        answered = 0 if self.prompts.is_likelihood else totals["requests"] - totals["errors"]
        canvas, seconds = answered * self.job.resolved.gen_length, totals["generate_seconds"]
        return {
            **totals,
            "errors": totals["errors"] + unscored,
            "empty_answers": 0 if self.prompts.is_likelihood else totals["empty_answers"],
            "timed_on": sorted(setups),
            "canvas_tokens": canvas,
            "steps_per_answer": totals["steps"] / stepped if stepped else None,
            "rows_computed_per_answer": totals["rows_computed"] / stepped if stepped else None,
            "tokens_per_second": totals["tokens"] / seconds if seconds else 0.0,
            "canvas_tokens_per_second": canvas / seconds if canvas and seconds else None,
            "tokens_per_step": positions / totals["steps"] if totals["steps"] else None,
        }

    def _published(self) -> Row | None:
        published, checkpoint = self.candidate.published, self.generator.checkpoint
        altered = checkpoint.quantize or checkpoint.adapter
        if not published or altered or self.settings != self.candidate.settings:
            return None
        ours, theirs = (PurePath(name).name.lower() for name in (checkpoint.name, published.model))
        return published.model_dump() if ours == theirs else None


class _TimedFile(ResultFile):
    """Stores with each row the seconds since the one before, so that a resumed run has them."""

    def __init__(self, file: OutputFile, tally: Tally) -> None:
        super().__init__(file)
        self._tally, self._last, self._setup = tally, 0.0, tally.generator.setup

    def add(self, index: int, row: Row) -> None:
        before, self._last = self._last, self._tally.seconds
        super().add(index, {**row, "seconds": self._last - before, "timed_on": self._setup})
