"""All that a search has measured, kept in a file so that it can go on."""

import json
from typing import Annotated, Any

from pydantic import Field

from jax_slowfast.config.validation import Fields, expecting, validate
from jax_slowfast.errors import InputError
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.text import read_json_object
from jax_slowfast.tuning.objectives import Outcome

FORMAT_VERSION = 2
"""Version 1 has no `repeats`."""
KIND = "slowfast tune"


class Run(Fields):
    """One choice of settings on some rows, a round of them at a time."""

    point: dict[str, Any] = Field(default_factory=dict)
    outcomes: list[Annotated[Outcome, expecting("scores or digests")]] = Field(default_factory=list)
    seconds: list[float] = Field(default_factory=list)
    """Of each round, without compiling."""
    repeats: list[bool] = Field(default_factory=list)
    """Whether each row's answer repeats a word or a phrase."""

    @property
    def knows_repeats(self) -> bool:
        """False of a run that was begun in version 1."""
        return len(self.repeats) == len(self.outcomes)

    @property
    def seconds_per_row(self) -> float:
        return sum(self.seconds) / len(self.outcomes)


class Journal(Fields, extra="ignore", arbitrary_types_allowed=True):
    file: OutputFile = Field(exclude=True)
    fingerprint: dict[str, str]
    """What the measurements depend on, by the name that a message gives it."""
    plain: Run = Field(default_factory=Run)
    candidates: list[Run] = Field(default_factory=list)
    held_out: list[Run] = Field(default_factory=list, alias="finalists")
    """The candidates that were tested on the held-out rows."""

    def resumed(self) -> "Journal":
        """The journal in the file, if it is of the same search as this new one."""
        entries, cannot = read_json_object(self.file.path), f"cannot resume {self.file.name}"
        if entries.get("kind") != KIND:
            raise InputError(f"{cannot}: it is not from this command")
        if (version := entries.get("format_version")) not in (1, FORMAT_VERSION):
            raise InputError(
                f"{cannot}: format_version is {version!r}, "
                f"and this release reads up to {FORMAT_VERSION}"
            )
        try:
            parts = {name: entries.get(name) for name in self.model_dump(by_alias=True)}
            stored = validate(Journal, parts | {"file": self.file})
        except InputError as error:
            raise InputError(f"{cannot}: it is damaged ({error}); use --overwrite") from None
        changed = [k for k, ours in self.fingerprint.items() if stored.fingerprint.get(k) != ours]
        if changed:
            raise InputError(
                f"{cannot}: it came from another {changed[0]}; "
                "restore that, or use --overwrite or another output"
            )
        return stored

    def save(self) -> None:
        header = {"format_version": FORMAT_VERSION, "kind": KIND}
        self.file.write(json.dumps(header | self.model_dump(by_alias=True)) + "\n")
