"""Where result rows go. Each is kept as it finishes, and all end up in the input's order."""

import json
import sys
from collections.abc import Iterator
from typing import Any, Protocol

from jax_slowfast.errors import InputError
from jax_slowfast.io.files import OutputFile, replacing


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

    def __init__(self, file: OutputFile) -> None:
        self.file, self.path = file, file.path
        self._offsets: dict[int, int] = {}
        """Where the line of each finished input row starts."""
        self._end = 0

    def earlier_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The rows of an earlier run, each with its offset, up to a last line that was torn."""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                ours = (
                    isinstance(row, dict) and {"id", "finish_reason", "fingerprint"} <= row.keys()
                )
                begun = row is None and line.startswith(b'{"id": '[: len(line)])
                if not line.endswith(b"\n") and (ours or begun):
                    return
                if ours:
                    yield self._end, row
                elif line.strip():
                    raise InputError(
                        f"cannot resume: {self.file.name}, line {number} is not a result row"
                    )
                self._end += len(line)

    def keep(self, index: int, offset: int) -> None:
        self._offsets[index] = offset

    def add(self, index: int, row: dict[str, Any]) -> None:
        line = _line(row)
        try:
            with self.path.open("ab") as file:
                # Only now do the overwritten rows, or a torn line, go.
                file.truncate(self._end)
                file.write(line)
        except OSError as error:
            raise InputError(
                f"cannot write {self.file.name}: {error.strerror}; "
                "the finished rows are kept, for --resume"
            ) from None
        self._offsets[index] = self._end
        self._end += len(line)
        self.file.publish(only_if_due=True)

    def close(self, *, complete: bool) -> None:
        if complete:
            self._sort()
        self.file.publish()

    def _sort(self) -> None:
        with replacing(self.path) as new, self.path.open("rb") as source, new.open("wb") as file:
            for _, offset in sorted(self._offsets.items()):
                source.seek(offset)
                file.write(source.readline())


def _line(row: dict[str, Any]) -> bytes:
    # As ASCII, so that no control code or line separator in a text acts as one.
    return json.dumps(row).encode() + b"\n"
