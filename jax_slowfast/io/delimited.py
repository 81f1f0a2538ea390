"""Tables in text, as spreadsheets save them: which line is the header, and what parts the cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, tee
from typing import Any, NamedTuple

from jax_slowfast.errors import InputError

HEAD_LINES, TITLE_ROWS = 200, 6
"""So many lines are read to find the layout, and the header is among so many of their rows."""


class Cells(dict[str, Any]):
    """A table's row. Its values are text, and an empty one is None."""


class Layout(NamedTuple):
    delimiter: str
    skipped: int = 0
    """Lines above the header."""


def column_name(header: str) -> str:
    """The form in which headers are compared."""
    return re.sub(r"[ -]", "_", header.strip().casefold())


def layout_of_table(
    head: Sequence[str], name: str, delimiters: str, needed: Sequence[str]
) -> Layout:
    """The header names a needed column. Failing that, it is the first row."""
    for delimiter in delimiters:
        if header := _header_among(_rows_in(head, delimiter), name, needed):
            return Layout(delimiter, header.line)
    splitting = (d for d in delimiters for row in _rows_in(head, d)[:1] if len(row.filled) > 1)
    return Layout(next(splitting, delimiters[0]))


def layout_of_text(head: Sequence[str], name: str, needed: Sequence[str]) -> Layout | None:
    """None for a file that has a prompt on each line, which may hold tabs or the word "prompt"."""
    rows = _rows_in(head, "\t")
    header = _header_among(rows, name, needed)
    # A spreadsheet pads a title with tabs.
    is_padded = header and all(len(row.cells) > 1 for row in rows[: rows.index(header)])
    if header and is_padded and not any(map(_is_sentence, header.filled)):
        return Layout("\t", header.line)
    for delimiter in ",;":
        split = _rows_in(head, delimiter)
        if _header_among(split[:1], name, needed) and not any(map(_is_sentence, split[0].filled)):
            # Prose has spaces after its commas too, but it has a stop, or its lines differ.
            is_spaced = any(cell.startswith(" ") for cell in split[0].cells)
            has_a_stop = split[0].filled[-1].rstrip().endswith((".", "?", "!"))
            if not is_spaced or (_heads_a_table(split[:2]) and not has_a_stop):
                return Layout(delimiter)
    has_title = any(_names(row, needed) for row in rows[1:2])
    if header or has_title or any(_heads_a_table(rows[n:]) for n in range(3)):
        raise InputError(
            f"{name} looks like a table with no header on its first line that names {needed[0]}: "
            "give it one or use --prompt-field or, if each line is a prompt, save it as .jsonl"
        )
    return None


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
            if header and [*map(str.strip, cells)] == header:
                raise InputError(f"{name}, line {skipped + first} repeats the header: delete it")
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


class _Row(NamedTuple):
    line: int
    """How many lines come before it."""
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [*filter(str.strip, self.cells)]

    @property
    def width(self) -> int:
        """Up to its last cell with text. pandas leaves the first of a header empty."""
        return max(n for n, cell in enumerate(self.cells, 1) if cell.strip())


def _rows_in(head: Sequence[str], delimiter: str) -> list[_Row]:
    """Those that are not blank. A quoted cell may take several lines."""
    reader = csv.reader((f"{line}\n" for line in head), delimiter=delimiter)
    rows, line = [], 0
    with suppress(csv.Error):  # It is reported when the rows are read.
        for cells in reader:
            rows.append(_Row(line, cells))
            line = reader.line_num
    return [row for row in rows if row.filled]


def _names(row: _Row, needed: Sequence[str]) -> bool:
    headers = {column_name(cell.strip(' "')) for cell in row.cells}
    return not headers.isdisjoint(map(column_name, needed))


def _header_among(rows: Sequence[_Row], name: str, needed: Sequence[str]) -> _Row | None:
    """The row that names a needed column, with nothing above it but narrower titles."""
    found = [
        row
        for n, row in enumerate(rows[:TITLE_ROWS])
        if _names(row, needed) and all(len(title.filled) < len(row.filled) for title in rows[:n])
    ]
    found[1:] = [row for row in found[1:] if row.width > found[0].width]
    if len(found) > 1:
        lines = " or ".join(f"line {row.line + 1}" for row in found)
        raise InputError(f"the header of {name} could be {lines}: delete what stands above it")
    return next(iter(found), None)


def _heads_a_table(rows: Sequence[_Row]) -> bool:
    """Whether short names stand over rows that have as many cells."""
    if len(rows) < 2 or len({len(row.cells) for row in rows[: max(2, len(rows) - 1)]}) > 1:
        return False  # The last may be cut off.
    names = rows[0].filled
    return len(names) > 1 and all(len(n) <= 40 and not _is_sentence(n) for n in names)


def _is_sentence(cell: str) -> bool:
    """A column's name is none, though it may be cut short, as in "Ref. no."."""
    return cell.endswith(":") or (cell.endswith(".") and len(cell.split()) > 2)


def _header(cells: list[str], name: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    for column, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns named {column!r}")
    return header
