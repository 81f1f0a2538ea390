"""What samplers and cache rules are written with, in a form that loads JAX only when it is used.

Their files also declare their settings, and `--help` lists those without waiting for JAX.
"""

import dataclasses
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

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


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is not traced, so that changing it recompiles."""
    return dataclasses.field(default=default, metadata={"pytree_node": False})


@dataclass_transform(field_specifiers=(static,))
class PyTree:
    """A frozen dataclass and a pytree, as `flax.struct.PyTreeNode` is. It takes that one's fields.

    JAX learns of a subclass when its first instance is made.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        dataclasses.dataclass(cls, **{"frozen": True, **options})

    def __new__(cls, *_: Any, **__: Any) -> Self:
        with _registering:
            if cls not in _registered:
                _register(cls)
                _registered.add(cls)
        return super().__new__(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def _register(cls: Any) -> None:
    """Not `register_dataclass`: JAX's caches take two such classes with like fields for equal."""
    fields = dataclasses.fields(cls)
    traced = [each.name for each in fields if each.metadata.get("pytree_node", True)]
    fixed = [each.name for each in fields if each.name not in traced]

    def flatten(tree: Any) -> Any:
        children = [(jax.tree_util.GetAttrKey(name), getattr(tree, name)) for name in traced]
        return children, tuple(getattr(tree, name) for name in fixed)

    def unflatten(constants: Any, children: Any) -> Any:
        return cls(**dict(zip([*fixed, *traced], [*constants, *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
