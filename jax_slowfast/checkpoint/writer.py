"""Converts a checkpoint, so that the result appears whole or not at all."""

import shutil
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jax_slowfast.checkpoint.converted import write_tensors
from jax_slowfast.checkpoint.manifest import MANIFEST, Manifest
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.errors import InputError
from jax_slowfast.io import gcs
from jax_slowfast.io.text import expanded


def convert(
    source: str,
    output: str | Path,
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    adapter: str | None = None,
) -> None:
    remote, path = gcs.is_remote(str(output)), expanded(output).resolve()
    taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
    if _taken_in_bucket(str(output).rstrip("/")) if remote else taken:
        raise InputError(f"{output} exists: name a new or empty folder (hidden files count)")
    checkpoint = Checkpoint(source, quantize=quantize, adapter=adapter)
    # Both are checked before anything is written.
    _ = checkpoint.tokenizer, checkpoint.tensors

    if remote:
        gcs.check_writable(str(output).rstrip("/"))
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists is filled, since it may be a mount point, or where the shell stands.
    fills = not remote and path.exists()
    beside = None if remote else path if fills else path.parent
    with tempfile.TemporaryDirectory(dir=beside, prefix=f".{path.name}.partial-") as scratch:
        folder = Path(scratch, "checkpoint")
        _write(checkpoint, folder, dtype)
        if remote:
            # A bucket cannot rename a folder, but without its config this is no checkpoint.
            gcs.upload_folder(folder, str(output), first=MANIFEST, last="config.json")
        elif fills:
            for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == "config.json"):
                entry.rename(path / entry.name)
        else:
            folder.rename(path)


def _taken_in_bucket(name: str) -> bool:
    """An upload that was cut short, which has a manifest and no config, may be repeated."""
    unfinished = gcs.exists(f"{name}/{MANIFEST}") and not gcs.exists(f"{name}/config.json")
    return gcs.exists(name) and not unfinished


def _write(checkpoint: Checkpoint, folder: Path, dtype: str | None) -> None:
    folder.mkdir()
    shutil.copyfile(checkpoint.source.folder / "config.json", folder / "config.json")
    for name, content in checkpoint.tokenizer_files().items():
        (folder / name).write_bytes(content)
    with tqdm(total=len(checkpoint.placements), desc="converting", disable=None) as bar:

        def read(name: str) -> np.ndarray:
            bar.update()
            tensor = checkpoint.tensors.read(name)
            unchanged = dtype is None or tensor.dtype == np.int8
            return tensor if unchanged else tensor.astype(jnp.dtype(dtype), copy=False)

        write_tensors(folder, list(checkpoint.placements), read)
    Manifest(checkpoint.tensors.fingerprint(), checkpoint.quantize).write(folder)
