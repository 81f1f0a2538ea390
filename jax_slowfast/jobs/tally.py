"""Runs requests under a config, and counts their results and their time.

`generate`, `evaluate`, `tune`, `bench` and the scripts all take their figures from here.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request, Result
from jax_slowfast.errors import InputError

WORK = ("tokens", "steps", "passes", "rows_computed")


def counts_of(result: Mapping[str, Any]) -> dict[str, int]:
    """What one result, or its stored row, adds to the totals."""
    failed = result.get("error") is not None
    empty = not failed and not result["text"].strip()
    work = {name: result[name] for name in WORK}
    return {"rows": 1, "errors": int(failed), "empty_answers": int(empty), **work}


class Tally:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.counts: Counter[str] = Counter()
        """The sums of `counts_of`, and of the growth in each field of the generator's `Usage`."""
        self.seconds = 0.0
        """Without loading and compiling."""

    def measure(self, results: Iterable[Result]) -> Iterator[Result]:
        """Passes on the generator's results, and counts and times them as they come."""
        usage = self.generator.usage
        before, began = copy(usage), usage.clock() - self.seconds
        for result in results:
            self.counts.update(counts_of(vars(result)))
            self.seconds = usage.clock() - began
            yield result
        self.seconds = usage.clock() - began
        self.counts.update(usage.since(before))

    def answer(
        self, requests: Iterable[Request], settings: Settings, *, raw: bool = False
    ) -> list[Result]:
        """All results in the input's order, for a caller to whom a failed request is an error."""
        results = list(self.measure(self.generator.generate_many(requests, settings, raw=raw)))
        if failed := next((result for result in results if result.error), None):
            raise InputError(f"the prompt with id {failed.id!r} failed: {failed.error}")
        return sorted(results, key=lambda result: result.index)

    @property
    def slot_occupancy(self) -> float | None:
        """The share of the batch's slots that held a running sequence, over all steps."""
        steps = self.counts["slot_steps"]
        return self.counts["live_steps"] / steps if steps else None
