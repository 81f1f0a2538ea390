"""Which models a comparison runs, and under which configs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_slowfast.cli import flags
from jax_slowfast.cli.launch import OpenModel
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.configs import (
    Candidate,
    Prompting,
    as_baseline,
    model_labels,
    read_candidates,
    read_config,
)


class Entry(NamedTuple):
    generator: Generator
    prompting: Prompting
    candidates: list[Candidate]


class Lineup:
    """Every model under every config. Beside others, an autoregressive model runs only once.

    It checks the configs at once, and opens no model until it is asked for its entries.
    """

    def __init__(
        self,
        arguments: argparse.Namespace,
        task: str,
        prompting: Prompting,
        defaults: Sequence[str | None] = (None,),
    ) -> None:
        """With no --config, a bidirectional model runs `defaults`, and a causal one its own."""
        self._arguments, self._task, self._prompting = arguments, task, prompting
        self._defaults = defaults
        self._given = flags.given_settings(arguments)
        Settings(**self._given)
        for config in arguments.config or ():
            read_config(config, task)

    def entries(self, open_model: OpenModel) -> list[Entry]:
        names = [self._arguments.model, *dict.fromkeys(self._arguments.versus)]
        generators = [open_model(), *map(open_model, names[1:])]
        if len(names) == 1:
            return [self._entry(generators[0])]
        diffusing = {g: self._entry(g) for g in generators if g.checkpoint.family.has_mask}
        first = next(iter(diffusing.values()), None) or self._entry(generators[0])
        entries = []
        for generator, label in zip(generators, model_labels(names), strict=True):
            own = diffusing.get(generator) or Entry(
                generator, first.prompting, [as_baseline(first.candidates[0])]
            )
            try:
                for each in own.candidates:
                    generator.resolve(each.settings.override({"n": None}))
            except InputError as error:
                raise InputError(f"{generator.checkpoint.name}: {error}") from None
            labelled = [
                replace(each, label=f"{label}.{each.label}", ascii_label="")
                for each in own.candidates
            ]
            entries.append(own._replace(candidates=labelled))
        return entries

    def _entry(self, generator: Generator) -> Entry:
        conventions = generator.checkpoint.conventions
        configs = self._arguments.config or ([None] if conventions.causality else self._defaults)
        read = read_candidates(configs, self._task, self._given, self._prompting, conventions)
        return Entry(generator, *read)
