"""A model's default settings, and how a config and flags go on top of them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import combinations
from typing import Any

from jax_slowfast.config.presets import apply_config, load_settings, open_config
from jax_slowfast.config.settings import Settings
from jax_slowfast.errors import InputError

PRESET = "default"
_OF_THE_CACHE = "prompt_interval", "response_interval", "refresh_ratio"
GIVES_WAY = {
    "rules": ("high_confidence", "slow_threshold"),
    "cache": _OF_THE_CACHE,
    "refresh_ratio": ("response_interval",),
    "speculate": ("cache", *_OF_THE_CACHE),
}
"""The parts of the preset that would undo a setting, or that it cannot go with."""


@cache
def default_settings(family_sampler: str | None) -> Settings:
    """A causal family names its authors' sampler. The others run the preset."""
    return Settings(sampler=family_sampler) if family_sampler else load_settings(PRESET)


def chosen_settings(default: Settings, config: str | None, changes: Mapping[str, Any]) -> Settings:
    start = apply_config(config, plain(default)) if config else beneath(default, changes)
    return start.override(changes)


def plain(default: Settings) -> Settings:
    """What a config goes on top of, so that it means the same whatever the preset becomes."""
    return Settings(sampler=default.sampler)


def beneath(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """The default settings, without what gives way to these changes."""
    return settings.override(giving_way(changes))


def giving_way(changes: Mapping[str, Any]) -> dict[str, None]:
    """The preset's settings that these changes unset. A named sampler has its authors' own."""
    if changes.get("sampler"):
        return dict.fromkeys(_entries())
    return {name: None for key, names in GIVES_WAY.items() if changes.get(key) for name in names}


def before_the_preset(settings: Settings) -> Iterator[Settings]:
    """What the flags that give these settings may have given while the default was plain SlowFast.

    A few of the preset's values may have been flags too, so each choice of them is kept in turn.
    With half of them or more, it is likelier that the preset itself ran under another flag.
    """
    shared = [name for name, value in _entries().items() if getattr(settings, name) == value]
    for count in range(len(_entries()) // 2) if settings.sampler == "slowfast" else ():
        for kept in combinations(shared, count):
            with suppress(InputError):
                yield settings.override({name: None for name in shared if name not in kept})


@cache
def _entries() -> dict[str, Any]:
    with open_config(PRESET) as entries:
        return {name: value for name, value in entries.items() if name != "sampler"}
