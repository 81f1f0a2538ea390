"""This project's own format: the published tensors in Orbax, beside their config and tokenizer.

Tensors keep their published names and shapes, so that the format outlives changes to the model.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jax_slowfast.checkpoint.manifest import Manifest
from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import Shape
from jax_slowfast.errors import InputError, is_out_of_memory

WEIGHTS = "weights"
CHUNK_BYTES = 64 * 2**20


class ConvertedTensors:
    def __init__(self, source: Source, manifest: Manifest) -> None:
        self._manifest = manifest
        source.fetch([f"{WEIGHTS}/*"])
        self._path = (source.folder / WEIGHTS).absolute()
        if not self._path.is_dir():
            raise InputError(f"{source.folder} lacks the folder {WEIGHTS}")
        # A checkpointer would wait for all hosts after each read, and some may never load.
        self._handler = ocp.PyTreeCheckpointHandler()
        try:
            tree = self._handler.metadata(self._path).tree
            self.shapes: dict[str, Shape] = {name: tuple(leaf.shape) for name, leaf in tree.items()}
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise self._damaged("the list of tensors", error) from None

    def read(self, name: str) -> np.ndarray:
        arguments = ocp.args.PyTreeRestore(
            item={name: 0},
            restore_args={name: ocp.RestoreArgs(restore_type=np.ndarray)},
            partial_restore=True,
        )
        try:
            return self._handler.restore(self._path, args=arguments)[name]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise self._damaged(f"the tensor {name}", error) from None

    def fingerprint(self) -> str:
        return self._manifest.fingerprint

    def _damaged(self, part: str, error: Exception) -> InputError:
        reason = " ".join(str(error).split())[:200]
        return InputError(f"{self._path} is truncated or damaged: cannot read {part} ({reason})")


def write_tensors(folder: Path, names: Sequence[str], read: Callable[[str], np.ndarray]) -> None:
    """Writes one Orbax checkpoint, reading each tensor only when its turn comes."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (_Pending, _OneAtATime(read)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
    )
    # Compression would save a fifth of the disk, and add half to the time that loading takes.
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry, use_zarr3=True, use_compression=False
    )
    arguments = ocp.args.PyTreeSave(
        item={name: _Pending(name) for name in names},
        save_args={name: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES) for name in names},
    )
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save((folder / WEIGHTS).absolute(), args=arguments)


@dataclass(frozen=True)
class _Pending:
    name: str


class _OneAtATime(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler wants all arrays at once. This gives it one, and waits for the write."""

    def __init__(self, read: Callable[[str], np.ndarray]) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._read = read

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        for pending, info, argument in zip(values, infos, args, strict=True):
            for write in await super().serialize([self._read(pending.name)], [info], [argument]):
                await asyncio.to_thread(write.result)
        return []
