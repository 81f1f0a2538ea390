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
DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}
"""The likeliest first."""

Records = Iterator[tuple[str, Any]]


def records(path: Path, name: str, needed: Sequence[str], known: Collection[str] = ()) -> Records:
    """Each row of a file, unchecked, with its place for messages.

    A row has one of the `needed` fields at least, and bare text goes under the first. A table's
    headers may spell these and the `known` ones in any case.
    """
    kind, text_field = path.suffix.lower(), next(iter(needed), "prompt")
    if kind in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{name} is a spreadsheet: save it as CSV in UTF-8")
    if kind in (".gz", ".zip", ".zst", ".bz2", ".xz"):
        raise InputError(f"{name} is compressed: unpack it first")
    if kind == ".parquet":
        return _respelt(_parquet(path, name), name, needed, known)
    if kind not in (".txt", *DELIMITERS):
        return (_json_array if kind == ".json" else _json_lines)(path, name, text_field)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = list(islice(_lines(path, name), delimited.HEAD_LINES))
    if kind == ".txt":
        layout = delimited.layout_of_text(head, name, needed or [text_field])
    else:
        layout = delimited.layout_of_table(head, name, DELIMITERS[kind], needed)
    if layout is None:
        return _text(path, name, text_field)
    rows = delimited.rows(_lines(path, name), head, name, layout)
    return _respelt(rows, name, needed, known)


def _respelt(rows: Records, name: str, needed: Sequence[str], known: Collection[str]) -> Records:
    names: dict[str, str] = {}
    for place, row in rows:
        if row.keys() - names.keys():
            # Where one is there as it is spelt, a column such as Messages only passes through.
            sought = [] if row.keys() & needed else needed
            names = _fields_for([*row], [*sought, *known], name)
        yield place, type(row)((names[header], value) for header, value in row.items())


def _fields_for(headers: Sequence[str], fields: Collection[str], name: str) -> dict[str, str]:
    """The field that each header stands for. One that is spelt as the field wins."""
    names = dict(zip(headers, headers, strict=True))
    for field in (field for field in fields if field not in headers):
        alike = [h for h in headers if delimited.column_name(h) == delimited.column_name(field)]
        if len(alike := [header for header in alike if header not in fields]) > 1:
            raise InputError(f"{name} has two columns for {field}: {alike[0]!r} and {alike[1]!r}")
        names |= dict.fromkeys(alike, field)
    return names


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
