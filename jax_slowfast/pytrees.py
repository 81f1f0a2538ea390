"""The base class of everything that is passed into compiled code."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """A field that is not traced, so that changing it recompiles."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"pytree_node": False})


@dataclass_transform(field_specifiers=(static,))
class PyTree:
    """A frozen dataclass and pytree.

    Under `flax.struct.PyTreeNode`, two classes with the same fields have equal tree structures, so
    one cache rule could be given the compiled program of another.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        traced = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        fixed = [field.name for field in fields if field.name not in traced]
        keys = [*map(jax.tree_util.GetAttrKey, traced)]

        def flatten(tree: Any) -> Any:
            children = [(key, getattr(tree, key.name)) for key in keys]
            return children, tuple(getattr(tree, name) for name in fixed)

        def unflatten(constants: Any, children: Any) -> Any:
            return cls(**dict(zip([*fixed, *traced], [*constants, *children], strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
