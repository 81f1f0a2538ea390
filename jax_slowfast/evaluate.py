"""Scores a model on benchmarks, and compares settings by score and speed."""

import argparse
import logging
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from jax_slowfast.commands import flags, shell
from jax_slowfast.commands.launch import launch
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.evaluation import sandbox
from jax_slowfast.evaluation.benchmarks import BENCHMARKS
from jax_slowfast.evaluation.configs import Prompting, contenders
from jax_slowfast.evaluation.requests import DRAWS
from jax_slowfast.settings import Values
from jax_slowfast.textfiles import expanded

if TYPE_CHECKING:
    from jax_slowfast.engine.generator import Generator


def build_parser() -> shell.Parser:
    parser = shell.Parser("evaluate", __doc__)
    add = parser.add_argument_group("benchmarks").add_argument
    add(
        "--tasks",
        action="append",
        required=True,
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
    add("--limit", type=int, metavar="N", help="only the first N rows of each task or subtask")
    add(
        "--shots",
        type=int,
        metavar="N",
        help="solved examples (default: the paper's or the task's)",
    )
    add("--raw", action="store_true", default=None, help="apply no chat template")
    add("--bos", action=argparse.BooleanOptionalAction, help="start prompts with the BOS token")
    add("--draws", type=int, metavar="N", help=f"masked copies for a likelihood (default: {DRAWS})")
    add("--run-code", action="store_true", help="let mbpp and humaneval run model-written code")

    group = parser.add_argument_group("results")
    group.add_argument("--output", required=True, metavar="DIR", help="a folder or gs:// path")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="keep the answers in the folder (the default)")
    add("--overwrite", action="store_true", help="compute them anew")

    flags.add_model_flags(parser)
    flags.add_settings_flags(parser, many_configs=True)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_start, sys.argv[1:] if argv is None else argv)


def _start(argv: Sequence[str]) -> int:
    arguments = build_parser().parse(argv)
    if not all(map(find_spec, ("lm_eval", "math_verify", "matplotlib"))):
        raise InputError("evaluate needs the eval extra: in the clone, run pip install '.[eval]'")
    with tempfile.TemporaryDirectory() as scratch:
        return launch(arguments, partial(_evaluate, arguments, argv, Path(scratch)))


def _evaluate(
    arguments: argparse.Namespace,
    argv: Sequence[str],
    scratch: Path,
    open_model: Callable[[], "Generator"],
) -> int:
    names = list(dict.fromkeys(",".join(arguments.tasks).replace(",", " ").split()))
    _check(arguments, names)
    files = _data_files(arguments.data, names)
    asked = Prompting(None, arguments.shots, arguments.bos, arguments.raw, arguments.draws)
    configs, given = arguments.config or [None], flags.given_settings(arguments)
    plans = {name: contenders(configs, name, given, asked) for name in names}

    from jax_slowfast.evaluation.comparison import Comparison
    from jax_slowfast.evaluation.local_data import LocalData
    from jax_slowfast.evaluation.tasks import load_suite
    from jax_slowfast.evaluation.trial import Exam

    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # It warns of flags that we do not have.
    generator, exams = open_model(), []
    for name, (prompting, _) in plans.items():
        local = (
            LocalData(name, files[name], files[f"{name}.train"], scratch) if files[name] else None
        )
        chat = generator.checkpoint.tokenizer.chats and not prompting.raw
        suite = load_suite(name, prompting, local, arguments.limit, chat=chat)
        exams.append(Exam(suite, prompting, generator, scratch, chat=chat))
    comparison = Comparison(generator, arguments.output, scratch, overwrite=arguments.overwrite)
    for exam in exams:
        comparison.add(exam, plans[exam.suite.name][1])
    comparison.run(argv)

    sys.stdout.buffer.write(shell.printable(comparison.table).encode(errors="replace"))
    sys.stdout.buffer.flush()
    if comparison.errors:
        shell.notice(f"{comparison.errors} requests failed and count as wrong: see the samples")
    return shell.SOME_ROWS_FAILED if comparison.errors else 0


def _check(arguments: argparse.Namespace, names: Sequence[str]) -> None:
    if not (names and arguments.output):
        raise InputError("--tasks and --output must not be empty")
    if arguments.limit is not None:
        Values(int, 1, 10**6).check("--limit", arguments.limit)
    if coding := [name for name in names if name in BENCHMARKS and BENCHMARKS[name].runs_code]:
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


if __name__ == "__main__":
    shell.leave(main())
