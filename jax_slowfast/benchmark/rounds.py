"""Interleaves timed runs, so that a machine's noise affects them all alike."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from jax_slowfast.io.progress import progress

Name = TypeVar("Name")


def interleaved(
    runs: Mapping[Name, Callable[[int], object]], rounds: int
) -> dict[Name, list[float]]:
    """Each run's seconds in each round. A run is given the round's number, and must be warm."""
    seconds: dict[Name, list[float]] = {name: [] for name in runs}
    # Every other round goes backwards, so that no run always has the same one before it.
    order = [(n, name) for n in range(rounds) for name in list(runs)[:: -1 if n % 2 else 1]]
    for number, name in progress(order, title="timing", total=len(order), unit="run"):
        began = time.perf_counter()
        runs[name](number)
        seconds[name].append(time.perf_counter() - began)
    return seconds
