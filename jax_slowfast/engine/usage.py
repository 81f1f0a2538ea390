"""What an engine has spent its time on."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

SET_UP = ("load_seconds", "compile_seconds")


@dataclass
class Usage:
    load_seconds: float = 0
    compile_seconds: float = 0
    calls: int = 0
    """Times that the loop came back to the host."""
    slot_steps: int = 0
    """The loop's steps times the slots in its batch."""
    live_steps: int = 0
    """The part of `slot_steps` in which the slot held a running sequence."""
    padding: int = 0
    """Tokens that went through the dense layers only to fill a tile."""

    def clock(self) -> float:
        """Seconds on a clock that stands still while loading and compiling."""
        return time.perf_counter() - self.load_seconds - self.compile_seconds

    def since(self, before: "Usage") -> dict[str, float]:
        return {name: value - getattr(before, name) for name, value in asdict(self).items()}

    @contextmanager
    def compiling(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - began


class SharedUsage:
    """Adds the other hosts' usage to host 0's, over one share of work each."""

    def __init__(self, usage: Usage) -> None:
        self._usage, self._before = usage, replace(usage)
        self._latest: dict[int, Mapping[str, float]] = {}

    def add(self, reports: Mapping[int, Mapping[str, float]], waited: float) -> None:
        """Counts add up. Hosts set up side by side, so that time counts only if host 0 waited."""
        for host, report in reports.items():
            earlier, self._latest[host] = self._latest.get(host, {}), report
            for name in report.keys() - SET_UP:
                self._grow(name, report[name] - earlier.get(name, 0))
        for name in SET_UP:
            longest = max((report[name] for report in self._latest.values()), default=0)
            seconds = max(0, min(waited, longest - self._usage.since(self._before)[name]))
            self._grow(name, seconds)
            waited -= seconds

    def _grow(self, name: str, amount: float) -> None:
        setattr(self._usage, name, getattr(self._usage, name) + amount)
