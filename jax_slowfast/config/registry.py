"""How a sampler or a cache rule declares its settings and registers its name.

A registered class is a dataclass. Each field that is made by `setting` becomes a field of
`Settings`, a flag and a key of config files. Its `build` gives the object that the loop runs.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from jax_slowfast.config.values import Values

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Option:
    """One setting's declaration."""

    default: Any
    values: Values
    help: str
    name: str | None = None
    """The setting's name, if that is not its field's."""
    off: Any = None
    """For a feature that is off by default: the value that turns it off again, and means None."""
    owner: tuple[str, str] | None = None
    """What it belongs to, such as ("cache", "dllm"). None if it applies everywhere."""

    def applies(self, settings: Mapping[str, Any]) -> bool:
        return self.owner is None or settings[self.owner[0]] == self.owner[1]


def setting(default: Any, values: Values, help: str, *, static: bool = False, **more: Any) -> Any:
    """A field that users set. A `static` one is not traced, so changing it recompiles."""
    metadata = {"option": Option(default, values, help, **more), "pytree_node": not static}
    return dataclasses.field(default=default, metadata=metadata)


class Context(NamedTuple):
    """What a sampler or cache rule may need to know beside its own settings."""

    gen_length: int
    block_length: int
    has_suffix_window: bool
    confidence: str
    """The measure of confidence: the one that was asked for, or else the sampler's default."""
    family_rules: str
    """The SlowFast rules of the model's family."""
    canvas_length: int
    """The canvas's response length: `gen_length`, or more if the batch has longer responses."""


class Configurable:
    """The base of a registered class."""

    default_confidence: ClassVar[str] = "probability"
    """What a sampler goes by, unless the `confidence` setting says otherwise."""

    def with_defaults(self, context: Context) -> Self:
        """Fills in the settings whose defaults depend on others, and are None until then."""
        return self

    def build(self, context: Context) -> Any:
        """Makes the sampler or cache rule. By default this object is both settings and rule."""
        return self


class Registry:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.classes: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[Class], Class]:
        def add(cls: Class) -> Class:
            if self.classes.setdefault(name, cls) is not cls:
                raise ValueError(f"there is already a {self.kind} named {name}")
            return cls

        return add

    def options(self) -> list[tuple[str, Option]]:
        return [
            (name, dataclasses.replace(option, owner=(self.kind, owner)))
            for owner, cls in self.classes.items()
            for name, (_, option) in declared(cls).items()
        ]

    def configure(self, settings: Mapping[str, Any], context: Context) -> Configurable:
        """The class that the settings name, with its own settings filled in."""
        cls = self.classes[settings[self.kind]]
        given = {field: settings[name] for name, (field, _) in declared(cls).items()}
        return cls(**{k: v for k, v in given.items() if v is not None}).with_defaults(context)


def declared(cls: Any) -> dict[str, tuple[str, Option]]:
    """A dataclass's settings by name, each with its field's name."""
    options = ((field.name, field.metadata.get("option")) for field in dataclasses.fields(cls))
    return {option.name or field: (field, option) for field, option in options if option}


SAMPLERS, CACHES = Registry("sampler"), Registry("cache")
