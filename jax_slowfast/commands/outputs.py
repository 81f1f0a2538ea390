"""Where result rows go. Each is kept as it finishes, and all end up in the input's order."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from jax_slowfast.errors import InputError


class Sink(Protocol):
    def add(self, index: int, row: dict[str, Any]) -> None: ...

    def close(self, *, complete: bool) -> None: ...


class StandardOutput:
    """Prints each row as soon as those before it are out."""

    def __init__(self) -> None:
        self._waiting: dict[int, bytes] = {}
        self._next = 0

    def add(self, index: int, row: dict[str, Any]) -> None:
        self._waiting[index] = _line(row)
        while self._next in self._waiting:
            sys.stdout.buffer.write(self._waiting.pop(self._next))
            self._next += 1
        sys.stdout.buffer.flush()

    def close(self, *, complete: bool) -> None:
        sys.stdout.buffer.writelines(line for _, line in sorted(self._waiting.items()))
        sys.stdout.buffer.flush()


class ResultFile:
    """Appends rows as they finish, so that a killed run loses none, and sorts them at the end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[int, int] = {}
        """Where the line of each finished input row starts."""
        self._end = 0

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def earlier_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The rows of an earlier run, each with its offset, up to a last line that was torn."""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and line.startswith(b'{"id": '[: len(line)]):
                    return
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                if isinstance(row, dict) and {"id", "finish_reason", "fingerprint"} <= row.keys():
                    yield self._end, row
                elif line.strip():
                    raise InputError(
                        f"cannot resume: {self.path}, line {number} is not a result row"
                    )
                self._end += len(line)

    def keep(self, index: int, offset: int) -> None:
        self._offsets[index] = offset

    def add(self, index: int, row: dict[str, Any]) -> None:
        line = _line(row)
        with self.path.open("ab") as file:
            # Only now do the overwritten rows, or a torn line, go.
            file.truncate(self._end)
            file.write(line)
        self._offsets[index] = self._end
        self._end += len(line)

    def close(self, *, complete: bool) -> None:
        if not complete:
            return
        target = self.path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
            ordered = Path(folder, "ordered")
            with target.open("rb") as source, ordered.open("wb") as file:
                for _, offset in sorted(self._offsets.items()):
                    source.seek(offset)
                    file.write(source.readline())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(target, ordered)
            ordered.replace(target)


def check_writable(path: Path, flag: str, others: dict[str, Path | None]) -> None:
    """Refuses, before any work, a file that cannot be written or that the run needs otherwise."""
    for role, other in others.items():
        if other and _same_file(path, other):
            raise InputError(f"{flag} {path} is also the {role}")
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {flag} {path}: it is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {flag} {path}: it is read-only")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write {flag} {path}: {error.strerror}") from None


def _same_file(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def _line(row: dict[str, Any]) -> bytes:
    # As ASCII, so that no control code or line separator in a text acts as one.
    return json.dumps(row).encode() + b"\n"
