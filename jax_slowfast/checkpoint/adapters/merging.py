"""A PEFT LoRA adapter, merged into each tensor of its base as that is read."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_slowfast.checkpoint.adapters.config import Adapter
from jax_slowfast.checkpoint.published import open_file, read_shapes
from jax_slowfast.checkpoint.source import ADAPTER_CONFIG
from jax_slowfast.checkpoint.tensors import (
    Shape,
    Tensors,
    is_stack,
    published_shapes,
    some,
    unstacked,
)
from jax_slowfast.errors import InputError
from jax_slowfast.models.families.base import Family

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."


class Update(NamedTuple):
    """W + scale · B A, by the names of the adapter's tensors."""

    a: str
    b: str
    scale: float
    magnitude: str | None
    """DoRA's length for each row of the sum."""
    transposed: bool
    """An embedding is [in, out]."""


class Changes:
    """What an adapter does to a base of these `shapes`. Each of its tensors must find a place.

    The tensors decide, since `target_modules` often lists modules that the base lacks.
    """

    def __init__(self, adapter: Adapter, shapes: Mapping[str, Shape], family: Family) -> None:
        adapter.source.fetch([ADAPTER_WEIGHTS])
        self._path, self._adapter = adapter.source.folder / ADAPTER_WEIGHTS, adapter
        if not self._path.is_file():
            raise InputError(
                f"{adapter.name} has no {ADAPTER_WEIGHTS}; pickled weights are never loaded"
            )
        self._unplaced = read_shapes(self._path)
        if not self._unplaced:
            raise InputError(f"{self._path} holds no tensors")
        if family.head_name not in shapes:
            self._refuse_tied(family.head_name, family.embedding_name)
        refuse_tied_layers(self._unplaced, family)

        self._replacements: dict[str, str] = {}
        self._updates: dict[str, Update] = {}
        self._digest = hashlib.sha256()
        for name, shape in sorted(published_shapes(shapes).items()):
            self._place_replacement(name, shape)
            if len(shape) == 2:
                self._place_update(name, shape, transposed=name == family.embedding_name)
        if self._unplaced:
            raise InputError(
                f"the model has no use for the adapter's tensor {some(self._unplaced)}"
            )

    def apply(self, name: str, weight: np.ndarray) -> np.ndarray:
        """The tensor with its changes. One that has an update comes in float32."""
        if is_stack(name):
            return np.stack([self.apply(*member) for member in unstacked(name, weight)])
        replacement, update = self._replacements.get(name), self._updates.get(name)
        weight = self._read(replacement) if replacement else weight
        if update is None:
            return weight
        if update.transposed:
            return np.ascontiguousarray(self._merged(weight.T, update).T)
        return self._merged(weight, update)

    def fingerprint(self) -> str:
        """Of every number, since checkpoints of one training run may differ in few."""
        return self._digest.hexdigest()

    def _merged(self, weight: Float[np.ndarray, "O I"], update: Update) -> Float[np.ndarray, "O I"]:
        merged = (update.scale * self._read(update.b)) @ self._read(update.a)
        merged += weight
        if update.magnitude:
            lengths = np.linalg.norm(merged, axis=1).clip(np.finfo(np.float32).tiny)
            merged /= lengths[:, None]
            merged *= self._read(update.magnitude)[:, None]
        return merged

    def _refuse_tied(self, *names: str) -> None:
        modules = tuple(PREFIX + name.removesuffix("weight") for name in names)
        if found := [n for n in self._unplaced if n.startswith(modules) and n[-5:] != ".bias"]:
            raise InputError(
                "the model's head is tied to its embedding, so neither can be changed alone, "
                f"and the adapter holds {some(found)}"
            )

    def _place_replacement(self, name: str, shape: Shape) -> None:
        """peft saves whole tensors for modules_to_save and bias, and beside an adapted head."""
        module, _, kind = name.rpartition(".")
        for stored in (PREFIX + name, f"{PREFIX}{module}.base_layer.{kind}"):
            if stored in self._unplaced:
                self._replacements[name] = self._take(stored, shape)
                return
        if any(f".{saved}." in f".{name}" for saved in self._adapter.saved_modules):
            raise InputError(
                f"the adapter lacks the tensor {PREFIX}{name}, which modules_to_save calls for"
            )

    def _place_update(self, name: str, shape: Shape, *, transposed: bool) -> None:
        module = name.removesuffix(".weight")
        factor = "lora_embedding_{}" if transposed else "lora_{}.weight"
        a, b = (f"{PREFIX}{module}.{factor.format(letter)}" for letter in "AB")
        if a not in self._unplaced and b not in self._unplaced:
            return
        outputs, inputs = shape[::-1] if transposed else shape
        rank, scale = self._adapter.rank(module), self._adapter.scale(module)
        self._digest.update(json.dumps([module, scale]).encode())
        a, b = self._take(a, (rank, inputs)), self._take(b, (outputs, rank))
        magnitude = None
        if self._adapter.dora:
            magnitude = f"{PREFIX}{module}.lora_magnitude_vector"
            if magnitude not in self._unplaced:
                raise InputError(f"the adapter lacks the tensor {magnitude}, which use_dora needs")
            self._take(magnitude, (outputs,))
        self._updates[name] = Update(a, b, scale, magnitude, transposed)

    def _take(self, stored: str, shape: Shape) -> str:
        if stored not in self._unplaced:
            raise InputError(f"the adapter lacks the tensor {stored}")
        if (found := self._unplaced.pop(stored)) != shape:
            raise InputError(
                f"the adapter's tensor {stored} has shape {found}; "
                f"the model and {ADAPTER_CONFIG} need {shape}"
            )
        tensor = self._read(stored)
        if not np.isfinite(tensor).all():
            raise InputError(f"the adapter's tensor {stored} holds numbers that are not finite")
        self._digest.update(stored.encode())
        self._digest.update(tensor.data)
        return stored

    def _read(self, stored: str) -> np.ndarray:
        # Opened anew each time, so that the pages of tensors already read are let go.
        with open_file(self._path) as file:
            return file.get_tensor(stored).astype(np.float32, copy=False)


def refuse_tied_layers(tensors: Iterable[str], family: Family) -> None:
    """peft adapts each copy alone, other trainers both at once, and the files do not say which."""
    if found := [n for n in tensors if n.removeprefix(PREFIX).startswith(family.tied_layers)]:
        raise InputError(
            "the model's encoder and decoder share their layers, so an adapter cannot change "
            f"either alone, and this one holds {some(found)}: use the model with it merged in"
        )


class MergedTensors:
    """A base's tensors, as the adapted model has them."""

    def __init__(self, base: Tensors, changes: Changes) -> None:
        self._base, self._changes = base, changes
        self.shapes = base.shapes

    def read(self, name: str) -> np.ndarray:
        return self._changes.apply(name, self._base.read(name))

    def fingerprint(self) -> str:
        both = self._base.fingerprint() + self._changes.fingerprint()
        return hashlib.sha256(both.encode()).hexdigest()
