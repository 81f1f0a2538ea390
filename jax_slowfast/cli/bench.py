"""Times settings or models side by side, and each pass against the device's limits."""

import argparse
import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from jax_slowfast.benchmark.comparison import combined, compare
from jax_slowfast.benchmark.report import report
from jax_slowfast.cli import flags, shell
from jax_slowfast.cli.launch import OpenModel, launch
from jax_slowfast.cli.lineup import lineup
from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.values import Values
from jax_slowfast.demo.problems import MOST_SHOTS, unseen_chats
from jax_slowfast.engine.request import Request
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.configs import Prompting
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.terminal import print_utf8

DEFAULT_CONFIGS = ["slowfast", "default", "fast"]


def build_parser() -> shell.Parser:
    parser = shell.Parser("bench", f"{__doc__} By default: {', '.join(DEFAULT_CONFIGS)}.")
    add = parser.add_argument_group("prompts").add_argument
    add("--input", metavar="FILE", help="as for generate (default: the demo's four-shot problems)")
    add("--prompt-field", metavar="NAME", help="the input's field that holds the prompt")
    add("--raw", action="store_true", help="apply no chat template")
    add("--limit", type=int, default=8, metavar="N", help="the first N prompts (default: 8)")

    add = parser.add_argument_group("results").add_argument
    add("--rounds", type=int, default=3, metavar="N", help="runs after the warm-up (default: 3)")
    add("--output", metavar="FILE", help="the figures and settings, as JSON")
    add("--profile", metavar="DIR", help="a trace of one more round, for Perfetto or XProf")

    flags.add_model_flags(parser, many_hosts=False, many_models=True)
    flags.add_settings_flags(parser, configs="many")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_start, argv)


def _start(argv: Sequence[str] | None) -> int:
    arguments = flags.parse(build_parser, argv)
    Values(int, 1, 100_000).check("--limit", arguments.limit)
    Values(int, 1, 1000).check("--rounds", arguments.rounds)
    flags.check_prompt_field(arguments)
    return launch(arguments, _bench)


def _bench(arguments: argparse.Namespace, scratch: Path, open_model: OpenModel) -> int:
    for name in arguments.config or ():  # This refuses what only evaluate reads.
        load_settings(name)
    output = OutputFile(arguments.output, scratch) if arguments.output else None
    if output:
        output.check("--output", {"input": arguments.input})
        output.check_replaceable("--output", "timings", rb'[^}]*"kind": "slowfast bench"')
    given = _requests(arguments, scratch)
    entries = lineup(arguments, open_model, "bench", Prompting(), DEFAULT_CONFIGS)
    if arguments.profile:
        Path(arguments.profile).mkdir(parents=True, exist_ok=True)

    models = []
    for generator, _, candidates in entries:
        chats = generator.checkpoint.tokenizer.chats and not arguments.raw
        models.append(
            compare(
                generator,
                {candidate.label: candidate.settings for candidate in candidates},
                given or _demo_requests(arguments.limit, as_chats=chats),
                raw=arguments.raw,
                rounds=arguments.rounds,
                profile=arguments.profile,
            )
        )
        generator.unload()
    figures = combined(models)
    print_utf8(report(figures))
    if output:
        output.write(json.dumps(figures, indent=2) + "\n")
    return 0


def _requests(arguments: argparse.Namespace, scratch: Path) -> list[Request] | None:
    if arguments.input is None:
        return None
    rows = flags.input_file(arguments, scratch)
    if not (requests := [row.request for row in islice(rows, arguments.limit)]):
        raise InputError(f"{arguments.input} holds no prompts")
    return requests


def _demo_requests(count: int, *, as_chats: bool) -> list[Request]:
    return [
        Request(messages=chat) if as_chats else Request("\n".join(turn["content"] for turn in chat))
        for chat, _ in unseen_chats(count, MOST_SHOTS)
    ]
