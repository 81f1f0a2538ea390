"""Files of rows: JSON Lines, a JSON array, a table, or text with a prompt on each line."""

import csv
import json
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from jax_slowfast.errors import InputError
from jax_slowfast.io import delimited
from jax_slowfast.io.text import ENCODING, not_utf8, parse_json, read_json, reading

MAX_LINE = 4 * 2**20
"""Characters in one line or cell, far more than any model's context holds."""
DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;", ".txt": "\t,;"}
"""The likeliest first."""

Records = Iterator[tuple[str, Any]]


def records(path: Path, name: str, needed: Sequence[str], known: Collection[str] = ()) -> Records:
    """Each row of a file, unchecked, with its place for messages.

    A row has one of the `needed` fields at least, and bare text goes under the first. A table's
    headers may spell these and the `known` ones in any case.
    """
    kind = path.suffix.lower()
    if kind in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{name} is a spreadsheet: save it as CSV in UTF-8")
    if kind in (".gz", ".zip", ".zst", ".bz2", ".xz"):
        raise InputError(f"{name} is compressed: unpack it first")
    if kind == ".parquet":
        return _respelt(_parquet(path, name), name, [*needed, *known])
    if kind not in DELIMITERS:
        return (_json_array if kind == ".json" else _json_lines)(path, name, needed[0])

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = list(islice(_lines(path, name), delimited.TITLE_LINES))
    layout = delimited.find_layout(head, DELIMITERS[kind], needed)
    if kind == ".txt" and not (layout and delimited.is_plainly_a_header(head, layout)):
        if delimited.looks_like_a_table(head):
            raise InputError(
                f"{name} looks like a table with no column {needed[0]}: if it is one, name the "
                "column so or give --prompt-field, and if each line is a prompt, use .jsonl"
            )
        return _text(path, name, needed[0])
    layout = layout or delimited.plain_layout(head, DELIMITERS[kind])
    rows = delimited.rows(_lines(path, name), head, name, layout)
    return _respelt(rows, name, [*needed, *known])


def _respelt(rows: Records, name: str, fields: Collection[str]) -> Records:
    """With headers spelt as the fields that they stand for. One that is spelt so already wins."""
    spellings = {delimited.column_name(field): field for field in fields}
    names: dict[str, str] = {}
    for place, row in rows:
        for header in (header for header in row if header not in names):
            field = spellings.get(delimited.column_name(header), header)
            if header in fields or field in row:
                field = header
            if twin := next((other for other in names if names[other] == field), None):
                raise InputError(f"{name} has two columns for {field}: {twin!r} and {header!r}")
            names[header] = field
        yield place, type(row)((names[header], value) for header, value in row.items())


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
