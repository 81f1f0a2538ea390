"""Reading text and JSON, with errors that say where the trouble is."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jax_slowfast.errors import InputError

ENCODING = "utf-8-sig"
MAX_DOCUMENT = 256 * 2**20
"""Characters in a file that must be parsed whole."""
MAX_NESTING = 64


def expanded(name: str | Path) -> Path:
    """With ~ as the home folder, which a shell leaves alone after an equals sign."""
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path's own raises for an unknown user.


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise not_utf8(name) from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None


def not_utf8(name: object) -> InputError:
    return InputError(f"{name} is not UTF-8 text: save it as UTF-8")


def read_json(path: Path, advice: str = "") -> Any:
    with reading(path), path.open(encoding=ENCODING) as file:
        text = file.read(MAX_DOCUMENT + 1)
    if len(text) > MAX_DOCUMENT:
        raise InputError(f"{path} is over the limit of {MAX_DOCUMENT:,} characters for a JSON file")
    return parse_json(text, path, advice=advice)


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold one JSON object")
    return value


def read_json_lines(path: Path) -> Iterator[Any]:
    """Of a file that this package wrote, and so unchecked."""
    with path.open("rb") as file:
        yield from map(json.loads, file)


def parse_json(text: str, name: object, line: int = 1, advice: str = "") -> Any:
    """Parses the JSON that starts on `line` of the file `name`. `advice` follows a syntax error."""
    if "\0" in text:
        raise not_utf8(name)
    try:
        value = _DECODER.decode(text)
        # Counting brackets spares most rows the walk.
        if text.count("[") + text.count("{") > MAX_NESTING and _nests_deeper(value, MAX_NESTING):
            raise RecursionError
    except json.JSONDecodeError as error:
        where = f"line {line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{name}, {where}: not valid JSON ({error.msg}){advice}") from None
    except ValueError as error:
        raise InputError(f"{name}, line {line}: {error}") from None
    except RecursionError:
        raise InputError(f"{name}, line {line}: nested more than {MAX_NESTING} deep") from None
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return entries


def _finite(number: str) -> float:
    """NaN and the infinities could not be written back as JSON."""
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:40]} is not a finite number: write null")
    return value


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite
)


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(item, levels - 1) for item in items)
