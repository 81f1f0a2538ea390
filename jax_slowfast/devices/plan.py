"""Chooses the dtype, the mesh and the batch from the devices' memory, before any weight loads."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.devices.sharding import MeshShape, sharded, undivided
from jax_slowfast.errors import InputError
from jax_slowfast.models.attention import CHUNK_ROWS, Hardware
from jax_slowfast.models.transformer import abstract_model
from jax_slowfast.passes import MOST_LANES
from jax_slowfast.settings import LONGEST

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from jax.sharding import Mesh

    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.architecture import Architecture
    from jax_slowfast.models.transformer import Transformer

GIB = 2**30
DTYPES = ("float32", "bfloat16")
WEIGHTS_SHARE = 0.7
"""The most of a device that the defaults give to weights, so that a batch has room."""
CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
]


@dataclass(frozen=True)
class Plan:
    """One host's replicas of a model, as shapes alone."""

    architecture: Architecture
    dtype: str
    replicas: Sequence[Mesh]
    capacity: int
    """Bytes of memory on each device."""

    @classmethod
    def choose(
        cls,
        architecture: Architecture,
        *,
        dtype: str | None = None,
        mesh: str | None = None,
        devices: Sequence[Any] | None = None,
        capacity: int | None = None,
    ) -> Plan:
        """By default, as many replicas as leave room. Only a CPU is faster in float32."""
        if dtype not in (*DTYPES, None):
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        devices = devices or jax.local_devices()
        if mesh is None:
            counts = [n for n in range(1, len(devices) + 1) if not undivided(architecture, n)]
            shapes = [MeshShape(len(devices) // n, n) for n in counts]
        else:
            shapes = [MeshShape.parse(mesh, jax.process_count())]
            if sizes := undivided(architecture, shapes[0].model):
                raise InputError(
                    f"mesh model={shapes[0].model} does not divide the model's {', '.join(sizes)}"
                )
        for each in [dtype] if dtype else DTYPES[devices[0].platform != "cpu" :]:
            for shape in shapes:
                room = capacity or _capacity(devices[0], shape.data * shape.model)
                plan = cls(architecture, each, shape.replicas(devices), room)
                if plan.weight_bytes <= WEIGHTS_SHARE * room:
                    return plan
        return plan

    @cached_property
    def models(self) -> list[Transformer]:
        model = abstract_model(self.architecture, self.dtype, Hardware.of(self.replicas[0]))
        return [sharded(model, mesh) for mesh in self.replicas]

    @cached_property
    def weight_bytes(self) -> int:
        return bytes_on_a_device(self.models[0])

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis, over all hosts."""
        return {"data": len(self.replicas) * jax.process_count(), "model": self.replicas[0].size}

    @property
    def platform(self) -> str:
        return self.replicas[0].devices[0].platform

    def bytes_needed(self, recipe: Recipe, width: int) -> Callable[[int], int]:
        """By batch size: a device's weights and store, and a bound on the loop's temporaries."""
        sizes, mesh, gen_length = self.architecture, self.replicas[0], recipe.gen_length
        canvas = lay_out([[]], gen_length, 0, context_width=width)
        store = sharded(jax.eval_shape(loop.init_store, self.models[0], recipe, canvas), mesh)
        length = width + gen_length
        # Counted in float32 numbers, of which each stage keeps a few copies.
        features = 2 * recipe.lanes_per_row * recipe.canvases * gen_length * sizes.width
        widest = max(sizes.width, sizes.query_width)
        drafted_rows = recipe.canvases * (gen_length if recipe.cache.stores else length)
        pass_rows = max(length, drafted_rows, recipe.turn_rows)
        layer = pass_rows * (8 * widest + 3 * sizes.mlp_width // mesh.size)
        scores = 2 * recipe.canvases * CHUNK_ROWS * length * sizes.heads // mesh.size
        logits = 2 * recipe.lanes_per_row * recipe.head_rows * sizes.vocab_size // mesh.size
        lanes = recipe.lanes_per_row * recipe.canvases * recipe.cache.stores
        most_lanes = max(MOST_LANES, recipe.canvases)
        keys = 2 * length * sizes.kv_heads * sizes.head_size // mesh.size
        fixed, row = 4 * (layer + scores + logits), bytes_on_a_device(store) + 4 * features
        if (self.platform, self.dtype) == ("cpu", "bfloat16"):
            # To look tokens up, a CPU makes a float32 copy of the embedding.
            fixed += 4 * sizes.vocab_size * sizes.width // mesh.size
        return lambda slots: (
            self.weight_bytes + fixed + slots * row + 4 * keys * min(most_lanes, slots * lanes)
        )

    def largest_batch(self, recipe: Recipe, width: int) -> int:
        """How many rows a replica has room for, which may be none."""
        needed = self.bytes_needed(recipe, width)
        return bisect_right(range(1, LONGEST + 1), self.capacity, key=needed)

    def shortage(self, recipe: Recipe, width: int, slots: int) -> InputError:
        """Says why a batch does not fit, and what would help."""
        needed = self.bytes_needed(recipe, width)(slots)
        largest = self.largest_batch(recipe, width)
        weights_fit = self.weight_bytes < self.capacity
        remedies = {
            f"--batch-size {largest}": largest > 0,
            "--dtype bfloat16": self.dtype == "float32",
            "--quantize int8": not self.architecture.int8,
            "--cache none": weights_fit and recipe.cache.stores,
            "--speculate 0": weights_fit and recipe.drafts > 0,
            "a shorter prompt or --gen-length": weights_fit,
            "more devices for --mesh model=N": True,
        }
        return InputError(
            f"out of memory: {slots} × {width + recipe.gen_length} positions need about "
            f"{needed / GIB:.1f} GiB on a device, {self.weight_bytes / GIB:.1f} of it for weights, "
            f"and it has {self.capacity / GIB:.1f}; try "
            + ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        )


def bytes_on_a_device(tree: Any) -> int:
    arrays = jax.tree.leaves(tree)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in arrays)


def _capacity(device: Any, devices_used: int) -> int:
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    import psutil

    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file()]
    return (
        min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))]) // devices_used
    )
