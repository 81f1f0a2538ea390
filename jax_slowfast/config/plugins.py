"""Imports the user's code when asked to, and tells one version of it from another."""

import hashlib
import importlib
import inspect
import os
import runpy
import sys
import sysconfig
import traceback
import uuid
from pathlib import Path
from typing import Any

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
    theirs = [frame for frame in frames if not frame.filename.startswith((*libraries, "<frozen"))]
    place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return kind + str(error).partition("\n")[0][:400] + place


def wrong_result(method: Any, expected: str) -> InputError:
    """For a method of the user's that has already returned, so that no traceback has its line."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    place = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
    return InputError(f"{method.__name__}{place} must give {expected}")


def code_digest(cls: Any, registered_in: str) -> str:
    """Of the files that define and register a class or function, and their imports, or random."""
    bases = (base.__module__ for base in getattr(cls, "__mro__", ())[1:])
    modules = [
        registered_in,
        cls.__module__,
        *(m for m in bases if m not in sys.stdlib_module_names),
    ]
    lines = []
    for name in dict.fromkeys(name for name in modules if not name.startswith("jax_slowfast.")):
        module = sys.modules.get(name)
        if not (file := Path(getattr(module, "__file__", None) or "")).is_file():
            return uuid.uuid4().hex
        package = getattr(module, "__package__", None) or ""
        within = file.parents[package.count(".")]
        is_loose = within == Path(sysconfig.get_path("purelib"))  # Among all that is installed.
        # As lines, so that a checkout with other line endings is the same code.
        files = [file] if is_loose else with_its_imports(file, within)
        lines += [path.read_bytes().splitlines() for path in files]
    return hashlib.sha256(repr([cls.__qualname__, lines]).encode()).hexdigest()
