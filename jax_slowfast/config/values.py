"""The values that a setting may take, and the message for one that it may not."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, ValidationError

from jax_slowfast.errors import InputError
from jax_slowfast.io.text import parse_json

LONGEST = 2**20
"""The limit on every count of positions or steps."""
MOST_ITEMS = 4096
"""The limit on a setting that is a list."""
LONGEST_CONSTRAINT = 65_536
"""The limit on the characters of a regex, or of a schema as compact JSON."""
MOST_OBJECTS = 1000
"""In a schema. Grammars are built by recursion, and one that is far deeper ends the process."""
SCHEMA_WRAPPING = {"name", "description", "strict", "schema"}


def plain(value: Any) -> Any:
    """Python's own numbers in place of NumPy's or JAX's."""
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class Values:
    """The values that a setting takes: numbers of one kind within bounds, or some words."""

    kind: type | None = None
    least: float = 0
    most: float = math.inf
    words: tuple[str, ...] = ()
    item: ClassVar[str | None] = None
    """For a list, whose flag is repeated: what each one holds."""
    metavar: ClassVar[str | None] = None
    """For free text: what its flag takes."""

    def __post_init__(self) -> None:
        vars(self)["words"] = tuple(self.words)  # A list could not be hashed.

    def __str__(self) -> str:
        if self.kind is bool:
            return "true or false"
        if self.kind is None:
            return f"one of {', '.join(self.words)}"
        noun = "a whole number" if self.kind is int else "a number"
        bounds = f"from {self.least} " + ("up" if self.most == math.inf else f"to {self.most}")
        return " or ".join([f"{noun} {bounds}", *self.words])

    def parse(self, text: str) -> Any:
        """A number or a truth if it is one. Anything else is left for `check`."""
        if self.kind is bool:
            return {"true": True, "false": False}.get(text.strip().lower(), text)
        try:
            return self.kind(text) if self.kind else text
        except ValueError:
            return text

    def read(self, name: str, value: Any) -> Any:
        """As `check`, for a value that may have been saved as text."""
        return self.check(name, self.parse(value) if isinstance(value, str) else value)

    def check(self, name: str, value: Any) -> Any:
        """The value as its plain Python type, so that 1 and 1.0 share a compiled program."""
        try:
            return _validator(self).validate_python(plain(value), strict=True)
        except ValidationError:
            raise InputError(f"{name} must be {self}, not {plain(value)!r}") from None


@cache
def _validator(values: Values) -> TypeAdapter[Any]:
    words: Any = Literal.__getitem__(values.words) if values.words else None
    if values.kind is None or values.kind is bool:
        return TypeAdapter(values.kind or words)
    most = min(values.most, 10**30)  # So that every number is finite in float32.
    least = max(values.least, -(10**30))
    if values.kind is int:
        least, most = math.ceil(least), math.floor(most)
    number: Any = Annotated[values.kind, Field(ge=least, le=most)]
    return TypeAdapter(number | words if words else number)


class TopK(Values):
    def check(self, name: str, value: Any) -> int | None:
        """Other libraries and servers turn it off with 0 or -1."""
        is_off = type(value := plain(value)) in (int, float) and value in (0, -1)
        return None if is_off else super().check(name, value)


class Texts(Values):
    item = "TEXT"

    def check(self, name: str, value: Any) -> tuple[str, ...]:
        texts = _items(name, value)
        if not all(is_text(text) and text for text in texts):
            raise InputError(f"{name} must be texts that are not empty, not {value!r}")
        return tuple(sorted(set(texts)))


class Biases(Values):
    """Tokens with a number each: a mapping, pairs, or texts such as `17=-2.5`."""

    item = "ID=VALUE"

    def check(self, name: str, value: Any) -> tuple[tuple[int, float], ...]:
        biases: dict[int, float] = {}
        for entry in _items(name, list(value.items()) if isinstance(value, Mapping) else value):
            pair = entry.split("=") if isinstance(entry, str) else entry
            if not (isinstance(pair, list | tuple) and len(pair) == 2):
                raise InputError(f"{name} takes a token's id and a number, as 17=-2, not {entry!r}")
            token = Values(int, 0, 2**31 - 1).read(f"a token's id in {name}", pair[0])
            bias = Values(float, -1e9, 1e9).read(f"the {name} of token {token}", pair[1])
            if biases.setdefault(token, bias) != bias:
                raise InputError(f"{name} gives token {token} two numbers")
        return tuple(sorted(biases.items()))


class Pattern(Values):
    metavar = "PATTERN"

    def check(self, name: str, value: Any) -> str:
        if not (is_text(value) and value):
            raise InputError(f"{name} must be text that is not empty, not {value!r:.80}")
        if len(value) > LONGEST_CONSTRAINT:
            limit = f"over the limit of {LONGEST_CONSTRAINT:,}"
            raise InputError(f"{name} has {len(value):,} characters, {limit}")
        return str(value)


class Schema(Pattern):
    """A mapping or its JSON, kept as compact JSON, which can be hashed and keeps its order."""

    metavar = "FILE_OR_JSON"

    def check(self, name: str, value: Any) -> str:
        schema = parse_json(value, name) if isinstance(value, str) else value
        if not isinstance(schema, Mapping):
            raise InputError(f'{name} must be an object, such as {{"type": "integer"}}')
        # In OpenAI's wrapping, which as a schema would allow anything.
        if "schema" in schema and ("name" in schema or schema.keys() <= SCHEMA_WRAPPING):
            return self.check(name, schema["schema"])
        text = compact_json(name, dict(schema))
        json.loads(super().check(name, text), object_hook=(objects := list[Any]()).append)
        if len(objects) > MOST_OBJECTS:
            limit = f"over the limit of {MOST_OBJECTS:,}"
            raise InputError(f"{name} has {len(objects):,} objects, {limit}")
        return text


class Variables(Pattern):
    """Values by name, kept as `Schema` keeps its own."""

    metavar = "JSON"

    def check(self, name: str, value: Any) -> str:
        variables = parse_json(value, name) if isinstance(value, str) else value
        if not isinstance(variables, Mapping):
            raise InputError(f'{name} must be an object, such as {{"enable_thinking": true}}')
        return super().check(name, compact_json(name, dict(variables)))


def compact_json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None


def _items(name: str, value: Any) -> list[Any]:
    value = plain(value)
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if len(items) > MOST_ITEMS:
        raise InputError(f"{name} has {len(items):,} entries, over the limit of {MOST_ITEMS:,}")
    return items


def is_text(value: Any) -> bool:
    """Half of a surrogate pair can be written in JSON, but no tokenizer takes it."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def one_of(*words: str) -> Values:
    return Values(words=words)


COUNT, FRACTION, NON_NEGATIVE = Values(int, 1, LONGEST), Values(float, 0, 1), Values(float)
