"""Reads the configs of a comparison: each one's settings and prompting for one benchmark."""

import logging
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple

from jax_slowfast.config.presets import ConfigName, config_named, label_with, open_config
from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.config.settings import Settings, settings_from
from jax_slowfast.config.validation import Fields, validate, within
from jax_slowfast.config.values import COUNT, NON_NEGATIVE, Values
from jax_slowfast.decoding.resolve import resolve, with_defaults
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.evaluation.sweep import Sweep, combinations
from jax_slowfast.models.interface import Conventions

log = logging.getLogger(__name__)

OF_THE_ANSWER = (
    *("gen_length", "early_stop", "temperature", "top_k", "top_p", "seed", "n"),
    *("ban", "logit_bias", "min_length", "regex", "json_schema", "processor"),
    *("frequency_penalty", "presence_penalty", "top_logprobs"),
    *("continue_final_message", "reasoning_effort", "chat_template_kwargs"),
)
"""The settings that say what to write, and not how a diffusion model goes about it."""


class Prompting(Fields):
    """How a benchmark's prompts are made, alike under every config. None means the default."""

    task: str | None = None
    shots: Annotated[int, within(Values(int, 0, 1024))] | None = None
    bos: bool | None = None
    raw: bool | None = None
    draws: Annotated[int, within(COUNT)] | None = None

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(Prompting.model_fields), exclude_none=True)


class Published(Fields):
    """A paper's figures. The score is in percent, and the speed counts the whole canvas."""

    model: str
    score: Annotated[float, within(NON_NEGATIVE)]
    tokens_per_second: Annotated[float, within(NON_NEGATIVE)] | None


class Section(Prompting):
    """What a config says about one benchmark, apart from the settings."""

    released: bool | None = None
    """Whether the authors released the config's settings."""
    published: Published | None = None


class Point(NamedTuple):
    """A run's place in a sweep."""

    config: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Candidate:
    """One config on one benchmark."""

    label: str
    settings: Settings
    released: bool | None = None
    published: Published | None = None
    """Only where no flag has changed what the config says."""
    point: Point | None = None

    def under(self, model: str) -> "Candidate":
        """Labelled for one of several models."""
        point = self.point and self.point._replace(config=f"{model}.{self.point.config}")
        return replace(self, label=f"{model}.{self.label}", point=point)


def read_config(config: str | None, task: str) -> tuple[Settings, Section]:
    if config is None:
        return Settings(), Section()
    with open_config(config) as entries:
        sections = validate(dict[str, dict], entries.pop("benchmarks", {task: {}}), "benchmarks")
        if task not in sections:
            raise InputError(f"it has settings for {', '.join(sections)}, and none for {task}")
        entries, known = entries | sections[task], {*OPTIONS, *Section.model_fields}
        if unknown := [name for name in entries if name not in known]:
            raise InputError(f"unknown setting {unknown[0]!r}{suggestion(unknown[0], known)}")
        section = {name: entries.pop(name, None) for name in Section.model_fields}
        settings, checked = settings_from(entries, from_config=True), validate(Section, section)
    if changes := config_named(config).changes:  # The published figures are for other settings.
        return settings.override(changes), checked.model_copy(update={"published": None})
    return settings, checked


def read_candidates(
    configs: Sequence[str | None],
    task: str,
    flags: Mapping[str, Any],
    prompt_flags: Prompting,
    conventions: Conventions,
    sweep: Sweep | None = None,
) -> tuple[Prompting, list[Candidate]]:
    read = [read_config(config, task) for config in configs]
    agreed = prompt_flags.given()
    for _, section in read:
        for name, value in section.given().items():
            if agreed.setdefault(name, value) != value and name not in prompt_flags.given():
                raise InputError(
                    f"the configs differ in {name} for {task} ({agreed[name]} and {value}), "
                    "but a comparison needs the same prompts"
                )

    found: list[Candidate] = []
    names, sweep = [config_named(config or "default") for config in configs], sweep or {}
    unused = {**flags, **{name: values[0] for name, values in sweep.items()}}
    for name, label, (original, section) in zip(
        names, unique(map(_label, names)), read, strict=True
    ):
        name.refuse_other_values(flags)
        for values, applying in _runs(label, original, flags, sweep, name.changes, conventions):
            unused = {key: value for key, value in unused.items() if key not in applying}
            settings = original.override(applying)
            same_prompts = section.given() == agreed
            published = (
                _published(section, original, settings, conventions) if same_prompts else None
            )
            point = Point(label, values) if sweep else None
            found.append(
                Candidate(label_with(label, values), settings, section.released, published, point)
            )
    if len({candidate.settings.n or 1 for candidate in found}) > 1:
        raise InputError(
            "the configs differ in n, but a comparison needs as many answers from each"
        )
    if unused:  # Resolving refuses the flag, and says why.
        resolve(found[0].settings.override(unused), conventions)
    # A swept value can give a run the label of a config that pins that value.
    labelled = zip(found, unique(candidate.label for candidate in found), strict=True)
    return Prompting(**agreed), [replace(candidate, label=label) for candidate, label in labelled]


def _runs(
    label: str,
    original: Settings,
    flags: Mapping[str, Any],
    sweep: Sweep,
    pinned: Mapping[str, Any],
    conventions: Conventions,
) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """A config's distinct runs, each as its swept values and as all that it changes."""
    runs: list[tuple[dict[str, Any], dict[str, Any]]] = []
    refusals: dict[str, InputError] = {}
    for values in combinations(sweep, pinned):
        # A flag such as --threshold goes to the configs that it means something to.
        merged = with_defaults(original.override({**flags, **values}), conventions)
        applying = {
            name: value
            for name, value in {**flags, **values}.items()
            if (option := OPTIONS[name]).applies(merged)
            or not (option.kind or name in sweep or option.needs in sweep)
        }
        values = {name: value for name, value in values.items() if name in applying}
        try:
            resolve(original.override(applying), conventions)
        except InputError as error:
            refusals.setdefault(str(error), error)
        else:
            runs += [] if (values, applying) in runs else [(values, applying)]
    if not runs:
        raise next(iter(refusals.values()))
    for reason in refusals:
        log.warning("the sweep leaves out the runs of %s in which %s", label, reason)
    return runs


def _published(
    section: Section, original: Settings, settings: Settings, conventions: Conventions
) -> Published | None:
    before, after = with_defaults(original, conventions), resolve(settings, conventions).values
    changed = {name for name in OPTIONS if before[name] != after[name]}
    if section.published and changed == {"early_stop"}:  # That changes the speed, and no answer.
        return section.published.model_copy(update={"tokens_per_second": None})
    return None if changed else section.published


def as_baselines(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The autoregressive runs that answer as the first config's do: as long, and as randomly."""

    def of_the_answer(values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in values.items()
            if name in OF_THE_ANSWER or OPTIONS[name].kind == "processor"
        }

    found: dict[str, Candidate] = {}
    for candidate in candidates:
        point = candidate.point and Point("autoregressive", of_the_answer(candidate.point.values))
        label = label_with("autoregressive", point.values if point else {})
        settings = Settings(sampler="autoregressive", **of_the_answer(candidate.settings.given))
        found.setdefault(label, Candidate(label, settings, point=point))
    return [*found.values()]


def _label(config: ConfigName) -> str:
    return label_with(label_of(config.base), config.changes)


def label_of(file: str) -> str:
    """The file's name, with the letters of any script, and nothing that a table would act on."""
    name = PurePath(file).name.removesuffix(".json")[:64]
    safe = "".join(c if c in "._" or unicodedata.category(c)[0] in "LMN" else "-" for c in name)
    return safe.encode()[:192].decode(errors="ignore")


def unique(labels: Iterable[str]) -> list[str]:
    """Adds underscores until they differ by more than case, which some disks ignore."""
    taken: list[str] = []
    for label in labels:
        while label.lower() in map(str.lower, taken):
            label += "_"
        taken.append(label)
    return taken
