"""A sweep: every combination of some settings' values, under each config that it applies to."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from jax_slowfast.config.presets import label_with
from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.decoding.resolve import resolve, with_defaults
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.evaluation.configs import Candidate, Point
from jax_slowfast.models.interface import Conventions

MOST_COMBINATIONS = 1000

Sweep = Mapping[str, Sequence[Any]]
"""Each swept setting's values."""


def read_sweep(flags: Iterable[str], given: Mapping[str, Any]) -> Sweep:
    """From each --sweep NAME=A,B,C. `given` are the settings that other flags fix."""
    sweep = {}
    for flag in flags:
        name, _, listed = flag.partition("=")
        name = name.strip().removeprefix("--").replace("-", "_")
        if name not in OPTIONS:
            raise InputError(f"--sweep names no setting: {name!r}{suggestion(name, OPTIONS)}")
        values, texts = OPTIONS[name].values, [*filter(None, map(str.strip, listed.split(",")))]
        if name == "n" or values.item or values.metavar:
            raise InputError(f"{name} cannot be swept: give a --config for each value")
        if name in sweep or name in given:
            raise InputError(f"{name} is given twice: put all its values in one --sweep")
        if not texts:
            raise InputError(f"--sweep takes NAME=A,B,C, and {name} has no values")
        sweep[name] = list(dict.fromkeys(values.read(name, text) for text in texts))
    if (count := math.prod(map(len, sweep.values()))) > MOST_COMBINATIONS:
        raise InputError(f"--sweep has {count:,} combinations, over {MOST_COMBINATIONS:,}")
    return sweep


def swept(
    candidates: Sequence[Candidate], sweep: Sweep, conventions: Conventions
) -> list[Candidate]:
    found = [point for candidate in candidates for point in _points(candidate, sweep, conventions)]
    for name in sweep.keys() - {
        name for point in found if point.point for name in point.point.values
    }:
        # Resolving refuses the setting, and says why.
        resolve(candidates[0].settings.override({name: sweep[name][0]}), conventions)
    return found


def _points(candidate: Candidate, sweep: Sweep, conventions: Conventions) -> Iterator[Candidate]:
    """One for each combination of the settings that mean something under this config."""
    labels = set()
    for combination in product(*sweep.values()):
        asked = dict(zip(sweep, combination, strict=True))
        merged = with_defaults(candidate.settings.override(asked), conventions)
        values = {name: value for name, value in asked.items() if OPTIONS[name].applies(merged)}
        if (label := label_with(candidate.label, values)) not in labels:
            labels.add(label)
            settings = candidate.settings.override(values)
            resolve(settings, conventions)
            point = Point(candidate.label, values)
            yield replace(candidate, label=label, settings=settings, published=None, point=point)
