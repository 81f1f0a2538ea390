"""A network in memory, as tensors under their published names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jax_slowfast.checkpoint.tensors import (
    Placement,
    Tensors,
    fingerprint_of,
    parameters,
    sample_of,
    some,
)
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.products import precision_for
from jax_slowfast.models.transformer import Transformer

Factors = tuple[Float[Array, "I R"], Float[Array, "R O"]]


class NetworkTensors:
    """They stay on their devices. A layer that `nnx.LoRA` wraps is merged as it is read."""

    def __init__(
        self, network: Transformer, architecture: Architecture, placements: Mapping[str, Placement]
    ) -> None:
        if not isinstance(network, Transformer):
            raise InputError(
                f"give a network like model.network, not a {type(network).__name__}; "
                "nnx.merge makes one from a graph and its state"
            )
        if network.architecture != architecture:
            ours, theirs = vars(architecture), vars(network.architecture)
            differing = [name for name in ours if ours[name] != theirs[name]]
            raise InputError(f"the network is another model's: it differs in {some(differing)}")
        self._placements = placements
        self.shapes = {name: shape for name, (shape, _) in placements.items()}
        self._weights = {
            path.replace(".base_module.", "."): weight.get_raw_value()
            for path, weight in parameters(network).items()
        }
        self.adapters: dict[str, Factors] = {}
        for path, node in nnx.iter_graph(network):
            if isinstance(node, nnx.LoRA):
                name = ".".join(map(str, path))
                if type(node).__call__ is not nnx.LoRA.__call__:
                    raise InputError(f"{name} has maths of its own: merge it into its weight first")
                down, up = (self._weights.pop(f"{name}.lora_{part}") for part in "ab")
                self.adapters[f"{name}.weight"] = down, up
        self._check()

    def read(self, name: str) -> Any:
        first, *rest = map(self._merged, self._placements[name].parameters)
        return jnp.concatenate([first, *rest]) if rest else first

    def unmerged(self, name: str) -> np.ndarray:
        return np.concatenate([self._weights[path] for path in self._placements[name].parameters])

    def fingerprint(self) -> str:
        """The same as that of the folder which it is saved to."""
        return fingerprint_of(sample_of(self.read(name)) for name in sorted(self.shapes))

    def _merged(self, path: str) -> Any:
        if path not in self.adapters:
            return self._weights[path]
        down, up = (factor.astype(jnp.float32) for factor in self.adapters[path])
        change = jnp.einsum("ir,ro->oi", down, up, precision=precision_for(jnp.float32))
        return self._weights[path].astype(jnp.float32) + change

    def _check(self) -> None:
        needed = {
            path: (rows, *shape[1:])
            for shape, paths in self._placements.values()
            for path, rows in paths.items()
        }
        if odd := needed.keys() ^ self._weights.keys():
            raise InputError(f"the network and the model differ in the parameter {some(odd)}")
        for path, weight in self._weights.items():
            if isinstance(weight, jax.core.Tracer) or not isinstance(
                weight, jax.Array | np.ndarray
            ):
                raise InputError(f"the network's {path} holds no numbers, as inside a jit")
            if isinstance(weight, jax.Array) and weight.is_deleted():
                raise InputError(f"the network's {path} was donated: use the one that came back")
            if weight.shape != needed[path]:
                raise InputError(f"the network's {path} is {weight.shape}, not {needed[path]}")
            if path in self.adapters and jnp.issubdtype(weight.dtype, jnp.integer):
                raise InputError(
                    f"{path} is quantized, so its LoRA needs the float weights to merge into"
                )


def restored(tensors: NetworkTensors, stored: Tensors, name: str) -> np.ndarray:
    """A tensor as it was stored, if loading's cast is all that has changed it."""
    new, old = np.asarray(tensors.read(name)), stored.read(name)
    return old if np.array_equal(old.astype(new.dtype), new) else new
