"""From the rows of a file to requests: where the prompt is, and which fields mean something."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.engine.request import PROMPT_FIELDS, Customised, Request, field_for
from jax_slowfast.errors import LENGTH_LIMITS, InputError, Unsupported
from jax_slowfast.io.delimited import Cells, column_name
from jax_slowfast.io.records import records
from jax_slowfast.io.text import parse_json
from jax_slowfast.jobs.fingerprints import spells_out_a_default

ALIASES = dict.fromkeys(LENGTH_LIMITS, "gen_length")
LISTS = ("stop", "messages", "prompt_ids", "template", "ban", "logit_bias")
"""Fields that a table's cell may hold as JSON."""


def setting_for(field: str) -> str | None:
    """The setting that a row's field stands for."""
    return field if field in OPTIONS else ALIASES.get(field)


def looks_like_a_setting(field: str) -> bool:
    return bool(setting_for(column_name(field)))


class InputRow(NamedTuple):
    request: Request
    extras: dict[str, Any]
    """The fields that are passed through to the result."""


@dataclass(frozen=True)
class InputFile:
    """Checks each row as it is read. It can be iterated again, and keeps only ids in memory."""

    path: Path
    name: str
    prompt_field: str | None = None
    stops: Sequence[str] | None = None
    """Stop strings to add to each row's own."""
    settings: Resolved | None = None
    """If given, a row's own settings apply on top of these."""

    def __iter__(self) -> Iterator[InputRow]:
        seen: dict[str, str] = {}
        needed = [self.prompt_field] if self.prompt_field else PROMPT_FIELDS
        # A column that only passes through keeps its spelling.
        settings = [*OPTIONS, *ALIASES, "do_sample"] if self.settings else []
        rows = records(self.path, self.name, needed, ["id", "stop", "suffix", *settings])
        for index, (place, fields) in enumerate(rows):
            try:
                row = self._row(fields, index, isinstance(fields, Cells))
            except InputError as error:
                raise InputError(f"{self.name}, {place}: {error}") from None
            if (first := seen.setdefault(repr(row.request.id), place)) != place:
                raise InputError(
                    f"{self.name}, {place}: duplicate id {row.request.id!r}, as on {first}"
                )
            yield row

    def _row(self, fields: Any, index: int, is_table: bool) -> InputRow:
        if not isinstance(fields, dict):
            raise InputError('a row must be a JSON object, such as {"prompt": "Hello"}')
        extras, field = dict(fields), self.prompt_field
        if _is_batch_row(fields, field):
            extras = {"id": fields["custom_id"], "custom_id": fields["custom_id"], **fields["body"]}
            field = field and field.removeprefix("body.")
        given = _take_prompt(extras, field, is_table)
        for header in [k for k in extras if (column_name(k) if is_table else k) == "template"]:
            if _is_template(template := _read("template", extras[header], is_table)):
                given["template"] = template
                del extras[header]
        # A table has null where a row leaves a field out.
        for name in ("id", "stop", "suffix"):
            if (value := extras.pop(name, None)) is not None:
                given[name] = _read(name, value, is_table)
        row_id = given.get("id", index)
        # A table's column of ids turns to floats if one is missing.
        if isinstance(row_id, float) and row_id.is_integer():
            row_id = int(row_id)
        elif is_table and (number := re.fullmatch(r"(0|-?[1-9][0-9]{0,30})(\.0)?", str(row_id))):
            row_id = int(number[1])
        request = Request(**given | {"id": row_id})
        if self.stops is not None and (stops := (*request.stops, *self.stops)) != request.stop:
            request = dataclasses.replace(request, stop=stops)
        if self.settings and (changes := _changes(extras, self.settings, is_table)):
            request = Customised(**vars(request), changes=changes)
        return InputRow(request, extras)


def _read(field: str, value: Any, is_table: bool) -> Any:
    """A table's cell is text, unless it is JSON for a field that is a list, or for a chat."""
    if not (is_table and isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(InputError):
        found = parse_json(value, field)
        items = found if isinstance(found, list) else [None]
        is_chat = items and all(isinstance(item, dict) and "role" in item for item in items)
        is_stops = all(isinstance(item, str) for item in items)
        if {"prompt": is_chat, "stop": is_stops}.get(field, field in LISTS):
            return found
    return value


def _is_template(value: Any) -> bool:
    """Data sets also use the field for a prompt's pattern or its name, which pass through."""
    return isinstance(value, list) and any(isinstance(part, int | float) for part in value)


def _is_batch_row(fields: Mapping[str, Any], field: str | None) -> bool:
    """Of OpenAI's batch API, whose `body` is the request."""
    if not ("custom_id" in fields and isinstance(fields.get("body"), dict)):
        return False
    if field:
        return field not in fields and (field.startswith("body.") or field in fields["body"])
    return all(fields.get(name) is None for name in PROMPT_FIELDS)


def _take_prompt(fields: dict[str, Any], field: str | None, is_table: bool) -> dict[str, Any]:
    """Removes the prompt from the fields, and gives it under the name that its form has."""
    row = dict(fields)
    if field:
        found = {field: fields.pop(field) if field in fields else _follow(fields, field)}
    else:
        found = {name: fields.pop(name, None) for name in PROMPT_FIELDS}
    given = {
        name: _read(name if name in PROMPT_FIELDS else "prompt", value, is_table)
        for name, value in found.items()
        if value is not None
    }
    if given.get("messages") == [] and len(given) > 1:
        del given["messages"]
    if not given:
        present = [f"{name} (null)" if value is None else name for name, value in row.items()]
        header = ", and a table's first line must name its columns" if is_table else ""
        raise InputError(
            f"no {' or '.join(found)} in a row that has {', '.join(present) or 'no fields'}; "
            f"--prompt-field names the field that holds the prompt{header}"
        )
    if given.keys() == {"prompt", "messages"}:  # Chat data sets repeat the first turn that way.
        fields["prompt"] = given.pop("prompt")
    if len(given) > 1:
        raise InputError(f"give one of {' and '.join(given)}, or choose with --prompt-field")
    ((name, value),) = given.items()
    return {field_for(value) if field or name == "prompt" else name: value}


def _follow(value: Any, path: str) -> Any:
    """What lies at a dotted path, in which a number is a place in a list."""
    for part in path.split("."):
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _changes(fields: Mapping[str, Any], settings: Resolved, is_table: bool) -> dict[str, Any]:
    """The row's own settings, checked, and without those that change nothing."""
    changes: dict[str, Any] = {}
    for field, value in fields.items():
        # Data sets keep a chat's earlier turns under history, which is also a number of klass's.
        is_chat = field == "history" and str(value).lstrip().startswith("[")
        if (name := setting_for(field)) and value is not None and not is_chat:
            values = OPTIONS[name].values
            if values.kind is int and re.fullmatch(r"-?[0-9]+\.0", str(value)):
                value = str(value).removesuffix(".0")
            value = values.read(field, _read(field, value, is_table))
            if changes.setdefault(name, value) != value:
                raise InputError(f"{field} is {value}, but another field says {changes[name]}")
    if str(fields.get("do_sample")).strip().lower() == "false":
        changes["temperature"] = 0.0
    changes = settings.without_idle_filters(changes)
    try:
        changed = settings.override(changes)
    except Unsupported:  # The row fails by itself, and the others go on.
        return changes
    matters = changed.values != settings.values or spells_out_a_default(changes, settings)
    return changes if matters else {}
