"""Times an answer that is streamed, has a stop string or has a pattern, against a plain one.

The model has many layers and almost no width, so a step on a CPU is about as short as an 8B
model's on a GPU, and the host's work shows as it would there.
"""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.text_model import TextModel
from jax_slowfast.io.tables import print_table, ratios
from scripts.benchmarks.random_weights import RandomCheckpoint
from scripts.benchmarks.schedule import SCHEDULE
from scripts.benchmarks.shapes import SHAPES
from scripts.grow import sizes_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.engine.request import Result
    from jax_slowfast.io.tables import Row

PROMPT = list(range(10, 110))


def time_streaming(
    generator: Generator, settings: Settings, rounds: int, *, pattern: bool
) -> Iterator[Row]:
    """Neither the stop string nor the pattern ever acts, so all must give the same tokens."""
    model, request = TextModel(generator), Request(prompt_ids=PROMPT)
    ways: dict[str, Any] = {
        "plain": partial(model.generate, request),
        "streamed": lambda settings: list(model.stream(request, settings))[-1].result,
        "stop string": partial(model.generate, replace(request, stop="never written")),
    }
    if pattern:
        ways["pattern"] = partial(model.generate, request, regex="(?s).*")
    # Random weights write anything. This keeps them to one letter, and from ending early.
    bias = {model.encode("a", raw=True)[-1]: 8.0}
    settings = settings.override({"early_stop": True, "logit_bias": bias})
    found: dict[str, Result] = {name: way(settings) for name, way in ways.items()}
    seconds = interleaved({k: lambda _, way=way: way(settings) for k, way in ways.items()}, rounds)
    for name, result in found.items():
        same = (
            result.unmask_step == found["plain"].unmask_step and result.text == found["plain"].text
        )
        yield {
            "answer": name,
            "steps": result.steps,
            "ms a step": 1000 * median(seconds[name]) / result.steps,
            "over plain": ratios(seconds[name], seconds["plain"]),
            "same tokens": "ok" if same else "FAILED",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    prepare_jax()
    small, vocab_size = SHAPES["3m"], Checkpoint("demo").description.architecture.vocab_size
    narrow = replace(small, width=64, mlp_width=128, heads=1, kv_heads=1, vocab_size=vocab_size)
    deep = replace(narrow, layers=small.layers[:1] * 32)
    with tempfile.TemporaryDirectory() as scratch:
        generator = Generator(RandomCheckpoint(Path(scratch, "deep"), sizes_of(deep)))
        print_table(time_streaming(generator, SCHEDULE, rounds, pattern=True))
