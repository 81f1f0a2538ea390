"""The device check's stage for DiffusionGemma: its recorded answers, its kernels and its step."""

from __future__ import annotations

import json
from statistics import median
from typing import TYPE_CHECKING

import jax

from jax_slowfast.benchmark.floor import Pass, Rates
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.jobs.tally import Tally
from jax_slowfast.models.families.gemma import FULL, SLIDING
from scripts.benchmarks.random_weights import RandomCheckpoint
from scripts.benchmarks.shapes import SHAPES
from scripts.device_check.correctness import REFERENCE, check, compare_kernels

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from jax_slowfast.io.tables import Row

TINY = REFERENCE / "gemma-tiny"
PROMPT = 4096
FULL_SIZE = {
    "canvas_length": 256,
    "text_config": {"layer_types": ([SLIDING] * 5 + [FULL]) * 5},
}
"""The family's defaults are the published sizes."""


def check_denoising(scratch: Path) -> Iterator[Row]:
    lines = REFERENCE.joinpath("gemma-answers.jsonl").read_text().splitlines()
    recorded = [*map(json.loads, lines)]
    generator = Generator(Checkpoint(str(TINY)), mesh="data=1", batch_size=4)
    requests = [Request(prompt_ids=row["prompt_ids"]) for row in recorded]
    results = Tally(generator).answer(requests, Settings())
    pairs = zip(results, recorded, strict=True)
    differing = sum(result.token_ids != row["token_ids"] for result, row in pairs)
    yield check(f"gemma-tiny: answers that differ, of {len(recorded)}", differing, 0)
    if jax.default_backend() != "cpu":
        yield from compare_kernels({"DiffusionGemma": SHAPES["diffusion-gemma"]})
        checkpoint = RandomCheckpoint(scratch / "full", FULL_SIZE, "int4", like=str(TINY))
        yield time_step(checkpoint, PROMPT)


def time_step(checkpoint: Checkpoint, prompt: int) -> Row:
    generator, block = Generator(checkpoint), checkpoint.defaults["block_length"]
    with Engine(generator, Settings(gen_length=block, mean_entropy=0)) as engine:
        engine.reserve(prompt, slots=1, requests=1)
        engine.add_request(Request(prompt_ids=[10] * prompt), streams=True)
        seconds = median(output.seconds for _ in range(16) for output in engine.step())
    rates, work = Rates.measure(generator.model), Pass(block, prompt + block, block)
    operations = work.operations(generator.plan.architecture)
    floor = max(rates.floors(generator.model, operations, block).values())
    name = f"a step after {prompt} tokens ({1000 * seconds:.1f} ms), over its floor"
    return {"check": name, "found": f"{seconds / floor:.2f}", "at most": "", "result": "measured"}
