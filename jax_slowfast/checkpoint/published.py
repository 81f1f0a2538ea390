"""Reads weights as they are published: safetensors, in one file or in indexed shards."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jax_slowfast.checkpoint.fused import fused_parts
from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import (
    Shape,
    check_shapes,
    fingerprint_of,
    is_stack,
    members,
    published_shapes,
    sampled_rows,
    some,
)
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import read_json_object
from jax_slowfast.models.families.base import Family

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
FLOATS = ("BF16", "F16", "F32", "F64")
OPEN_BYTES = 64 * 2**20
"""A file is opened anew after so many, to let go of the pages that were read. To do that for each
tensor would take minutes where there are thousands, and a header to match."""
WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""What torch.compile, data parallelism and activation checkpointing put into a name."""
BASE_PREFIX = "model."
"""transformers adds or drops it, to load a model without its head into one with, or back."""
BUFFERS = ("inv_freq", "cos_cached", "sin_cached", "position_ids")
"""Tables that older code saved, and that follow from the config."""
QUANTIZED_PARTS = ("qweight", "qzeros", "absmax", "weight_scale", "weight_scale_inv", "SCB")

log = logging.getLogger(__name__)


class PublishedTensors:
    """Opening reads the headers alone, and checks that the tensors make just these `shapes`."""

    def __init__(self, source: Source, shapes: Mapping[str, Shape], family: Family) -> None:
        self.shapes, stored = shapes, _find_tensors(source)
        self._files = files = {k: v for k, v in stored.items() if not k.startswith(family.skipped)}
        endings = tuple(f".experts.{name}" for name in family.fused_experts)
        is_fused = any(name.endswith(endings) for name in files)
        self._fused = fused_parts(shapes, family) if is_fused else {}
        needed = published_shapes({k: v for k, v in shapes.items() if k not in self._fused})
        needed |= {part.tensor: part.shape for part in self._fused.values()}
        self._names = names = _match_names(files, {*needed, family.head_name})
        self._open: tuple[Path, Any] | None = None
        self._bytes_read = 0
        found: dict[str, Shape] = {}
        for path in sorted(set(files.values())):
            found |= read_shapes(path, [name for name in names.values() if files[name] == path])
        if family.head_name in names.keys() - needed.keys():
            self._tie(family.head_name, family.embedding_name)
        check_shapes({ours: found[name] for ours, name in names.items()}, needed)

    def read(self, name: str) -> np.ndarray:
        if part := self._fused.get(name):
            tensor = self._slice(part.tensor)[:, part.rows.start : part.rows.stop]
        elif is_stack(name):
            return np.stack([*map(self.read, members(name, self.shapes[name][0]))])
        else:
            tensor = self._file_of(name).get_tensor(self._names[name])
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= OPEN_BYTES:
            self._open = None
        return tensor

    def fingerprint(self) -> str:
        return fingerprint_of(self._sampled_rows())

    def _sampled_rows(self) -> Iterator[np.ndarray]:
        for name, shape in sorted(self.shapes.items()):
            if part := self._fused.get(name):
                fused, (experts, rows) = self._slice(part.tensor), map(sampled_rows, shape[:2])
                places = product(experts.tolist(), (part.rows.start + rows).tolist())
                yield from (fused[expert : expert + 1, row : row + 1] for expert, row in places)
                continue
            names = members(name, shape[0]) if is_stack(name) else [name]
            for member in (names[n] for n in sampled_rows(len(names))):
                tensor = self._slice(member)
                yield from (tensor[n : n + 1] for n in sampled_rows(tensor.get_shape()[0]).tolist())

    def _tie(self, head: str, embedding: str) -> None:
        """Trainers save a tied pair under either name, or under both."""
        if embedding in self._names and not np.array_equal(self.read(head), self.read(embedding)):
            raise InputError(
                f"config.json ties the head to the embedding, but the tensor {head} differs "
                f"from {embedding}: if they were trained apart, turn the tying off there"
            )
        self._names.setdefault(embedding, self._names.pop(head))

    def _slice(self, name: str) -> Any:
        return self._file_of(name).get_slice(self._names[name])

    def _file_of(self, name: str) -> Any:
        path, opened = self._files[self._names[name]], self._open
        if opened is None or opened[0] != path:
            opened = path, open_file(path)
            self._open, self._bytes_read = opened, 0
        return opened[1]


def _find_tensors(source: Source) -> dict[str, Path]:
    """Each stored tensor's file. As in transformers, a single file goes before an index."""
    folder, listed = source.folder, None
    if (folder / INDEX).is_file():  # Offline, the shards that were fetched will do.
        source.fetch([], spare=[SINGLE])
    else:
        source.fetch([SINGLE])
    if not (folder / SINGLE).is_file():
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
        with open_file(path) as file:
            for name in file.keys():  # noqa: SIM118
                if (other := files.setdefault(name, path)) != path:
                    raise InputError(f"the tensor {name} is in both {other.name} and {path.name}")
    return files


def _match_names(stored: Iterable[str], needed: Collection[str]) -> dict[str, str]:
    """The name that a training tool saved, by the one that the family publishes.

    A surplus tensor is kept in the result only if it would be an error.
    """
    found: dict[str, str] = {}
    modules = set(map(_module, needed))
    for name in stored:
        parts = [part for part in name.split(".") if part not in WRAPPERS]
        if set(parts) & set(QUANTIZED_PARTS):
            raise quantized(f"it holds {name}")
        plain = ".".join(parts)
        forms = plain, BASE_PREFIX + plain, plain.removeprefix(BASE_PREFIX)
        ours = next((form for form in forms if _module(form) in modules), plain)
        if not ours.endswith(BUFFERS) and (other := found.setdefault(ours, name)) != name:
            raise InputError(f"the checkpoint holds both {other} and {name}")
    # A layer's tensor, a bias or an adapter's matrix could not be left out without harm.
    layers = {stack for name in needed if (stack := _stack(name))}
    unused = [
        name
        for name in found
        if _module(name) not in modules and _stack(name) not in layers and "lora_" not in name
    ]
    # With tensors missing, the others are what the message must show. A tied head may be.
    if unused and len(found) - len(unused) >= len(needed) - 1:
        log.warning("the model has no use for the checkpoint's tensor %s", some(unused))
        return {ours: name for ours, name in found.items() if ours not in unused}
    return found


def read_shapes(path: Path, names: Collection[str] | None = None) -> dict[str, Shape]:
    """From the header of one file, for all its tensors or these, which must be floats."""
    shapes = {}
    with open_file(path) as file:
        for name in file.keys() if names is None else names:
            header = file.get_slice(name)
            if header.get_dtype() not in FLOATS:
                raise quantized(f"the tensor {name} is {header.get_dtype()}")
            shapes[name] = tuple(header.get_shape())
    return shapes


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


def quantized(sign: str) -> InputError:
    return InputError(
        f"the checkpoint is quantized ({sign}), and only float weights can be read: "
        "use the model that it was made from, with --quantize int8 if memory is short"
    )


def _module(name: str) -> str:
    return re.sub(r"\d+", "0", name).rpartition(".")[0]


def _stack(name: str) -> str | None:
    """What stands before a layer's number, with or without the base's prefix."""
    found = re.match(r"(.*?)\.\d+\.", name)
    return found[1].replace(BASE_PREFIX, "") if found else None


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        advice = "fetch it again (in a git clone, with git lfs pull)"
        raise InputError(f"{path} is truncated or damaged ({error}): {advice}") from None
