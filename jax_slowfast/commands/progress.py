"""Progress with the time left: a bar in a terminal, and a line now and then in a log."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 60


def progress(
    items: Iterable[Any] | None = None, *, title: str | None, total: int, **options: Any
) -> tqdm:
    if not sys.stderr.isatty():
        options |= {
            "bar_format": "{desc} {n}/{total} in {elapsed}, {remaining} left\n",
            "delay": LOG_SECONDS,
            "mininterval": LOG_SECONDS,
            "maxinterval": LOG_SECONDS,
            "leave": False,
        }
    return tqdm(items, title, total, disable=total < 2, **{"unit": "row", **options})
