"""Files of prompts: JSON Lines, a JSON array, or text with a prompt on each line."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jax_slowfast.engine.request import PROMPT_FIELDS, Request
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import ENCODING, not_utf8, parse_json, read_json, reading

MAX_LINE = 4 * 2**20
"""Characters in one line, far more than any model's context holds."""


class InputRow(NamedTuple):
    request: Request
    extras: dict[str, Any]
    """The fields that are only passed through."""


@dataclass(frozen=True)
class InputFile:
    """Checks each row as it is read. It can be iterated again, and keeps only ids in memory."""

    path: Path
    name: str
    prompt_field: str | None = None
    stops: Sequence[str] | None = None
    """Stop strings to add to each row's own."""

    def __iter__(self) -> Iterator[InputRow]:
        seen: dict[str, str] = {}
        for index, (place, fields) in enumerate(records(self.path, self.name, self.prompt_field)):
            try:
                row = self._row(fields, index)
            except InputError as error:
                raise InputError(f"{self.name}, {place}: {error}") from None
            if (first := seen.setdefault(repr(row.request.id), place)) != place:
                raise InputError(
                    f"{self.name}, {place}: duplicate id {row.request.id!r}, as on {first}"
                )
            yield row

    def _row(self, fields: Any, index: int) -> InputRow:
        if not isinstance(fields, dict):
            raise InputError('a row must be a JSON object, such as {"prompt": "Hello"}')
        sources = [self.prompt_field] if self.prompt_field else PROMPT_FIELDS
        if all(fields.get(name) is None for name in sources):
            has = [name + " (null)" * (value is None) for name, value in fields.items()]
            raise InputError(
                f"no {' or '.join(sources)} in a row that has {', '.join(has) or 'no fields'}; "
                "--prompt-field names the field that holds the prompt"
            )
        extras = dict(fields)
        given = {"prompt": extras.pop(self.prompt_field)} if self.prompt_field else {}
        for name in (field.name for field in dataclasses.fields(Request)):
            if self.prompt_field and name in PROMPT_FIELDS:
                continue
            # A table exported as JSON has null where a row leaves a field out.
            if (value := extras.pop(name, None)) is not None:
                given[name] = value
        if isinstance(row_id := given.get("id"), float) and row_id.is_integer():
            given["id"] = int(row_id)  # A table's column of ids turns to floats if one is missing.
        request = Request(**{"id": index, **given})
        if self.stops is not None:
            request = dataclasses.replace(request, stop=(*request.stops, *self.stops))
        return InputRow(request, extras)


def records(path: Path, name: str, text_field: str | None = None) -> Iterator[tuple[str, Any]]:
    """Each row of a file, unchecked, with its place for messages."""
    kind, field = path.suffix.lower(), text_field or "prompt"
    if kind in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise InputError(f"{name} is a table: save it as .jsonl or .json")
    if kind in (".gz", ".zip", ".zst", ".bz2", ".xz"):
        raise InputError(f"{name} is compressed: unpack it first")
    if kind == ".json":
        with _advising("for a row on each line, name it .jsonl", "Extra data"):
            rows = read_json(path)
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            yield f"item {number}", {field: row} if isinstance(row, str) else row
        return
    for number, line in _lines(path, name):
        if kind != ".txt":
            with _advising("each line must be a JSON row, unless it is .txt or .json", "Expecting"):
                row = parse_json(line, name, number)
        elif (
            number == 1
            and line.startswith('{"')
            and any(f'"{key}":' in line for key in (field, *PROMPT_FIELDS))
        ):
            raise InputError(f"{name} looks like JSON Lines: name it .jsonl")
        else:
            row = {field: line}
        yield f"line {number}", row


@contextmanager
def _advising(advice: str, symptom: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}; {advice}" if symptom in str(error) else error) from None


def _lines(path: Path, name: str) -> Iterator[tuple[int, str]]:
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
            if line.strip():
                yield number, line
