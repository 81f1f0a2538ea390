"""A tokenised request while it is being generated, and what the scheduler reports of it."""

import hashlib
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.decoding.state import State
from jax_slowfast.engine.constraints.constraint import Constraint
from jax_slowfast.engine.text.template import Template
from jax_slowfast.engine.text.thoughts import Thoughts
from jax_slowfast.engine.text.tools import Tools
from jax_slowfast.errors import InputError


@dataclass(eq=False)
class Sequence:
    id: str | int
    """With the settings' seed, fixes its random draws. It need not be unique."""
    prompt: list[int]
    settings: Resolved
    suffix: list[int] = field(default_factory=list)
    template: Template | None = None
    sample: int | None = None
    should_stop: Callable[[State], bool] | None = None
    """Sees the state every few steps, and ends the sequence by returning True."""
    streams: bool = False
    """Whether it has an output after every forward pass, and not only at its end."""
    index: int = 0
    """The request's place in the input."""
    stops: tuple[str, ...] = ()
    """Strings at which its text is cut."""
    constraint: Constraint | None = None
    thoughts: Thoughts | None = None
    tools: Tools | None = None
    aborted: bool = field(default=False, init=False)

    @property
    def context_length(self) -> int:
        return len(self.prompt) + len(self.suffix)

    @property
    def ends_at_a_stop(self) -> bool:
        """Whether a stop string ends its steps, as well as its text."""
        return bool(self.stops) and self.settings.early_stop

    def check(self) -> None:
        self.settings.decoder.check_context(
            has_prompt=bool(self.prompt), has_suffix=bool(self.suffix)
        )
        if (name := self.settings.constraint) and self.template:
            raise InputError(f"a template cannot go with {name}: write its texts into a regex")
        if name and not self.constraint:
            raise InputError(f"{name} needs a tokenizer: make the sequence with an Encoder")


class Output(NamedTuple):
    sequence: Sequence
    state: State
    """A host copy whose canvas is only the response. If it is not running, this output is final."""
    seconds: float
    """The whole batch's time on the device, since this sequence's last output."""


def random_key(seed: int, request_id: str | int, sample: int | None = None) -> tuple[int, int]:
    """A Threefry key's data, which depends on the seed, the id and the sample alone."""
    parts = [seed, request_id, sample] if sample else [seed, request_id]
    return struct.unpack_from("<2I", hashlib.sha256(json.dumps(parts).encode()).digest())
