"""Scores and times presets on the demo's unseen problems, with zero to four solved examples."""

import argparse
from collections.abc import Sequence

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.presets import load_settings, presets
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import final_number, unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.io.tables import Row, print_table
from jax_slowfast.jobs.tally import Tally

Chat = tuple[list[dict[str, str]], int]


def solve(generator: Generator, settings: Settings, chats: Sequence[Chat]) -> Row:
    """Means over the problems, and the time for them all without loading and compiling."""
    tally = Tally(generator)
    results = tally.answer([Request(messages=chat) for chat, _ in chats], settings)
    right = sum(final_number(each.text) == chats[each.index][1] for each in results)
    return {
        "score": 100 * right / len(chats),
        **{name: tally.counts[name] / len(chats) for name in ("tokens", "steps", "rows_computed")},
        "seconds": tally.seconds,
        "tokens_per_second": tally.counts["tokens"] / tally.seconds,
        "compile_seconds": tally.counts["compile_seconds"],
        "slot_occupancy": tally.slot_occupancy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=list(presets()), help="presets or files")
    parser.add_argument("--model", default="demo", help="the demo, or a grown one")
    parser.add_argument("--problems", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--quantize", choices=["int8"])
    arguments = parser.parse_args()
    prepare_jax()
    checkpoint = Checkpoint(arguments.model, quantize=arguments.quantize)
    generator = Generator(checkpoint, batch_size=arguments.batch_size)
    chats = unseen_chats(arguments.problems)
    print_table(
        {"config": name, **solve(generator, load_settings(name), chats)}
        for name in arguments.configs
    )


if __name__ == "__main__":
    main()
