"""The harness tasks that are defined here: the demo's, and the two that run code."""

import copy
import random
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import datasets
from lm_eval.tasks import TaskManager

from jax_slowfast.demo.problems import Split, draw_problem
from jax_slowfast.evaluation.tasks import sandbox
from jax_slowfast.io.text import read_json

HARNESS_TASKS = Path(str(files("lm_eval.tasks")))
MBPP_EXAMPLES = Path(__file__).with_name("mbpp_examples.json")
"""The harness keeps them beside its scorer, which downloads and runs code on import."""
DEMO_PROBLEMS = 1000

Config = dict[str, Any]


@cache
def task_manager(folders: str) -> TaskManager:
    """The harness's tasks in some of its folders or, which takes many seconds, in all."""
    paths = [HARNESS_TASKS / folder for folder in folders.split(" ")]
    return TaskManager(include_path=paths, include_defaults=False)


def demo(name: str, extract: Callable[[str], object], problems: int) -> Config:
    def rows(split: Split, count: int) -> datasets.Dataset:
        rng = random.Random(0)
        drawn = (draw_problem(rng, split) for _ in range(count))
        return datasets.Dataset.from_list(
            [{"question": problem.question, "answer": problem.solution} for problem in drawn]
        )

    def is_right(problem: Config, answer: str) -> bool:
        return extract(answer) == extract(problem["answer"]) is not None

    return {
        "task": name,
        "custom_dataset": lambda **_: {"test": rows("test", problems), "train": rows("train", 200)},
        "test_split": "test",
        "fewshot_split": "train",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": []},
        **_scored("exact_match", is_right),
    }


def code(name: str, to_program: Callable[..., str], *, chat: bool) -> Config:
    """The harness's own prompts, with a scorer that runs each program within limits."""
    config: Any = copy.deepcopy(task_manager(name).task_index[name].cfg)
    if name == "mbpp":
        config["fewshot_config"]["samples"] = read_json(MBPP_EXAMPLES)["examples"]
    if chat:
        # A whole function would be cut at the strings that end a completion.
        config["generation_kwargs"]["until"] = []
    if chat and name == "mbpp":
        config["doc_to_text"] = config["doc_to_text"].removesuffix("[BEGIN]\n")
        config["fewshot_config"]["doc_to_target"] = "```python\n{{code}}\n```"
    elif chat:
        config["doc_to_text"] = "Complete this Python function.\n\n```python\n{{prompt}}```"

    def to_programs(answers: list[list[str]], problems: list[Config]) -> list[str]:
        pairs = zip(problems, answers, strict=True)
        return [to_program(problem, texts[0], chat=chat) for problem, texts in pairs]

    steps = [{"function": "custom", "filter_fn": to_programs}]
    config["filter_list"] = [{"name": "program", "filter": steps}]
    return config | _scored("pass@1", lambda _, program: sandbox.runs_to_its_end(program))


def _scored(metric: str, is_right: Callable[[Config, str], bool]) -> Config:
    return {
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        "process_results": lambda problem, answers: {metric: float(is_right(problem, answers[0]))},
    }
