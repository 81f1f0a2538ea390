"""Reads weights as they are published: safetensors, in one file or in indexed shards."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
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
FP8 = "F8_E4M3"
OPEN_BYTES = 64 * 2**20
"""A file is opened anew after so many, to let go of the pages that were read. To do that for each
tensor would take minutes where there are thousands, and a header to match."""
WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""What torch.compile, data parallelism and activation checkpointing put into a name."""
BASE_PREFIX = "model."
"""transformers adds or drops it, to load a model without its head into one with, or back."""
BUFFERS = ("inv_freq", "cos_cached", "sin_cached", "position_ids")
"""Tables that older code saved, and that follow from the config."""
QUANTIZED_PARTS = (
    *("qweight", "qzeros", "absmax", "weight_scale", "weight_scale_inv", "SCB"),
    *("weight_packed", "weight_g_idx", "pre_quant_scale", "svdquant_lora_a"),
    *("weight_zero_point", "weight_global_scale", "weight_scale_2"),
)
"""They change a matrix, so none may be left unread."""
UNUSED_PARTS = (
    *("input_scale", "input_global_scale", "input_zero_point", "k_scale", "v_scale"),
    "weight_shape",
)
"""For an engine that rounds activations too. The shapes follow from the config."""

log = logging.getLogger(__name__)


class PublishedTensors:
    """Opening reads the headers alone, and checks that the tensors make just these `shapes`.

    They must be floats, but for those that `dtypes` gives other types. FP8 is read as bytes.
    """

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, Shape],
        family: Family,
        dtypes: Mapping[str, Collection[str]] | None = None,
    ) -> None:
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
        self._starts = cache(_starts)
        allowed = {
            member: types
            for name, types in (dtypes or {}).items()
            for member in published_shapes({name: shapes[name]})
        }
        found: dict[str, Shape] = {}
        for path in sorted(set(files.values())):
            here = {name: ours for ours, name in names.items() if files[name] == path}
            found |= read_shapes(path, {k: allowed.get(ours, FLOATS) for k, ours in here.items()})
        # Writers differ on whether a lone number has an axis.
        found |= {k: () for ours, k in names.items() if (needed.get(ours), found[k]) == ((), (1,))}
        if family.head_name in names.keys() - needed.keys():
            self._tie(family.head_name, family.embedding_name)
        check_shapes({ours: found[name] for ours, name in names.items()}, needed)

    def read(self, name: str) -> np.ndarray:
        if part := self._fused.get(name):
            tensor = self._slice(part.tensor)[:, part.rows.start : part.rows.stop]
        elif is_stack(name):
            return np.stack([*map(self.read, members(name, self.shapes[name][0]))])
        elif (header := self._slice(name)).get_dtype() == FP8:
            tensor = self._bytes(name, header.get_shape()).copy()  # Which lets go of the file.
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
                if not (sizes := tensor.get_shape()):
                    yield self.read(member)
                    continue
                rows_of = self._bytes(member, sizes) if tensor.get_dtype() == FP8 else tensor
                yield from (rows_of[n : n + 1] for n in sampled_rows(sizes[0]).tolist())

    def _bytes(self, name: str, shape: list[int]) -> np.ndarray:
        """safetensors gives NumPy no FP8. It has checked the file's offsets."""
        path = self._files[stored := self._names[name]]
        return np.asarray(np.memmap(path, np.uint8, "r", self._starts(path)[stored], tuple(shape)))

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


class Listing:
    """The names of a checkpoint's tensors, known before its shards are fetched."""

    def __init__(self, source: Source) -> None:
        self._source, self._shards = source, _index_of(source)
        if self._shards is None:
            with open_file(source.folder / SINGLE) as file:
                self._shards = dict.fromkeys(file.keys(), SINGLE)
        self._names = {form: name for name in self._shards for form in _forms(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def dtype(self, name: str) -> str:
        """This fetches its shard."""
        assert self._shards
        shard = self._shards[stored := self._names[name]]
        _fetch(self._source, [shard])
        with open_file(self._source.folder / shard) as file:
            if stored not in file.keys():  # noqa: SIM118
                raise InputError(f"{shard} lacks the tensor {stored}, which {INDEX} puts there")
            return file.get_slice(stored).get_dtype()


def skipped_tensors(source: Source, family: Family) -> Iterator[tuple[str, np.ndarray]]:
    """Those that text does not need, one at a time."""
    for name, path in _find_tensors(source).items():
        if name.startswith(family.skipped):
            with open_file(path) as file:
                yield name, file.get_tensor(name)


def _index_of(source: Source) -> dict[str, str] | None:
    """None if there is a single file, which goes before an index, as in transformers."""
    folder = source.folder
    if (folder / INDEX).is_file():  # Offline, the shards that were fetched will do.
        source.fetch([], spare=[SINGLE])
    else:
        source.fetch([SINGLE])
    if (folder / SINGLE).is_file():
        return None
    if not source.holds(INDEX):
        raise InputError(
            f"{folder} has neither {SINGLE} nor {INDEX}; pickled weights are never loaded"
        )
    return read_index(folder / INDEX)


def _fetch(source: Source, shards: list[str]) -> None:
    source.fetch(shards)
    if missing := [shard for shard in shards if not (source.folder / shard).is_file()]:
        raise InputError(f"{source.folder} lacks the shard {some(missing)}")


def _find_tensors(source: Source) -> dict[str, Path]:
    """Each stored tensor's file."""
    folder, listed = source.folder, _index_of(source)
    shards = [SINGLE] if listed is None else sorted(set(listed.values()))
    _fetch(source, shards)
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
        forms, parts = _forms(name), name.split(".")
        ours = next((form for form in forms if _module(form) in modules), forms[0])
        if ours not in needed and set(parts) & set(QUANTIZED_PARTS):
            raise unreadable(f"it holds {name}, which its config does not account for")
        if ours.endswith(BUFFERS) or parts[-1] in UNUSED_PARTS:
            continue
        if (other := found.setdefault(ours, name)) != name:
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


def read_shapes(
    path: Path, dtypes: Mapping[str, Collection[str]] | None = None
) -> dict[str, Shape]:
    """From a file's header: of the tensors that `dtypes` names, or else of all, as floats."""
    shapes = {}
    with open_file(path) as file:
        dtypes = dict.fromkeys(file.keys(), FLOATS) if dtypes is None else dtypes
        for name, types in dtypes.items():
            header = file.get_slice(name)
            if (dtype := header.get_dtype()) not in types:
                wanted = "and has no scales" if types == FLOATS else f"not {' or '.join(types)}"
                raise unreadable(f"the tensor {name} is {dtype}, {wanted}")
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


def unreadable(sign: str) -> InputError:
    return InputError(
        f"the checkpoint is quantized ({sign}), and only compressed-tensors' and ModelOpt's plain "
        "FP8, int4, int8 and NVFP4 can be read: use the model that it was made from, with "
        "--quantize int8 or int4 if memory is short"
    )


def _forms(name: str) -> tuple[str, ...]:
    """The published names that a stored one may stand for."""
    plain = ".".join(part for part in name.split(".") if part not in WRAPPERS)
    return plain, BASE_PREFIX + plain, plain.removeprefix(BASE_PREFIX)


def _starts(path: Path) -> dict[str, int]:
    """Where each tensor begins in a file."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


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
