"""Finds the tokens a step at which diffusion breaks even with autoregressive decoding.

All ways of decoding run one stand-in, the grown demo, each under its own mask. So the sizes are
equal, and the text means nothing. A time is that of whole answers, prefill included.

    python scripts/benchmarks/race.py --shape 100m
"""

from __future__ import annotations

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import Resolved, resolve
from jax_slowfast.engine.batch.scheduler import Scheduler, context_width_for
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.io.tables import print_table, with_spread
from jax_slowfast.models.causality import Causality
from scripts.benchmarks.shapes import SHAPES
from scripts.grow import grow, sizes_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from jax_slowfast.io.tables import Row

BLOCK, RATES = 32, (4, 16)
"""Diffusion is timed at two rates of tokens a step. Its time is linear in the steps."""
WAYS = {
    "no cache": (None, {}),
    "dual cache": (None, {"cache": "dual"}),
    "block-causal": (Causality.RESPONSE_BLOCKS, {}),
}


def break_even(steps: list[int], seconds: list[float], target: float, length: int) -> str:
    """The tokens a step at which the line through two timings meets the target's time."""
    slope, fixed = np.polyfit(steps, seconds, 1)
    affordable = (target - fixed) / slope if slope > 0 else 0
    return f"{length / affordable:.1f}" if affordable >= length / BLOCK else "never"


def race(
    generator: Generator, batch: int, prompt_length: int, length: int, rounds: int
) -> Iterator[Row]:
    firsts = cycle(range(1, 4 * batch))
    common, steps = Settings(gen_length=length, early_stop=False), [length // n for n in RATES]

    def answer(scheduler: Scheduler, settings: Resolved, _round: int) -> None:
        # No prompt starts as a recent one does, or the causal ways would skip its prefill.
        for token in islice(firsts, batch):
            scheduler.add(Sequence(0, [token] * prompt_length, settings))
        while scheduler.has_work:
            scheduler.step()

    def runs_of(stack: ExitStack, causality: Causality | None, *all_: Settings) -> list[partial]:
        conventions = replace(generator.checkpoint.conventions, causality=causality)
        width, replicas = context_width_for(prompt_length), Replicas(generator.model)
        ways = [resolve(settings, conventions) for settings in all_]
        scheduler = stack.enter_context(
            Scheduler(replicas, ways[0], context_width=width, slots=batch)
        )
        answer(scheduler, ways[-1], 0)
        return [partial(answer, scheduler, settings) for settings in ways]

    with ExitStack() as stack:
        (baseline,) = runs_of(
            stack, Causality.TOKENS, common.override({"sampler": "autoregressive"})
        )
        for name, (causality, options) in WAYS.items():
            fixed = common.override({"sampler": "fixed", "block_length": BLOCK, **options})
            with ExitStack() as way_stack:
                runs = runs_of(way_stack, causality, *(fixed.override({"steps": n}) for n in steps))
                by_token, *seconds = interleaved(
                    dict(enumerate([baseline, *runs])), rounds
                ).values()
            yield {
                "batch": batch,
                "diffusion": name,
                "autoregressive tokens/s": with_spread([batch * length / s for s in by_token]),
                f"tokens/s at {RATES[0]} a step": with_spread(
                    [batch * length / s for s in seconds[0]]
                ),
                "breaks even at": break_even(
                    steps, [*map(median, seconds)], median(by_token), length
                ),
            }


def races(generator: Generator, prompt_length: int, length: int, rounds: int) -> Iterator[Row]:
    for batch in (1, 8):
        yield from race(generator, batch, prompt_length, length, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES, default="100m")
    parser.add_argument("--prompt-length", type=int, default=128)
    parser.add_argument("--gen-length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    prepare_jax()
    with tempfile.TemporaryDirectory() as scratch:
        grown = Generator(grow(Path(scratch, "grown"), sizes_of(SHAPES[flags.shape])))
        print_table(races(grown, flags.prompt_length, flags.gen_length, flags.rounds))
