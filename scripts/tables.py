"""The scripts' reports."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def markdown(rows: Sequence[Mapping[str, Any]]) -> str:
    heading = [line(rows[0]), "|" + "---|" * len(rows[0])]
    return "\n".join([*heading, *(line(row.values()) for row in rows)])


def line(cells: Iterable[Any]) -> str:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"| {' | '.join(texts)} |"
