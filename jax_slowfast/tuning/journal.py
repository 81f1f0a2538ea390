"""All that a search has measured, kept in a file so that it can go on."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from jax_slowfast.errors import InputError
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.text import read_json_object
from jax_slowfast.tuning.objectives import Outcome

FORMAT_VERSION = 2
"""Version 1 has no `repeats`."""
KIND = "slowfast tune"


@dataclass
class Run:
    """One choice of settings on some rows, a round of them at a time."""

    point: dict[str, Any] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """Of each round, without compiling."""
    repeats: list[bool] = field(default_factory=list)
    """Whether each row's answer says a word twice in a row."""

    @property
    def knows_repeats(self) -> bool:
        """False of a run that was begun in version 1."""
        return len(self.repeats) == len(self.outcomes)

    @property
    def seconds_per_row(self) -> float:
        return sum(self.seconds) / len(self.outcomes)


@dataclass
class Journal:
    file: OutputFile
    fingerprint: Mapping[str, str]
    """What the measurements depend on, by the name that a message gives it."""
    plain: Run = field(default_factory=Run)
    candidates: list[Run] = field(default_factory=list)
    held_out: list[Run] = field(default_factory=list)
    """The candidates that were tested on the held-out rows."""

    def resume(self) -> None:
        entries, cannot = read_json_object(self.file.path), f"cannot resume {self.file.name}"
        if entries.get("kind") != KIND:
            raise InputError(f"{cannot}: it is not from this command")
        if (version := entries.get("format_version")) not in (1, FORMAT_VERSION):
            raise InputError(
                f"{cannot}: format_version is {version!r}, "
                f"and this release reads up to {FORMAT_VERSION}"
            )
        try:
            changed = [
                k for k, ours in self.fingerprint.items() if entries["fingerprint"][k] != ours
            ]
            self.plain = Run(**entries["plain"])
            self.candidates = [Run(**each) for each in entries["candidates"]]
            self.held_out = [Run(**each) for each in entries["finalists"]]
        except (KeyError, TypeError):
            raise InputError(f"{cannot}: it is damaged; use --overwrite") from None
        if changed:
            raise InputError(
                f"{cannot}: it came from another {changed[0]}; "
                "restore that, or use --overwrite or another output"
            )

    def save(self) -> None:
        entries = {
            "format_version": FORMAT_VERSION,
            "kind": KIND,
            "fingerprint": self.fingerprint,
            "plain": asdict(self.plain),
            "candidates": [asdict(each) for each in self.candidates],
            "finalists": [asdict(each) for each in self.held_out],
        }
        self.file.write(json.dumps(entries) + "\n")
