"""Imports the user's code when asked to, and tells one version of it from another."""

import hashlib
import importlib
import os
import runpy
import sys
import sysconfig
import traceback
import uuid
from pathlib import Path

from jax_slowfast.errors import InputError
from jax_slowfast.io.sources import with_its_imports
from jax_slowfast.io.text import expanded


def load_plugin(name: str | os.PathLike[str]) -> None:
    """Runs a file, which may import those beside it, or imports a module, which may be local."""
    name = os.fspath(name)
    is_file = name.lower().endswith(".py") or not all(map(str.isidentifier, name.split(".")))
    if is_file and not expanded(name).is_file():
        raise InputError(f"the plugin {name!r} is neither a file nor a module's name")
    path = expanded(name).resolve()
    if (folder := str(path.parent)) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        if is_file:
            runpy.run_path(str(path), run_name=path.stem)
        else:
            importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import the plugin {name}: {described(error)}") from error


def described(error: BaseException) -> str:
    """One line for an error in the user's code, with the last line of theirs that it passed."""
    libraries = (*map(sysconfig.get_path, ["stdlib", "purelib"]), str(Path(__file__).parents[1]))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if not each.filename.startswith((*libraries, "<frozen"))]
    place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return kind + str(error).partition("\n")[0][:400] + place


def code_digest(cls: type) -> str:
    """Of the class's file, and those beside it that it imports. Without a file, it is random."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not (file and Path(file).is_file()):
        return uuid.uuid4().hex
    # As lines, so that a checkout with other line endings is the same code.
    lines = [each.read_bytes().splitlines() for each in with_its_imports(Path(file))]
    return hashlib.sha256(repr([cls.__qualname__, lines]).encode()).hexdigest()
