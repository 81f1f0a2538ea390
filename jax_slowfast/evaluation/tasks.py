"""Finds a benchmark's harness tasks, loads their data, and walks through their problems."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import datasets
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager

from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.evaluation import own_tasks
from jax_slowfast.evaluation.benchmarks import BENCHMARKS, DEMOS, Benchmark
from jax_slowfast.evaluation.configs import Prompting
from jax_slowfast.evaluation.local_data import LocalData
from jax_slowfast.evaluation.own_tasks import Config
from jax_slowfast.evaluation.requests import NO_ROLLING

CHOICE_SEED, EXAMPLE_SEED = 0, 1234
"""The harness's own defaults, for shuffling choices and for picking examples."""


class Problem(NamedTuple):
    task: Any
    number: int
    doc: Config

    def with_prompt(self, context: Any, chat: Callable[..., str] | None) -> Prompted:
        made = self.task.construct_requests(
            doc=self.doc,
            ctx=context,
            metadata=(self.task.task_name, self.number, self.task.config.repeats),
            apply_chat_template=chat is not None,
            chat_template=chat,
        )
        return Prompted(self, context, made if isinstance(made, list) else [made])


class Prompted(NamedTuple):
    """A problem with its prompt, and the harness's requests for it."""

    problem: Problem
    context: Any
    instances: list[Instance]


@dataclass(frozen=True)
class Suite:
    """One name of `--tasks`: a harness task, or all of a group's."""

    name: str
    metric: str | None
    docs: dict[Any, Any]
    """Each task with its rows, which some tasks would shuffle anew each time they are asked."""
    limit: int | None
    data: dict[str, str]
    """The local files, each with its SHA-256."""

    def __len__(self) -> int:
        return sum(min(len(docs), self.limit or len(docs)) for docs in self.docs.values())

    def __iter__(self) -> Iterator[Problem]:
        for task, docs in self.docs.items():
            for number, doc in enumerate(islice(docs, self.limit)):
                yield Problem(task, number, doc)

    def with_prompts(self, chat: Callable[..., str] | None) -> Iterator[Prompted]:
        """Each problem with the prompt that the harness gives it."""
        for problem in self:
            task, number, doc = problem
            if number == 0:
                task.set_fewshot_seed(EXAMPLE_SEED)
            try:
                context = task.fewshot_context(
                    doc,
                    num_fewshot=task.config.num_fewshot or 0,
                    apply_chat_template=chat is not None,
                    fewshot_as_multiturn=chat is not None,
                    chat_template=chat,
                    gen_prefix=task.doc_to_prefix(doc),
                )
                prompted = problem.with_prompt(context, chat)
            except Exception as error:  # A task's templates and functions can raise anything.
                raise InputError(
                    f"cannot make the prompt for row {number + 1} of {task.task_name}: "
                    f"{type(error).__name__}: {error}"
                ) from None
            yield prompted


def load_suite(
    name: str, prompting: Prompting, local: LocalData | None, limit: int | None, *, chat: bool
) -> Suite:
    datasets.disable_progress_bars()
    benchmark = BENCHMARKS.get(name, Benchmark(name))
    task_name = prompting.task or benchmark.task
    shots = benchmark.shots if prompting.shots is None else prompting.shots
    manager = None
    if (name in DEMOS or benchmark.runs_code) and task_name != name:
        raise InputError(f"a config cannot put the task {task_name!r} in the place of {name}")
    if name in DEMOS:
        configs = {name: own_tasks.demo(name, max(own_tasks.DEMO_PROBLEMS, limit or 0))}
    elif benchmark.runs_code:
        configs = {name: own_tasks.code(name, chat=chat)}
    else:
        manager = own_tasks.task_manager(benchmark.folders)
        if task_name not in manager.task_index:
            manager = own_tasks.task_manager("")
        configs = _subtasks(manager, task_name)
    changes, digests = local.overrides(configs, benchmark.fields, shots) if local else ({}, {})

    random.seed(CHOICE_SEED)
    try:
        if manager is None:
            tasks = [ConfigurableTask(config=configs[name] | changes.get(name, {}))]
        else:
            members = [{"task": task, **changed} for task, changed in changes.items()]
            spec = {"group": "local", "task": members} if local else task_name
            tasks = list(manager.load(spec)["tasks"].values())
        docs = {task: task.eval_docs for task in tasks}
    except Exception as error:  # `datasets` and a task's own processing can raise anything.
        advice = "check the rows' fields" if local else f"offline, give --data {name}=FILE"
        advice = "install what the task needs" if isinstance(error, ImportError) else advice
        raise InputError(
            f"cannot load {name} ({type(error).__name__}: {error}); {advice}"
        ) from None
    for task in tasks:
        _set_shots(task, shots)
    return Suite(name, benchmark.metric, docs, limit, digests)


def _subtasks(manager: TaskManager, member: str | Config) -> dict[str, Config]:
    """The configs of the tasks under a name. Nothing of theirs is imported yet."""
    if isinstance(member, str):
        if not (entry := manager.task_index.get(member)):
            hint = suggestion(member, [*BENCHMARKS, *manager.task_index])
            raise InputError(f"{member!r} is not a task of ours or of the harness{hint}")
        config = entry.cfg or {"task": sorted(entry.tags)}
    else:
        known = manager.task_index.get(member.get("group") or str(member["task"]))
        if known and not known.cfg:
            return _subtasks(manager, known.name)
        config = {**(known.cfg if known else {}), **member}
    if isinstance(members := config["task"], list):
        return {k: v for each in members for k, v in _subtasks(manager, each).items()}
    if config.get("unsafe_code"):
        raise InputError(
            f"{members} would run model-written code without limits: use humaneval or mbpp"
        )
    if config.get("output_type") == "loglikelihood_rolling":
        raise InputError(f"{members}: {NO_ROLLING}")
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise InputError(f"{members} needs a model that takes images or sound")
    return {members: config}


def _set_shots(task: Any, shots: int | None) -> None:
    if shots is not None:
        task.set_config("num_fewshot", shots)
    wanted = task.config.num_fewshot or 0
    examples = len(task.sampler.df) if hasattr(task, "sampler") else 0
    # Where the examples are the task's own rows, one of them is the question itself.
    examples -= task.fewshot_cfg.split == task.config.test_split and not task.fewshot_cfg.samples
    if wanted > max(0, examples):
        raise InputError(
            f"{task.task_name} has {max(0, examples)} solved examples for {wanted} shots: "
            "lower --shots"
        )
