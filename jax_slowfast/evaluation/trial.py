"""One benchmark under one config. Prompts and answers pass through files, so memory stays level."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from jax_slowfast.engine.generator import TOO_LONG
from jax_slowfast.engine.request import Continuation, Request
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.requests import DRAWS, Translator, settings_for
from jax_slowfast.evaluation.scores import Marks
from jax_slowfast.evaluation.tasks import CHOICE_SEED, EXAMPLE_SEED
from jax_slowfast.io.progress import progress
from jax_slowfast.jobs.inputs import InputRow
from jax_slowfast.jobs.job import BatchRun
from jax_slowfast.jobs.outputs import ResultFile

if TYPE_CHECKING:
    from collections.abc import Iterator

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.engine.generator import Generator
    from jax_slowfast.evaluation.configs import Contender, Prompting
    from jax_slowfast.evaluation.tasks import Posed, Suite
    from jax_slowfast.io.files import OutputFile

Row = dict[str, Any]


class Exam:
    """A suite's prompts for one model, made once for all configs."""

    def __init__(
        self, suite: Suite, prompting: Prompting, generator: Generator, scratch: Path, *, chat: bool
    ) -> None:
        self.suite = suite
        self.translator = Translator(
            generator.checkpoint.tokenizer, bool(prompting.bos), prompting.draws or DRAWS
        )
        self.chat = self.translator.chat if chat else None
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._contexts, self._requests = folder / "contexts", folder / "requests"
        self.size = 0
        self._kinds = {}
        """An instance of each kind of request that each subtask makes."""
        title = f"{suite.name}: prompts"
        posed = progress(suite.pose(self.chat), title=title, total=len(suite), leave=False)
        with self._contexts.open("w") as contexts, self._requests.open("w") as requests:
            for _, context, instances in posed:
                print(json.dumps(context), file=contexts)
                self._kinds.update({(i.task_name, i.request_type): i for i in instances})
                repeated = (instance for instance in instances for _ in range(instance.repeats))
                for request in self.translator.requests(repeated):
                    print(json.dumps(vars(request)), file=requests)
                    self.size += 1
        self.scores = any(kind == "loglikelihood" for _, kind in self._kinds)

    def __iter__(self) -> Iterator[InputRow]:
        kind = Continuation if self.scores else Request
        return (InputRow(kind(**fields), {}) for fields in _read(self._requests))

    def posed_again(self) -> Iterator[Posed]:
        for problem, context in zip(self.suite, _read(self._contexts), strict=True):
            yield problem.pose(context, self.chat)

    def settings(self, asked: Settings) -> Settings:
        """The settings once the tasks have had their say."""
        ways = {(kind, settings_for(each, asked)) for (_, kind), each in self._kinds.items()}
        if len(ways) > 1:
            raise InputError(
                f"{self.suite.name} mixes kinds of request or lengths of answer, which one score "
                "and one speed would hide: name its subtasks, or use the harness's Python API"
            )
        return ways.pop()[1]

    def record(self) -> Row:
        """How the prompts were made."""
        first = next(iter(self.suite.docs))
        return {
            "shots": first.config.num_fewshot or 0,
            "example_seed": EXAMPLE_SEED,
            "choice_seed": CHOICE_SEED,
            "limit": self.suite.limit,
            "chat_template": self.chat is not None,
            "bos": self.translator.bos,
            **({"draws": self.translator.draws} if self.scores else {}),
            "data": self.suite.data or first.config.dataset_path or "built in",
            "task_version": first.VERSION,
        }


class Trial:
    def __init__(
        self, exam: Exam, contender: Contender, generator: Generator, answers: OutputFile
    ) -> None:
        self.exam, self.contender, self.generator = exam, contender, generator
        self.settings = exam.settings(contender.settings)
        self.batch = BatchRun(generator, self.settings, exam, raw=True, scores=exam.scores)
        self.answers = _TimedFile(answers, generator)
        self.by_row: list[float] | None = None
        """The main metric's value for each problem."""

    def resume(self) -> None:
        if self.answers.path.exists():
            self.batch.resume(self.answers)

    def run(self, samples: OutputFile) -> Row:
        """Computes the answers that are lacking, marks them all, and gives the figures."""
        suite, title = self.exam.suite, f"{self.exam.suite.name}, {self.contender.label}"
        self.answers.start()
        self.batch.run(self.answers, self.exam.size, title)
        marks = Marks()
        marked = marks.add(self.exam.posed_again(), _read(self.answers.path))
        with samples.path.open("w") as file:
            for sample in progress(marked, title=f"{title}: marks", total=len(suite), leave=False):
                print(json.dumps(sample, default=str), file=file)
        samples.publish()
        main = marks.main_metric(suite.metric)
        self.by_row = marks.by_row(main)
        return {
            "config": self.contender.label,
            **self.batch.stats(),
            **self._totals(marks.failures),
            **marks.figures(main),
            **self.exam.record(),
            "released": self.contender.released,
            "published": self._published(),
        }

    def _totals(self, unmarked: int) -> Row:
        """The stats over all answers, with those of earlier runs."""
        totals: Counter[str] = Counter()
        setups, positions = set(), 0
        for row in _read(self.answers.path):
            totals.update(
                {name: row[name] for name in ("tokens", "steps", "passes", "rows_computed")}
            )
            setups.add(row["timed_on"])
            positions += len(row["token_ids"])
            totals.update(
                requests=1,
                generate_seconds=row["seconds"],
                errors=int("error" in row),
                too_long=int(row.get("error", "").startswith(TOO_LONG)),
                empty_answers=int(not (self.exam.scores or "error" in row or row["text"].strip())),
            )
        answered = 0 if self.exam.scores else totals["requests"] - totals["errors"]
        canvas, seconds = answered * self.settings.gen_length, totals["generate_seconds"]
        return {
            **totals,
            "errors": totals["errors"] + unmarked,
            "timed_on": sorted(setups),
            "canvas_tokens": canvas,
            "tokens_per_second": totals["tokens"] / seconds,
            "canvas_tokens_per_second": canvas / seconds if canvas else None,
            "tokens_per_step": positions / totals["steps"] if totals["steps"] else None,
        }

    def _published(self) -> Row | None:
        published, checkpoint = self.contender.published, self.generator.checkpoint
        altered = checkpoint.quantize or checkpoint.adapter
        if not published or altered or self.settings != self.contender.settings:
            return None
        ours, theirs = (PurePath(name).name.lower() for name in (checkpoint.name, published.model))
        return asdict(published) if ours == theirs else None


class _TimedFile(ResultFile):
    """Stores with each row the seconds since the one before, so that a speed outlives a kill."""

    def __init__(self, file: OutputFile, generator: Generator) -> None:
        super().__init__(file)
        self._usage, self._last = generator.usage, 0.0
        self._setup = generator.setup

    def start(self) -> None:
        self._last = self._usage.clock()

    def add(self, index: int, row: Row) -> None:
        before, self._last = self._last, self._usage.clock()
        super().add(index, {**row, "seconds": self._last - before, "timed_on": self._setup})


def _read(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from map(json.loads, file)
