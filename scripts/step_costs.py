"""What the replicas costs on an RTX 4090, counted and not timed, against its limits."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from absent_devices import TARGETS
from flax import nnx
from full_size import CAUSAL, FullSize
from hlo import FREE, Array, Computation, Instruction, Program
from schedule import BLOCK, SCHEDULE
from shapes import SHAPES

from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.memory import total_bytes
from jax_slowfast.engine.replicas import Replicas
from jax_slowfast.engine.scheduler import Scheduler, context_width_for
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.io.tables import Row
from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.hardware import GPU
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import Transformer

SHORTEST, LONGEST = 10, 2000
BATCHES = [("llada-8b", 1, 2560), ("llada-8b", 8, 1280), ("dream-7b", 32, 2560)]


def row(measure: str, found: float, limit: float | None, miss: str = "MISSED") -> Row:
    return {
        "measure": measure,
        "found": f"{found:.3g}",
        "at most": "" if limit is None else f"{limit:g}",
        "check": "ok" if limit is None or found <= limit else miss,
    }


def measure_targets() -> Iterator[Row]:
    yield from compile_time()
    for shape, slots, positions in BATCHES:
        plan = TARGETS["4090"].plan(SHAPES[shape])
        loop = FullSize(plan, SCHEDULE, slots, positions - SCHEDULE.gen_length)
        for measure, found, limit in cached_step(loop):
            yield row(f"{shape}, {slots} × {positions}: {measure}", found, limit)
    yield from experts()
    for slots in (1, 32):
        yield row(f"padding at batch {slots}, %", 100 * padding(SCHEDULE, slots), 15)


def compile_time() -> Iterator[Row]:
    """One program serves all of a file's prompts. A time is only printed, as it varies."""
    plan, began = TARGETS["4090"].plan(SHAPES["llada-8b"]), sum(os.times()[:4])
    loop = FullSize(plan, load_settings("slowfast-cache"), None, context_width_for(LONGEST))
    name = f"llada-8b, `slowfast-cache`, {loop.slots} × {loop.positions}"
    assert loop.compiled
    yield row(f"{name}: CPU seconds to compile", sum(os.times()[:4]) - began, 120, "slow")
    yield row(f"{name}: copies and other faults of memory", len(loop.faults()), 0)


def narrow_step(
    program: Program, tokens: int
) -> tuple[Computation, Computation, list[Instruction]]:
    """The loop's body, its untiled pass, and all in them that makes the GPU wait for the host."""
    ((outer, narrow),) = (
        (outer, body)
        for outer in program.loops(program.computations["entry"])
        for body in map(program.body, program.loops(program.body(outer)))
        if any(f"pass_of_{tokens}/" in each.attributes for each in body.values())
    )
    step = program.body(outer)
    # A loop inside the narrow pass would count here, and so fail, whatever it read.
    return (
        step,
        narrow,
        [each for each in [outer, *step.values(), *narrow.values()] if each.depends_on_data],
    )


def experts() -> Iterator[Row]:
    """Only our kernel may be given a stack of experts: any other would read or copy them all."""
    sizes = replace(SHAPES["llada2-mini"], int8=True)
    sizes, name = replace(sizes, layers=sizes.layers[1:2]), "a layer of llada2-mini in int8"
    loop = FullSize(TARGETS["4090"].plan(sizes), CAUSAL["exact"], 2)
    stack = loop.plan.models[0].layers[0].mixture.experts.gate.weight.size
    readers = [
        each
        for computation in loop.program.unfused()
        for each in computation.values()
        if each.kind not in {*FREE, "while", "conditional", "call"}
        if any(computation[operand].size == stack for operand in each.operands)
    ]
    others = [each for each in readers if "expert_product" not in each.attributes]
    yield row(f"{name}: other kernels given all experts", len(others) if readers else math.inf, 0)
    yield row(
        f"{name}: data-dependent loops and branches",
        len(narrow_step(loop.program, 4 * BLOCK)[2]),
        4,
    )
    yield row(f"{name}: copies and other faults of memory", len(loop.faults()), 0)


def cached_step(loop: FullSize) -> Iterator[tuple[str, float, float | None]]:
    """A step in which each sequence recomputes one block, with its whole canvas in view."""
    program, model, tokens = loop.program, loop.plan.models[0], loop.slots * BLOCK
    step, narrow, waits = narrow_step(program, tokens)
    traffic = [*program.traffic(step), *program.traffic(narrow)]

    def is_activation(array: Array) -> bool:
        sizes = model.architecture
        return tokens in array.shape and math.prod(array.shape) <= tokens * sizes.vocab_size

    # Of the embedding, a step reads only its own tokens' rows.
    matrices = [a for a in jax.tree.leaves([model.layers, model.head]) if a.ndim == 2]
    weights = total_bytes(matrices)
    assert loop.runner.cache
    in_view = sum(
        loop.slots * loop.positions * a.shape[1] * a.dtype.itemsize
        for a in jax.tree.leaves(loop.runner.cache.layers)
    )
    moved = sum(array.bytes for array in traffic if not is_activation(array))
    yield "bytes moved, over weights and KV in view", moved / (weights + in_view), 1.1
    yield "the same with activations", sum(a.bytes for a in traffic) / (weights + in_view), None
    sizes = {a.size for a in matrices}
    read = sum(a.bytes for a in traffic if math.prod(a.shape) in sizes and not is_activation(a))
    yield "reads of the weights", round(read / weights, 2), 1
    yield "data-dependent loops and branches", len(waits), 4
    yield "copies and other faults of memory", len(loop.faults()), 0


def padding(settings: Settings, slots: int, prompts: int = 256) -> float:
    """Its share of the tokens, as the scheduler runs a tiny model in a GPU's pass shapes."""
    sizes: dict[str, Any] = {"vocab_size": 8, "width": 4, "mlp_width": 4, "heads": 1, "kv_heads": 1}
    architecture = Architecture(**sizes, layers=(LayerSpec(1e4),), norm_eps=1e-5)
    replicas = Replicas(Transformer(architecture, nnx.Rngs(0), replace(GPU, kernel="portable")))
    width = context_width_for(LONGEST)
    with Scheduler(
        replicas, Conventions(mask_id=0), settings, context_width=width, slots=slots
    ) as s:
        for length in np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, prompts):
            s.add(Sequence(0, [1] * length, settings))
        recomputed = sum(int(output.state.recomputed.sum()) for output in s.drain())
    return engine.usage.padding / (engine.usage.padding + recomputed)
