"""Reads weights as they are published: safetensors, in one file or in indexed shards."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import Shape, fingerprint_of, some
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
FLOATS = ("BF16", "F16", "F32")
SAMPLED_ROWS = 16


class PublishedTensors:
    """Opening reads the headers alone, and checks them against the index."""

    def __init__(self, source: Source) -> None:
        source.fetch([INDEX])
        folder = source.folder
        listed = read_index(folder / INDEX) if (folder / INDEX).exists() else None
        shards = [SINGLE] if listed is None else sorted(set(listed.values()))
        source.fetch(shards)
        if listed is None and not (folder / SINGLE).exists():
            raise InputError(
                f"{folder} has neither {SINGLE} nor {INDEX}; pickled weights are never loaded"
            )
        if missing := [shard for shard in shards if not (folder / shard).is_file()]:
            raise InputError(f"{folder} lacks the shard {some(missing)}")
        if surplus := {path.name for path in folder.glob("[!.]*.safetensors")} - set(shards):
            raise InputError(f"{folder} holds the surplus shard {some(surplus)}")

        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, Path] = {}
        for shard in shards:
            self._add_shard(folder / shard, listed)
        if listed is not None and (absent := listed.keys() - self.shapes.keys()):
            raise InputError(f"the tensor {some(absent)} is not in the shard that {INDEX} names")

    def read(self, name: str) -> np.ndarray:
        return read_tensor(self._files[name], name)

    def fingerprint(self) -> str:
        """Of rows spread through each tensor: reading all would take as long as loading."""

        def sample(name: str) -> np.ndarray:
            rows = np.unique(np.linspace(0, self.shapes[name][0] - 1, SAMPLED_ROWS, dtype=int))
            with _open(self._files[name]) as file:
                return np.concatenate([file.get_slice(name)[n : n + 1] for n in rows.tolist()])

        return fingerprint_of(map(sample, sorted(self.shapes)))

    def drop_tied_head(self, head: str, embedding: str) -> None:
        """Some trainers save a tied head as a second copy of the embedding."""
        if {head, embedding} <= self.shapes.keys():
            if not np.array_equal(self.read(head), self.read(embedding)):
                raise InputError(
                    f"config.json ties the head to the embedding, but the tensor {head} differs "
                    f"from {embedding}"
                )
            del self.shapes[head]

    def _add_shard(self, path: Path, listed: dict[str, str] | None) -> None:
        for name, shape in read_shapes(path).items():
            if listed is not None and listed.get(name) != path.name:
                raise InputError(
                    f"{path} holds the tensor {name}, which {INDEX} does not put there"
                )
            self.shapes[name], self._files[name] = shape, path


def read_shapes(path: Path) -> dict[str, Shape]:
    """From the header of one file, whose tensors must all be floats."""
    shapes = {}
    with _open(path) as file:
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            if header.get_dtype() not in FLOATS:
                raise InputError(f"the tensor {name} is {header.get_dtype()}, not one of {FLOATS}")
            shapes[name] = tuple(header.get_shape())
    return shapes


def read_tensor(path: Path, name: str) -> np.ndarray:
    # Opened anew each time, so that the pages of tensors already read are let go.
    with _open(path) as file:
        return file.get_tensor(name)


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard, which must be a plain file name, so that it lies beside the index."""
    listed = read_json_object(path).get("weight_map")
    if not isinstance(listed, dict):
        raise InputError(f"{path} has no weight_map")
    for name, shard in listed.items():
        if not isinstance(shard, str) or not re.fullmatch(r"[\w.-]+\.safetensors", shard):
            raise InputError(
                f"{path} puts {name} in {shard!r}, which is not a safetensors file beside it"
            )
    return listed


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        advice = "fetch it again (in a git clone, with git lfs pull)"
        raise InputError(f"{path} is truncated or damaged ({error}): {advice}") from None
