"""Times each kind of step as a share of a plain one, on a random model in float32."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx
from shapes import SHAPES
from tables import print_table

from jax_slowfast import loop
from jax_slowfast.canvas import lay_out
from jax_slowfast.commands.runtime import prepare_jax
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import Transformer
from jax_slowfast.recipe import Recipe
from jax_slowfast.settings import LONGEST, Settings

if TYPE_CHECKING:
    from collections.abc import Iterator

PROMPT, RESPONSE, SPAN = 768, 256, 32
PLAIN = Settings(sampler="fixed", gen_length=RESPONSE)
RESPONSE_FRESH = {"cache": "dllm", "prompt_interval": LONGEST, "response_interval": 1}
STEPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "`dllm`, response fresh and prompt stale": RESPONSE_FRESH,
    "`dllm`, V-verify at 0.25": RESPONSE_FRESH | {"response_interval": LONGEST},
    "`dual`, block 32": {"cache": "dual", "block_length": 32},
    f"fast phase, view {SPAN}, no cache": {"sampler": "slowfast"},
    f"fast phase, view {SPAN}, `dllm`, response fresh": RESPONSE_FRESH | {"sampler": "slowfast"},
}


def second_steps(model: Transformer, settings: Settings, batch: int) -> Iterator[tuple[float, int]]:
    """Takes a batch's second step again and again, and gives its seconds and rows for each row."""
    recipe = Recipe.build(settings, Conventions(mask_id=0))
    prompts = np.random.default_rng(0).integers(1, model.architecture.vocab_size, (batch, PROMPT))
    canvas = lay_out(prompts.tolist(), RESPONSE, mask_id=0)
    state = loop.init(recipe, canvas, jax.numpy.zeros((batch, 2), np.uint32))
    state, store = loop.run(
        model, recipe, state, loop.init_store(model, recipe, canvas), max_steps=1
    )
    if settings.sampler == "slowfast":
        # A random model is sure of nothing, so it would never find a span.
        ones = np.ones(batch, np.int32)
        state = state.replace(
            memory=state.memory._replace(fast=ones > 0, phase_step=ones, end=ones * SPAN)
        )
    jax.block_until_ready(state)
    while True:
        began = time.perf_counter()
        after, store = jax.block_until_ready(loop.run(model, recipe, state, store, max_steps=1))
        yield (time.perf_counter() - began) / batch, int(after.fresh_rows[0, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    arguments = parser.parse_args()
    prepare_jax()
    model = Transformer(SHAPES["100m"], nnx.Rngs(0))
    timers = {
        (name, batch): second_steps(model, PLAIN.override(changes), batch)
        for name, changes in STEPS.items()
        for batch in arguments.batch_sizes
    }
    # The kinds take turns, so that a noisy moment falls on them all. The first round warms up.
    _, *rounds = (
        {key: next(timer) for key, timer in timers.items()} for _ in range(arguments.repeats + 1)
    )
    unit = "plain", arguments.batch_sizes[0]
    rows = []
    for name in STEPS:
        row = {"step": name, "rows computed": rounds[0][name, unit[1]][1]}
        for batch in arguments.batch_sizes:
            shares = [times[name, batch][0] / times[unit][0] for times in rounds]
            spread = f"{min(shares):.3f}–{max(shares):.3f}"
            row[f"batch {batch}, per row"] = f"{statistics.median(shares):.3f} ({spread})"
        rows.append(row)
    print_table(rows)
    print(f"\nA plain step took {statistics.median(times[unit][0] for times in rounds):.2f} s.")


if __name__ == "__main__":
    main()
