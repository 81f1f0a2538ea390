"""A pytree base class and lazy `jax`, `jnp` and `np`, for samplers and cache rules.

Their files also declare their settings, and `--help` lists those without waiting for JAX.
"""

import dataclasses
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

__all__ = ["PyTree", "jax", "jnp", "np", "static"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import numpy as np
else:
    jax, jnp, np = map(_LazyModule, ("jax", "jax.numpy", "numpy"))

_registered: set[type] = set()
_registering = threading.Lock()


def static(default: Any = dataclasses.MISSING, *, kw_only: bool = False) -> Any:
    """A field that is not traced, so that changing it recompiles."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"pytree_node": False})


@dataclass_transform(field_specifiers=(static,))
class PyTree:
    """A frozen dataclass and pytree, like `flax.struct.PyTreeNode`. `struct.field` works here too.

    JAX learns of a subclass when its first instance is made.
    """

    _flax_dataclass: ClassVar[bool]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, **{"frozen": True, **options})
        cls._flax_dataclass = True  # So that `@struct.dataclass` on a subclass does nothing.

    def __new__(cls, *_: Any, **__: Any) -> Self:
        with _registering:
            if cls not in _registered:
                _register(cls)
                _registered.add(cls)
        return super().__new__(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def _register(cls: Any) -> None:
    """Avoids `register_dataclass`, under which jit confuses classes that have the same fields."""
    from flax import serialization as states

    fields = dataclasses.fields(cls)
    traced = [each.name for each in fields if each.metadata.get("pytree_node", True)]
    fixed = [each.name for each in fields if each.name not in traced]

    def numbers(tree: Any) -> dict[str, Any]:
        return {name: getattr(tree, name) for name in traced}

    def flatten(tree: Any) -> Any:
        children = [(jax.tree_util.GetAttrKey(name), each) for name, each in numbers(tree).items()]
        return children, tuple(getattr(tree, name) for name in fixed)

    def unflatten(constants: Any, children: Any) -> Any:
        return cls(**dict(zip([*fixed, *traced], [*constants, *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    states.register_serialization_state(
        cls,
        lambda tree: states.to_state_dict(numbers(tree)),
        lambda tree, state: tree.replace(**states.from_state_dict(numbers(tree), state)),
    )
