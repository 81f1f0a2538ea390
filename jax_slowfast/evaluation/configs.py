"""Reads the configs of a comparison: each one's settings and prompting for one benchmark."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Any

from jax_slowfast.config.presets import open_config
from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.config.settings import Settings, settings_from
from jax_slowfast.config.values import COUNT, Values
from jax_slowfast.decoding.resolve import resolve, with_defaults
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.models.interface import Conventions


@dataclass(frozen=True)
class Prompting:
    """How a benchmark's prompts are made, alike under every config. None means the default."""

    task: str | None = None
    shots: int | None = None
    bos: bool | None = None
    raw: bool | None = None
    draws: int | None = None

    def __post_init__(self) -> None:
        allowed = {"shots": Values(int, 0, 1024), "draws": COUNT}
        for name, value in self.given().items():
            if name != "task":
                allowed.get(name, Values(bool)).check(name, value)
            elif not isinstance(value, str):
                raise InputError(f"task must be text, not {value!r}")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


PROMPTING = [field.name for field in fields(Prompting)]
OF_THE_ANSWER = (
    *("gen_length", "early_stop", "temperature", "top_k", "top_p", "seed", "n"),
    *(
        "ban",
        "logit_bias",
        "min_length",
        "regex",
        "json_schema",
        "processor",
        "continue_final_message",
    ),
)
"""The settings that say what to write, and not how a diffusion model goes about it."""


@dataclass(frozen=True)
class Published:
    """A paper's figures. The score is in percent, and the speed counts the whole canvas."""

    model: str
    score: float
    tokens_per_second: float | None


@dataclass(frozen=True)
class Candidate:
    """One config on one benchmark."""

    label: str
    settings: Settings
    released: bool | None
    """Whether the authors released the config's settings, if the config says."""
    published: Published | None
    """Only where no flag has changed what the config says."""
    ascii_label: str = ""
    """What release 0.1 named the config's answers by."""


def read_candidates(
    configs: Sequence[str | None],
    task: str,
    flags: Mapping[str, Any],
    prompt_flags: Prompting,
    conventions: Conventions,
) -> tuple[Prompting, list[Candidate]]:
    read = [read_config(config, task) for config in configs]
    agreed = prompt_flags.given()
    for _, prompting in read:
        for name, value in prompting.given().items():
            if agreed.setdefault(name, value) != value and name not in prompt_flags.given():
                raise InputError(
                    f"the configs differ in {name} for {task} ({agreed[name]} and {value}), "
                    "but a comparison needs the same prompts"
                )

    found: list[Candidate] = []
    used: set[str] = set()
    for config, prompting in read:
        # A flag such as --threshold goes to the configs that it means something to.
        merged = with_defaults(config.settings.override(flags), conventions)
        applying = {
            k: v for k, v in flags.items() if not OPTIONS[k].kind or OPTIONS[k].applies(merged)
        }
        used |= applying.keys()
        settings = config.settings.override(applying)
        values, original = (
            resolve(settings, conventions).values,
            with_defaults(config.settings, conventions),
        )
        changed = {name for name in OPTIONS if values[name] != original[name]}
        published = config.published if prompting.given() == agreed else None
        if published and changed:  # Stopping early changes the speed, and no answer.
            same_answers = changed == {"early_stop"}
            published = replace(published, tokens_per_second=None) if same_answers else None
        label = _unique(config.label, [each.label for each in found])
        in_ascii = re.sub(r"[^\w.-]", "-", config.label, flags=re.ASCII)
        in_ascii = _unique(in_ascii, [each.ascii_label for each in found])
        found.append(Candidate(label, settings, config.released, published, in_ascii))
    if len({each.settings.n or 1 for each in found}) > 1:
        raise InputError(
            "the configs differ in n, but a comparison needs as many answers from each"
        )
    if flags.keys() - used:
        resolve(
            read[0][0].settings.override(flags), conventions
        )  # This refuses the flag, and says why.
    return Prompting(**agreed), found


def model_labels(names: Sequence[str]) -> list[str]:
    labels: list[str] = []
    for name in names:
        labels.append(_unique(_label(name)[:48], labels))
    return labels


def as_baseline(candidate: Candidate) -> Candidate:
    """The autoregressive run that answers as this candidate does: as long, and as randomly."""
    kept = {
        name: value
        for name, value in candidate.settings.given.items()
        if name in OF_THE_ANSWER or OPTIONS[name].kind == "processor"
    }
    return Candidate("autoregressive", Settings(sampler="autoregressive", **kept), None, None)


def _unique(label: str, taken: Sequence[str]) -> str:
    """Some disks take capitals and small letters for the same."""
    while label.lower() in map(str.lower, taken):
        label += "_"
    return label


def _label(config: str) -> str:
    """The file's name, with the letters of any script, and nothing that a table would act on."""
    name = PurePath(config).name.removesuffix(".json")[:64]
    safe = "".join(c if c in "._" or unicodedata.category(c)[0] in "LMN" else "-" for c in name)
    return safe.encode()[:192].decode(errors="ignore")


def read_config(config: str | None, task: str) -> tuple[Candidate, Prompting]:
    if config is None:
        return Candidate("default", Settings(), None, None), Prompting()
    with open_config(config) as entries:
        sections = entries.pop("benchmarks", {task: {}})
        if not (isinstance(sections, dict) and isinstance(sections.get(task, {}), dict)):
            raise InputError("benchmarks must hold an object for each task")
        if task not in sections:
            raise InputError(f"it has settings for {', '.join(sections)}, and none for {task}")
        entries = {**entries, **sections[task]}
        for name in entries.keys() - (known := {*OPTIONS, *PROMPTING, "released", "published"}):
            raise InputError(f"unknown setting {name!r}{suggestion(name, known)}")
        prompting = Prompting(**{name: entries.pop(name, None) for name in PROMPTING})
        released = entries.pop("released", None)
        published = _published(entries.pop("published", None))
        if released is not None:
            Values(bool).check("released", released)
        return Candidate(
            _label(config), settings_from(entries, from_config=True), released, published
        ), prompting


def _published(entry: Any) -> Published | None:
    if entry is None:
        return None
    if not (isinstance(entry, dict) and entry.keys() == {each.name for each in fields(Published)}):
        raise InputError("published must hold model, score and tokens_per_second")
    numbers = (Values(float).check(name, entry[name]) for name in ("score", "tokens_per_second"))
    return Published(str(entry["model"]), *numbers)
