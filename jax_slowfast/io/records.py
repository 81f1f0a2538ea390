"""Files of rows: JSON Lines, a JSON array, a table, or text with a prompt on each line."""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import islice, tee
from pathlib import Path
from typing import Any

from jax_slowfast.errors import InputError
from jax_slowfast.io.text import ENCODING, not_utf8, parse_json, read_json, reading

MAX_LINE = 4 * 2**20
"""Characters in one line or cell, far more than any model's context holds."""
DELIMITERS = {".csv": ",", ".tsv": "\t"}

Records = Iterator[tuple[str, Any]]


def records(path: Path, name: str, text_field: str = "prompt") -> Records:
    """Each row of a file, unchecked, with its place for messages."""
    kind = path.suffix.lower()
    if kind in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{name} is a spreadsheet: save it as CSV in UTF-8")
    if kind in (".gz", ".zip", ".zst", ".bz2", ".xz"):
        raise InputError(f"{name} is compressed: unpack it first")
    if kind in DELIMITERS:
        return _delimited(path, name, DELIMITERS[kind])
    if kind == ".parquet":
        return _parquet(path, name)
    return {".json": _json_array, ".txt": _text}.get(kind, _json_lines)(path, name, text_field)


def _json_array(path: Path, name: str, field: str) -> Records:
    rows = read_json(path, "; if it has a row on each line, name it .jsonl")
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield f"item {number}", {field: row} if isinstance(row, str) else row


def _json_lines(path: Path, name: str, field: str) -> Records:
    advice = "; each line must be a JSON row, unless it is .txt, .json, .csv or .tsv"
    for number, line in enumerate(_lines(path, name), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, name, number, advice)


def _text(path: Path, name: str, field: str) -> Records:
    keys = (field, "prompt", "messages", "prompt_ids")
    for number, line in enumerate(_lines(path, name), 1):
        if number == 1 and line.startswith('{"') and any(f'"{key}":' in line for key in keys):
            raise InputError(f"{name} looks like JSON Lines: name it .jsonl")
        if line.strip():
            yield f"line {number}", {field: line}


def _delimited(path: Path, name: str, delimiter: str) -> Records:
    """Cells are text, and an empty one is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines, seen = tee(f"{line}\n" for line in _lines(path, name))
    # Where the header has spaces after its commas, those in the rows are no text either.
    spaced = f"{delimiter} " in next(filter(str.strip, _lines(path, name)), "")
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
                yield f"line {first}", {key: value for key, value in row.items() if key or value}
            elif any(map(str.strip, cells)):
                header = _header(cells, name, delimiter)
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {first}: {error}; the first line must name the columns, and a cell with "
            f'{delimiter!r} or " in it must be in quotes, with each " doubled'
        ) from None


def _header(cells: list[str], name: str, delimiter: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    for other in (",", "\t", ";"):
        if other != delimiter and len(header) == 1 and other in header[0]:
            raise InputError(
                f"{name} has {other!r} between its columns: "
                "a .csv file needs commas, and a .tsv file tabs"
            )
    for column, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns named {column!r}")
    return header


def _parquet(path: Path, name: str) -> Records:
    if not find_spec("pyarrow"):
        raise InputError(f"{name} needs the parquet extra: in the clone, pip install '.[parquet]'")
    import pyarrow.parquet

    try:
        with reading(name), path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                # Results are JSON, so a date becomes text, and NaN null.
                text = json.dumps(row, default=str)
                yield f"row {number}", json.loads(text, parse_constant=lambda _: None)
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a whole Parquet file: {error}") from None


def _lines(path: Path, name: str) -> Iterator[str]:
    with reading(name), path.open(encoding=ENCODING) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            # Files that were joined together have a byte-order mark at each seam.
            line = line.removesuffix("\n").removeprefix("\ufeff")
            if len(line) > MAX_LINE:
                raise InputError(
                    f"{name}, line {number}: over the limit of {MAX_LINE:,} characters"
                )
            if "\0" in line:
                raise not_utf8(name)
            yield line
