"""Which models a comparison runs, and under which configs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_slowfast.cli import flags
from jax_slowfast.cli.launch import OpenModel
from jax_slowfast.config.defaults import default_settings
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.configs import (
    Candidate,
    Prompting,
    as_baseline,
    model_labels,
    read_candidates,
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
        flags.before_the_model(self._read, arguments)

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
                    generator.check(replace(each.settings, n=None))
            except InputError as error:
                raise InputError(f"{generator.checkpoint.name}: {error}") from None
            labelled = [
                replace(each, label=f"{label}.{each.label}", ascii_label="")
                for each in own.candidates
            ]
            entries.append(own._replace(candidates=labelled))
        return entries

    def _entry(self, generator: Generator) -> Entry:
        return Entry(generator, *self._read(generator.checkpoint.default_settings))

    def _read(self, base: Settings) -> tuple[Prompting, list[Candidate]]:
        causal = base != default_settings(None)
        configs = self._arguments.config or ([None] if causal else self._defaults)
        given = flags.given_settings(self._arguments)
        return read_candidates(configs, self._task, given, self._prompting, base)
