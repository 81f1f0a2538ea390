"""Sorts rows that have settings of their own by the compiled program that they need."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from jax_slowfast.config.settings import CONSTRAINTS, Settings
from jax_slowfast.decoding.recipe import build_recipe
from jax_slowfast.decoding.resolve import Resolved, resolve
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
    requests: Iterable[tuple[int, Request]], settings: Resolved, generator: Generator
) -> list[Group]:
    alike: dict[Settings, set[int]] = {}
    for index, request in requests:
        # Each row may have another seed or pattern, and one program serves them all.
        shared = settings_of(request, settings.said).override(dict.fromkeys(["seed", *CONSTRAINTS]))
        alike.setdefault(shared, set()).add(index)
    # A row that cannot run fails by itself, and must not size a program.
    fitting = []
    for said in alike:
        with suppress(InputError):
            resolved = resolve(said, settings.conventions)
            generator.encoder.check_room(resolved.gen_length)
            fitting.append(resolved)
    fitting.sort(key=lambda resolved: -resolved.gen_length)
    groups: dict[Hashable, Group] = {}
    for resolved in fitting:
        program = signature(build_recipe(resolved, fitting[0].gen_length))
        groups.setdefault(program, Group(resolved.said)).rows.update(alike.pop(resolved.said))
    return [*groups.values(), *(Group(settings.said, rows) for rows in alike.values())]
