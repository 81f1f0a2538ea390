"""Answers a prompt, or a file of prompts, with a masked diffusion language model."""

import argparse
import dataclasses
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_slowfast.commands import flags, shell
from jax_slowfast.commands.inputs import InputFile, InputRow
from jax_slowfast.commands.outputs import ResultFile, Sink, StandardOutput, check_writable
from jax_slowfast.engine.request import Request
from jax_slowfast.errors import InputError

SAMPLE_QUESTION = (
    "Mia has 7 apples. First she buys 5 more. Then she gives away 3. "
    "How many apples does Mia have now?"
)


def build_parser() -> shell.Parser:
    parser = shell.Parser("generate", __doc__)
    group = parser.add_argument_group("prompts")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="one prompt, whose answer alone is printed")
    add(
        "--input",
        metavar="FILE",
        help="a .jsonl, .json or .txt file; - reads JSON Lines from stdin",
    )
    add = group.add_argument
    add("--prompt-field", metavar="NAME", help="the input's field that holds the prompt")
    add("--raw", action="store_true", help="apply no chat template")
    add("--stop", action="append", default=[], metavar="TEXT", help="a stop string; repeatable")

    group = parser.add_argument_group("results")
    add = group.add_argument
    add("--output", type=Path, metavar="FILE", help="rows as JSON Lines (default: standard output)")
    add("--stats", type=Path, metavar="FILE", help="the run's figures and settings, as JSON")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="compute only the rows that the output lacks")
    add("--overwrite", action="store_true", help="replace an output that exists")

    flags.add_model_flags(parser)
    flags.add_settings_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_generate, argv)


def _generate(argv: Sequence[str] | None) -> int:
    arguments = build_parser().parse(argv)
    settings = flags.settings_from(arguments)
    _check_files(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        rows = _WithStops(_rows(arguments, Path(scratch)), arguments.stop)
        total = sum(1 for _ in rows)
        if not total:
            raise InputError(f"{arguments.input} holds no prompts")

        from jax_slowfast.commands.batch import BatchRun

        run = BatchRun(flags.generator_from(arguments), settings, rows, raw=arguments.raw)
        sink: Sink = StandardOutput()
        if arguments.output:
            sink = ResultFile(arguments.output)
            if arguments.resume and arguments.output.exists():
                run.resume(sink)
        if arguments.input is None:
            sink = _AnswerAlone(sink if arguments.output else None)
            if arguments.prompt is None:
                shell.notice(f"question: {SAMPLE_QUESTION}")
        run.run(sink, total)

    if arguments.stats:
        stats = {**run.stats(), "stop": arguments.stop}
        arguments.stats.write_text(json.dumps(stats, indent=2) + "\n")
    if run.errors and arguments.input:
        shell.notice(f"{run.errors} of {total} rows failed: see their error field")
    return shell.SOME_ROWS_FAILED if run.errors else 0


def _check_files(arguments: argparse.Namespace) -> None:
    output, stats = arguments.output, arguments.stats
    if arguments.prompt_field and arguments.input is None:
        raise InputError("--prompt-field needs --input")
    if (arguments.resume or arguments.overwrite) and not output:
        raise InputError("--resume and --overwrite need --output")
    read = {role: Path(name) for role in ("input", "config") if (name := getattr(arguments, role))}
    if stats:
        check_writable(stats, "--stats", {**read, "output": output})
    if output:
        check_writable(output, "--output", {**read})
        if output.exists() and not (arguments.resume or arguments.overwrite):
            raise InputError(
                f"{output} exists: add --resume to finish it, or --overwrite to replace it"
            )


def _rows(arguments: argparse.Namespace, scratch: Path) -> Iterable[InputRow]:
    if arguments.input is None:
        if arguments.prompt is None and arguments.model != "demo":
            raise InputError("give --prompt or --input")
        prompt = SAMPLE_QUESTION if arguments.prompt is None else arguments.prompt
        return [InputRow(Request(prompt, id=0), {})]
    name, path = arguments.input, Path(arguments.input)
    if name == "-" or path.is_fifo():
        # Every row is checked before any is run, and a pipe can be read only once.
        copy = scratch / f"input{path.suffix}"
        with copy.open("wb") as file, sys.stdin.buffer if name == "-" else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, file)
        name, path = "standard input" if name == "-" else name, copy
    return InputFile(path, name, arguments.prompt_field)


@dataclass(frozen=True)
class _WithStops:
    """The rows, each with the command's stop strings added to its own."""

    rows: Iterable[InputRow]
    stops: Sequence[str]

    def __iter__(self) -> Iterator[InputRow]:
        for request, extras in self.rows:
            yield InputRow(dataclasses.replace(request, stop=(*request.stops, *self.stops)), extras)


@dataclass(frozen=True)
class _AnswerAlone:
    """Prints a lone prompt's answer, and passes its row on to the output file, if there is one."""

    file: Sink | None

    def add(self, index: int, row: dict[str, Any]) -> None:
        if self.file:
            self.file.add(index, row)
        if "error" in row:
            shell.notice(f"error: {row['error']}")
        else:
            text = shell.printable(row["text"]) if sys.stdout.isatty() else row["text"]
            sys.stdout.buffer.write(text.encode() + b"\n")
            sys.stdout.buffer.flush()

    def close(self, *, complete: bool) -> None:
        if self.file:
            self.file.close(complete=complete)


if __name__ == "__main__":
    shell.leave(main())
