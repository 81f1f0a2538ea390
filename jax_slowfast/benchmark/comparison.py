"""Times several settings on the same prompts, and each one's steps against their floors."""

import resource
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

import jax

from jax_slowfast.benchmark.floor import Pass, Rates
from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.caches.dllm import DllmCache
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.recipe import build_recipe
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.devices.replicas import peak_bytes
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Frame, Request, Result
from jax_slowfast.jobs.tally import WORK, Tally

FORMAT_VERSION = 1


def compare(
    generator: Generator,
    configs: Mapping[str, Settings],
    requests: Sequence[Request],
    *,
    raw: bool,
    rounds: int,
    profile: str | None,
) -> dict[str, Any]:
    for settings in configs.values():
        generator.resolve(settings)

    def answer(settings: Settings, _round: int = 0) -> tuple[Tally, list[Result]]:
        return (tally := Tally(generator)), tally.answer(requests, settings, raw=raw)

    runs = {name: partial(answer, settings) for name, settings in configs.items()}
    figures = {name: _warm_up_figures(*run(), configs[name]) for name, run in runs.items()}
    seconds = interleaved(runs, rounds)
    if profile:
        with jax.profiler.trace(profile, create_perfetto_trace=True):
            for name, run in runs.items():
                with jax.profiler.TraceAnnotation(name):
                    run()
    peak = _process_peak_bytes()  # Before the rates' own arrays are made.

    # A user's own function has no known count of operations, and so no floor.
    has_floors = generator.checkpoint.conventions.has_layers
    rates, passes = (
        _against_floors(generator, configs, requests[0], raw) if has_floors else (None, {})
    )
    for name, config in figures.items():
        config["seconds"] = seconds[name]
        config["tokens_per_second"] = config["tokens"] / median(seconds[name])
        config["passes_by_width"] = passes.get(name, [])
    return {
        "format_version": FORMAT_VERSION,
        "kind": "slowfast bench",
        **generator.record(),
        "prompts": len(requests),
        "rates": rates and vars(rates),
        "process_peak_bytes": peak,
        "configs": figures,
    }


def combined(models: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first model's figures with all models' configs, each against an autoregressive one."""
    configs = {name: run for model in models for name, run in model["configs"].items()}
    by_token = [run for run in configs.values() if run["settings"]["sampler"] == "autoregressive"]
    for run in configs.values():
        if by_token and run not in by_token:
            token = median(by_token[0]["seconds"]) / by_token[0]["positions_written"]
            run["break_even"] = median(run["seconds"]) / run["steps"] / token
    peak = max(model["process_peak_bytes"] for model in models)
    return {**models[0], "process_peak_bytes": peak, "configs": configs}


def _warm_up_figures(tally: Tally, results: Sequence[Result], settings: Settings) -> dict[str, Any]:
    """The time to compile, and the figures that are the same in every round."""
    batch, checkpoint = tally.generator.latest, tally.generator.checkpoint
    assert batch is not None
    return {
        **{name: tally.counts[name] for name in (*WORK, "compile_seconds")},
        "positions_written": sum(len(result.token_ids) for result in results),
        "model": checkpoint.name,
        "dtype": tally.generator.dtype,
        "peak_bytes": peak_bytes(batch.program),
        "batch_size": batch.slots,
        "settings": resolve(settings, checkpoint.conventions).in_force(),
    }


def _against_floors(
    generator: Generator, configs: Mapping[str, Settings], request: Request, raw: bool
) -> tuple[Rates, dict[str, list[Any]]]:
    model = generator.model
    rates, steps = Rates.measure(model), {}
    for name, settings in configs.items():
        for _ in range(2):  # The first pass of each shape is slow.
            steps[name] = list(_steps(generator, settings, request, raw))
    rates = rates.best(Rates.measure(model))
    return rates, {name: list(_by_width(steps[name], rates, model)) for name in configs}


def _steps(
    generator: Generator, settings: Settings, request: Request, raw: bool
) -> Iterator[tuple[Frame, int]]:
    """One prompt's steps at batch 1, each with its floating-point operations."""
    resolved = generator.resolve(settings)
    context = generator.encoder.sequence(request, 0, resolved, raw=raw).context_length
    recipe = build_recipe(resolved)
    rule, copies = recipe.cache, recipe.slots_per_sequence
    for frame in generator.stream(request, settings, raw=raw):
        assert isinstance(frame, Frame)
        verified = 0
        if isinstance(rule, DllmCache) and rule.verifies and frame.step % rule.response_interval:
            verified = frame.view - int(frame.view * rule.refresh_ratio)
        recomputed, keys = frame.rows_computed // copies, context + frame.view
        work = Pass(recomputed, keys, len(frame.predictions), verified)
        yield frame, copies * work.operations(generator.model.architecture)


def _by_width(steps: Sequence[tuple[Frame, int]], rates: Rates, model: Any) -> Iterator[Any]:
    """Groups the passes whose recomputed positions are within a factor of two."""
    groups = defaultdict(list)
    for frame, operations in steps:
        if frame.rows_computed:
            groups[(frame.rows_computed - 1).bit_length()].append((frame, operations))
    for _, group in sorted(groups.items(), reverse=True):
        floors = rates.floors(model, fmean(operations for _, operations in group))
        yield {
            "rows": round(fmean(frame.rows_computed for frame, _ in group)),
            "passes": len(group),
            "seconds": fmean(frame.seconds for frame, _ in group),
            "floor_seconds": max(floors.values()),
            "limited_by": max(floors, key=floors.__getitem__),
        }


def _process_peak_bytes() -> int:
    """Of the first device or, on a CPU, of the process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
