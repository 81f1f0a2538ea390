"""A tokenised request while it is being generated, and what the scheduler reports of it."""

import hashlib
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.state import State
from jax_slowfast.errors import InputError
from jax_slowfast.models.interface import Conventions
from jax_slowfast.samplers.base import Sampler


@dataclass(eq=False)
class Sequence:
    id: str | int
    """With the settings' seed, fixes its random draws. It need not be unique."""
    prompt: list[int]
    settings: Settings
    suffix: list[int] = field(default_factory=list)
    sampler: Sampler | None = None
    """Replaces the sampler that the settings name."""
    should_stop: Callable[[State], bool] | None = None
    """Sees the state every few steps, and ends the sequence by returning True."""
    streams: bool = False
    """Whether it has an output after every forward pass, and not only at its end."""
    index: int = 0
    """The request's place in the input."""
    stops: tuple[str, ...] = ()
    """Strings at which its text is cut."""
    aborted: bool = field(default=False, init=False)

    @property
    def context_length(self) -> int:
        return len(self.prompt) + len(self.suffix)

    def check(self, conventions: Conventions) -> None:
        if conventions.shifted and not self.prompt:
            raise InputError("the prompt is empty, and this model predicts from the token before")


class Output(NamedTuple):
    sequence: Sequence
    state: State
    """A host copy whose canvas is only the response. If it is not running, this output is final."""
    seconds: float
    """The whole batch's time on the device, since the loop last returned to the host."""


def random_key(seed: int, request_id: str | int) -> tuple[int, int]:
    """A Threefry key's data, which depends on the seed and the id alone."""
    digest = hashlib.sha256(json.dumps([seed, request_id]).encode()).digest()
    return struct.unpack_from("<2I", digest)
