"""Progress with the time left: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 60


class _Progress(tqdm):
    """Estimates the time left by a clock of the caller's, which may leave out compiling."""

    def __init__(self, *arguments: Any, clock: Callable[[], float], **options: Any) -> None:
        self._clock, self._began = clock, clock()
        super().__init__(*arguments, **options)

    @property
    def format_dict(self) -> dict[str, Any]:
        figures, seconds = super().format_dict, self._clock() - self._began
        done = figures["n"] - figures.get("initial", 0)
        return {**figures, "rate": done / seconds if done and seconds > 0 else None}


def progress(
    items: Iterable[Any] | None = None,
    *,
    title: str | None,
    total: int,
    clock: Callable[[], float] = time.perf_counter,
    **options: Any,
) -> tqdm:
    if not sys.stderr.isatty():
        options |= {
            "bar_format": "{desc} {n}/{total} in {elapsed}, {remaining} left\n",
            "delay": LOG_SECONDS,
            "mininterval": LOG_SECONDS,
            "maxinterval": LOG_SECONDS,
            "leave": False,
        }
    return _Progress(
        items, title, total, clock=clock, disable=total < 2, **{"unit": "row", **options}
    )
