"""Stored tensors, and how they map onto a model's parameters."""

import hashlib
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import tqdm

from jax_slowfast.errors import InputError
from jax_slowfast.models.narrow.formats import PARTS, Format
from jax_slowfast.models.transformer import Transformer

Shape = tuple[int, ...]
SAMPLED_ROWS = 16
ROUTER_BIAS = "expert_bias"
"""How the tensors end that are float32 in a model of any dtype."""


class Tensors(Protocol):
    """Tensors under their published names, read one at a time."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str) -> np.ndarray: ...

    def fingerprint(self) -> str:
        """Tells these weights from others, without reading them all."""


class Placement(NamedTuple):
    """A tensor's shape, and how many of its rows each parameter takes, in order."""

    shape: Shape
    parameters: Mapping[str, int]


def parameters(model: Transformer) -> dict[str, nnx.Param]:
    """The model's own parameters, by names such as `layers.0.query.weight`."""
    nodes = nnx.iter_graph(model)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Param)}


def place(model: Transformer, tensor_names: Mapping[str, str]) -> dict[str, Placement]:
    """The tensors that a checkpoint of this model must hold."""
    names: dict[str, str] = {}
    for path, name in tensor_names.items():
        module = path.removesuffix("weight")
        parts = {module + part: part_name(name, part) for part in PARTS}
        names |= parts if path.endswith(".weight") else {path: name}
    templates = list(names)
    by_name = parameters(model)
    placements: dict[str, Placement] = {}
    for path in sorted(by_name, key=lambda path: templates.index(_template(path))):
        name = names[_template(path)].format(*re.findall(r"\d+", path))
        rows, *rest = by_name[path].shape
        shares = {**(placements[name].parameters if name in placements else {}), path: rows}
        placements[name] = Placement((sum(shares.values()), *rest), shares)
    return placements


def part_name(name: str, part: str) -> str:
    """A narrow matrix's codes have its own name, and its other parts a suffix."""
    return name if part == "weight" else f"{name}_{part}"


def whole_and_part(name: str, narrow: Container[str]) -> tuple[str, str]:
    """The other way round, given the names of the narrow matrices."""
    wholes = ((name.removesuffix(part_name("", part)), part) for part in PARTS)
    return next((pair for pair in wholes if pair[0] in narrow), (name, "weight"))


def narrow_shapes(shapes: Mapping[str, Shape], formats: Mapping[str, Format]) -> dict[str, Shape]:
    return dict(shapes) | {
        part_name(name, part): array.shape
        for name, format in formats.items()
        for part, array in format.parts(shapes[name]).items()
    }


def load(
    tensors: Tensors, placements: Mapping[str, Placement], shapes: Sequence[Transformer]
) -> list[Transformer]:
    """Fills models of sharded shapes with weights, holding one tensor at a time on the host."""
    models = [nnx.clone(model) for model in shapes]
    replicas = [parameters(model) for model in models]
    for name, (_, paths) in tqdm(placements.items(), "loading", disable=None, leave=False, delay=1):
        tensor, end = tensors.read(name), 0
        for path, rows in paths.items():
            end += rows
            part = tensor if rows == len(tensor) else tensor[end - rows : end]
            for weights in replicas:
                _fill(weights, path, part)
    return models


def _fill(weights: Mapping[str, nnx.Param], path: str, part: np.ndarray | jax.Array) -> None:
    """Sends each device its own shard of one parameter, which may be a layer's in a stack."""
    weight = weights[path if path in weights else _template(path).format(0)]
    old, part = weight.get_raw_value(), part.astype(weight.dtype, copy=False)
    # Weights on the default device stay uncommitted, so that they mix with any array of a user's.
    where = None if old.sharding.device_set == {jax.local_devices()[0]} else old.sharding
    if where is None and isinstance(part, jax.Array) and part.committed:
        part = np.asarray(part)
    if old.ndim == part.ndim:
        new = jax.device_put(part, where)
    else:
        if isinstance(old, jax.ShapeDtypeStruct):
            old = jnp.zeros(old.shape, old.dtype, device=where)
        (layer,) = map(int, re.findall(r"\d+", path))
        new = _with_layer(old, jax.device_put(part[None], where), layer)
    weight.set_raw_value(new.block_until_ready())


@partial(jax.jit, donate_argnames="stack")
def _with_layer(stack: jax.Array, weight: jax.Array, layer: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, weight, layer, 0)


def is_stack(name: str) -> bool:
    """Experts are published as a tensor each, and used as one stack for each of a layer's matrices.

    A stack is named as its members are, with * for the expert's number.
    """
    return ".*." in name


def members(name: str, count: int) -> list[str]:
    return [name.replace("*", str(expert)) for expert in range(count)]


def published_shapes(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    found: dict[str, Shape] = {}
    for name, shape in shapes.items():
        found |= (
            dict.fromkeys(members(name, shape[0]), shape[1:]) if is_stack(name) else {name: shape}
        )
    return found


def unstacked(name: str, tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if is_stack(name):
        return zip(members(name, len(tensor)), tensor, strict=True)
    return iter([(name, tensor)])


def check_shapes(found: Mapping[str, Shape], needed: Mapping[str, Shape]) -> None:
    surplus = found.keys() - needed.keys()
    if missing := needed.keys() - found.keys():
        holds = f"; it holds {some(surplus or found) or 'none'}"
        raise InputError(f"the checkpoint lacks the tensor {some(missing)}{holds}")
    if surplus:
        raise InputError(f"config.json has no use for the checkpoint's tensor {some(surplus)}")
    for name, shape in needed.items():
        if found[name] != shape:
            raise InputError(
                f"the tensor {name} has shape {found[name]}; config.json needs {shape}"
            )


def sampled_rows(count: int) -> np.ndarray:
    """Those that a fingerprint reads: reading all would take as long as loading."""
    return np.unique(np.linspace(0, count - 1, SAMPLED_ROWS, dtype=int))


def sample_of(tensor: Any) -> np.ndarray:
    """Of a stack of experts, some rows of some of them."""
    return np.asarray(tensor[np.ix_(*map(sampled_rows, tensor.shape[: max(1, tensor.ndim - 1)]))])


def fingerprint_of(samples: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(sample.astype(np.float32).tobytes())
    return digest.hexdigest()


def some(names: Iterable[str]) -> str:
    """A few of the names, for a message."""
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


def _template(path: str) -> str:
    return re.sub(r"\d+", "{}", path)
