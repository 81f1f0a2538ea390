"""Times several settings on the same prompts, and each one's steps against their floors."""

from __future__ import annotations

import resource
import sys
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

import jax

from jax_slowfast.benchmark.floor import Pass, Rates
from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.engine.environment import environment
from jax_slowfast.engine.request import Frame
from jax_slowfast.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.engine.generator import Generator
    from jax_slowfast.engine.request import Request, Result

FORMAT_VERSION = 1


@dataclass
class Entrant:
    """One config on the prompts."""

    generator: Generator
    settings: Settings
    requests: Sequence[Request]
    raw: bool

    def answer(self, _round: int = 0) -> list[Result]:
        results = list(self.generator.generate_many(self.requests, self.settings, raw=self.raw))
        for result in (result for result in results if result.error):
            raise InputError(f"the prompt with id {result.id!r} failed: {result.error}")
        return results

    def warm_up(self) -> dict[str, Any]:
        """Compiles, and gives the figures that are the same in every round."""
        engine = self.generator.engine
        compiled = engine.usage.compile_seconds
        results, launch = self.answer(), self.generator.latest
        assert launch is not None
        counts = ("tokens", "passes", "rows_computed")
        return {
            **{name: sum(getattr(result, name) for result in results) for name in counts},
            "compile_seconds": engine.usage.compile_seconds - compiled,
            "peak_bytes": launch.peak_bytes,
            "batch_size": launch.slots,
            "settings": self.settings.in_force(self.generator.checkpoint.conventions.rules),
        }

    def steps(self) -> Iterator[tuple[Frame, int]]:
        """The first prompt's steps, alone on a replica, each with its arithmetic."""
        generator, request = self.generator, self.requests[0]
        tokenizer, lanes = generator.checkpoint.tokenizer, 2 if self.settings.cfg_scale else 1
        context = len(generator.encode(request, raw=self.raw))
        context += len(tokenizer.encode(request.suffix)) + len(tokenizer.closing_ids)
        values = self.settings.in_force(generator.checkpoint.conventions.rules)
        for frame in generator.stream(request, self.settings, raw=self.raw):
            assert isinstance(frame, Frame)
            verified = 0
            if values.get("refresh_ratio") and frame.step % values["response_interval"]:
                verified = frame.view - int(frame.view * values["refresh_ratio"])
            fresh, keys = frame.rows_computed // lanes, context + frame.view
            work = Pass(fresh, keys, len(frame.predictions), verified)
            yield frame, lanes * work.operations(generator.checkpoint.description.architecture)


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
        generator.check(settings)
    entrants = {name: Entrant(generator, each, requests, raw) for name, each in configs.items()}
    figures = {name: entrant.warm_up() for name, entrant in entrants.items()}
    seconds = interleaved({name: entrant.answer for name, entrant in entrants.items()}, rounds)
    if profile:
        with jax.profiler.trace(profile, create_perfetto_trace=True):
            for name, entrant in entrants.items():
                with jax.profiler.TraceAnnotation(name):
                    entrant.answer()
    peak = _peak_bytes()  # Before the rates' own arrays are made.

    model: Any = generator.engine.replicas[0].model
    rates, steps = Rates.measure(model), {}
    for name, entrant in entrants.items():
        list(entrant.steps())  # The first pass of each shape is slow.
        steps[name] = list(entrant.steps())
    rates = rates.best(Rates.measure(model))
    for name, own in figures.items():
        own["seconds"] = seconds[name]
        own["tokens_per_second"] = own["tokens"] / median(seconds[name])
        own["passes_by_width"] = list(_by_width(steps[name], rates, model))
    return {
        "format_version": FORMAT_VERSION,
        "kind": "slowfast bench",
        **environment(),
        "model": generator.checkpoint.name,
        "adapter": generator.checkpoint.adapter,
        "dtype": generator.dtype,
        "quantize": generator.checkpoint.quantize,
        "mesh": generator.plan.mesh,
        "prompts": len(requests),
        "rates": vars(rates),
        "process_peak_bytes": peak,
        "configs": figures,
    }


def _by_width(steps: Sequence[tuple[Frame, int]], rates: Rates, model: Any) -> Iterator[Any]:
    """Takes together the passes whose rows are within a factor of two."""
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


def _peak_bytes() -> int:
    """Of the first device or, on a CPU, of the process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
