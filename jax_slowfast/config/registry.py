"""How a sampler, cache rule or logits processor declares its settings and registers its name.

A registered class is a dataclass. Each field that is made by `setting` becomes a keyword of
`Settings`, a flag and a key of config files. Its `build` gives the object that the loop runs.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax

from jax_slowfast.config.plugins import code_digest
from jax_slowfast.config.values import Values
from jax_slowfast.errors import InputError
from jax_slowfast.pytrees import PyTree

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
    needs: str | None = None
    """A setting without which this one has no effect."""
    kind: str | None = None
    """Such as "cache", for a setting of some caches. None if it applies everywhere."""
    owners: tuple[str, ...] = ()
    """The rules of that kind that declare it."""

    def or_default(self, value: Any) -> Any:
        """A rule's setting stays None, since rules that share it may differ in its default."""
        if value is None or value == self.off:
            return None if self.kind else self.default
        return value

    def applies(self, settings: Mapping[str, Any]) -> bool:
        if self.kind:
            return settings.get(self.kind) in self.owners
        return not self.needs or bool(settings.get(self.needs))

    def why_idle(self, settings: Mapping[str, Any]) -> str:
        if not self.kind:
            return f"it needs a {self.needs}" + (" above 0" if self.needs == "temperature" else "")
        chosen = settings[self.kind] or "not set"
        chosen = chosen if isinstance(chosen, str) else "an object of your own"
        owners = " or ".join(self.owners)
        return f"it belongs to {self.kind} {owners}, and the {self.kind} is {chosen}"


OPTIONS: dict[str, Option] = {}
"""Every setting by its name: the common ones, and those of the rules registered so far."""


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

    def check_settings(self) -> None:
        """Raises `InputError` if they do not go together. Here they are plain numbers."""

    def build(self, context: Context) -> Any:
        """Makes the rule. By default this object is both the settings and the rule."""
        return self


class Registry:
    """The rules of one kind. The setting that is named `kind` chooses among them."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.classes: dict[str, Any] = {}
        self.digests: dict[str, str] = {}
        """Of the code of those that users registered."""

    def add(self, name: str, cls: type, registered_in: str) -> None:
        """The same class may come again, as when a notebook's cell is run twice."""
        if (old := self.classes.get(name)) and repr(old) != repr(cls):
            raise InputError(f"there is already a {self.kind} named {name}")
        options = self._options({**self.classes, name: cls})
        self.classes[name] = cls
        # A setting that its class has dropped stays, with no owner, since settings may hold it.
        unowned = {k: replace(v, owners=()) for k, v in OPTIONS.items() if v.kind == self.kind}
        OPTIONS.update(unowned | options)
        if not registered_in.startswith("jax_slowfast."):
            self.digests[name] = code_digest(cls, registered_in)

    def configure(self, settings: Mapping[str, Any]) -> Any:
        """The rule that the settings name, with its own settings, or the object that they hold."""
        if not isinstance(chosen := settings[self.kind], str):
            return chosen
        cls = self.classes[chosen]
        given = {field: settings[name] for name, (field, _) in declared(cls).items()}
        rule = cls(**{field: value for field, value in given.items() if value is not None})
        rule.check_settings()
        return rule

    def _options(self, classes: Mapping[str, type]) -> dict[str, Option]:
        """Rules may share a setting, each with its own default, if they agree on its values."""
        found: dict[str, Option] = {}
        for owner, cls in classes.items():
            for name, (_, option) in declared(cls).items():
                if name in OPTIONS and OPTIONS[name].kind != self.kind:
                    raise InputError(f"the name {name} is taken: {owner} needs another")
                first = found.get(name, option)
                if first.values != option.values:
                    raise InputError(
                        f"{self.kind} {first.owners[0]} has a setting {name}, which is "
                        f"{first.values}: {owner} needs the same Values, or another name for it"
                    )
                found[name] = replace(first, kind=self.kind, owners=(*first.owners, owner))
        return found


REGISTRIES = SAMPLERS, CACHES, PROCESSORS = tuple(map(Registry, ["sampler", "cache", "processor"]))


@dataclass(frozen=True, kw_only=True)
class Names(Values):
    """The names that a registry holds by now. From Python, the rule itself may stand for one."""

    registry: Registry

    def check(self, name: str, value: Any) -> Any:
        classes = self.registry.classes
        if isinstance(value, Configurable) and value._registry is self.registry:
            return value
        if self.registry is PROCESSORS and callable(value) and not isinstance(value, type):
            is_pytree = isinstance(value, jax.tree_util.Partial)
            return _Function(value if is_pytree else jax.tree_util.Partial(value))
        if not (isinstance(value, str) and value in classes):
            known = f"one of {', '.join(classes)}, or " if classes else ""
            raise InputError(f"{name} must be {known}a name that --plugin registers, not {value!r}")
        return value


class _Function(PyTree, Configurable):
    """A plain function as a logits processor."""

    _registry = PROCESSORS
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def register(name: str) -> Callable[[Class], Class]:
    """Gives a class a name, by which flags and configs choose it, and makes its settings known."""
    check_name(name)
    frame: Any = inspect.currentframe()
    caller = frame.f_back.f_globals.get("__name__", "")

    def add(cls: Class) -> Class:
        if not (isinstance(cls, type) and issubclass(cls, Configurable)):
            raise InputError(f"{name} must be a subclass of Sampler or of LogitsProcessor")
        cls._registry.add(name, cls, caller)
        return cls

    return add


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise InputError(f'register takes a name of one word, as @register("mine"), not {name!r}')


def declared(cls: Any) -> dict[str, tuple[str, Option]]:
    """A dataclass's settings by name, each with its field's name."""
    options = ((field.name, field.metadata.get("option")) for field in dataclasses.fields(cls))
    return {option.name or field: (field, option) for field, option in options if option}
