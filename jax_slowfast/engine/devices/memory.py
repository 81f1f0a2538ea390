"""Chooses the dtype, the mesh and the batch from the devices' memory, before any weight loads."""

from __future__ import annotations

import subprocess
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding.forward.kv_cache import cache_shapes
from jax_slowfast.decoding.forward.passes import pass_shapes
from jax_slowfast.decoding.head.predict import head_tile
from jax_slowfast.decoding.history import history_shapes
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.engine.devices.verdicts import vetted
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels.portable import WIDE_KEY_TILE
from jax_slowfast.models.modules import is_narrow, linears
from jax_slowfast.models.narrow.products import widened_size
from jax_slowfast.models.sharding import MeshShape, indivisible_sizes, sharded
from jax_slowfast.models.transformer import Transformer, abstract_model

GIB = 2**30
DTYPES = ("float32", "bfloat16")
GPU_SHARE = 0.92
"""How much of a GPU to use."""
WEIGHTS_SHARE = 0.7
"""The most of a device that the defaults give to weights, so that a batch has room."""
CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
]


@dataclass(frozen=True)
class MemoryPlan:
    """One host's replicas of a model, as shapes alone."""

    architecture: Architecture
    dtype: str
    replicas: Sequence[Mesh]
    hardware: Hardware
    capacity: int
    """Bytes of memory on each device."""
    has_layers: ClassVar[bool] = True

    @classmethod
    def choose(
        cls,
        architecture: Architecture,
        *,
        dtype: str | None = None,
        mesh: str | None = None,
        devices: Sequence[Any] | None = None,
        capacity: int | None = None,
    ) -> MemoryPlan:
        """By default, as many replicas as leave room. Only a CPU is faster in float32."""
        if dtype not in (*DTYPES, None):
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        devices = devices or jax.local_devices()
        if mesh is None:
            counts = [
                n for n in range(1, len(devices) + 1) if not indivisible_sizes(architecture, n)
            ]
            shapes = [MeshShape(len(devices) // n, n) for n in counts]
        else:
            shapes = [MeshShape.parse(mesh, jax.process_count())]
            if sizes := indivisible_sizes(architecture, shapes[0].model):
                raise InputError(
                    f"mesh model={shapes[0].model} does not divide the model's {', '.join(sizes)}"
                )
        default_dtypes = DTYPES if devices[0].platform == "cpu" else ("bfloat16",)
        for tried in [dtype] if dtype else default_dtypes:
            for shape in shapes:
                room = capacity or _capacity(devices[0], shape.data * shape.model)
                replicas = shape.replicas(devices)
                hardware = Hardware.of(replicas[0], architecture)
                plan = cls(architecture, tried, replicas, hardware, room)
                if plan.weight_bytes <= WEIGHTS_SHARE * room:
                    return plan
        return plan

    def vetted(self) -> MemoryPlan:
        """With only the kernels that work on these devices. If all do, its shapes are kept."""
        hardware = vetted(self.hardware, self.architecture, self.dtype, self.replicas[0].devices[0])
        return self if hardware == self.hardware else replace(self, hardware=hardware)

    @cached_property
    def models(self) -> list[Transformer]:
        model = abstract_model(self.architecture, self.dtype, self.hardware)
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
        return self.hardware.platform

    def bytes_needed(self, recipe: Recipe, width: int, slots: int) -> int:
        """A device's weights and KV cache, and a bound on the loop's temporaries."""
        sizes, model, shards = self.architecture, self.models[0], self.replicas[0].size
        length, item = width + recipe.gen_length, np.dtype(model.embedding.dtype).itemsize
        sequences = slots * recipe.slots_per_sequence * recipe.canvases
        shapes = pass_shapes(model.hardware, recipe, sequences, length)
        tile = max(size.token_tiles[0] if size.token_tiles else size.recomputed for size in shapes)
        # Counted in numbers, of which each stage keeps a few copies.
        widest = max(sizes.width, *(layer.architecture.query_width for layer in model.layers))
        layer = 4 * shapes[-1].tokens * widest + tile * (6 * widest + 3 * sizes.mlp_width // shards)
        if experts := sizes.experts:
            layer += tile * experts.chosen * (sizes.width + 2 * experts.width)
            layer += 3 * sizes.width * experts.width  # One expert, copied out of its stack.
        scores = 4 * model.hardware.query_tiles[0] * WIDE_KEY_TILE * sizes.heads // shards
        state = sequences * (32 * length + 64 * recipe.gen_length)
        # An accelerator fuses whatever a layer does in float32.
        layer *= 4 if self.platform == "cpu" else item
        temporaries = max(layer + 4 * scores, self._head_bytes(recipe, slots)) + 4 * state
        temporaries += self._history_bytes(recipe, slots) + item * self._widened
        if (self.platform, self.dtype) == ("cpu", "bfloat16"):
            # To look tokens up, a CPU makes a float32 copy of the embedding.
            temporaries += 4 * sizes.vocab_size * sizes.width // shards
        if not recipe.cache.uses_kv_cache:
            outputs = 2 * sequences * recipe.gen_length * sizes.width * item
            return self.weight_bytes + temporaries + outputs
        cache = cache_shapes(model, recipe, slots, length)
        heads = total_bytes([(layer.keys, layer.values) for layer in cache.layers])
        return self.weight_bytes + temporaries + total_bytes(cache) - heads + heads // shards

    @cached_property
    def _widened(self) -> int:
        """The most weights that a device holds widened, with the steps that lead to them."""
        sizes = (
            widened_size(
                self.hardware, linear.axes, jax.tree.map(_shard, linear.matrix), self.dtype
            )
            for linear in filter(is_narrow, linears(self.models[0]).values())
        )
        return 2 * max(sizes, default=0)

    def _head_bytes(self, recipe: Recipe, slots: int) -> int:
        candidates = head_tile(self.hardware, recipe, slots * recipe.canvases)
        copies = 12 if self.platform == "cpu" else 4  # A CPU does not fuse the draws.
        numbers = copies * recipe.slots_per_sequence * candidates * self.architecture.vocab_size
        # A tile's histories are read, updated and written.
        histories = 3 * candidates * self._history_bytes(recipe, 1) // recipe.watched_length
        return 4 * (numbers // self.replicas[0].size) + histories

    def _history_bytes(self, recipe: Recipe, slots: int) -> int:
        return total_bytes(history_shapes(recipe, slots, self.architecture.vocab_size))

    def largest_batch(self, recipe: Recipe, width: int) -> int:
        """How many sequences a replica has room for, which may be none."""
        needed = partial(self.bytes_needed, recipe, width)
        return bisect_right(range(1, LONGEST + 1), self.capacity, key=needed)

    def shortage(self, recipe: Recipe, width: int, slots: int) -> InputError:
        """Says why a batch does not fit, and what would help."""
        needed = self.bytes_needed(recipe, width, slots)
        largest = self.largest_batch(recipe, width)
        weights_fit = self.weight_bytes < self.capacity
        remedies = {
            f"--batch-size {largest}": largest > 0,
            "--dtype bfloat16": self.has_layers and self.dtype == "float32",
            "--quantize int8 or int4": self.has_layers and not self.architecture.formats,
            "--cache none": weights_fit
            and recipe.cache.uses_kv_cache
            and not recipe.decoder.causality,
            "--speculate 0": weights_fit and recipe.drafts > 0,
            "a shorter prompt or --gen-length": weights_fit,
            "more devices for --mesh model=N": self.has_layers,
            "smaller parameters": not (self.has_layers or weights_fit),
        }
        return InputError(
            f"out of memory: {slots} × {width + recipe.gen_length} positions need about "
            f"{needed / GIB:.1f} GiB on a device, {self.weight_bytes / GIB:.1f} of it for weights, "
            f"and it has {self.capacity / GIB:.1f}; try "
            + ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        )


@dataclass(frozen=True)
class FunctionPlan(MemoryPlan):
    """For a user's own function, whose temporaries are unknown. Each replica is one device."""

    network: Any
    has_layers: ClassVar[bool] = False

    @classmethod
    def of(cls, network: Any, sizes: Architecture, dtype: str | None, mesh: str | None) -> Self:
        if dtype:
            raise InputError("dtype would have no effect: your own model computes as it is written")
        if mesh and MeshShape.parse(mesh, jax.process_count()).model > 1:
            raise InputError("your own model cannot be split: give a mesh of data=N alone")
        # Without weights, nothing would put a replica's program on its own device.
        devices = jax.local_devices()[: None if jax.tree.leaves(network) else 1]
        plan = MemoryPlan.choose(sizes, dtype="float32", mesh=mesh, devices=devices)
        hardware = replace(plan.hardware, stacks_layers=False)
        return cls(sizes, plan.dtype, plan.replicas, hardware, plan.capacity, network)

    def vetted(self) -> Self:
        return self

    @cached_property
    def models(self) -> list[Any]:
        shapes = jax.tree.map(jax.typeof, self.network)
        places = (jax.NamedSharding(mesh, jax.P()) for mesh in self.replicas)
        return [jax.tree.map(partial(_placed, place), shapes) for place in places]

    def bytes_needed(self, recipe: Recipe, width: int, slots: int) -> int:
        sequences = slots * recipe.slots_per_sequence * recipe.canvases
        positions = 2 * sequences * recipe.gen_length + 3 * (width + recipe.gen_length)
        logits = 4 * positions * self.architecture.vocab_size
        head = self._head_bytes(recipe, slots) + self._history_bytes(recipe, slots)
        return self.weight_bytes + logits + head


def _placed(sharding: jax.NamedSharding, like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def total_bytes(tree: Any) -> int:
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(tree))


def bytes_on_a_device(tree: Any) -> int:
    return total_bytes([*map(_shard, jax.tree.leaves(tree))])


def _shard(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)


def _capacity(device: Any, devices_used: int) -> int:
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    if device.platform != "cpu":
        return int(GPU_SHARE * _gpu_bytes())
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file()]
    return (
        min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))]) // devices_used
    )


def _gpu_bytes() -> int:
    """Of the smallest GPU. JAX does not know it under its `platform` allocator."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return 2**20 * min(map(int, subprocess.check_output(query, text=True, timeout=60).split()))
    except (OSError, ValueError, subprocess.SubprocessError):
        raise InputError(
            "neither JAX nor nvidia-smi tells how much memory the device has: "
            "unset XLA_PYTHON_CLIENT_ALLOCATOR, or set JAX_PLATFORMS=cpu"
        ) from None
