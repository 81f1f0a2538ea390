"""Scores and times presets on the demo's unseen problems, with zero to four solved examples."""

from __future__ import annotations

import argparse
import time
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.presets import load_settings, presets
from jax_slowfast.demo.problems import final_number, unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.io.tables import print_table

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jax_slowfast.config.settings import Settings

Chat = tuple[list[dict[str, str]], int]


class Outcome(NamedTuple):
    """Means over the problems, and the seconds for them all without loading and compiling."""

    score: float
    tokens: float
    steps: float
    rows_computed: float
    seconds: float
    compile_seconds: float
    live_share: float


def solve(generator: Generator, settings: Settings, *batches: Sequence[Chat]) -> Outcome:
    """Answers each batch of problems to its end before the next begins."""
    generator.check(settings)  # This loads the tokenizer, and the next line the weights.
    usage = generator.engine.usage
    before, began = vars(usage).copy(), time.perf_counter()
    results = [
        (result, final_number(result.text) == chats[result.index][1])
        for chats in batches
        for result in generator.generate_many(
            (Request(messages=chat) for chat, _ in chats), settings
        )
    ]
    used = {name: value - before[name] for name, value in vars(usage).items()}
    return Outcome(
        score=100 * fmean(right for _, right in results),
        tokens=fmean(result.tokens for result, _ in results),
        steps=fmean(result.steps for result, _ in results),
        rows_computed=fmean(result.rows_computed for result, _ in results),
        seconds=time.perf_counter() - began - used["compile_seconds"],
        compile_seconds=used["compile_seconds"],
        live_share=used["live_steps"] / used["slot_steps"],
    )


def fixed_batches(generator: Generator, chats: Sequence[Chat]) -> list[Sequence[Chat]]:
    """The problems in batches, which leave the engine nothing to refill with."""
    size = generator.most_slots
    return [chats[start : start + size] for start in range(0, len(chats), size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=list(presets()), help="presets or files")
    parser.add_argument("--model", default="demo", help="the demo, or a grown one")
    parser.add_argument("--problems", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--fixed-batches", action="store_true", help="also run without refill")
    arguments = parser.parse_args()
    prepare_jax()
    checkpoint = Checkpoint(arguments.model, quantize=arguments.quantize)
    generator = Generator(checkpoint, batch_size=arguments.batch_size)
    chats = unseen_chats(arguments.problems)
    ways: dict[str, Any] = {"": [chats]}
    if arguments.fixed_batches:
        ways[", fixed batches"] = fixed_batches(generator, chats)
    print_table(
        {"config": name + way, **solve(generator, load_settings(name), *batches)._asdict()}
        for name in arguments.configs
        for way, batches in ways.items()
    )


if __name__ == "__main__":
    main()
