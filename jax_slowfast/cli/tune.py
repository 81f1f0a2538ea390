"""Finds the fastest settings within an accuracy budget, and writes them as a config."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jax_slowfast.cli import flags, shell
from jax_slowfast.cli.benchmarks import Benchmarks, add_benchmark_flags, need_eval_extra
from jax_slowfast.cli.launch import OpenModel, launch
from jax_slowfast.config.values import Values
from jax_slowfast.engine.request import stored_fields
from jax_slowfast.errors import InputError
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.terminal import notice, printable
from jax_slowfast.jobs.fingerprints import digest, model_digest
from jax_slowfast.tuning.evaluator import Evaluator
from jax_slowfast.tuning.journal import Journal
from jax_slowfast.tuning.objectives import Agreement, Objective, TaskScore

MOST_ROWS = 100_000


def build_parser() -> shell.Parser:
    parser = shell.Parser("tune", f"{__doc__} A sampling flag holds its setting fixed.")
    group = parser.add_argument_group("rows: prompts, or benchmarks")
    add = group.add_argument
    add("--input", metavar="FILE", help="prompts, whose answers must be the plain sampler's")
    add("--prompt-field", metavar="NAME", help="the input's field that holds the prompt")
    add_benchmark_flags(group, required=False)
    add("--limit", type=int, default=1500, metavar="N", help="most rows to use (default: 1500)")

    add = parser.add_argument_group("search").add_argument
    add(
        "--max-loss",
        type=float,
        default=1.0,
        metavar="POINTS",
        help="percentage points that may be lost against the plain sampler (default: 1)",
    )
    add("--time-limit", type=float, default=60.0, metavar="MINUTES", help="(default: 60)")
    add("--trials", type=int, default=60, metavar="N", help="most candidates (default: 60)")

    group = parser.add_argument_group("results")
    group.add_argument(
        "--output",
        required=True,
        metavar="NAME.json",
        help="the config; NAME.search.json and NAME.frontier.png go beside it",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on with the search that is there")
    add("--overwrite", action="store_true", help="start anew")

    flags.add_model_flags(parser, many_hosts=False)
    flags.add_settings_flags(parser, configs="none")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_start, argv)


def _start(argv: Sequence[str] | None) -> int:
    began, arguments = time.monotonic(), flags.parse(build_parser, argv)
    _check(arguments)
    need_eval_extra("tune", "optuna", "matplotlib", *(["lm_eval"] if arguments.tasks else []))
    return launch(arguments, partial(_tune, began))


def _tune(began: float, arguments: argparse.Namespace, scratch: Path, open_model: OpenModel) -> int:
    # These need the eval extra.
    from jax_slowfast.tuning.report import OPENING, Report
    from jax_slowfast.tuning.search import Search
    from jax_slowfast.tuning.space import Space

    config_file, journal_file, plot_file = _outputs(arguments, scratch)
    if arguments.resume:
        ours = rb'[^}]*"description": "' + OPENING.encode()
        config_file.check_replaceable("--output", "tuned config", ours)
    generator = open_model()
    space = Space(flags.given_settings(arguments), generator.checkpoint.conventions)
    for settings in (space.fixed.said, space.plain):
        generator.resolve(settings)
    objective: Objective
    if arguments.tasks:
        benchmarks = Benchmarks(arguments)
        prompt_sets = [
            benchmarks.prompt_set(name, benchmarks.prompting, generator, scratch)
            for name in benchmarks.names
        ]
        objective = TaskScore(prompt_sets, space.plain)
    else:
        rows = flags.input_file(arguments, scratch)
        objective = Agreement(row.request for row in rows)

    raw = bool(arguments.tasks or arguments.raw)
    asked = [[stored_fields(request) for request in row] for row in objective.requests]
    code = [*space.fixed.plugins.values()]
    fingerprint = {
        "model or dtype": model_digest(generator),
        "input or --limit": digest([asked, raw, min(arguments.limit, len(asked))]),
        "choice of settings": digest([space.held, *code] if code else space.held),
        "device or batch size": digest([generator.setup, generator.context_length]),
    }
    journal = Journal(file=journal_file, fingerprint=fingerprint)
    if arguments.resume and journal_file.path.exists():
        journal = journal.resumed()
    evaluator = Evaluator(
        generator, objective, raw, journal.plain, space.plain.seed, arguments.limit
    )
    search = Search(evaluator, space, journal, arguments.max_loss, began, 60 * arguments.time_limit)
    report = Report(search, search.run(arguments.trials))

    config_file.write(report.config())
    report.plot(plot_file.path)
    plot_file.publish()
    print(printable("\n".join(report.sentences())))
    notice(f"wrote {config_file.name} for --config, and {plot_file.name}")
    return 0


def _check(arguments: argparse.Namespace) -> None:
    Values(float, 0, 100).check("--max-loss", arguments.max_loss)
    Values(float).check("--time-limit", arguments.time_limit)
    Values(int, 1, 10_000).check("--trials", arguments.trials)
    Values(int, 1, MOST_ROWS).check("--limit", arguments.limit)
    if (arguments.input is None) == (arguments.tasks is None):
        raise InputError("give either --input, to match the plain sampler's answers, or --tasks")
    flags.check_prompt_field(arguments)
    if arguments.input is not None:
        for name in ("data", "shots", "bos", "run_code"):
            if getattr(arguments, name) != build_parser().get_default(name):
                raise InputError(f"--{name.replace('_', '-')} needs --tasks")
        if arguments.temperature:
            raise InputError("sampled answers never agree: with a temperature, tune needs --tasks")


def _outputs(arguments: argparse.Namespace, scratch: Path) -> list[OutputFile]:
    stem = arguments.output.removesuffix(".json")
    names = arguments.output, f"{stem}.search.json", f"{stem}.frontier.png"
    outputs = [OutputFile(name, scratch) for name in names]
    for file in outputs:
        file.check("--output", {"input": arguments.input})
        if file.path.exists() and not (arguments.resume or arguments.overwrite):
            raise InputError(
                f"{file.name} exists: add --resume to go on, or --overwrite to start anew"
            )
    return outputs
