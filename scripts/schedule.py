"""Times the engine on a real model's schedule, which the demo's three steps would hide."""

from __future__ import annotations

import time
from statistics import median
from typing import TYPE_CHECKING, Any

from jax_slowfast.benchmark.floor import Pass, Rates
from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.scheduler import Scheduler, context_width_for
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.io.tables import ratios, with_spread

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from peer.model import Model

    from jax_slowfast.engine.generator import Generator
    from jax_slowfast.io.tables import Row


BLOCK, STEPS, BATCH, LONG_PROMPT = 32, 96, 8, 768
SCHEDULE = Settings(
    sampler="fixed", steps=STEPS, block_length=BLOCK, cache="dual", early_stop=False
)
"""About as many narrow and wide steps as LLaDA takes on GSM8K."""
TARGETS = {
    "batch 1 over PyTorch": ("at least 1.5", "at least 2"),
    f"batch {BATCH} over PyTorch": ("at least 1.8", "at least 6"),
    "a 1024-token pass over its floor": ("at most 1.15", "at most 1.3"),
    "a 32-token pass over its floor": ("at most 1.5", "at most 1.5"),
}


def time_schedule(
    generator: Generator, prompts: list[list[int]], rounds: int, peer: Model | None
) -> Iterator[Row]:
    def scheduler(longest: int, slots: int) -> Scheduler:
        arguments = generator.engine, generator.checkpoint.conventions, SCHEDULE
        width = context_width_for(longest)
        return Scheduler(*arguments, context_width=width, slots=slots, replicas=1)

    def run_peer(prompt: list[int]) -> list[int]:
        from peer.samplers import Generation

        assert peer
        conventions = generator.checkpoint.conventions
        return Generation(peer, conventions, prompt, SCHEDULE.in_force(conventions.rules)).run()

    with scheduler(LONG_PROMPT, 1) as alone:
        yield from race(alone, prompts[:1], rounds, run_peer if peer else None)
        yield from over_floors(alone, generator.model, rounds)
    with scheduler(max(map(len, prompts[:BATCH])), BATCH) as batched:
        yield from race(batched, prompts[:BATCH], rounds, run_peer if peer else None)


def race(
    scheduler: Scheduler,
    prompts: list[list[int]],
    rounds: int,
    peer: Callable[[list[int]], list[int]] | None,
) -> Iterator[Row]:
    """Ours answers all the prompts in each round, and the peer one of them."""
    found: dict[Any, list[int]] = {}
    expected: dict[int, list[int]] = {}

    def ours(_: int, steps: int = STEPS) -> None:
        for number, prompt in enumerate(prompts):
            scheduler.add(Sequence(number, prompt, SCHEDULE.override({"steps": steps})))
        found.update((o.sequence.id, o.state.response.tolist()) for o in scheduler.drain())

    def theirs(number: int) -> None:
        if peer:
            expected[number % len(prompts)] = peer(prompts[number % len(prompts)])

    ours(0, steps=16)
    theirs(0)
    seconds = interleaved({"ours": ours, "theirs": theirs}, rounds)
    own, name = [s / len(prompts) for s in seconds["ours"]], f"batch {len(prompts)}"
    yield row(f"{name}, seconds an answer", with_spread(own))
    if peer:
        yield row(f"{name} over PyTorch", ratios(seconds["theirs"], own))
        same = sum(found[number] == tokens for number, tokens in expected.items())
        yield row(f"{name}, answers with PyTorch's tokens", f"{same} of {len(expected)}")


def over_floors(scheduler: Scheduler, model: Any, rounds: int) -> Iterator[Row]:
    """A block's first step, which recomputes the whole canvas, and then its others."""
    length, blocks = LONG_PROMPT + SCHEDULE.gen_length, SCHEDULE.gen_length // BLOCK
    steps = {length: 1, BLOCK: STEPS // blocks - 1}
    rates, seconds = Rates.measure(model), {tokens: list[float]() for tokens in steps}
    for _ in range(rounds):
        scheduler.add(Sequence(0, [1] * LONG_PROMPT, SCHEDULE))
        for _ in range(blocks):
            for tokens, count in steps.items():
                began = time.perf_counter()
                scheduler.step(count)
                seconds[tokens].append((time.perf_counter() - began) / count)
        rates = rates.best(Rates.measure(model))
    for tokens, times in seconds.items():
        operations = Pass(tokens, length, BLOCK).operations(model.architecture)
        floor = max(rates.floors(model, operations).values())
        yield row(f"a {tokens}-token pass, ms", f"{1000 * median(times):.1f}")
        yield row(f"a {tokens}-token pass over its floor", with_spread([t / floor for t in times]))


def row(measure: str, found: str) -> Row:
    cpu, gpu = TARGETS.get(measure, ("", ""))
    return {"measure": measure, "found": found, "target, CPU": cpu, "target, H100": gpu}
