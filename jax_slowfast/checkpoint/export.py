"""Writes a family's published layout, which transformers and the authors' code read."""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jax_slowfast.checkpoint.published import INDEX, SINGLE
from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import ROUTER_BIAS, some
from jax_slowfast.checkpoint.tokenizer import TOKENIZER_CONFIG
from jax_slowfast.io.sources import with_its_imports
from jax_slowfast.io.text import read_json_object

SHARD_BYTES = 2 * 2**30
"""A shard ends with the tensor that takes it past this. Only one is in memory at a time."""

log = logging.getLogger(__name__)


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Into a folder that has its config.json, whose dtype is put right."""
    shards: list[list[str]] = []
    dtypes, total = set(), 0
    for shard in _shards(tensors):
        try:
            save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        shards.append(list(shard))
        dtypes |= {a.dtype.name for name, a in shard.items() if not name.endswith(ROUTER_BIAS)}
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files if files[1:] else [SINGLE]):
        # The library makes a file that its owner alone may read.
        shutil.copymode(folder / "config.json", (folder / str(number)).rename(folder / file))
    if files[1:]:
        places = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})

    # transformers loads in the config's dtype, which must not round what was trained.
    dtype = "float32" if len(dtypes) > 1 else dtypes.pop()
    config = read_json_object(folder / "config.json")
    if stale := [key for key in ("dtype", "torch_dtype") if config.get(key) not in (None, dtype)]:
        write_json(folder / "config.json", config | dict.fromkeys(stale, dtype))


def copy_code(source: Source, folder: Path) -> None:
    """The Python files that the configs' `auto_map` names, for transformers. We never run them."""
    paths = (folder / name for name in ("config.json", TOKENIZER_CONFIG))
    maps = [read_json_object(path).get("auto_map") for path in paths if path.is_file()]
    if not (names := {f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(maps))}):
        return
    source.fetch([], spare=["*.py"])
    if missing := {name for name in names if not (source.folder / name).is_file()}:
        log.warning("transformers will need %s, which the source lacks", some(missing))
    for name in names - missing:
        for path in with_its_imports(source.folder / name, source.folder):
            copy = folder / path.relative_to(source.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        shard[name], size = np.ascontiguousarray(tensor), size + tensor.nbytes
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def write_json(path: Path, entries: object) -> None:
    path.write_text(json.dumps(entries, indent=2) + "\n")
