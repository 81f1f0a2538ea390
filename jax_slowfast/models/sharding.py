"""The mesh, and the one table that says how each array lies on it.

Sequences are shared among `data` replicas, which run their own loops and never wait for each other.
Each replica spreads its heads, MLP, experts and vocabulary over `model` devices of one host.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.modules import is_narrow
from jax_slowfast.models.narrow.products import Axes

Tree = TypeVar("Tree")

RULES = {
    r"\.experts\.\w+\.weight$": ("model", None, None),  # whole experts
    r"\.(embedding|head\.weight)$": ("model", None),  # vocabulary
    r"\.transform\.bias$": ("model",),
    r"\.(query|key|value|gate|up)\.weight$": ("model", None),  # heads and MLP
    r"\.(query|key|value|gate|up)\.bias$": ("model",),
    r"\.(out|down)\.weight$": (None, "model"),  # the same, summed over
    r"^\.layers\.\d+\.(keys|values)$": ("model",),  # the KV cache's heads
}
"""An array's last axes, by its name. One that matches no rule is whole on every device.

A narrow matrix's scales lie as its weight does."""


class MeshShape(NamedTuple):
    data: int
    """Replicas on this host."""
    model: int

    @classmethod
    def parse(cls, text: str, hosts: int = 1) -> MeshShape:
        """Reads `data=N,model=M`, in which N counts the replicas of all hosts."""
        parts = [
            re.fullmatch(r"\s*(data|model)\s*=\s*0*([1-9]\d{0,5})\s*", part)
            for part in str(text).split(",")
        ]
        sizes = {part[1]: int(part[2]) for part in parts if part}
        if len(sizes) != len(parts):
            raise InputError(f"mesh must look like data=2,model=4, not {text!r}")
        data = sizes.get("data", hosts)
        if data % hosts:
            raise InputError(f"mesh data={data} cannot be shared evenly among {hosts} hosts")
        return cls(data // hosts, sizes.get("model", 1))

    def replicas(self, devices: Sequence[Any]) -> list[Mesh]:
        count = self.data * self.model
        if count > len(devices):
            raise InputError(
                f"the mesh needs {self.data} × {self.model} = {count} devices on this host, "
                f"which has {len(devices)}"
            )
        grid = np.array(devices[:count]).reshape(self)
        return [Mesh(group, ("model",), axis_types=(AxisType.Auto,)) for group in grid]


def indivisible_sizes(architecture: Architecture, shards: int) -> list[str]:
    """The model's sizes that `shards` devices cannot share evenly."""
    sizes = {
        "heads": architecture.heads,
        "MLP units": architecture.mlp_width,
        "vocabulary tokens": architecture.vocab_size,
    }
    if experts := architecture.experts:
        sizes |= {"experts": experts.count, "shared units": experts.shared_width}
    found = [f"{size} {name}" for name, size in sizes.items() if size % shards]
    # Several devices may share a key head.
    key_heads = sorted({architecture.of_layer(spec).kv_heads for spec in architecture.layers})
    return found + [
        f"{count} key heads" for count in key_heads if count % shards and shards % count
    ]


def axes_of(name: str) -> Axes:
    return next((axes for rule, axes in RULES.items() if re.search(rule, f".{name}")), ())


def sharded(tree: Tree, mesh: Mesh) -> Tree:
    """The shapes of a model or a KV cache, each with its place on one replica's devices."""

    def placed(array: Any, last: Axes) -> jax.ShapeDtypeStruct:
        spec = P(*[None] * (array.ndim - len(last)), *last)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    def place(path: Any, node: Any) -> Any:
        if not is_narrow(node):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return placed(node, axes_of(name.removesuffix(".value")))  # An nnx.Param's field.
        by_row = dict.fromkeys(("scale", "bias"), node.axes[:-1])
        return jax.tree.map_with_path(
            lambda part, array: placed(array, by_row.get(part[0].name, node.axes)), node
        )

    return jax.tree.map_with_path(place, tree, is_leaf=is_narrow)


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    """With the place where it lies."""
    like = jax.typeof(array)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=getattr(array, "sharding", None))


def mesh_of(model: Any) -> Mesh | None:
    """The mesh that a model's weights lie on, if they were put on one."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(model))
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings)
    return next((mesh for mesh in meshes if mesh and "model" in mesh.axis_names), None)
