"""Reports as Markdown tables."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Row = dict[str, Any]


def markdown(rows: Iterable[Row]) -> Iterator[str]:
    for index, row in enumerate(rows):
        if index == 0:
            yield _line(row)
            yield "|" + "---|" * len(row)
        yield _line(row.values())


def print_table(rows: Iterable[Row]) -> None:
    """Prints each row as soon as it is measured."""
    for line in markdown(rows):
        print(line, flush=True)


def with_spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the range."""
    middle, least, most = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({least}–{most})"


def ratios(slower: Sequence[float], faster: Sequence[float], digits: int = 2) -> str:
    """Of two runs' times, round by round."""
    return with_spread([a / b for a, b in zip(slower, faster, strict=False)], digits)


def _line(cells: Iterable[Any]) -> str:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"| {' | '.join(texts)} |"
