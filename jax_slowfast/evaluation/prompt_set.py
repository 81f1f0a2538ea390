"""A benchmark's prompts for one model. They are kept in a file, so that memory stays level."""

import json
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.request import Continuation, Request
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.configs import Prompting
from jax_slowfast.evaluation.requests import DRAWS, RequestBuilder, settings_for
from jax_slowfast.evaluation.tasks.benchmarks import benchmark_named
from jax_slowfast.evaluation.tasks.loading import CHOICE_SEED, EXAMPLE_SEED, load_tasks
from jax_slowfast.evaluation.tasks.local_data import LocalData
from jax_slowfast.io.progress import progress
from jax_slowfast.io.tables import Row
from jax_slowfast.io.text import read_json_lines
from jax_slowfast.jobs.inputs import InputRow


class Problem(NamedTuple):
    """A task's row with its prompt, and the harness's requests for it."""

    task: Any
    number: int
    doc: Row
    context: Any
    instances: list[Instance]


class PromptSet:
    """One name of `--tasks`, which is a harness task or a group of them.

    It is made once for all configs. Iterating gives the requests, as a job's input rows.
    """

    def __init__(
        self, local: LocalData, prompting: Prompting, limit: int | None, checkpoint: Checkpoint
    ) -> None:
        tokenizer, self._conventions = checkpoint.tokenizer, checkpoint.conventions
        self.name, self.benchmark = local.name, benchmark_named(local.name)
        self._local, self._limit = local, limit
        self._builder = RequestBuilder(tokenizer, bool(prompting.bos), prompting.draws or DRAWS)
        self._chat = self._builder.chat if tokenizer.chats and not prompting.raw else None
        self._docs = load_tasks(self.name, prompting, local, limit, chat=bool(self._chat))
        self.problem_count = sum(min(len(docs), limit or len(docs)) for docs in self._docs.values())
        self.request_count = 0
        self._kinds = {}
        """An instance of each kind of request that each subtask makes."""
        self._path = Path(tempfile.mkdtemp(dir=local.scratch), "prompts")
        title = f"{self.name}: prompts"
        with self._path.open("w") as file:
            for row in progress(self._rows(), title=title, total=self.problem_count, leave=False):
                *_, context, instances = self._prompted(*row)
                self._kinds.update({(i.task_name, i.request_type): i for i in instances})
                requests = self._builder.requests(i for i in instances for _ in range(i.repeats))
                print(json.dumps([context, [*map(vars, requests)]]), file=file)
                self.request_count += len(requests)
        self.is_likelihood = any(kind == "loglikelihood" for _, kind in self._kinds)

    def __iter__(self) -> Iterator[InputRow]:
        return (InputRow(request, {}) for requests in self.requests() for request in requests)

    def requests(self) -> Iterator[list[Request]]:
        """Those of each problem."""
        kind = Continuation if self.is_likelihood else Request
        for _, requests in read_json_lines(self._path):
            yield [kind(**fields) for fields in requests]

    def problems(self) -> Iterator[Problem]:
        for row, (context, _) in zip(self._rows(), read_json_lines(self._path), strict=True):
            yield self._problem(*row, context)

    def settings(self, asked: Settings) -> Settings:
        """The settings with the tasks' own generation options applied."""
        ways = {
            (kind, settings_for(instance, asked, self._conventions))
            for (_, kind), instance in self._kinds.items()
        }
        if len(ways) > 1:
            raise InputError(
                f"{self.name} mixes kinds of request or lengths of answer, which one score "
                "and one speed would hide: name its subtasks, or use the harness's Python API"
            )
        return ways.pop()[1]

    def record(self) -> Row:
        """How the prompts were made."""
        first = next(iter(self._docs))
        return {
            "shots": first.config.num_fewshot or 0,
            "example_seed": EXAMPLE_SEED,
            "choice_seed": CHOICE_SEED,
            "limit": self._limit,
            "chat_template": self._chat is not None,
            "bos": self._builder.bos,
            **({"draws": self._builder.draws} if self.is_likelihood else {}),
            "data": self._local.digests or first.config.dataset_path or "built in",
            "task_version": first.VERSION,
        }

    def _rows(self) -> Iterator[tuple[Any, int, Row]]:
        for task, docs in self._docs.items():
            for number, doc in enumerate(islice(docs, self._limit)):
                yield task, number, doc

    def _prompted(self, task: Any, number: int, doc: Row) -> Problem:
        """With the prompt that the harness gives it. Examples are drawn in the rows' order."""
        if number == 0:
            task.set_fewshot_seed(EXAMPLE_SEED)
        try:
            context = task.fewshot_context(
                doc,
                num_fewshot=task.config.num_fewshot or 0,
                apply_chat_template=self._chat is not None,
                fewshot_as_multiturn=self._chat is not None,
                chat_template=self._chat,
                gen_prefix=task.doc_to_prefix(doc),
            )
            return self._problem(task, number, doc, context)
        except Exception as error:  # A task's templates and functions can raise anything.
            raise InputError(
                f"cannot make the prompt for row {number + 1} of {task.task_name}: "
                f"{type(error).__name__}: {error}"
            ) from None

    def _problem(self, task: Any, number: int, doc: Row, context: Any) -> Problem:
        made = task.construct_requests(
            doc=doc,
            ctx=context,
            metadata=(task.task_name, number, task.config.repeats),
            apply_chat_template=self._chat is not None,
            chat_template=self._chat,
        )
        return Problem(task, number, doc, context, made if isinstance(made, list) else [made])
