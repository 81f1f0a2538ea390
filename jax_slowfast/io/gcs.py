"""`gs://` paths. The rest of the project works on local copies, which these functions keep."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from etils import epath

from jax_slowfast.errors import InputError
from jax_slowfast.io.folders import cache_folder


def is_remote(name: str) -> bool:
    return name.startswith("gs://")


def exists(name: str) -> bool:
    with _reaching(name) as path:
        return path.exists()


def revision(name: str) -> tuple[int, int] | None:
    """An object's size and time, which change when it is replaced."""
    with _reaching(name) as path:
        return ((stat := path.stat()).length, stat.mtime) if path.exists() else None


def check_writable(name: str) -> None:
    with _reaching(f"{name}.probe") as path:
        path.write_bytes(b"")
        path.unlink()


def download(name: str, local: Path) -> None:
    with _reaching(name) as path, path.open("rb") as source, local.open("wb") as target:
        shutil.copyfileobj(source, target)


def upload(local: Path, name: str) -> None:
    """Goes by another name, since an upload that is cut short still leaves an object."""
    with _reaching(f"{name}.partial") as path:
        with local.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        path.replace(name)


def upload_folder(folder: Path, name: str, *, first: str, last: str) -> None:
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: (file == last, file != first)):
        upload(folder / file, f"{name.rstrip('/')}/{file}")


def mirror(name: str, patterns: Sequence[str]) -> Path:
    """A cached copy of a remote folder's matching files. It starts anew when the folder changes."""
    with _reaching(name) as root:
        stats = dict(_files(root)) if root.is_dir() else {}
    if not stats:
        raise InputError(f"{name} holds no files, or you may not list them")
    listing = sorted((file, stat.length, stat.mtime) for file, stat in stats.items())
    digest = hashlib.sha256(repr((str(root), listing)).encode()).hexdigest()[:16]
    copy = cache_folder("buckets") / digest
    for file in stats:
        if any(fnmatchcase(file, pattern) for pattern in patterns) and not (copy / file).exists():
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=copy) as scratch:
                download(str(root / file), Path(scratch, "file"))
                Path(scratch, "file").replace(copy / file)
    return copy


def _files(folder: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    # A folder made in the Cloud console lists itself. An object named .. would leave the copy.
    for path in (path for path in folder.iterdir() if path != folder and path.name != ".."):
        if (stat := path.stat()).is_directory:
            yield from _files(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name, stat


@contextmanager
def _reaching(name: str) -> Iterator[Any]:
    try:
        yield epath.Path(name)
    except Exception as error:  # The storage client passes on its HTTP library's own errors.
        raise InputError(f"cannot use {name}: {type(error).__name__}: {error}") from None
