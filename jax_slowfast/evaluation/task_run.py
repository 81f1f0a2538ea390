"""One benchmark under one config: its answers, its scores and its speed."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import PurePath

from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import PromptTooLong
from jax_slowfast.evaluation.attempts import majority_vote, pass_at_k
from jax_slowfast.evaluation.configs import Candidate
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
        self.job = Job(
            generator,
            self.settings,
            Samples(prompts, self.settings),
            raw=True,
            likelihoods=prompts.is_likelihood,
        )
        self.answers = _TimedFile(answers, self.job.tally)
        self.by_row: list[float] | None = None
        """The main metric's value for each problem."""
        self.wording = Wording([])
        self.failed: set[tuple[str, int]] = set()
        """The ids and samples of the requests that have no answer."""

    def resume(self) -> None:
        if self.answers.path.exists():
            self.job.resume(self.answers)

    def run(self, samples: OutputFile) -> Row:
        """Computes the answers that are missing, scores them all, and gives the figures."""
        suite, title = self.prompts.suite, f"{self.prompts.suite.name}, {self.candidate.label}"
        scores = Scores(self.settings.n or 1)
        self.job.run(self.answers, self.prompts.size * scores.n, title)
        scored = scores.add(self.prompts.problems(), read_json_lines(self.answers.path))
        with samples.path.open("w") as file:
            for sample in progress(
                scored, title=f"{title}: scoring", total=len(suite) * scores.n, leave=False
            ):
                print(json.dumps(sample, default=str), file=file)
        samples.publish()
        main = scores.main_metric(suite.metric)
        self.by_row = scores.by_row(main)
        self.wording = Wording(map(self._text, read_json_lines(self.answers.path)))
        return {
            "config": self.candidate.label,
            **self.job.stats(),
            **self._totals(scores.failures),
            **scores.figures(main),
            **_over_attempts(scores, main),
            "repeats": self.wording.repeats,
            **self.prompts.record(),
            "released": self.candidate.released,
            "published": self._published(),
        }

    def _text(self, row: Row) -> str | None:
        return None if self.prompts.is_likelihood or "error" in row else row["text"]

    def _totals(self, unscored: int) -> Row:
        """The stats over all answers, with those of earlier runs."""
        totals: Counter[str] = Counter()
        setups, positions = set(), 0
        for row in read_json_lines(self.answers.path):
            totals.update(counts_of(row), generate_seconds=row["seconds"])
            totals["too_long"] += "error" in row and row.get("error_code") == PromptTooLong.code
            self.failed.update([(row["id"], row.get("sample", 0))] if "error" in row else [])
            setups.add(row["timed_on"])
            positions += len(row["token_ids"])
        totals["requests"] = totals.pop("rows")
        answered = 0 if self.prompts.is_likelihood else totals["requests"] - totals["errors"]
        canvas, seconds = answered * self.settings.gen_length, totals["generate_seconds"]
        return {
            **totals,
            "errors": totals["errors"] + unscored,
            "empty_answers": 0 if self.prompts.is_likelihood else totals["empty_answers"],
            "timed_on": sorted(setups),
            "canvas_tokens": canvas,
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
        return asdict(published) if ours == theirs else None


def _over_attempts(scores: Scores, main: str) -> Row:
    if scores.n == 1 or not (attempts := scores.attempts(main)):
        return {}
    return {
        "pass_at_k": pass_at_k(attempts),
        "majority_vote": majority_vote(attempts, scores.ballots[main]),
    }


class _TimedFile(ResultFile):
    """Stores with each row the seconds since the one before, so that a resumed run has them."""

    def __init__(self, file: OutputFile, tally: Tally) -> None:
        super().__init__(file)
        self._tally, self._last, self._setup = tally, 0.0, tally.generator.setup

    def add(self, index: int, row: Row) -> None:
        before, self._last = self._last, self._tally.seconds
        super().add(index, {**row, "seconds": self._last - before, "timed_on": self._setup})
