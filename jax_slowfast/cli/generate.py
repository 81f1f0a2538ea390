"""Answers a prompt, or a file of prompts, with a masked diffusion language model."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jax_slowfast.checkpoint.source import DEMO
from jax_slowfast.cli import flags, shell
from jax_slowfast.cli.launch import OpenModel, launch
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import Resolved, resolve
from jax_slowfast.engine.request import Frame, Request, settings_of
from jax_slowfast.errors import InputError
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.terminal import notice, print_utf8, printable
from jax_slowfast.jobs.inputs import InputRow, looks_like_a_setting
from jax_slowfast.jobs.job import Job
from jax_slowfast.jobs.outputs import ResultFile, Sink, StandardOutput
from jax_slowfast.jobs.samples import Samples
from jax_slowfast.viz.page import render
from jax_slowfast.viz.terminal import LiveCanvas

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
        help="a .jsonl, .json, .txt, .csv, .tsv or .parquet file; - reads JSON Lines from stdin",
    )
    add = group.add_argument
    add("--prompt-field", metavar="NAME", help="the prompt's field, or a path such as a.b")
    add("--row-settings", action="store_true", help="apply each row's own temperature and so on")
    add("--raw", action="store_true", help="apply no chat template")
    add("--stop", action="append", default=[], metavar="TEXT", help="a stop string; repeatable")

    group = parser.add_argument_group("results")
    add = group.add_argument
    add("--output", metavar="FILE", help="rows as JSON Lines (default: standard output)")
    add("--stats", metavar="FILE", help="the run's figures and settings, as JSON")
    add("--trace", metavar="FILE.html", help="a page that replays the first prompt's steps")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="compute only the rows that the output lacks")
    add("--overwrite", action="store_true", help="replace an output that exists")

    flags.add_model_flags(parser)
    flags.add_settings_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_start, argv)


def _start(argv: Sequence[str] | None) -> int:
    arguments = flags.parse(build_parser, argv)
    settings = flags.settings_from(arguments)
    if arguments.output == "-" and _gives_rows(arguments, settings):
        arguments.output = None
    for stop in (stop for stop in arguments.stop if "\\n" in stop):
        notice(f"note: --stop {stop} is taken as typed; in bash, a line break is $'\\n'")
    flags.check_prompt_field(arguments)
    if arguments.input is None and arguments.prompt is None and arguments.model != DEMO:
        raise InputError("give --prompt or --input")
    if arguments.row_settings and arguments.input is None:
        raise InputError("--row-settings needs --input")
    if arguments.resume and not arguments.output:
        raise InputError("--resume needs --output")
    if arguments.overwrite and not (arguments.output or arguments.stats or arguments.trace):
        raise InputError("--overwrite needs --output, --stats or --trace")
    return launch(arguments, partial(_generate, settings))


def _generate(
    settings: Settings, arguments: argparse.Namespace, scratch: Path, open_model: OpenModel
) -> int:
    output, stats, trace = _outputs(arguments, scratch)
    beneath = (
        resolve(settings, open_model().checkpoint.conventions) if arguments.row_settings else None
    )
    rows = Samples(_rows(arguments, beneath, scratch), settings)
    alone = not _gives_rows(arguments, settings)
    total = _check_rows(rows, arguments)

    generator = open_model()
    checkpoint, live = generator.checkpoint, None
    watchers: list[Callable[[Frame], None]] = []
    frames: list[Frame] = []
    if trace:
        watchers.append(frames.append)
    if alone and sys.stdout.isatty() and sys.stderr.isatty():
        live = LiveCanvas(checkpoint.tokenizer)
        watchers.append(live.show)
    job = Job(
        generator,
        settings,
        rows,
        raw=arguments.raw,
        row_settings=arguments.row_settings,
        watchers=watchers,
    )
    described = (checkpoint.tokenizer_folder / "tokenizer_config.json").exists()
    if not (arguments.raw or checkpoint.tokenizer.chats or described):
        notice("note: the model lacks tokenizer_config.json, and so has no chat template")
    if not (arguments.raw or checkpoint.tokenizer.chats) and checkpoint.has_template_file:
        notice("note: the chat template is not used, as its markers are not tokens: --chat uses it")
    sink: Sink = StandardOutput()
    if output:
        sink = ResultFile(output)
        if arguments.resume and output.path.exists():
            job.resume(sink)
    if alone:
        sink = _PrintAnswer(sink if output else None, live)
    if arguments.input is None and arguments.prompt is None:
        notice(f"question: {SAMPLE_QUESTION}")
    job.run(sink, total)

    if alone and output and not job.tally.counts["rows"]:
        notice(f"note: {output.name} already holds the answer")
    if trace:
        _write_trace(trace, frames, job)
    if stats:
        figures = {**job.stats(), "stop": arguments.stop, "row_settings": arguments.row_settings}
        stats.write(json.dumps(figures, indent=2) + "\n")
    if (errors := job.tally.counts["errors"]) and not alone:
        notice(f"{errors} of {total} rows failed: see their error field")
    return shell.SOME_ROWS_FAILED if errors else 0


def _gives_rows(arguments: argparse.Namespace, settings: Settings) -> bool:
    """Otherwise there is one answer, which is printed alone."""
    return arguments.input is not None or (settings.n or 1) > 1


def _write_trace(file: OutputFile, frames: Sequence[Frame], job: Job) -> None:
    if not (frames and (result := frames[-1].result)) or result.error:
        notice(f"note: {file.name} is not written, since there was no answer to watch")
        return
    request = next(row.request for row in job.rows if row.request.id == result.id)
    checkpoint = job.generator.checkpoint
    settings = resolve(settings_of(request, job.settings), checkpoint.conventions)
    prompt = job.generator.encoder.prompt(request, settings, raw=job.raw)
    file.write(render(frames, prompt, request.suffix, checkpoint, settings.in_force()))


def _outputs(arguments: argparse.Namespace, scratch: Path) -> list[OutputFile | None]:
    """The files for the rows, the stats and the trace, where they are asked for."""
    output, stats, trace = (
        None if name is None else OutputFile(name, scratch)
        for name in (arguments.output, arguments.stats, arguments.trace)
    )
    read = {"input": arguments.input, "config": arguments.config and arguments.config.base}
    others = {**read, "output": arguments.output}
    if stats:
        stats.check("--stats", others)
        if not arguments.overwrite:
            stats.check_replaceable("--stats", "stats", rb'{\s*"format_version": \d+,\s*"rows"')
    if trace:
        trace.check("--trace", {**others, "stats": arguments.stats})
        if not arguments.overwrite:
            trace.check_replaceable("--trace", "trace", rb"<!doctype html>\s*<!-- slowfast trace")
    if output:
        output.check("--output", read)
        if output.path.exists() and not (arguments.resume or arguments.overwrite):
            raise InputError(
                f"{output.name} exists: add --resume to finish it, or --overwrite to replace it"
            )
    return [output, stats, trace]


def _check_rows(rows: Iterable[InputRow], arguments: argparse.Namespace) -> int:
    """Reads every row before any is run, and gives their number."""
    total, filled = 0, set()
    for row in rows:
        total += 1
        filled |= {name for name, value in row.extras.items() if value is not None}
    if not total:
        raise InputError(f"{arguments.input} holds no prompts")
    if "prompt" in filled and not arguments.prompt_field:
        notice("note: rows with prompt and messages use the latter; --prompt-field chooses")
    if (unused := sorted(filter(looks_like_a_setting, filled))) and not arguments.row_settings:
        notice(
            f"note: fields that only pass through: {', '.join(unused)}; --row-settings applies them"
        )
    if "template" in filled:
        notice('note: a template only passes through, unless it is a list such as ["Name:", 4]')
    return total


def _rows(
    arguments: argparse.Namespace, beneath: Resolved | None, scratch: Path
) -> Iterable[InputRow]:
    if arguments.input is not None:
        return flags.input_file(arguments, scratch, arguments.stop, beneath)
    prompt = SAMPLE_QUESTION if arguments.prompt is None else arguments.prompt
    return [InputRow(Request(prompt, id=0, stop=arguments.stop), {})]


@dataclass(frozen=True)
class _PrintAnswer:
    """Prints a lone prompt's answer, and passes its row on to the output file, if there is one."""

    file: Sink | None
    live: LiveCanvas | None
    """Prints the answer itself, in a terminal."""

    def add(self, index: int, row: dict[str, Any]) -> None:
        if self.file:
            self.file.add(index, row)
        if "error" in row:
            notice(f"error: {row['error']}")
            return
        if thought := row.get("reasoning_content"):
            notice(f"thought: {thought}")
        if self.live:
            self.live.print_answer(row["text"])
        else:
            print_utf8((printable(row["text"]) if sys.stdout.isatty() else row["text"]) + "\n")
        if row["finish_reason"] == "length":
            notice("note: the answer reached --gen-length, and may be cut short")

    def close(self, *, complete: bool) -> None:
        if self.live:
            self.live.close()
        if self.file:
            self.file.close(complete=complete)
