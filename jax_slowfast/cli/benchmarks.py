"""The flags that name benchmarks, and the prompt sets that they give."""

from __future__ import annotations

import argparse
import logging
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from jax_slowfast.config.validation import validate
from jax_slowfast.config.values import Values
from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.evaluation.configs import Prompting
from jax_slowfast.evaluation.tasks import sandbox
from jax_slowfast.evaluation.tasks.benchmarks import BENCHMARKS, benchmark_named
from jax_slowfast.io.text import expanded

if TYPE_CHECKING:  # It needs the eval extra.
    from jax_slowfast.evaluation.prompt_set import PromptSet


def add_benchmark_flags(group: argparse._ArgumentGroup, *, required: bool) -> None:
    add = group.add_argument
    add(
        "--tasks",
        action="append",
        required=required,
        metavar="A,B",
        help=f"{', '.join(BENCHMARKS)}, or any task of lm-evaluation-harness",
    )
    add(
        "--data",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a task's rows in place of the hub's, or with NAME.train its examples; repeatable",
    )
    add(
        "--shots",
        type=int,
        metavar="N",
        help="solved examples (default: the paper's or the task's)",
    )
    add("--raw", action="store_true", default=None, help="apply no chat template")
    add("--bos", action=argparse.BooleanOptionalAction, help="start prompts with the BOS token")
    add("--run-code", action="store_true", help="let mbpp and humaneval run model-written code")


def need_eval_extra(command: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InputError(f"{command} needs the eval extra: in the clone, run pip install '.[eval]'")


class Benchmarks:
    """Those that the flags name. It checks the flags at once, and loads nothing until asked."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.names = list(dict.fromkeys(",".join(arguments.tasks).replace(",", " ").split()))
        _check(arguments, self.names)
        self._files, self._limit = _data_files(arguments.data, self.names), arguments.limit
        asked = {name: vars(arguments).get(name) for name in ("shots", "bos", "raw", "draws")}
        self.prompting = validate(Prompting, asked)

    def prompt_set(
        self, name: str, prompting: Prompting, generator: Generator, scratch: Path
    ) -> PromptSet:
        from jax_slowfast.evaluation.prompt_set import PromptSet
        from jax_slowfast.evaluation.tasks.local_data import LocalData

        logging.getLogger("lm_eval").setLevel(logging.ERROR)  # It warns of flags that we lack.
        local = LocalData(name, self._files[name], self._files[f"{name}.train"], scratch)
        return PromptSet(local, prompting, self._limit, generator.checkpoint)


def _check(arguments: argparse.Namespace, names: Sequence[str]) -> None:
    if not (names and arguments.output):
        raise InputError("--tasks and --output must not be empty")
    if arguments.limit is not None:
        Values(int, 1, 10**6).check("--limit", arguments.limit)
    if coding := [name for name in names if benchmark_named(name).program]:
        if not arguments.run_code:
            raise InputError(
                f"{coding[0]} runs model-written code with your rights: add --run-code to allow it"
            )
        if not sandbox.runs_to_its_end("pass"):
            raise InputError(
                "Python does not start here within the limits set for model-written code"
            )


def _data_files(entries: Sequence[str], tasks: Sequence[str]) -> dict[str, list[str]]:
    files, known = defaultdict(list), [*tasks, *(f"{task}.train" for task in tasks)]
    for entry in dict.fromkeys(entries):
        name, _, file = entry.partition("=")
        if not file:
            raise InputError(f"--data must look like {tasks[0]}=FILE, not {entry!r}")
        if name not in known:
            raise InputError(f"--data names {name!r}, which --tasks lacks{suggestion(name, known)}")
        files[name].append(str(expanded(file)) if file.startswith("~") else file)
    for task in tasks:
        if files[f"{task}.train"] and not files[task]:
            raise InputError(f"--data {task}.train needs --data {task}=FILE beside it")
    return files
