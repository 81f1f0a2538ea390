"""Lets only one process at a time write an output."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from jax_slowfast.errors import InputError

HELD = ExitStack()
"""The locks of the running command, which lets them go when it ends."""


def lock_beside(path: Path) -> Path:
    """A file of its own, since an output is replaced by renaming."""
    target = path.resolve()
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:10]
    return target.with_name(f".slowfast-{digest}.lock")


@contextmanager
def locked(file: Path, output: str) -> Iterator[None]:
    """The system holds the lock, so a file that a killed run leaves behind blocks nothing."""
    lock = filelock.FileLock(file, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another run is writing {output}: wait for it to end, or choose another output"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release()
