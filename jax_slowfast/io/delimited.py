"""Tables in text, as spreadsheets save them: which line is the header, and what parts the cells."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, tee
from typing import Any, NamedTuple

from jax_slowfast.errors import InputError

TITLE_LINES = 10
"""The header is looked for among so many lines."""


class Cells(dict[str, Any]):
    """A table's row. Its values are text, and an empty one is None."""


class Layout(NamedTuple):
    delimiter: str
    skipped: int = 0
    """Lines above the header."""


def column_name(header: str) -> str:
    """The form in which headers are compared."""
    return re.sub(r"[ -]", "_", header.strip().casefold())


def find_layout(lines: Sequence[str], delimiters: str, wanted: Collection[str]) -> Layout | None:
    """By the first line that names a wanted column, under nothing but narrower lines."""
    wanted = {*map(column_name, wanted)}
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            above = [_filled(title, delimiter) for title in lines[:number]]
            cells = _filled(line, delimiter)
            is_apart = not (above and above[-1]) or max(map(len, above)) < len(cells)
            if is_apart and wanted.intersection(map(column_name, cells)):
                return Layout(delimiter, number)
    return None


def plain_layout(lines: Sequence[str], delimiters: str) -> Layout:
    """With the first line as the header, and the first delimiter that splits it."""
    header = next(filter(str.strip, lines), "")
    return Layout(next((d for d in delimiters if len(_filled(header, d)) > 1), delimiters[0]))


def is_plainly_a_header(lines: Sequence[str], layout: Layout) -> bool:
    """For a file that may as well hold prose, in which a line can have the word "prompt"."""
    cells = _filled(lines[layout.skipped], layout.delimiter)
    if layout.delimiter == "\t" and len(cells) > 1:
        return all(re.fullmatch(r"[^?!]{1,60}", cell) for cell in cells)
    is_first = not any(map(str.strip, lines[: layout.skipped]))
    return is_first and all(re.fullmatch(r"\w+", cell) for cell in cells) and ", " not in lines[0]


def looks_like_a_table(lines: Sequence[str]) -> bool:
    """Whether short names stand over rows with as many tabs."""
    lines = [*filter(str.strip, lines)]
    is_even = len(lines) > 1 and len({line.count("\t") for line in lines}) == 1
    return is_even and bool(re.fullmatch(r"[\w -]{0,40}(\t[\w -]{1,40})+", lines[0]))


def rows(
    lines: Iterator[str], head: Sequence[str], name: str, layout: Layout
) -> Iterator[tuple[str, Cells]]:
    """Each with its place for messages. `head` is a copy of the first lines."""
    delimiter, skipped = layout
    lines, seen = tee(f"{line}\n" for line in islice(lines, skipped, None))
    # Where the header has spaces after its commas, those in the rows are no text either.
    spaced = f"{delimiter} " in next(filter(str.strip, head[skipped:]), "")
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    first = 1
    try:
        for cells in reader:
            tabs = [line.count("\t") for line in islice(seen, reader.line_num + 1 - first)]
            # Many tools write TSV without quoting, and then a " does not join lines.
            like_rows = {*tabs} - {0} == {len(header) - 1} and tabs[-1] and any(tabs[:-1])
            if delimiter == "\t" and like_rows:
                raise csv.Error(f'a " joins the {len(tabs)} lines from here, which look like rows')
            if header and any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
            if header and any(map(str.strip, cells)):
                row = dict.fromkeys(header) | {
                    k: v or None for k, v in zip(header, cells, strict=False)
                }
                yield f"line {skipped + first}", Cells((k, v) for k, v in row.items() if k or v)
            elif any(map(str.strip, cells)):
                header = _header(cells, name)
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {skipped + first}: {error}; the first line must name the columns, and a "
            f'cell with {delimiter!r} or " in it must be in quotes, with each " doubled'
        ) from None


def _filled(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [*filter(str.strip, cells)]


def _header(cells: list[str], name: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    for column, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns named {column!r}")
    return header
