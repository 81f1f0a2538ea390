"""Fast sampling of masked diffusion language models in JAX."""

import importlib as _importlib
import pathlib as _pathlib
import sys as _sys
import typing as _typing
from importlib.machinery import PathFinder as _PathFinder

# These register their names and settings, which `Settings` is made from. They do not load JAX.
from jax_slowfast import caches, samplers  # noqa: F401

__version__ = "0.3.0"


class _CheckoutFinder:
    """`convert` and `configs` install inside this package, but a checkout keeps them beside it."""

    def find_spec(self, name: str, *_: _typing.Any) -> _typing.Any:
        if name in ("jax_slowfast.convert", "jax_slowfast.configs"):
            return _PathFinder.find_spec(name, [str(_pathlib.Path(__file__).parents[1])])
        return None


if not (_pathlib.Path(__file__).parent / "configs").is_dir():
    _sys.meta_path.append(_CheckoutFinder())

# The names are in `api`, and are looked up late so that a command's --help need not wait for JAX.
if _typing.TYPE_CHECKING:
    from jax_slowfast.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> _typing.Any:
        # The import system asks for submodules and dunder names too.
        if name == "__all__" or not (name.startswith("_") or _is_submodule(name)):
            api = _importlib.import_module("jax_slowfast.api")
            if name in (*api.__all__, "__all__"):
                return getattr(api, name)
        raise AttributeError(f"module 'jax_slowfast' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]

    def _is_submodule(name: str) -> bool:
        from importlib.util import find_spec

        return find_spec(f"jax_slowfast.{name}") is not None
