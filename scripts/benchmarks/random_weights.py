"""A checkpoint of any shape with random weights, for timing. They are made on the device.

The grown demo would flatter a GPU, which multiplies its zeros sooner than other numbers.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.models.modules import is_narrow
from jax_slowfast.models.narrow.matrix import Matrix
from jax_slowfast.models.transformer import Transformer


class RandomCheckpoint(Checkpoint):
    """It has another's tokenizer and config, with other `sizes`. They are written to `folder`."""

    def __init__(
        self,
        folder: Path,
        sizes: Mapping[str, Any],
        quantize: str | None = None,
        like: str = "demo",
    ) -> None:
        base = Checkpoint(like)
        shutil.copytree(base.source.folder, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        (folder / "config.json").write_text(json.dumps({**base.config.entries, **sizes}))
        super().__init__(str(folder), quantize=quantize)

    def load(self, shapes: Sequence[Transformer]) -> list[Transformer]:
        keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), len(jax.tree.leaves(shapes))))

        def fill(path: Any, node: Any) -> Any:
            if not is_narrow(node):
                return _random(next(keys), "norm" in jax.tree_util.keystr(path), node)
            matrix = vars(Matrix.random(next(keys), node.matrix.shape, node.format))

            def part(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
                if path[0].name == "bias":
                    return _random(next(keys), False, like)
                return jax.device_put(matrix[path[0].name], like.sharding)

            return jax.tree.map_with_path(part, node)

        return jax.tree.map_with_path(fill, list(shapes), is_leaf=is_narrow)


@partial(jax.jit, static_argnums=(1, 2))
def _random(key: jax.Array, is_norm: bool, like: jax.ShapeDtypeStruct) -> jax.Array:
    if is_norm:
        values = jnp.ones(like.shape)
    else:
        values = like.shape[-1] ** -0.5 * jax.random.normal(key, like.shape, jnp.bfloat16)
    return jax.lax.with_sharding_constraint(values.astype(like.dtype), like.sharding)
