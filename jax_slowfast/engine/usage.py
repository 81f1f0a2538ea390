"""What an engine has spent its time on, and what it runs on."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import jax

import jax_slowfast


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


def environment() -> dict[str, Any]:
    """The device and the versions, for a run's record."""
    packages = {name: version(name) for name in ("jax", "jaxlib", "flax", "transformers")}
    return {
        "device": jax.local_devices()[0].device_kind,
        "hosts": jax.process_count(),
        "versions": {
            "jax_slowfast": jax_slowfast.__version__,
            "python": platform.python_version(),
            **packages,
        },
    }
