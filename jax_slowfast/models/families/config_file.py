"""Checked access to a checkpoint's config.json, or an adapter's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_slowfast.config.values import LONGEST, Values
from jax_slowfast.errors import InputError


@dataclass(frozen=True)
class ConfigFile:
    """Each reader takes the default that the model's own code uses when the key is absent."""

    entries: Mapping[str, Any]
    file: str = "config.json"

    def size(self, key: str, default: int, most: int = 16 * LONGEST) -> int:
        return self._read(key, default, Values(int, 1, most))

    def count(self, key: str, default: int) -> int:
        return self._read(key, default, Values(int, 0, LONGEST))

    def depth(self, key: str, default: int) -> int:
        return self.size(key, default, most=1024)

    def number(self, key: str, default: float) -> float:
        return self._read(key, default, Values(float))

    def flag(self, key: str, default: bool) -> bool:
        return self._read(key, default, Values(bool))

    def text(self, key: str) -> str | None:
        if not isinstance(value := self.entries.get(key), str | None):
            raise InputError(f"{key} in {self.file} must be text, not {value!r}")
        return value or None

    def token_ids(self, key: str, *default: int) -> tuple[int, ...]:
        """The one id, or the list of them, under `key`."""
        value = self.entries.get(key)
        if value is None:
            return default
        ids = value if isinstance(value, list) and value else [value]
        return tuple(Values(int).check(f"{key} in {self.file}", token) for token in ids)

    def section(self, key: str) -> "ConfigFile":
        entries = self.entries.get(key) or {}
        if not isinstance(entries, dict):
            raise InputError(f"{key} in {self.file} must be an object, not {entries!r}")
        return ConfigFile(entries, self.file)

    def require(self, key: str, supported: Any, *, default: Any) -> None:
        """Refuses a value that would change the maths to something that is not implemented."""
        value = self.entries.get(key)
        if (default if value is None else value) != supported:
            found = f"left out, which means {json.dumps(default)}"
            raise InputError(
                f"{key} in {self.file} is {found if value is None else json.dumps(value)}, "
                f"and only {json.dumps(supported)} is supported"
            )

    def rope_theta(self, default: float) -> float:
        """The base in a `rope_parameters` section, which must ask for plain RoPE."""
        self.require("rope_type", "default", default=self.entries.get("type", "default"))
        self.require("partial_rotary_factor", 1, default=1)
        return self.number("rope_theta", default)

    def _read(self, key: str, default: Any, values: Values) -> Any:
        value = self.entries.get(key)
        return default if value is None else values.check(f"{key} in {self.file}", value)
