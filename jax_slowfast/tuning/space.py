"""The settings that a search may try."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from jax_slowfast.caches.base import EXACT
from jax_slowfast.config.registry import OPTIONS, SAMPLERS, Option, declared
from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding.decoders.by_token import ByToken
from jax_slowfast.decoding.resolve import Resolved, caches_that_allow_drafts, resolve
from jax_slowfast.errors import InputError
from jax_slowfast.models.interface import Conventions

Point = dict[str, Any]
"""A value for each searched setting that has an effect."""

STATIC = ("sampler", "block_length", "suffix_window", "cache", "refresh_ratio")
"""The searched settings that fix a shape. Points that agree in them share a compiled program."""
SEARCHED_CACHES = ("none", "dllm", "prefix", "dual", "rolling")


def _one_of(*choices: Any) -> BaseDistribution:
    return CategoricalDistribution(choices)


def _confidence(least: float) -> BaseDistribution:
    return FloatDistribution(least, 0.995, step=0.005)


RANGES = {
    "sampler": _one_of("threshold", "slowfast", "entropy"),
    "block_length": _one_of(16, 32, 64, 128, LONGEST),
    "suffix_window": _one_of(0, 32, 128, "none"),
    "cache": _one_of(*SEARCHED_CACHES),
    "threshold": _confidence(0.6),
    "entropy_bound": FloatDistribution(0.01, 2, log=True),
    "high_confidence": _confidence(0.6),
    "slow_threshold": _confidence(0.6),
    "min_confidence": FloatDistribution(0.1, 0.7, step=0.1),
    "slow_steps": _one_of(2, 4, 6, 8),
    "prompt_interval": _one_of(5, 15, 50, 100),
    "response_interval": _one_of(1, 2, 5, 10),
    "refresh_ratio": _one_of(0.25),
    "defer_repeats": _one_of(False, True),
}
"""A setting comes after the one that it belongs to."""

_SLOWFAST = {"sampler": "slowfast", "high_confidence": 0.9, "slow_threshold": 0.9, "slow_steps": 6}
_DLLM = {"cache": "dllm", "prompt_interval": 15, "response_interval": 5}
_PROMPT_ONLY = {"cache": "dllm", "prompt_interval": 5, "response_interval": 1}
_NEAR = {"block_length": 64, "suffix_window": 32, "cache": "rolling"}
STARTS: list[Point] = [
    _NEAR | {"sampler": "entropy", "entropy_bound": 0.2},
    _NEAR | {"sampler": "entropy", "entropy_bound": 0.05},
    _NEAR | {"sampler": "threshold", "threshold": 0.9},
    _NEAR | {"sampler": "threshold", "threshold": 0.99},
    _NEAR | {"sampler": "threshold", "threshold": 0.98} | _PROMPT_ONLY,
    _NEAR | {"sampler": "threshold", "threshold": 0.99, "cache": "none"},
    _SLOWFAST | _DLLM | {"min_confidence": 0.3, "block_length": LONGEST, "suffix_window": "none"},
    _NEAR | {"sampler": "threshold", "threshold": 0.95, "block_length": 32, "cache": "dual"},
]
"""Tried first: settings that are known to be good, and cautious ones to fall back on."""


class Space:
    """All of `RANGES`, but for the settings that the user holds fixed."""

    def __init__(self, held: Mapping[str, Any], conventions: Conventions) -> None:
        """A causal model's blocks and cache are not searched."""
        if not conventions.diffuses:
            raise InputError(
                "tune has nothing to search: this model's only sampler is autoregressive"
            )
        if conventions.causality:
            blocks = {"block_length": conventions.defaults["block_length"], "suffix_window": "none"}
            held = {**blocks, "cache": EXACT, **held}
        if not conventions.has_mask:
            held = {"sampler": conventions.defaults["sampler"], "defer_repeats": False, **held}
        if not conventions.has_layers:
            held = {"cache": "none", **held}
        # Fixing a sampler's setting also fixes the sampler.
        options = [OPTIONS[name] for name in held]
        self.held = {**{option.kind: option.owners[0] for option in options if option.kind}, **held}
        anywhere = {"sampler": "slowfast", "block_length": LONGEST} | self.held
        self.fixed = checked = _with_a_start(anywhere, conventions)
        """The held settings, and for the rest where the search starts."""
        if checked.sampler == "fixed":
            raise InputError("the fixed sampler is what tune compares with, and is not searched")
        if isinstance(checked.rules["sampler"], ByToken):
            raise InputError(f"sampler {checked.sampler} has no settings to search")
        common = {k: v for k, v in self.held.items() if OPTIONS[k].kind not in ("sampler", "cache")}
        off = dict.fromkeys(["confidence", "defer_repeats", "suffix_window", "speculate"])
        # Without masks there is no filling one at a time, so the published settings stand in.
        sampler = "fixed" if conventions.has_mask else checked.sampler
        self.plain = Settings(**common | off | {"sampler": sampler, "cache": "none"})
        ranges, starts = RANGES, STARTS
        if all(start["sampler"] != checked.sampler for start in STARTS):
            ranges, starts = _for_another_sampler(checked.sampler, checked.said)
        # With the cache held, the other caches' settings have nothing to belong to.
        caches = {**self.held, "cache": self.held.get("cache", "dllm")}
        idle = {n for n in ranges if OPTIONS[n].kind == "cache" and not OPTIONS[n].applies(caches)}
        self.ranges = {n: values for n, values in ranges.items() if n not in {*self.held, *idle}}
        if checked.speculate and "cache" in self.ranges:
            self.ranges["cache"] = _one_of(
                *(c for c in SEARCHED_CACHES if c in caches_that_allow_drafts())
            )
        offered = [
            {name: value for name, value in start.items() if self._offers(name, value)}
            for start in ({"defer_repeats": False} | point for point in starts)
            if start["sampler"] == self.held.get("sampler", start["sampler"])
        ]
        # Some differ only in what is held.
        self.starts = [start for n, start in enumerate(offered) if start not in offered[:n]]

    def draw(self, trial: optuna.Trial) -> Point:
        point: Point = {}
        for name, values in self.ranges.items():
            if not OPTIONS[name].applies({**point, **self.held}):
                continue
            if isinstance(values, FloatDistribution):
                how: Any = {"step": values.step, "log": values.log}
                point[name] = trial.suggest_float(name, values.low, values.high, **how)
            else:
                assert isinstance(values, CategoricalDistribution)
                point[name] = trial.suggest_categorical(name, values.choices)
        return point

    def settings(self, point: Point) -> Settings:
        values = {name: round(v, 3) if type(v) is float else v for name, v in point.items()}
        is_one_block = (values | self.held)["block_length"] >= self.plain.gen_length
        if is_one_block and self.fixed.cache != EXACT:
            # A single block: normalise the settings, so that they share a compiled program.
            values |= {"block_length": self.plain.gen_length, "suffix_window": None}
            values["cache"] = "dual" if values.get("cache") == "rolling" else values.get("cache")
        return Settings(**values | self.held)

    def program(self, point: Point) -> tuple[Any, ...]:
        settings = self.settings(point)
        return tuple(getattr(settings, name) for name in STATIC)

    def _offers(self, name: str, value: Any) -> bool:
        return name in self.ranges and value in getattr(self.ranges[name], "choices", [value])


def _searched(sampler: str) -> dict[str, Option]:
    """A sampler's own settings that list values to try. An unknown sampler has none."""
    own = declared(SAMPLERS.classes[sampler]) if sampler in SAMPLERS.classes else {}
    return {name: option for name, (_, option) in own.items() if option.search}


def _with_a_start(held: Point, conventions: Conventions) -> Resolved:
    """A default that clashes with a held setting gives way to a value that its sampler lists."""
    try:
        return resolve(Settings(**held), conventions)
    except InputError:
        for name, option in _searched(held["sampler"]).items():
            for value in option.search:
                with suppress(InputError):
                    return resolve(Settings(**{name: value} | held), conventions)
        raise


def _for_another_sampler(
    sampler: str, first: Settings
) -> tuple[dict[str, BaseDistribution], list[Point]]:
    """Its own settings are searched where it lists values for them, from `first` on."""
    options = _searched(sampler)
    listed = {name: _one_of(*option.search) for name, option in options.items()}
    shared = {name: values for name, values in RANGES.items() if OPTIONS[name].kind != "sampler"}
    own = {name: first.given.get(name, option.default) for name, option in options.items()}
    start = _NEAR | own | {"sampler": sampler}
    return shared | listed, [start, start | _PROMPT_ONLY, start | {"cache": "none"}]
