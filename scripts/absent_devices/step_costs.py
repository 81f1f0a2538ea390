"""What the engine costs on a GPU, counted or estimated and never timed, against its limits."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from jax_slowfast.config.presets import load_settings
from jax_slowfast.decoding.forward.passes import pass_shapes
from jax_slowfast.engine.batch.scheduler import context_width_for
from jax_slowfast.io.tables import Row
from jax_slowfast.models.architecture import Architecture
from scripts.absent_devices.answer_time import Estimator
from scripts.absent_devices.full_size import CACHES, CAUSAL, FullSize
from scripts.absent_devices.hlo import FREE
from scripts.absent_devices.real_schedule import Pass, Step, at_a_real_pace, steps_of
from scripts.absent_devices.targets import RTX_4090, TARGETS, Target
from scripts.benchmarks.schedule import BLOCK, SCHEDULE
from scripts.benchmarks.shapes import SHAPES

SHORTEST, LONGEST = 10, 2000
PROMPTS, BATCHES = (100, 1000), (1, 8)


def row(measure: str, found: float, limit: float | None, miss: str = "MISSED") -> Row:
    return {
        "measure": measure,
        "found": f"{found:.3g}",
        "at most": "" if limit is None else f"{limit:g}",
        "check": "ok" if limit is None or found <= limit else miss,
    }


def measure_targets(card: str, configs: Sequence[str], compiled: Sequence[str]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        target = TARGETS[card]._replace(kernel_file=f"{scratch}/kernels")
        for config in configs:
            yield from answers(target, config)
        for config in compiled:
            yield from whole_file(target, config)
        for shape, slots in (("llada-8b", 1), ("llada-8b", 8), ("dream-7b", 1), ("dream-7b", 32)):
            yield from cached_step(target, shape, slots)
        yield from in_int4(target)
    yield from experts(target)
    for slots in (1, 32):
        yield row(f"padding at batch {slots}, %", 100 * padding(target, slots), 15)


def answers(target: Target, config: str) -> Iterator[Row]:
    """One program serves both lengths of prompt, as it would in a file."""
    settings, waits = at_a_real_pace(load_settings(config)), 0.0
    for slots in BATCHES:
        width = context_width_for(max(PROMPTS))
        estimator = Estimator.from_few_layers(target, SHAPES["llada-8b"], settings, slots, width)
        for prompt in PROMPTS:
            answer = estimator.answer([prompt] * slots)
            name = f"`{config}`, {slots} × {prompt}: estimate over the floor"
            name += f" ({answer.steps} steps, {answer.seconds:.2f} s)"
            yield row(name, answer.seconds / answer.floor_seconds, 1.3)
            waits = max(waits, answer.waits)
    yield row(f"`{config}`: waits on the host in a step of up to 512 tokens", waits, 8)


def whole_file(target: Target, config: str) -> Iterator[Row]:
    """One program serves all of a file's prompts. It shares no kernels, since its compile is timed.

    That time is only printed, as it varies.
    """
    plan, began = target.plan(SHAPES["llada-8b"]), sum(os.times()[:4])
    settings = at_a_real_pace(load_settings(config))
    loop = FullSize(plan, settings, None, context_width_for(LONGEST), most_slots=32)
    name = f"`{config}`, {loop.slots} × {loop.positions}"
    assert loop.compiled
    yield row(f"{name}: CPU seconds to compile", sum(os.times()[:4]) - began, 150, "slow")
    yield row(f"{name}: copies and other faults of memory", len(loop.faults()), 0)
    prompts = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, loop.slots).tolist()
    answer = Estimator(target, plan.architecture, loop).answer(prompts)
    name += ": estimate over the floor, from all layers and for prompts of any length"
    yield row(name, answer.seconds / answer.floor_seconds, 1.3)


@cache
def _cached_step(target: Target, sizes: Architecture, slots: int) -> tuple[Estimator, Step]:
    """A step of `dual` in which each sequence recomputes a block, with 1280 positions in view."""
    estimator = Estimator.from_few_layers(target, sizes, SCHEDULE, slots, 1024)
    tokens, blocks = slots * BLOCK, np.full(slots, BLOCK)
    index = next(n for n, size in enumerate(estimator.shapes) if size.recomputed >= tokens)
    keys = np.full(slots, estimator.loop.positions)
    return estimator, Step([Pass(index, blocks, blocks, keys)], tokens)


def cached_step(target: Target, shape: str, slots: int) -> Iterator[Row]:
    estimator, step = _cached_step(target, SHAPES[shape], slots)
    name = f"{shape}, {slots} × {BLOCK} tokens"
    (cost,), least = estimator.costs(step), estimator.floor(step).bytes
    moved = cost.weight_bytes + cost.cache_bytes
    yield row(f"{name}: bytes moved, over weights and KV in view", moved / least, 1.1)
    yield row(f"{name}: the same with activations", cost.bytes / least, None)
    yield row(
        f"{name}: reads of the weights", round(cost.weight_bytes / estimator.weight_bytes, 2), 1
    )
    yield row(f"{name}: waits on the host", cost.waits, 8)
    yield row(f"{name}: copies and other faults of memory", len(estimator.loop.faults()), 0)
    grid, sizes = estimator.grid(step.passes[0].shape), estimator.sizes
    tiles = math.ceil(BLOCK / grid.tile)
    idle = estimator.card.cores - sizes.kv_heads * slots * tiles * grid.splits
    yield row(f"{name}: multiprocessors that attention leaves idle", max(0, idle), 0)
    yield row(f"{name}: reads of each key head", tiles, 1)


def in_int4(target: Target) -> Iterator[Row]:
    """The limits are a 4090's. A faster card spends more of a step waiting for the host."""
    assert target.card
    wide, is_4090 = SHAPES["llada-8b"], target.card is RTX_4090
    narrow, milliseconds = wide.narrowed("int4"), []
    for sizes in (wide, narrow):
        estimator, step = _cached_step(target, sizes, 1)
        milliseconds.append(1000 * estimator.costs(step)[0].seconds(target.card))
    name = "llada-8b in int4: a cached step over bfloat16's ({1:.1f} ms, {0:.1f} ms)"
    ratio = milliseconds[1] / milliseconds[0]
    yield row(name.format(*milliseconds), ratio, 0.45 if is_4090 else None)
    yield row("llada-8b in int4: widened weights and other faults", len(estimator.loop.faults()), 0)
    slots = FullSize(target.plan(narrow), CACHES["dual"], None).slots
    name = f"llada-8b in int4: sequences short of 11 in the planned batch under `dual` ({slots})"
    yield row(name, max(0, 11 - slots), 0)


def experts(target: Target) -> Iterator[Row]:
    """Only our kernel may be given a stack of experts: any other would read or copy them all."""
    sizes = SHAPES["llada2-mini"].narrowed("int8")
    sizes, name = replace(sizes, layers=sizes.layers[1:2]), "a layer of llada2-mini in int8"
    loop = FullSize(target.plan(sizes), CAUSAL["exact"], 2)
    stack = loop.plan.models[0].layers[0].mixture.experts.gate.weight.size
    kernels = [(body, kernel) for body in loop.module.unfused() for kernel in body.values()]
    readers = [
        kernel
        for computation, kernel in kernels
        if kernel.kind not in {*FREE, "while", "conditional", "call"}
        if any(computation[operand].size == stack for operand in kernel.operands)
    ]
    others = [kernel for kernel in readers if not kernel.is_kernel("expert_product")]
    yield row(f"{name}: other kernels given all experts", len(others) if readers else math.inf, 0)
    waits = sum(
        kernel.kind in ("while", "conditional") and not kernel.known_trips
        for _, kernel in kernels
        if "/layer/" in kernel.scope
    )
    yield row(f"{name}: data-dependent loops and branches", waits, 0)
    yield row(f"{name}: copies and other faults of memory", len(loop.faults()), 0)


def padding(target: Target, slots: int, prompts: int = 64) -> float:
    """Its share of the tokens, over prompts of all lengths under `dual`."""
    loop = FullSize(target.plan(SHAPES["llada-8b"]), SCHEDULE, slots, context_width_for(LONGEST))
    shapes = pass_shapes(loop.plan.hardware, loop.recipe, slots, loop.positions)
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, (prompts // slots, slots))
    passes = [
        pass_
        for batch in lengths.tolist()
        for step in steps_of(loop.recipe, shapes, loop.context_width, batch)
        for pass_ in step.passes
    ]
    real = sum(pass_.recomputed.sum() for pass_ in passes)
    return 1 - real / sum(shapes[pass_.shape].recomputed for pass_ in passes)
