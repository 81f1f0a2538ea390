"""Writes a checkpoint in either format, so that the folder appears whole or not at all."""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jax_slowfast.checkpoint.export import copy_code, write_json, write_shards
from jax_slowfast.checkpoint.fused import as_published, fused_parts
from jax_slowfast.checkpoint.manifest import MANIFEST, Manifest
from jax_slowfast.checkpoint.network import restored
from jax_slowfast.checkpoint.published import skipped_tensors
from jax_slowfast.checkpoint.reader import GENERATION_CONFIG, Checkpoint
from jax_slowfast.checkpoint.tensors import ROUTER_BIAS, some, whole_and_part
from jax_slowfast.errors import InputError
from jax_slowfast.io import gcs
from jax_slowfast.io.locks import lock_beside, locked
from jax_slowfast.io.text import expanded, read_json_object
from jax_slowfast.models.families import VARIANT_KEY

log = logging.getLogger(__name__)


def write(
    checkpoint: Checkpoint, output: str | Path, *, dtype: str | None, published: bool
) -> None:
    """In the family's `published` layout, or else in Orbax."""
    if dtype not in ("float32", "bfloat16", None):
        raise InputError(f"dtype must be float32 or bfloat16, not {dtype!r}")
    if published and checkpoint.quantize:
        raise InputError(
            f"the published layout has no {checkpoint.quantize}: start from the float weights"
        )
    check_free(output)
    # Both are checked before anything is written.
    _ = checkpoint.tokenizer, checkpoint.tensors

    with new_folder(output) as folder:
        _write(checkpoint, folder, dtype, published)


@contextmanager
def new_folder(output: str | Path) -> Iterator[Path]:
    """A folder to fill, which then appears as `output`."""
    check_free(output)
    if remote := gcs.is_remote(str(output)):
        gcs.check_writable(str(output).rstrip("/"))
    path = expanded(output).resolve()
    with _uploading(str(output)) if remote else _moving_in(path, output) as folder:
        try:
            folder.mkdir()
            yield folder
        except (OSError, ValueError) as error:  # TensorStore raises the latter.
            if isinstance(error, InputError):
                raise
            raise InputError(f"cannot write {output}: {_cause(error)}") from None


def check_free(output: str | Path) -> None:
    if not str(output):
        raise InputError("the folder to write has no name")
    if not gcs.is_remote(str(output)):
        _check_unused(expanded(output).resolve(), output)
    elif _taken_in_bucket(str(output).rstrip("/")):
        raise InputError(f"{output} exists: name a new or empty folder")


@contextmanager
def _uploading(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield (folder := Path(scratch, "checkpoint"))
        if _taken_in_bucket(name.rstrip("/")):
            raise InputError(f"another run has written {name} meanwhile")
        # A bucket cannot rename a folder, but without its config this is no checkpoint.
        gcs.upload_folder(folder, name, first=MANIFEST, last="config.json")


@contextmanager
def _moving_in(path: Path, name: object) -> Iterator[Path]:
    """A folder that exists is filled, since it may be a mount point, or where the shell stands."""
    path.parent.mkdir(parents=True, exist_ok=True)
    beside = path if (fills := path.exists()) else path.parent
    with locked(beside / lock_beside(path).name, str(name)):
        _check_unused(path, name)
        for leftover in (entry for entry in beside.iterdir() if _is_partial(entry, path)):
            shutil.rmtree(leftover)  # With the lock held, it can only be a killed run's.
        with tempfile.TemporaryDirectory(dir=beside, prefix=f".{path.name}.partial-") as scratch:
            yield (folder := Path(scratch, "checkpoint"))
            if not fills:
                folder.rename(path)
                return
            for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == "config.json"):
                entry.rename(path / entry.name)


def _check_unused(path: Path, name: object) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{name} exists: name a new or empty folder")
    entries = {entry.name for entry in path.glob("*") if not _is_partial(entry, path)}
    if entries := {name for name in entries if not name.startswith(lock_beside(path).stem)}:
        raise InputError(f"{name} exists, and holds {some(entries)}: name a new or empty folder")


def _is_partial(entry: Path, output: Path) -> bool:
    return entry.is_dir() and entry.name.startswith(f".{output.name}.partial-")


def _cause(error: Exception) -> str:
    """TensorStore puts the system's own words deep in a long message."""
    text = " ".join(str(error).split())
    return next((words for words in map(os.strerror, errno.errorcode) if words in text), text[:200])


def _taken_in_bucket(name: str) -> bool:
    """An upload that was cut short, which has a manifest and no config, may be repeated."""
    unfinished = gcs.exists(f"{name}/{MANIFEST}") and not gcs.exists(f"{name}/config.json")
    return gcs.exists(name) and not unfinished


def _write(checkpoint: Checkpoint, folder: Path, dtype: str | None, published: bool) -> None:
    shutil.copyfile(checkpoint.source.folder / "config.json", folder / "config.json")
    entries = checkpoint.config.entries
    if checkpoint.variant:  # So that its name no longer matters.
        entries = {**entries, VARIANT_KEY: checkpoint.variant}
    if entries != read_json_object(folder / "config.json"):
        write_json(folder / "config.json", entries)
    if checkpoint.generation_config:
        shutil.copyfile(checkpoint.generation_config, folder / GENERATION_CONFIG)
    for name, content in checkpoint.tokenizer_files().items():
        (folder / name).write_bytes(content)
    with tqdm(total=len(checkpoint.placements), desc="writing", disable=None) as bar:

        def read(name: str) -> np.ndarray:
            bar.update()
            if checkpoint.in_memory and dtype is None:
                return restored(checkpoint.in_memory, checkpoint.stored, name)
            tensor = np.asarray(checkpoint.tensors.read(name))
            is_narrow = whole_and_part(name, checkpoint.formats)[0] in checkpoint.formats
            unchanged = dtype is None or is_narrow or name.endswith(ROUTER_BIAS)
            return tensor if unchanged else tensor.astype(jnp.dtype(dtype), copy=False)

        if published:
            copy_code(checkpoint.source, folder)
            fused = fused_parts(checkpoint.tensors.shapes, checkpoint.family)
            tensors = as_published(checkpoint.placements, read, fused)
            write_shards(folder, chain(tensors, _beside_text(checkpoint, dtype)))
            return
        # Orbax is slow to import.
        from jax_slowfast.checkpoint.converted import write_tensors

        write_tensors(folder, list(checkpoint.placements), read)
    Manifest(checkpoint.tensors.fingerprint(), checkpoint.quantize, checkpoint.formats).write(
        folder
    )


def _beside_text(checkpoint: Checkpoint, dtype: str | None) -> Iterator[tuple[str, np.ndarray]]:
    """Such as a vision tower, which transformers would otherwise fill with random weights."""
    source, family = checkpoint.source, checkpoint.family
    if not family.skipped:
        return
    if Manifest.read(source.folder):
        missing = some(f"{start}*" for start in family.skipped)
        log.warning("transformers will need %s, which a converted checkpoint lacks", missing)
        return
    for name, tensor in skipped_tensors(source, family):
        yield name, tensor.astype(jnp.dtype(dtype or tensor.dtype), copy=False)
