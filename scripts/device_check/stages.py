"""Runs one stage of `check_device.py`, and prints its tables. The stages that time are here."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import jax

from jax_slowfast.benchmark.floor import Pass, Rates, wait_seconds
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.devices.memory import GIB, GPU_SHARE, MemoryPlan
from jax_slowfast.engine.devices.verdicts import LOOPS_IN_GRAPHS, Verdict
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.usage import environment
from jax_slowfast.io.tables import print_table
from jax_slowfast.jobs.tally import Tally
from scripts.absent_devices.targets import TARGETS
from scripts.benchmarks.random_weights import RandomCheckpoint
from scripts.benchmarks.schedule import BLOCK, SCHEDULE, THREE_A_STEP, time_schedule
from scripts.benchmarks.shapes import SHAPES
from scripts.benchmarks.time_streaming import PROMPT, time_streaming
from scripts.device_check import correctness
from scripts.device_check.denoising import check_denoising
from scripts.grow import sizes_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from jax_slowfast.checkpoint.reader import Checkpoint
    from jax_slowfast.io.tables import Row

PASS_TOKENS = (32, 145, 256, 1024)
UNCACHED = Settings(sampler="fixed", gen_length=16, early_stop=False)
"""Each of its passes takes the whole canvas, so the prompt sets their size."""


class Stages:
    """A method for each stage. The model is LLaDA-8B's shape or, on a CPU, a small one."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        self._device = jax.local_devices()[0]
        self._on_trial: Verdict | None = None
        small = replace(SHAPES["3m"], layers=SHAPES["3m"].layers[: arguments.cpu_layers])
        self._sizes = small if self._device.platform == "cpu" else SHAPES["llada-8b"]

    def rates(self) -> Iterator[Row]:
        driver = " ".join(self._device.client.platform_version.split())
        print(
            f"`{json.dumps(environment() | {'devices': jax.device_count(), 'driver': driver})}`\n"
        )
        checkpoint = self._checkpoint(layers=1)  # With no generator, which would try the kernels.
        (model,) = checkpoint.load(
            MemoryPlan.choose(checkpoint.description.architecture).models[:1]
        )
        rates = Rates.measure(model)
        yield {
            "TFLOP/s": rates.operations_per_second / 1e12,
            "GB/s": rates.bytes_per_second / 1e9,
            "µs for a wait on the host": 1e6 * wait_seconds(),
        }

    def kernels(self) -> Iterator[Row]:
        return correctness.compare_kernels(correctness.KERNEL_SHAPES)

    def narrow(self) -> Iterator[Row]:
        yield from correctness.compare_quantized()
        yield from correctness.compare_narrow_kernels()

    def logits(self) -> Iterator[Row]:
        return correctness.compare_logits()

    def traces(self) -> Iterator[Row]:
        return correctness.replay_traces(self._arguments.traces)

    def answers(self) -> Iterator[Row]:
        return correctness.compare_answers(self._scratch)

    def passes(self) -> Iterator[Row]:
        return iter(self._time_passes(loops_in_graphs=False)[0])

    def int8(self) -> Iterator[Row]:
        return iter(self._time_passes("int8", loops_in_graphs=False)[0])

    def graphs(self) -> Iterator[Row]:
        """If they give the same tokens sooner, the product uses them on this device from now on."""
        if self._device.platform != "gpu":
            print("Only a GPU has them.")
            return
        (verdict := Verdict(self._device, LOOPS_IN_GRAPHS)).forget()
        before, expected = self._time_passes(loops_in_graphs=False)
        after, found = self._time_passes(loops_in_graphs=True)
        yield from after
        seconds = [sum(row["ms"] for row in rows) for rows in (before, after)]
        fault = "they were no faster" if seconds[1] > 0.98 * seconds[0] else ""
        expected += self._cached_answers(loops_in_graphs=False)
        found += self._cached_answers(loops_in_graphs=True)
        verdict.write(fault := "FAILED, with other tokens" if found != expected else fault)
        print(f"\nThey stay off: {fault}." if fault else "\nThey are now on for this device.")

    def streaming(self) -> Iterator[Row]:
        generator = self._generator()
        default = Settings(**THREE_A_STEP)
        for name, settings in {"default": default, "dual": SCHEDULE}.items():
            rows = time_streaming(generator, settings, self._arguments.rounds, pattern=False)
            yield from ({"settings": name, **row} for row in rows)

    def peer(self) -> Iterator[Row]:
        generator = self._generator()
        peer, prompts = correctness.peer_for(generator), [[n] * 330 for n in range(10, 18)]
        # Random weights are all near ties, so the answers stage compares the tokens.
        yield from time_schedule(generator, prompts, self._arguments.rounds, peer, compares=False)
        brief = SCHEDULE.override({"steps": 16})
        with Engine(generator, brief) as engine, jax.profiler.trace(self._arguments.profile):
            engine.reserve(768, slots=1, requests=1)
            engine.add_request(Request(prompt_ids=PROMPT))
            engine.step()

    def memory(self) -> Iterator[Row]:
        """Each has the largest batch that fits, and the second compiles after the first ran."""
        generator = self._generator()
        requests = [Request(prompt_ids=[10] * 1500)] * 8
        for cache in ("dual", "rolling"):
            Tally(generator).answer(requests, SCHEDULE.override({"cache": cache, "steps": 8}))
            assert generator.latest
            peak = (self._device.memory_stats() or {}).get("peak_bytes_in_use")
            figures = {"GiB allowed": generator.plan.capacity / GIB, "peak": peak and peak / GIB}
            yield {"cache": cache, "batch": generator.latest.slots, **figures}

    def int4(self) -> Iterator[Row]:
        """On a 4090, the step should take 0.45 of bfloat16's or less, and the batch reach 11."""
        seconds = {kind: self._cached_step(kind) for kind in (None, "int4")}
        yield {"measure": "a cached step, ms", "found": 1000 * seconds["int4"]}
        yield {"measure": "over the same unrounded", "found": seconds["int4"] / seconds[None]}
        if self._device.platform != "cpu":
            generator = Generator(self._checkpoint("int4"))
            settings = SCHEDULE.override({"gen_length": 1024, "steps": 32})
            Tally(generator).answer([Request(prompt_ids=[10] * 1536)] * 16, settings)
            assert generator.latest
            yield {"measure": "sequences of 2560 at once", "found": generator.latest.slots}

    def denoising(self) -> Iterator[Row]:
        return check_denoising(self._scratch)

    def passed(self) -> None:
        if self._on_trial:
            self._on_trial.write("")

    def _checkpoint(self, quantize: str | None = None, layers: int | None = None) -> Checkpoint:
        folder = Path(tempfile.mkdtemp(dir=self._scratch), "model")
        sizes = replace(self._sizes, layers=self._sizes.layers[:layers])
        return RandomCheckpoint(folder, sizes_of(sizes), quantize)

    def _generator(self) -> Generator:
        """At full size. If it has loops in graphs, they stay on only once the stage has passed."""
        generator = Generator(self._checkpoint())
        if generator.plan.hardware.loops_in_graphs:
            self._on_trial = Verdict(self._device, LOOPS_IN_GRAPHS)
            self._on_trial.forget()
        return generator

    def _four_layers(self, quantize: str | None = None, *, loops_in_graphs: bool) -> Generator:
        generator = Generator(self._checkpoint(quantize, layers=4), batch_size=2)
        hardware = replace(generator.plan.hardware, loops_in_graphs=loops_in_graphs)
        generator.plan = replace(generator.plan, hardware=hardware)
        return generator

    def _cached_step(self, quantize: str | None) -> float:
        """The median seconds of one that recomputes a block, with 1280 positions in view."""
        generator, seconds = Generator(self._checkpoint(quantize)), []
        with Engine(generator, SCHEDULE.override({"steps": 16 * self._arguments.rounds})) as engine:
            engine.reserve(1024, slots=1, requests=1)
            engine.add_request(Request(prompt_ids=[10] * 1024), streams=True)
            while engine.has_work:
                for _, state, taken in engine.step():
                    if state.recomputed[state.steps - 1] == BLOCK:
                        seconds.append(taken)
        generator.unload()
        return median(seconds)

    def _cached_answers(self, loops_in_graphs: bool) -> list[list[int]]:
        """Under the default settings, in slots that are refilled, with a return every two steps."""
        generator = self._four_layers(loops_in_graphs=loops_in_graphs)
        settings = Settings(gen_length=128, **THREE_A_STEP)
        requests = [Request(prompt_ids=PROMPT[:n], stop="never written") for n in (9, 60, 33)]
        return [result.token_ids for result in Tally(generator).answer(requests, settings)]

    def _time_passes(
        self, quantize: str | None = None, *, loops_in_graphs: bool
    ) -> tuple[list[Row], list[list[int]]]:
        """With the tokens that they gave. The steps follow one another on the device."""
        generator = self._four_layers(quantize, loops_in_graphs=loops_in_graphs)
        rows, tokens = [], []
        rates, steps = Rates.measure(generator.model), UNCACHED.gen_length
        with Engine(generator, UNCACHED) as engine:
            engine.reserve(max(PASS_TOKENS) - steps, slots=1, requests=1)
            for count in PASS_TOKENS:
                seconds = []
                for _ in range(self._arguments.rounds + 1):
                    engine.add_request(Request(prompt_ids=[10] * (count - steps)))
                    (output,) = engine.step()
                    seconds.append(output.seconds / steps)
                tokens.append(output.state.response.tolist())
                work = Pass(count, count, steps // 2).operations(generator.plan.architecture)
                taken = median(seconds[1:])
                floor = max(rates.floors(generator.model, work).values())
                rows.append({"tokens": count, "ms": 1000 * taken, "over its floor": taken / floor})
        return rows, tokens


def keep_to_a_4090() -> None:
    """Gives JAX as much of a larger GPU as it would get of that card. It must not have started."""
    ask = "import jax; print(jax.local_devices(backend='gpu')[0].memory_stats()['bytes_limit'])"
    limit = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True).stdout
    if limit.strip().isdigit():
        share = GPU_SHARE * min(1, TARGETS["4090"].gib * GIB / int(limit))
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(share)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--traces", type=int)
    parser.add_argument("--cpu-layers", type=int)
    parser.add_argument("--profile")
    flags = parser.parse_args()
    prepare_jax()
    if flags.stage in ("memory", "int4", "denoising"):
        keep_to_a_4090()
    with tempfile.TemporaryDirectory() as folder:
        print_table(getattr(stages := Stages(flags, Path(folder)), flags.stage)())
        stages.passed()
