"""Converts a checkpoint, so that the result appears whole or not at all."""

import shutil
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jax_slowfast.checkpoint.converted import write_tensors
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tokenizer import TOKENIZER_FILES
from jax_slowfast.errors import InputError


def convert(source: str, output: Path, *, dtype: str | None = None) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists: name a new or empty folder")
    output = output.resolve()
    checkpoint = Checkpoint(source)
    _ = checkpoint.tokenizer  # A folder that cannot tokenize would not be self-contained.
    tensors = checkpoint.tensors

    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(
            dir=output.parent, prefix=f".{output.name}.partial-"
        ) as scratch,
        tqdm(total=len(tensors.shapes), desc="converting", unit="tensor", disable=None) as bar,
    ):
        folder = Path(scratch, "checkpoint")
        folder.mkdir()
        for name in ("config.json", *TOKENIZER_FILES):
            if (checkpoint.source.folder / name).is_file():
                shutil.copyfile(checkpoint.source.folder / name, folder / name)

        def read(name: str) -> np.ndarray:
            bar.update()
            tensor = tensors.read(name)
            return tensor.astype(jnp.dtype(dtype or tensor.dtype), copy=False)

        write_tensors(folder, list(checkpoint.placements), read, tensors.fingerprint())
        folder.rename(output)
