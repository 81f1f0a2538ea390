"""A checkpoint of any shape with random weights, for timing. They are made on the device.

The grown demo would flatter a GPU, which multiplies its zeros sooner than other numbers.
"""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.transformer import Transformer
from scripts.grow import sizes_of

SCALES = (2**-11, 2**-8)
"""Of a row of int8, and of a group of int4."""


class RandomCheckpoint(Checkpoint):
    """It has the demo's tokenizer, which is written to `folder` with the config."""

    def __init__(self, folder: Path, sizes: Architecture, quantize: str | None = None) -> None:
        demo = Checkpoint("demo")
        shutil.copytree(demo.source.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        (folder / "config.json").write_text(json.dumps({**demo.config.entries, **sizes_of(sizes)}))
        super().__init__(str(folder), quantize=quantize)

    def load(self, shapes: Sequence[Transformer]) -> list[Transformer]:
        keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), len(jax.tree.leaves(shapes))))

        def fill(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            kind = next((n for n in ("norm", "scale") if n in jax.tree_util.keystr(path)), "weight")
            return _random(next(keys), kind, like)

        return jax.tree.map_with_path(fill, list(shapes))


@partial(jax.jit, static_argnums=(1, 2))
def _random(key: jax.Array, kind: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    if like.dtype == jnp.uint8:
        values = jax.random.bits(key, like.shape, like.dtype)
    elif kind == "weight":
        scale = 32 if like.dtype == jnp.int8 else like.shape[-1] ** -0.5
        values = scale * jax.random.normal(key, like.shape, jnp.bfloat16)
    else:
        values = jnp.full(like.shape, 1 if kind == "norm" else SCALES[like.ndim > 1])
    return jax.lax.with_sharding_constraint(values.astype(like.dtype), like.sharding)
