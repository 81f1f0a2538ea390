"""Reads weights as they are published: safetensors, in one file or in indexed shards."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from jax_slowfast.checkpoint.names import match_names, quantized
from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import Shape, sampled_rows, some
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
FLOATS = ("BF16", "F16", "F32", "F64")
OPEN_BYTES = 64 * 2**20
"""A file is opened anew after so many, to let go of the pages that were read. To do that for each
tensor would take minutes where there are thousands, and a header to match."""

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    path: Path
    name: str


class PublishedTensors:
    """Opening reads the headers alone. Tensors go by their names in `needed`."""

    def __init__(self, source: Source, needed: Collection[str]) -> None:
        files = _find_tensors(source)
        names = match_names(files, needed)
        self._stored = {ours: Stored(files[name], name) for ours, name in names.items()}
        shapes: dict[str, Shape] = {}
        for path in sorted(set(files.values())):
            shapes |= read_shapes(path, [name for name in names.values() if files[name] == path])
        self.shapes = {ours: shapes[name] for ours, name in names.items()}
        self._open: tuple[Path, Any] | None = None
        self._bytes_read = 0

    def read(self, name: str) -> np.ndarray:
        tensor = self._file_of(name).get_tensor(self._stored[name].name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= OPEN_BYTES:
            self._open = None
        return tensor

    def sample(self, name: str) -> np.ndarray:
        """The rows that a fingerprint covers."""
        tensor = self._file_of(name).get_slice(self._stored[name].name)
        return np.concatenate(
            [tensor[n : n + 1] for n in sampled_rows(self.shapes[name][0]).tolist()]
        )

    def tie(self, head: str, embedding: str) -> None:
        """Trainers save a tied pair under either name, or under both."""
        if head not in self.shapes:
            return
        if embedding in self.shapes and not np.array_equal(self.read(head), self.read(embedding)):
            raise InputError(
                f"config.json ties the head to the embedding, but the tensor {head} differs "
                f"from {embedding}: if they were trained apart, turn the tying off there"
            )
        self._stored.setdefault(embedding, self._stored.pop(head))
        self.shapes.setdefault(embedding, self.shapes.pop(head))

    def _file_of(self, name: str) -> Any:
        path, opened = self._stored[name].path, self._open
        if opened is None or opened[0] != path:
            opened = path, _open(path)
            self._open, self._bytes_read = opened, 0
        return opened[1]


def _find_tensors(source: Source) -> dict[str, Path]:
    """Each stored tensor's file. As in transformers, a single file goes before an index."""
    folder, listed = source.folder, None
    if not source.holds(SINGLE):
        if not source.holds(INDEX):
            raise InputError(
                f"{folder} has neither {SINGLE} nor {INDEX}; pickled weights are never loaded"
            )
        listed = read_index(folder / INDEX)
    shards = [SINGLE] if listed is None else sorted(set(listed.values()))
    source.fetch(shards)
    if missing := [shard for shard in shards if not (folder / shard).is_file()]:
        raise InputError(f"{folder} lacks the shard {some(missing)}")
    if surplus := {path.name for path in folder.glob("[!.]*.safetensors")} - set(shards):
        log.warning("the weights are in %s, so %s is not read", some(shards), some(surplus))

    files: dict[str, Path] = {}
    for path in (folder / shard for shard in shards):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118
                if (other := files.setdefault(name, path)) != path:
                    raise InputError(f"the tensor {name} is in both {other.name} and {path.name}")
    return files


def read_shapes(path: Path, names: Collection[str] | None = None) -> dict[str, Shape]:
    """From the header of one file, for all its tensors or these, which must be floats."""
    shapes = {}
    with _open(path) as file:
        for name in file.keys() if names is None else names:
            header = file.get_slice(name)
            if header.get_dtype() not in FLOATS:
                raise quantized(f"the tensor {name} is {header.get_dtype()}")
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
