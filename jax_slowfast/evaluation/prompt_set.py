"""A benchmark's prompts for one model. They are kept in files, so that memory stays level."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Continuation, Request
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.configs import Prompting
from jax_slowfast.evaluation.requests import DRAWS, RequestBuilder, settings_for
from jax_slowfast.evaluation.tasks import CHOICE_SEED, EXAMPLE_SEED, Prompted, Suite
from jax_slowfast.io.progress import progress
from jax_slowfast.io.tables import Row
from jax_slowfast.io.text import read_json_lines
from jax_slowfast.jobs.inputs import InputRow


class PromptSet:
    """Made once for all configs. Iterating gives the requests, as a job's input rows."""

    def __init__(
        self, suite: Suite, prompting: Prompting, generator: Generator, scratch: Path, *, chat: bool
    ) -> None:
        self.suite = suite
        self.builder = RequestBuilder(
            generator.checkpoint.tokenizer, bool(prompting.bos), prompting.draws or DRAWS
        )
        self.chat = self.builder.chat if chat else None
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._contexts, self._requests = folder / "contexts", folder / "requests"
        self.size = 0
        self._kinds = {}
        """An instance of each kind of request that each subtask makes."""
        title = f"{suite.name}: prompts"
        prompted = progress(
            suite.with_prompts(self.chat), title=title, total=len(suite), leave=False
        )
        with self._contexts.open("w") as contexts, self._requests.open("w") as requests:
            for _, context, instances in prompted:
                print(json.dumps(context), file=contexts)
                self._kinds.update({(i.task_name, i.request_type): i for i in instances})
                repeated = (instance for instance in instances for _ in range(instance.repeats))
                for request in self.builder.requests(repeated):
                    print(json.dumps(vars(request)), file=requests)
                    self.size += 1
        self.is_likelihood = any(kind == "loglikelihood" for _, kind in self._kinds)

    def __iter__(self) -> Iterator[InputRow]:
        kind = Continuation if self.is_likelihood else Request
        return (InputRow(kind(**fields), {}) for fields in read_json_lines(self._requests))

    def problems(self) -> Iterator[Prompted]:
        for problem, context in zip(self.suite, read_json_lines(self._contexts), strict=True):
            yield problem.with_prompt(context, self.chat)

    def settings(self, asked: Settings) -> Settings:
        """The settings with the tasks' own generation options applied."""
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
            "bos": self.builder.bos,
            **({"draws": self.builder.draws} if self.is_likelihood else {}),
            "data": self.suite.data or first.config.dataset_path or "built in",
            "task_version": first.VERSION,
        }
