"""Scores a model on benchmarks, and compares settings or models by score and speed."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jax_slowfast.cli import flags, shell
from jax_slowfast.cli.benchmarks import Benchmarks, add_benchmark_flags, need_eval_extra
from jax_slowfast.cli.launch import OpenModel, launch
from jax_slowfast.cli.lineup import lineup
from jax_slowfast.config.flags import flag_for
from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.evaluation.requests import DRAWS
from jax_slowfast.io.terminal import notice, print_utf8, printable


def build_parser() -> shell.Parser:
    parser = shell.Parser("evaluate", __doc__)
    group = parser.add_argument_group("benchmarks")
    add_benchmark_flags(group, required=True)
    add = group.add_argument
    add("--limit", type=int, metavar="N", help="only the first N rows of each task or subtask")
    add("--draws", type=int, metavar="N", help=f"masked copies for a likelihood (default: {DRAWS})")
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="NAME=A,B,C",
        help="run each value of a setting, such as threshold or seed; repeatable",
    )

    group = parser.add_argument_group("results")
    group.add_argument("--output", required=True, metavar="DIR", help="a folder or gs:// path")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="keep the answers in the folder (the default)")
    add("--overwrite", action="store_true", help="compute them anew")

    flags.add_model_flags(parser, many_models=True)
    flags.add_settings_flags(parser, configs="many")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_start, sys.argv[1:] if argv is None else argv)


def _start(argv: Sequence[str]) -> int:
    arguments = flags.parse(build_parser, argv)
    _note_repeated_flags(argv)
    need_eval_extra("evaluate", "lm_eval", "math_verify", "matplotlib")
    return launch(arguments, partial(_evaluate, argv))


def _note_repeated_flags(argv: Sequence[str]) -> None:
    counts = Counter(word.partition("=")[0] for word in argv)
    for name, option in OPTIONS.items():
        if counts[flag := flag_for(name)] > 1 and not option.values.item:
            notice(f"note: only the last {flag} counts; --sweep {name}=A,B runs each value")


def _evaluate(
    argv: Sequence[str], arguments: argparse.Namespace, scratch: Path, open_model: OpenModel
) -> int:
    benchmarks = Benchmarks(arguments)
    lineups = {
        name: lineup(arguments, open_model, name, benchmarks.prompting) for name in benchmarks.names
    }

    from jax_slowfast.evaluation.comparison import Comparison  # It needs the eval extra.

    plans = [
        (generator, benchmarks.prompt_set(name, prompting, generator, scratch), candidates)
        for name, entries in lineups.items()
        for generator, prompting, candidates in entries
    ]
    comparison = Comparison(arguments.output, scratch, overwrite=arguments.overwrite)
    for plan in plans:
        comparison.add(*plan)
    comparison.run(argv)

    print_utf8(printable(comparison.summary))
    if comparison.errors:
        notice(f"{comparison.errors} requests failed and count as wrong: see the samples")
    return shell.SOME_ROWS_FAILED if comparison.errors else 0
