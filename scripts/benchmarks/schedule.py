"""Times the engine on a real model's schedule, which the demo's three steps would hide."""

from __future__ import annotations

from statistics import median
from typing import TYPE_CHECKING, Any

from jax_slowfast.benchmark.floor import Pass, Rates
from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.request import Customised, Request
from jax_slowfast.io.tables import ratios, with_spread

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from jax_slowfast.engine.generator import Generator
    from jax_slowfast.io.tables import Row
    from scripts.benchmarks.peer.model import Model


BLOCK, STEPS, BATCH, LONG_PROMPT = 32, 96, 8, 768
SCHEDULE = Settings(
    sampler="fixed", steps=STEPS, block_length=BLOCK, cache="dual", early_stop=False
)
"""About as many narrow and wide steps as LLaDA takes on GSM8K."""
THREE_A_STEP = {"slow_tokens": 3, "fast_tokens": 3, "slow_threshold": "none", "high_confidence": 1}
"""Gives SlowFast that pace on any weights."""
TARGETS = {
    "batch 1 over PyTorch": ("at least 1.5", "at least 2"),
    f"batch {BATCH} over PyTorch": ("at least 1.8", "at least 6"),
    "a 1024-token pass over its floor": ("at most 1.15", "at most 1.3"),
    "a 32-token pass over its floor": ("at most 1.5", "at most 1.3"),
}


def time_schedule(
    generator: Generator,
    prompts: list[list[int]],
    rounds: int,
    peer: Model | None,
    *,
    compares: bool = True,
) -> Iterator[Row]:
    def reserved(longest: int, slots: int) -> Engine:
        (engine := Engine(generator, SCHEDULE)).reserve(longest, slots, requests=slots)
        return engine

    def run_peer(prompt: list[int]) -> list[int]:
        from scripts.benchmarks.peer.samplers import Generation

        assert peer
        options = generator.resolve(SCHEDULE).in_force()
        return Generation(peer, generator.checkpoint.conventions, prompt, options).run()

    with reserved(LONG_PROMPT, 1) as alone:
        yield from race(alone, prompts[:1], rounds, run_peer if peer else None, compares)
        yield from over_floors(alone, generator.model, rounds)
    with reserved(max(map(len, prompts[:BATCH])), BATCH) as batched:
        yield from race(batched, prompts[:BATCH], rounds, run_peer if peer else None, compares)


def race(
    engine: Engine,
    prompts: list[list[int]],
    rounds: int,
    peer: Callable[[list[int]], list[int]] | None,
    compares: bool,
) -> Iterator[Row]:
    """Ours answers all the prompts in each round, and the peer one of them."""
    found: dict[Any, list[int]] = {}
    expected: dict[int, list[int]] = {}

    def ours(_: int, steps: int = STEPS) -> None:
        for number, prompt in enumerate(prompts):
            engine.add_request(Customised(prompt_ids=prompt, changes={"steps": steps}), number)
        while engine.has_work:
            found.update(
                (output.sequence.id, output.state.response.tolist()) for output in engine.step()
            )

    def theirs(number: int) -> None:
        if peer:
            expected[number % len(prompts)] = peer(prompts[number % len(prompts)])

    ours(0, steps=16)
    theirs(0)
    seconds = interleaved({"ours": ours, "theirs": theirs}, rounds)
    per_answer, name = [s / len(prompts) for s in seconds["ours"]], f"batch {len(prompts)}"
    yield row(f"{name}, seconds an answer", with_spread(per_answer))
    if peer:
        yield row(f"{name} over PyTorch", ratios(seconds["theirs"], per_answer))
    if peer and compares:
        same = sum(found[number] == tokens for number, tokens in expected.items())
        count = f"{same} of {len(expected)}" + (": FAILED" if same < len(expected) else "")
        yield row(f"{name}, answers with PyTorch's tokens", count)


def over_floors(engine: Engine, model: Any, rounds: int) -> Iterator[Row]:
    """A block's first step, which recomputes the whole canvas, and then its others."""
    length = LONG_PROMPT + SCHEDULE.gen_length
    rates, seconds = Rates.measure(model), {tokens: list[float]() for tokens in (length, BLOCK)}
    for _ in range(rounds):
        engine.add_request(Request(prompt_ids=[1] * LONG_PROMPT), streams=True)
        while engine.has_work:
            for _, state, taken in engine.step():
                seconds[int(state.recomputed[state.steps - 1])].append(taken)
        rates = rates.best(Rates.measure(model))
    for tokens, times in seconds.items():
        operations = Pass(tokens, length, BLOCK).operations(model.architecture)
        floor = max(rates.floors(model, operations).values())
        yield row(f"a {tokens}-token pass, ms", f"{1000 * median(times):.1f}")
        yield row(f"a {tokens}-token pass over its floor", with_spread([t / floor for t in times]))


def row(measure: str, found: str) -> Row:
    cpu, gpu = TARGETS.get(measure, ("", ""))
    return {"measure": measure, "found": found, "target, CPU": cpu, "target, H100": gpu}
