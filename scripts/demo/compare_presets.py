"""Compares presets on the demo's unseen problems, with zero to four solved examples.

A config is a preset or a file, and may be followed by flags: "fast --entropy-bound 0.01".
"""

import argparse
from collections.abc import Iterable, Sequence
from statistics import fmean

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.presets import load_settings, presets
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import Chat, final_number, is_wholly_right, unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request, Result
from jax_slowfast.evaluation.wording import has_repeat
from jax_slowfast.io.tables import Row, print_table
from jax_slowfast.jobs.tally import Tally
from jax_slowfast.models.narrow.formats import ROUNDINGS


def settings_of(config: str, gen_length: int) -> Settings:
    return load_settings(config).override({"gen_length": gen_length})


def percent(truths: Iterable[bool]) -> str:
    return f"{100 * fmean(truths):.1f}"


def work(results: Sequence[Result]) -> Row:
    """Means for an answer, which are the same on any hardware."""
    return {
        "steps": f"{fmean(result.steps for result in results):.1f}",
        "positions computed": round(fmean(result.rows_computed for result in results)),
    }


def solve(generator: Generator, settings: Settings, chats: Sequence[Chat]) -> Row:
    """The seconds are for all the problems, without loading and compiling."""
    tally = Tally(generator)
    results = tally.answer([Request(messages=chat) for chat, _ in chats], settings)
    pairs = [(result.text, problem) for result, (_, problem) in zip(results, chats, strict=True)]
    return {
        "right number (%)": percent(
            final_number(text) == problem.answer for text, problem in pairs
        ),
        "wholly right (%)": percent(
            is_wholly_right(text, problem.solution) for text, problem in pairs
        ),
        "repeats (%)": percent(has_repeat(text) for text, _ in pairs),
        **work(results),
        "seconds": tally.seconds,
        "tokens_per_second": tally.counts["tokens"] / tally.seconds,
        "compile_seconds": tally.counts["compile_seconds"],
        "slot_occupancy": tally.slot_occupancy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("configs", nargs="*", default=[name for name in presets() if name != "baseline"])
    add("--model", default="demo", help="the demo, or a grown one")
    add("--problems", type=int, default=1000)
    add("--seed", type=int, default=0, help="of the problems; the presets were chosen on 1")
    add("--gen-length", type=int, default=128)
    add("--batch-size", type=int, default=8)
    add("--quantize", choices=ROUNDINGS)
    arguments = parser.parse_args()
    prepare_jax()
    checkpoint = Checkpoint(arguments.model, quantize=arguments.quantize)
    generator = Generator(checkpoint, batch_size=arguments.batch_size)
    chats = unseen_chats(arguments.problems, seed=arguments.seed)
    print_table(
        {"config": f"`{name}`", **solve(generator, settings_of(name, arguments.gen_length), chats)}
        for name in arguments.configs
    )


if __name__ == "__main__":
    main()
