"""Tries a device's kernels in bfloat16 against the portable ones in float32, on small inputs.

Each tile size is other machine code, so each is tried, at the model's own number and size of heads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels import experts, packed, padded
from jax_slowfast.models.kernels.inputs import KEY_PADDING, KeyRange, Queries
from jax_slowfast.models.modules import Linear, Mlp, cast
from jax_slowfast.models.narrow.formats import INT8, Format
from jax_slowfast.models.narrow.products import NARROW_KERNEL, multiply

Errors = Iterator[tuple[str, float]]
"""Each case's name, and its largest error over one plus the right value."""

TOLERANCE = 0.02
"""A few roundings of bfloat16. A wrong kernel is off by ten times as much, or more."""
EXPERT_MATRICES = ("gate", "up", "down")


def trials_for(hardware: Hardware, sizes: Architecture) -> dict[str, Callable[..., Errors]]:
    """Those that such a model needs, by the names that `Hardware.kernel_for` takes."""
    needed: dict[str, tuple[Callable[..., Errors], bool]] = {
        "attention": (try_attention, True),
        "padded attention": (try_padded_attention, hardware.kernel == "cuda"),
        "experts": (try_experts, sizes.experts is not None),
        NARROW_KERNEL: (try_narrow, hardware.kernel == "cuda" and bool(_formats_to_try(sizes))),
    }
    return {name: trial for name, (trial, is_needed) in needed.items() if is_needed}


def try_attention(hardware: Hardware, sizes: Architecture) -> Errors:
    for kind, window in dict.fromkeys((sizes.of_layer(spec), spec.window) for spec in sizes.layers):
        yield from _try_attention(hardware, kind, window)


def _try_attention(hardware: Hardware, sizes: Architecture, window: int | None) -> Errors:
    """Ragged sequences, limits, two ranges, and NaN wherever no query may look."""
    rng, slot, tokens = np.random.default_rng(0), 400, 128
    counts, lengths = np.array([70, 0, 5, 32]), np.array([[300, 9, 1, 70], [33, 0, 0, 64]])
    starts, width = 3 + slot * np.arange(len(counts)), sizes.kv_heads * sizes.head_size
    vectors = rng.normal(size=(tokens, sizes.query_width))
    arrays = np.full((2, 2, len(counts) * slot + KEY_PADDING, width), np.nan)
    for part, sequence in np.ndindex(lengths.shape):
        start, length = starts[sequence], lengths[part, sequence]
        arrays[part, :, start : start + length] = rng.normal(size=(2, length, width))
    ends = np.pad(lengths[0].repeat(counts), (0, tokens - counts.sum()), constant_values=1)
    positions = rng.integers(ends)  # Each query then sees the key at its own position.
    limits = positions + 1 + rng.integers(slot, size=tokens)
    key_positions = np.tile(np.arange(slot), (len(counts), 1))

    name, floors = f"heads of {sizes.head_size}, window {window}", None
    if window is not None and sizes.causal_block:
        window, floors = None, jnp.asarray(positions - rng.integers(slot // 2, size=tokens))

    def attend(tile: int, hardware: Hardware, vectors: Any, arrays: Any) -> Any:
        ranges = [
            KeyRange(*kv, *map(jnp.asarray, (starts, length, first, key_positions)))
            for kv, length, first in zip(arrays, lengths, (0 * starts, lengths[0]), strict=True)
        ]
        queries = Queries(vectors, *map(jnp.asarray, (counts, limits, positions)))
        queries = queries._replace(floors=floors)
        options: dict[str, Any] = {"head_size": sizes.head_size, "window": window, "tiles": (tile,)}
        return packed.attend(queries, ranges, hardware=hardware, **options)[: counts.sum()]

    for tile in hardware.query_tiles:
        # A GPU splits the keys only if it has more cores than there are blocks.
        for cores in sorted({1, hardware.cores}):
            case = f"tile {tile}, {name}" + (f", {cores} cores" if cores > 1 else "")
            run, tried = partial(attend, tile), replace(hardware, cores=cores)
            yield case, _error(run, tried, vectors, arrays)


def try_padded_attention(hardware: Hardware, sizes: Architecture) -> Errors:
    rng, length = np.random.default_rng(0), 192
    queries = rng.normal(size=(2, length, sizes.heads, sizes.head_size))
    arrays = rng.normal(size=(2, 2, sizes.kv_heads, length, sizes.head_size))

    def attend(hardware: Hardware, queries: Any, arrays: Any) -> Any:
        positions = jnp.tile(jnp.arange(length), (2, 1))
        seen = padded.Keys(arrays[0], arrays[1], positions, positions >= jnp.array([[0], [130]]))
        return padded.attend(queries, positions, seen, None, hardware)

    yield "a padded batch", _error(attend, hardware, queries, arrays)


def try_experts(hardware: Hardware, sizes: Architecture) -> Errors:
    """Of the six experts one gets no token, and some tokens go to none."""
    assert sizes.experts
    routed = [n for n, spec in enumerate(sizes.layers) if spec.routed] or [0]
    kinds = dict.fromkeys(
        tuple(sizes.format_of(f"layers.{n}.mixture.experts.{name}") for name in EXPERT_MATRICES)
        for n in routed
    )
    rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
    for formats, tokens in product(kinds, (32, 200)):
        weights = Mlp(sizes, sizes.experts.width, rngs, experts=6)
        for name, format in zip(EXPERT_MATRICES, formats, strict=True):
            if format:
                getattr(weights, name).narrow(format, rngs, hardware)
        chosen = np.stack([rng.choice([0, 1], tokens), rng.choice([2, 3, 4, 6], tokens)], 1)
        shares = rng.random(chosen.shape) / 4  # About as large as a router's.
        routes = experts.Routes(jnp.asarray(chosen), jnp.asarray(shares))
        mix, h = partial(experts.mix, routes=routes), rng.normal(size=(tokens, sizes.width))
        yield f"{tokens} tokens", _error(mix, hardware, weights, h)


def try_narrow(hardware: Hardware, sizes: Architecture) -> Errors:
    """The sizes reach each of the kernel's tiles, with its sum split and not."""

    def run(hardware: Hardware, linear: Linear, x: Any) -> Any:
        return multiply(hardware, linear.axes, linear.matrix, x)

    rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
    for format, (outputs, inputs) in product(_formats_to_try(sizes), [(192, 960), (256, 1024)]):
        (linear := Linear(inputs, outputs, rngs)).narrow(format, rngs, hardware)
        for tokens, cores in product((20, 64, 200), sorted({1, hardware.cores})):
            case = f"{format.name} of {outputs} × {inputs}, {tokens} tokens, {cores} cores"
            x = rng.normal(size=(tokens, inputs))
            yield case, _error(run, replace(hardware, cores=cores), linear, x)


def _formats_to_try(sizes: Architecture) -> list[Format]:
    return [format for format in dict.fromkeys(dict(sizes.formats).values()) if format != INT8]


def _error(run: Callable[..., Any], hardware: Hardware, *inputs: Any) -> float:
    def rounded(dtype: Any) -> Any:
        """Both sides start from the same bfloat16 numbers."""
        return cast(inputs, dtype, lambda array, dtype: array.astype(jnp.bfloat16).astype(dtype))

    found, expected = (
        np.asarray(jax.jit(partial(run, replace(side, mesh=None)))(*rounded(dtype)), np.float32)
        for side, dtype in ((hardware, jnp.bfloat16), (Hardware(), jnp.float32))
    )
    return float(np.nan_to_num(abs(found - expected) / (1 + abs(expected)), nan=np.inf).max())
