"""Sorts rows that have settings of their own by the compiled program that they need."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.model_settings import for_model
from jax_slowfast.decoding.recipe import build_recipe
from jax_slowfast.engine.batch.program import signature
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request, settings_of
from jax_slowfast.errors import InputError


@dataclass
class Group:
    settings: Settings
    """What the program is compiled for. Its `gen_length` is the longest of the rows'."""
    rows: set[int] = field(default_factory=set)


def by_program(
    requests: Iterable[tuple[int, Request]], settings: Settings, generator: Generator
) -> list[Group]:
    alike: dict[Settings, set[int]] = {}
    for index, request in requests:
        # Each row may have another seed or pattern, and one program serves them all.
        own = replace(settings_of(request, settings), seed=0, regex=None, json_schema=None)
        alike.setdefault(own, set()).add(index)
    # A row that cannot run fails by itself, and must not size a program.
    fitting = [each for each in alike if _can_run(each, generator)]
    longest = max((each.gen_length for each in fitting), default=settings.gen_length)
    groups: dict[Hashable, Group] = {}
    for own in sorted(fitting, key=lambda each: -each.gen_length):
        program = signature(build_recipe(own, generator.checkpoint.conventions, longest))
        groups.setdefault(program, Group(own)).rows.update(alike.pop(own))
    return [*groups.values(), *(Group(settings, rows) for rows in alike.values())]


def _can_run(settings: Settings, generator: Generator) -> bool:
    with suppress(InputError):
        for_model(settings, generator.checkpoint.conventions)
        return generator.encoder.has_room(settings.gen_length)
    return False
