"""Keeps compiled programs on disk, where JAX's compilation cache alone would fail to."""

import hashlib
import logging
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from jax_slowfast.engine.usage import environment
from jax_slowfast.errors import is_out_of_memory
from jax_slowfast.io.files import replacing
from jax_slowfast.io.folders import cache_folder
from jax_slowfast.models.interface import MaskPredictor
from jax_slowfast.models.sharding import mesh_of
from jax_slowfast.models.transformer import Transformer

CACHE_BYTES = 2 * 2**30

config: Any = jax.config
log = logging.getLogger(__name__)


def avoid_cached_programs_off_chip_0(replicas: Sequence[Mesh]) -> None:
    """Loading one onto chips that leave out chip 0 can halt a TPU: see docs/tpu.md."""
    at_risk = any(
        all(chip.platform == "tpu" and chip.id for chip in mesh.devices.flat) for mesh in replicas
    )
    if at_risk and _folder_in_use():
        log.info("the compilation cache is off, since it is unsafe on a replica without chip 0")
        config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def compile_program(lowered: Lowered, name: str, model: MaskPredictor) -> Compiled:
    """Compiles the function of this name, which runs `model`, or loads it from the cache."""
    if not (folder := _folder_in_use()) or "://" in folder:
        return lowered.compile()
    if Path(folder) == cache_folder("programs"):  # A folder that the user named is theirs to tidy.
        _trim(Path(folder))
    if jax.process_index() and isinstance(model, Transformer):
        return _load_or_save(lowered, Path(folder), model)
    return _replace_if_damaged(lowered, Path(folder), name)


def _folder_in_use() -> str | None:
    return config.jax_compilation_cache_dir if config.jax_enable_compilation_cache else None


def _trim(folder: Path) -> None:
    """Deletes the programs that were read longest ago. JAX's own cap needs file locks."""
    with suppress(OSError):  # The folder is read-only, or another process is at the same work.
        entries = [(path.stat(), path) for path in folder.iterdir() if path.is_file()]
        entries.sort(key=lambda entry: max(entry[0].st_atime, entry[0].st_mtime), reverse=True)
        totals = accumulate(status.st_size for status, _ in entries)
        for total, (_, path) in zip(totals, entries, strict=True):
            if total > CACHE_BYTES:
                path.unlink()


def _replace_if_damaged(lowered: Lowered, folder: Path, name: str) -> Compiled:
    """Left alone, JAX warns of a damaged entry at every start, and never overwrites it."""
    entries = list(folder.glob(f"jit_{name}-*-cache"))
    if not (entries and os.access(folder, os.W_OK)):
        return lowered.compile()
    raised_before = config.jax_raise_persistent_cache_errors
    config.update("jax_raise_persistent_cache_errors", True)
    try:
        return lowered.compile()
    except Exception as error:  # The decompressor's or XLA's. A fault in the program comes again.
        if is_out_of_memory(error):
            raise
    finally:
        if not raised_before:  # Replicas compile side by side, so another may have set it.
            config.update("jax_raise_persistent_cache_errors", False)
    for entry in entries:  # JAX does not tell which of this function's entries it read.
        entry.unlink(missing_ok=True)
    compiled = lowered.compile()
    log.info("a compiled program in %s was damaged, and is made anew", folder)
    return compiled


def _load_or_save(lowered: Lowered, folder: Path, model: Transformer) -> Compiled:
    """JAX lets only host 0 write to the cache, but hosts share no disk, so the rest keep theirs."""
    mesh = mesh_of(model)
    devices = list(mesh.devices.flat) if mesh else jax.local_devices()[:1]
    setup = [environment(), platform.node(), devices, devices[0].client.platform_version]
    setup += [model.hardware, os.getenv("XLA_FLAGS"), os.getenv("LIBTPU_INIT_ARGS")]
    path = folder / f"{hashlib.sha256(f'{setup}{lowered.as_text()}'.encode()).hexdigest()}-host"
    with suppress(Exception):  # It is missing or damaged.
        trees = lowered.in_tree, lowered.out_tree
        return deserialize_and_load(path.read_bytes(), *trees, execution_devices=devices)
    # On a CPU, a program that JAX loaded from its cache no longer runs once it is saved again.
    # Naming an option, at its default, gives a key that host 0 never writes.
    compiled = lowered.compile({"xla_embed_ir_in_executable": False})
    with suppress(Exception), replacing(path) as new:  # A full disk, or a callback in the program.
        new.write_bytes(serialize(compiled)[0])
    return compiled
