"""The values that a setting may take, and the message for one that it may not."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from jax_slowfast.errors import InputError

LONGEST = 2**20
"""The limit on every count of positions or steps."""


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

    def check(self, name: str, value: Any) -> Any:
        """The value as its plain Python type, so that 1 and 1.0 share a compiled program."""
        if isinstance(value := plain(value), str):
            valid = value in self.words
        elif self.kind is None or self.kind is bool or isinstance(value, bool):
            valid = type(value) is self.kind
        else:
            number: Any = numbers.Integral if self.kind is int else numbers.Real
            valid = isinstance(value, number) and self.least <= value <= min(self.most, 1e30)
        if not valid:
            raise InputError(f"{name} must be {self}, not {value!r}")
        return value if isinstance(value, str) or self.kind is None else self.kind(value)


def one_of(*words: str) -> Values:
    return Values(words=words)


COUNT, FRACTION, NON_NEGATIVE = Values(int, 1, LONGEST), Values(float, 0, 1), Values(float)
