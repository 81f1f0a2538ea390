"""Finds a benchmark's harness tasks, and loads their rows."""

import random
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager

from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.evaluation.configs import Prompting
from jax_slowfast.evaluation.requests import NO_ROLLING
from jax_slowfast.evaluation.tasks import built_in
from jax_slowfast.evaluation.tasks.benchmarks import BENCHMARKS, benchmark_named
from jax_slowfast.evaluation.tasks.built_in import Config
from jax_slowfast.evaluation.tasks.local_data import LocalData
from jax_slowfast.io.locks import advice_on_locks

CHOICE_SEED, EXAMPLE_SEED = 0, 1234
"""The harness's own defaults, for shuffling choices and for picking examples."""


def load_tasks(
    name: str, prompting: Prompting, local: LocalData, limit: int | None, *, chat: bool
) -> dict[Any, datasets.Dataset]:
    """Each task under a name with its rows, which some would shuffle anew if asked again."""
    datasets.disable_progress_bars()
    benchmark = benchmark_named(name)
    task_name = prompting.task or benchmark.task
    shots = benchmark.shots if prompting.shots is None else prompting.shots
    manager = None
    if (benchmark.extract or benchmark.program) and task_name != name:
        raise InputError(f"a config cannot put the task {task_name!r} in the place of {name}")
    if benchmark.extract:
        problems = max(built_in.DEMO_PROBLEMS, limit or 0)
        configs = {name: built_in.demo(name, benchmark.extract, problems)}
    elif benchmark.program:
        configs = {name: built_in.code(name, benchmark.program, chat=chat)}
    else:
        manager = built_in.task_manager(benchmark.folders)
        if task_name not in manager.task_index:
            manager = built_in.task_manager("")
        configs = _subtasks(manager, task_name)
    changes = local.overrides(configs, shots) if local.files else {}

    random.seed(CHOICE_SEED)
    try:
        if manager is None:
            tasks = [ConfigurableTask(config=configs[name] | changes.get(name, {}))]
        else:
            members = [{"task": task, **changed} for task, changed in changes.items()]
            spec = {"group": "local", "task": members} if changes else task_name
            tasks = list(manager.load(spec)["tasks"].values())
        docs = {task: task.eval_docs for task in tasks}
    except Exception as error:  # `datasets` and a task's own processing can raise anything.
        advice = "check the rows' fields" if changes else f"offline, give --data {name}=FILE"
        advice = "install what the task needs" if isinstance(error, ImportError) else advice
        advice = advice_on_locks(error) or f"; {advice}"
        raise InputError(f"cannot load {name} ({type(error).__name__}: {error}){advice}") from None
    for task in tasks:
        _set_shots(task, shots)
    return docs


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
        return {k: v for child in members for k, v in _subtasks(manager, child).items()}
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
