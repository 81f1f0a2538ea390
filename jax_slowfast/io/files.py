"""The files that a command is given, which may be pipes or lie in a bucket."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jax_slowfast.errors import InputError
from jax_slowfast.io import gcs, locks

UPLOAD_SECONDS = 10
"""The least time between uploads of a file that is still growing."""


def readable(name: str, scratch: Path) -> Path:
    """A local file with the content of `name`, which can be read more than once."""
    path = Path(name)
    if not (name == "-" or gcs.is_remote(name) or path.is_fifo()):
        return path
    copy = Path(tempfile.mkdtemp(dir=scratch), path.name)
    if gcs.is_remote(name):
        gcs.download(name, copy)
    else:
        with copy.open("wb") as file, sys.stdin.buffer if name == "-" else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, file)
    return copy


class OutputFile:
    """A file to write at `path`. For a bucket that is a local copy, which `publish` uploads."""

    def __init__(self, name: str, scratch: Path) -> None:
        self.name, self.remote = name, gcs.is_remote(name)
        self.path = Path(tempfile.mkdtemp(dir=scratch), "copy") if self.remote else Path(name)
        self._due = 0.0
        self._revision = gcs.revision(name) if self.remote else None
        if self._revision:
            gcs.download(name, self.path)

    def check(self, flag: str, others: dict[str, str | None]) -> None:
        """Refuses a file that cannot be written, or that this run or another needs. Locks it."""
        for role, other in others.items():
            if other and _same_file(Path(self.name), Path(other)):
                raise InputError(f"{flag} {self.name} is also the {role}")
        if self.remote:
            gcs.check_writable(self.name)
        cannot = f"cannot write {flag} {self.name}"
        if (
            self.name == "-"
            or self.name.endswith("/")
            or (self.path.exists() and not self.path.is_file())
        ):
            raise InputError(f"{cannot}: it is not a regular file")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise InputError(f"{cannot}: it is read-only")
        try:
            tempfile.TemporaryFile(dir=self.path.resolve().parent).close()
        except OSError as error:
            raise InputError(f"{cannot}: {error.strerror}") from None
        locks.HELD.enter_context(locks.locked(locks.lock_beside(self.path), self.name))

    def check_replaceable(self, flag: str, kind: str, opening: bytes) -> None:
        """Refuses a file that is not blank and does not start with the pattern `opening`."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            if not re.match(rb"\s*\Z|" + opening, file.read(200)):
                raise InputError(f"{flag} {self.name} exists and holds no {kind}: choose another")

    def publish(self, *, only_if_due: bool = False) -> None:
        began = time.monotonic()
        if self.remote and self.path.exists() and not (only_if_due and began < self._due):
            # A bucket has no lock that a preempted host would let go, so the later writer yields.
            if gcs.revision(self.name) != self._revision:
                raise InputError(
                    f"another run is writing {self.name}: wait for it to end, and add --resume"
                )
            gcs.upload(self.path, self.name)
            self._revision = gcs.revision(self.name)
            # An object is replaced whole, so a long file goes up less often.
            self._due = began + max(UPLOAD_SECONDS, 20 * (time.monotonic() - began))

    def write(self, text: str) -> None:
        with replacing(self.path) as new:
            new.write_text(text, encoding="utf-8")
        self.publish()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` whole or not at all."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
        yield (new := Path(folder, "new"))
        with new.open("ab") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)


def _same_file(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
