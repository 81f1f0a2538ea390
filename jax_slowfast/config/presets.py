"""Config files, and the presets that ship as such files."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from jax_slowfast.config.flags import settings_in
from jax_slowfast.config.settings import Settings, settings_from
from jax_slowfast.config.validation import Fields, validate
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.io.text import expanded, read_json_object

FORMAT_VERSION = 1
FOLDER = next(up / "configs" for up in Path(__file__).parents[1:3] if (up / "configs").is_dir())
"""Inside an installed package, and beside it in a clone."""


def presets(subfolder: str = "") -> dict[str, Path]:
    folder = FOLDER / subfolder
    return {Path(subfolder, path.stem).as_posix(): path for path in sorted(folder.glob("*.json"))}


class _ConfigFile(Fields, extra="allow"):
    """Its other entries are settings, or what `evaluate` reads."""

    format_version: int = Field(FORMAT_VERSION, strict=False)
    description: Any = None
    """Only for people to read."""


class ConfigName(str):
    """A preset or a file, and any flags after it, as in "balanced --threshold 0.5".

    It reads its file once, as that may be a pipe.
    """

    @cached_property
    def base(self) -> str:
        base = re.split(r"\s+(?=--)", self, maxsplit=1)[0]
        return str(self) if base == self or os.path.lexists(expanded(self)) else base.strip()

    @cached_property
    def changes(self) -> dict[str, Any]:
        try:
            return settings_in(self.strip().removeprefix(self.base.strip()))
        except InputError as error:
            raise InputError(f"in the config {self!r}: {error}") from None

    def refuse_other_values(self, flags: Mapping[str, Any]) -> None:
        """For where a run is labelled by this name, which a flag on top would make untrue."""
        for name in flags.keys() & self.changes.keys():
            if flags[name] != self.changes[name]:
                raise InputError(f"{name} is given twice: as a flag, and in the config {self!r}")

    @cached_property
    def path(self) -> Path:
        known = presets() | presets("authors")
        if not (path := known.get(self.base, expanded(self.base))).exists():
            raise InputError(
                f"the config {self.base!r} is neither a file nor a preset ({', '.join(presets())})"
                + suggestion(self.base, known)
            )
        return path

    @cached_property
    def entries(self) -> dict[str, Any]:
        return read_json_object(self.path)


def config_named(name: str) -> ConfigName:
    return name if isinstance(name, ConfigName) else ConfigName(name)


def label_with(label: str, changes: Mapping[str, Any]) -> str:
    """As in balanced.threshold-0.5, which is fit for a file's name."""
    parts = (f"{name}-{value}" for name, value in changes.items())
    return ".".join([label, *(re.sub(r"[^\w.+-]+", "", part)[:40] for part in parts)])


@contextmanager
def open_config(name: str) -> Iterator[dict[str, Any]]:
    """The entries of a shipped config or a JSON file. An error in using them names the file."""
    config = config_named(name)
    path, entries = config.path, deepcopy(config.entries)
    try:
        file = validate(_ConfigFile, entries)
        if file.format_version != FORMAT_VERSION:
            raise InputError(
                f"format_version is {file.format_version}, and this release reads {FORMAT_VERSION}"
            )
        yield file.model_extra or {}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load_settings(name: str) -> Settings:
    """The settings of a preset or a config file."""
    return apply_config(name, Settings())


def chosen_settings(config: str | None, changes: Mapping[str, Any]) -> Settings:
    """Flags or keywords, on top of a config if one is named."""
    return (load_settings(config) if config else Settings()).override(changes)


def apply_config(name: str, base: Settings) -> Settings:
    with open_config(name) as entries:
        if "benchmarks" in entries:
            raise InputError("it holds settings for each benchmark, which only evaluate reads")
        settings = as_config(base).override(entries)
    return settings.override(config_named(name).changes)


def as_config(settings: Settings) -> Settings:
    return settings_from(settings.given, from_config=True)
