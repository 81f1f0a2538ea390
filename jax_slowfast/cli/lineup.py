"""Which models a comparison runs, and under which configs."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jax_slowfast.cli import flags
from jax_slowfast.cli.launch import OpenModel
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError, Unsupported
from jax_slowfast.evaluation.configs import (
    Candidate,
    Prompting,
    as_baselines,
    label_of,
    read_candidates,
    read_config,
    unique,
)
from jax_slowfast.evaluation.sweep import read_sweep


class Entry(NamedTuple):
    generator: Generator
    prompting: Prompting
    candidates: list[Candidate]


def lineup(
    arguments: argparse.Namespace,
    open_model: OpenModel,
    task: str,
    prompting: Prompting,
    defaults: Sequence[str | None] = (None,),
) -> list[Entry]:
    """Every model under every config. Beside others, an autoregressive model runs only once.

    With no --config, a bidirectional model runs `defaults`, and a causal one its own.
    """
    given = flags.given_settings(arguments)
    Settings(**given)  # A bad flag or config is refused before any model is fetched.
    sweep = read_sweep(getattr(arguments, "sweep", ()), given)
    for config in arguments.config or ():
        read_config(config, task)

    @contextmanager
    def naming(generator: Generator, kind: type[InputError]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            model = f"{generator.checkpoint.name}: " if arguments.versus else ""
            raise kind(f"{model}{error}") from None

    def entry_for(generator: Generator) -> Entry:
        conventions = generator.checkpoint.conventions
        takes_presets = conventions.has_layers and not conventions.causality
        configs = arguments.config or (defaults if takes_presets else [None])
        with naming(generator, Unsupported):
            found = read_candidates(configs, task, given, prompting, conventions, sweep)
        return Entry(generator, *found)

    names = [arguments.model, *dict.fromkeys(arguments.versus)]
    generators = [open_model(), *map(open_model, names[1:])]
    if len(names) == 1:
        return [entry_for(generators[0])]
    diffusing = {g: entry_for(g) for g in generators if g.checkpoint.conventions.diffuses}
    first = next(iter(diffusing.values()), None) or entry_for(generators[0])
    baseline = first._replace(candidates=as_baselines(first.candidates))
    entries, labels = [], unique(label_of(name)[:48] for name in names)
    for generator, label in zip(generators, labels, strict=True):
        entry = diffusing.get(generator, baseline)
        with naming(generator, InputError):
            for candidate in entry.candidates:
                generator.resolve(candidate.settings.override({"n": None}))
        labelled = [candidate.under(label) for candidate in entry.candidates]
        entries.append(Entry(generator, entry.prompting, labelled))
    return entries
