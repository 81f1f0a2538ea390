"""Times each kind of step against a plain one and against its floor, on a random model."""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_slowfast.benchmark.floor import Pass, Rates
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.io.tables import print_table, with_spread
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import Transformer
from scripts.benchmarks.shapes import SHAPES

PROMPT, RESPONSE, SPAN = 768, 256, 32
PLAIN = Settings(sampler="fixed", gen_length=RESPONSE)
RESPONSE_ONLY = {"cache": "dllm", "prompt_interval": LONGEST, "response_interval": 1}
DUAL = {"cache": "dual", "block_length": 32}
WINDOW, LONG = {"block_length": 32, "suffix_window": 32}, {"gen_length": 2048}
STEPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "`dllm`, response recomputed and prompt cached": RESPONSE_ONLY,
    "`dllm`, V-verify at 0.25": RESPONSE_ONLY | {"response_interval": LONGEST},
    "`dual`, block 32": DUAL,
    f"fast phase, view {SPAN}, no cache": {"sampler": "slowfast"},
    f"fast phase, view {SPAN}, `dllm`, response recomputed": RESPONSE_ONLY
    | {"sampler": "slowfast"},
}
OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "`dual`, block 32": DUAL,
    "`dual`, block 32, 4 drafts": DUAL | {"speculate": 4},
    "plain, length 2048": LONG,
    "window 32": WINDOW,
    "window 32, length 2048": WINDOW | LONG,
    "`dual`, window 32": DUAL | WINDOW,
    "`dual`, window 32, length 2048": DUAL | WINDOW | LONG,
}


def second_steps(
    model: Transformer, settings: Settings, batch: int
) -> Iterator[tuple[float, Pass]]:
    """Takes a batch's second step repeatedly, and gives the seconds and work of one sequence."""
    recipe = Recipe.build(settings, Conventions(mask_id=0))
    prompts = np.random.default_rng(0).integers(1, model.architecture.vocab_size, (batch, PROMPT))
    canvas = lay_out(prompts.tolist(), settings.gen_length, mask_id=0)
    state = loop.init(recipe, canvas)
    state, kv_cache = loop.run(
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
        after, kv_cache = jax.block_until_ready(
            loop.run(model, recipe, state, kv_cache, max_steps=1)
        )
        seconds, recomputed = time.perf_counter() - began, int(after.recomputed[0, 1])
        view = int(after.views[0, 1])
        predicted = min(view, settings.block_length or view) * recipe.canvases
        verified = view - recomputed if settings.response_interval == LONGEST else 0
        yield seconds / batch, Pass(recomputed, PROMPT + view, predicted, verified)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--options", action="store_true", help="time drafts and the suffix window")
    arguments = parser.parse_args()
    steps = OPTIONS if arguments.options else STEPS
    prepare_jax()
    model = Transformer(SHAPES["100m"], nnx.Rngs(0))
    timers = {
        (name, batch): second_steps(model, PLAIN.override(changes), batch)
        for name, changes in steps.items()
        for batch in arguments.batch_sizes
    }
    rates, rounds = Rates.measure(model), []
    # The kinds are interleaved, so that noise affects them alike. The first round warms up.
    for _ in range(arguments.repeats + 1):
        rounds.append({key: next(timer) for key, timer in timers.items()})
        rates = rates.best(Rates.measure(model))
    del rounds[0]
    unit = "plain", arguments.batch_sizes[0]
    rows = []
    for name in steps:
        work = rounds[0][name, unit[1]][1]
        row = {"step": name, "positions computed": work.recomputed}
        for batch in arguments.batch_sizes:
            shares = [times[name, batch][0] / times[unit][0] for times in rounds]
            row[f"batch {batch}, per sequence"] = with_spread(shares, 3)
        floor = max(rates.floors(model, work.operations(model.architecture)).values())
        row["over its floor"] = with_spread([times[name, unit[1]][0] / floor for times in rounds])
        rows.append(row)
    print_table(rows)
    print(f"\nA plain step took {statistics.median(times[unit][0] for times in rounds):.2f} s.")
    print(
        f"{rates.operations_per_second / 1e9:.0f} GFLOP/s, {rates.bytes_per_second / 1e9:.1f} GB/s"
    )


if __name__ == "__main__":
    main()
