"""A sweep: every combination of some settings' values, under each config that it applies to."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.errors import InputError, suggestion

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


def combinations(sweep: Sweep, pinned: Collection[str]) -> Iterator[dict[str, Any]]:
    """Without the settings that a config pins by its own flags. No sweep gives one, of nothing."""
    names = [name for name in sweep if name not in pinned]
    for values in product(*(sweep[name] for name in names)):
        yield dict(zip(names, values, strict=True))
