"""Short digests, by which stored results know their model, settings and input."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jax_slowfast.caches.base import EXACT
from jax_slowfast.config.presets import as_config
from jax_slowfast.decoding.resolve import Resolved, resolve
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request, stored_fields
from jax_slowfast.errors import InputError

FORMAT_VERSION = 1
"""Of result rows, where it leads the fingerprint, and of the stats."""
PARTS = (
    "release",
    "model or dtype",
    "choice of settings or plugin",
    "input, --stop or --row-settings",
)
"""What each part of a fingerprint stands for. Under `n`, the sample's number follows them."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def model_digest(generator: Generator) -> str:
    return digest([generator.checkpoint.fingerprint(), generator.dtype])


class Fingerprints:
    """Those of one run's rows."""

    def __init__(self, generator: Generator, settings: Resolved, raw: bool) -> None:
        self._settings, self._raw = settings, raw
        self.run = f"v{FORMAT_VERSION}-{model_digest(generator)}-{self._digest_of(settings)}"
        """The parts that all its rows share."""

    def of(self, request: Request, extras: Mapping[str, Any]) -> str:
        fields = stored_fields(request)
        sample = f"-{fields.pop('sample')}" if "sample" in fields else ""
        return f"{self.run}-{digest([fields, extras])}{sample}"

    def mismatch(self, stored: str, ours: str) -> str | None:
        """What a stored row came from and how to go on, if that is not this run."""
        for part, theirs, expected in zip(PARTS, stored.split("-"), ours.split("-"), strict=False):
            if theirs == expected:
                continue
            if theirs == self._digest_without_the_preset():
                return "plain SlowFast, the default before 0.3.0; add --sampler slowfast to go on"
            return f"another {part}; restore that"
        return None

    def _digest_of(self, settings: Resolved) -> str:
        return digest([settings.in_force(), self._raw, *settings.plugins.values()])

    def _digest_without_the_preset(self) -> str | None:
        with suppress(InputError):  # A flag may need the preset's blocks or cache.
            said, conventions = self._settings.said, self._settings.conventions
            return self._digest_of(resolve(as_config(said), conventions))
        return None


def spells_out_a_default(changes: Mapping[str, Any], settings: Resolved) -> bool:
    """Stored fingerprints count it as a change where a row names a causal model's own default."""
    defaults = {**settings.conventions.defaults, "cache": EXACT}.items()
    return any(
        name != "sampler" and name not in settings.said.given
        for name, _ in changes.items() & defaults
    )
