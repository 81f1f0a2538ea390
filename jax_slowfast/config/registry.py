"""How a sampler, cache rule or logits processor declares its settings and registers its name.

A registered class is a dataclass. Each field that is made by `setting` becomes a field of
`Settings`, a flag and a key of config files. Its `build` gives the object that the loop runs.
"""

import dataclasses
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from jax_slowfast.config.plugins import code_digest
from jax_slowfast.config.values import Values
from jax_slowfast.errors import InputError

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
    search: Sequence[Any] = ()
    """The values that `tune` tries, for a rule that it does not know."""
    kind: str | None = None
    """Such as "cache", for a setting of some caches. None if it applies everywhere."""
    owners: tuple[str, ...] = ()
    """The rules of that kind that declare it."""

    def applies(self, settings: Mapping[str, Any]) -> bool:
        return self.kind is None or settings.get(self.kind) in self.owners


def setting(default: Any, values: Values, help: str, *, static: bool = False, **more: Any) -> Any:
    """A field that users set. Words, and a `static` one, are not traced, and so recompile."""
    if not isinstance(values, Values):
        raise InputError(f"a setting needs Values, such as Values(float, 0, 1), not {values!r}")
    option = Option(default, values, help, **more)
    for value in (default, *option.search):
        if value is not None:
            values.check("a setting's default, and each value to search,", value)
    metadata = {"option": option, "pytree_node": not (static or values.words)}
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
    block_causal: bool = False
    """If so, the first and last blocks of a response may be parts of whole ones."""
    strict_threshold: bool = False


class Configurable:
    """The base of a registered class."""

    _registry: ClassVar["Registry"]

    def with_defaults(self, context: Context) -> Self:
        """Fills in the settings whose defaults depend on others, and are None until then."""
        return self

    def build(self, context: Context) -> Any:
        """Makes the rule. By default this object is both the settings and the rule."""
        return self


class Registry:
    """The rules of one kind. The setting that is named `kind` chooses among them."""

    on_change: ClassVar[list[Callable[[], None]]] = []

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.classes: dict[str, Any] = {}
        self.digests: dict[str, str] = {}
        """Of the code of those that users registered."""

    def add(self, name: str, cls: type, registered_in: str) -> None:
        """The same class may come again, as when a notebook's cell is run twice."""
        before = self.classes
        if (old := before.get(name)) and repr(old) != repr(cls):
            raise InputError(f"there is already a {self.kind} named {name}")
        self.classes = {**before, name: cls}
        try:
            for update in self.on_change:
                update()
        except InputError:
            self.classes = before
            raise
        if not registered_in.startswith("jax_slowfast."):
            self.digests[name] = code_digest(cls, registered_in)

    def options(self) -> dict[str, Option]:
        """Rules may share a setting, each with its own default, if they agree on its values."""
        found: dict[str, Option] = {}
        for owner, cls in self.classes.items():
            for name, (_, option) in declared(cls).items():
                first = found.get(name, option)
                if first.values != option.values:
                    raise InputError(
                        f"{self.kind} {first.owners[0]} has a setting {name}, which is "
                        f"{first.values}: {owner} needs the same Values, or another name for it"
                    )
                owners = (*first.owners, owner)
                found[name] = dataclasses.replace(first, kind=self.kind, owners=owners)
        return found

    def configure(self, settings: Mapping[str, Any], context: Context) -> Configurable:
        """The class that the settings name, with its own settings filled in."""
        cls = self.classes[settings[self.kind]]
        given = {field: settings.get(name) for name, (field, _) in declared(cls).items()}
        return cls(**{k: v for k, v in given.items() if v is not None}).with_defaults(context)


@dataclass(frozen=True, kw_only=True)
class Names(Values):
    """The names that a registry holds by now."""

    registry: Registry

    def check(self, name: str, value: Any) -> str:
        if not (isinstance(value, str) and value in self.registry.classes):
            known = f"one of {', '.join(self.registry.classes)}, or " * bool(self.registry.classes)
            raise InputError(f"{name} must be {known}a name that --plugin registers, not {value!r}")
        return value


def register(name: str) -> Callable[[Class], Class]:
    """Gives a class a name, by which flags and configs choose it, and makes its settings known."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise InputError(f'register takes a name of one word, as @register("mine"), not {name!r}')
    caller = sys._getframe(1).f_globals.get("__name__", "")

    def add(cls: Class) -> Class:
        if not (isinstance(cls, type) and issubclass(cls, Configurable)):
            raise InputError(f"{name} must be a subclass of Sampler or of LogitsProcessor")
        cls._registry.add(name, cls, caller)
        return cls

    return add


def declared(cls: Any) -> dict[str, tuple[str, Option]]:
    """A dataclass's settings by name, each with its field's name."""
    options = ((field.name, field.metadata.get("option")) for field in dataclasses.fields(cls))
    return {option.name or field: (field, option) for field, option in options if option}


REGISTRIES = SAMPLERS, CACHES, PROCESSORS = tuple(map(Registry, ["sampler", "cache", "processor"]))
