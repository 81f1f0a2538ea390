"""Lets only one process at a time write an output."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from jax_slowfast.errors import InputError

NO_LOCKS = errno.ENOLCK, errno.EOPNOTSUPP
HELD = ExitStack()
"""The locks of the running command, which lets them go when it ends."""


def lock_beside(path: Path) -> Path:
    """A file of its own, since an output is replaced by renaming."""
    target = path.resolve()
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:10]
    return target.with_name(f".slowfast-{digest}.lock")


@contextmanager
def locked(file: Path, output: str) -> Iterator[None]:
    """Refuses an output that another run is writing."""
    try:
        lock = acquired(file, seconds=0)
    except filelock.Timeout as error:
        by_file = error.lock_file != str(file)
        raise InputError(
            f"another run is writing {output}: wait for it to end, or choose another output"
            + (f"; if it was killed, delete {error.lock_file}" if by_file else "")
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release()


def acquired(file: Path, seconds: float) -> filelock.BaseFileLock:
    """The system holds the lock, so a file that a killed run leaves behind blocks nothing.

    Some NFS and Lustre mounts have no such locks. There the lock is a file that names its process.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(file, seconds)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        (lock := filelock.SoftFileLock(file.with_suffix(".held.lock"), seconds)).acquire()
    return lock


def advice_on_locks(error: Exception) -> str:
    """For an error from Hugging Face's libraries, which lock their cache themselves."""
    has_no_locks = isinstance(error, OSError) and error.errno in NO_LOCKS
    return "; that disk has no file locks, so set HF_HOME to a local one" if has_no_locks else ""
