"""The least time that a step could take on a device, from rates that are measured on it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_slowfast.engine.devices.memory import total_bytes
from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.products import precision_for
from jax_slowfast.models.transformer import Transformer

TRIES, QUEUED_CALLS = 5, 20


class Pass(NamedTuple):
    """The positions in one sequence's forward pass, without any padding."""

    recomputed: int
    keys: int
    """The positions that each recomputed one attends to."""
    predicted: int
    """Those that go through the head."""
    verified: int = 0
    """Those that are not recomputed, but whose values V-verify computes."""

    def operations(self, sizes: Architecture) -> int:
        """Of the matrix products, with every recomputed position taken through every layer."""
        width, head = sizes.width, sizes.vocab_size
        if sizes.self_conditioning:  # The signal goes back through the embedding, and an MLP.
            head += sizes.vocab_size + 3 * sizes.mlp_width
        total = self.predicted * width * head
        for spec in sizes.layers:
            layer = sizes.of_layer(spec)
            kv_width, matrices = layer.kv_heads * layer.head_size, 1 if spec.keys_as_values else 2
            dense = 2 * layer.query_width + matrices * kv_width + 3 * sizes.active_units(spec)
            attention = 2 * self.seen(sizes, spec) * layer.query_width
            total += (
                self.recomputed * (width * dense + attention) + self.verified * width * kv_width
            )
        return 2 * total

    def seen(self, sizes: Architecture, spec: LayerSpec) -> int:
        """The keys that a token attends to in such a layer."""
        if spec.window is None:
            return self.keys
        return min(
            self.keys, spec.window + (self.predicted if sizes.causal_block else spec.window + 1)
        )


@dataclass(frozen=True)
class Rates:
    """The best that one replica's devices were seen to do."""

    operations_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls, model: Transformer) -> Rates:
        """Takes the best of a few square products, and of two ways to read a large array."""
        dtype, devices = model.embedding.dtype, model.embedding[...].devices()
        device = min(devices, key=lambda device: device.id)
        sizes = (512, 1024, 2048) if device.platform == "cpu" else (4096, 8192)
        random = jax.jit(
            partial(jax.random.normal, jax.random.key(0, impl="rbg"), dtype=dtype), static_argnums=0
        )
        product = partial(jnp.matmul, precision=precision_for(dtype))
        with jax.default_device(device):
            squares = (random((size, size)) for size in sizes)
            operations = max(2 * len(x) ** 3 / _least_seconds(product, x, x) for x in squares)
            # Far larger than any cache.
            large = jnp.ones((4 * sizes[-1], 8192), dtype)
            seconds = min(
                _least_seconds(product, large, large[0]),
                _least_seconds(partial(jnp.sum, axis=1), large),
            )
        return cls(operations * len(devices), large.nbytes / seconds * len(devices))

    def best(self, other: Rates) -> Rates:
        return Rates(*map(max, vars(self).values(), vars(other).values()))

    def floors(self, model: Transformer, operations: float, tokens: int = 1) -> dict[str, float]:
        """The seconds that a step of at least `tokens` needs for each. Its floor is the larger."""
        return {
            "arithmetic": operations / self.operations_per_second,
            "bandwidth": weights_read(model, tokens) / self.bytes_per_second,
        }


def weights_read(model: Transformer, tokens: int) -> int:
    """In bytes, by a pass whose tokens choose their experts at random."""
    # Of an embedding that is not also the head, a pass reads only a few rows.
    weights = total_bytes(model) - (0 if model.head is None else total_bytes(model.embedding))
    if sizes := model.architecture.experts:
        experts = [layer.mixture.experts for layer in model.layers if layer.spec.routed]
        weights -= round(total_bytes(experts) * (1 - sizes.chosen / sizes.count) ** tokens)
    return weights


def wait_seconds() -> float:
    """The cost of a loop's condition that depends on the data, which a GPU's host must read."""

    def count(limit: jax.Array) -> jax.Array:
        return jax.lax.while_loop(lambda n: n * n < limit, lambda n: n + 1, jnp.int32(0))

    return _least_seconds(count, jnp.int32(1000**2)) / 1000


def _least_seconds(function: Callable[..., jax.Array], *arguments: jax.Array) -> float:
    """An accelerator's calls are queued many at a time, or the host's delay would count too."""
    compiled, times = jax.jit(function), []
    calls = 1 if next(iter(arguments[0].devices())).platform == "cpu" else QUEUED_CALLS
    for _ in range(TRIES + 1):
        began = time.perf_counter()
        for _ in range(calls):
            last = compiled(*arguments)
        last.block_until_ready()
        times.append((time.perf_counter() - began) / calls)
    return min(times)
