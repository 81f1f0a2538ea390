"""The scripts' reports, as Markdown tables."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Row = Mapping[str, Any]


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


def _line(cells: Iterable[Any]) -> str:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"| {' | '.join(texts)} |"
