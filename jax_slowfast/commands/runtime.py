"""The process-wide JAX set-up that a command makes and the library never does."""

import os
import platform
from importlib.metadata import version
from typing import Any

import jax
import platformdirs

import jax_slowfast


def prepare_jax() -> None:
    """Keeps compiled programs on disk for the next run, unless the user has chosen otherwise."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jax_slowfast") / "programs"
        jax.config.update("jax_compilation_cache_dir", str(folder))


def environment() -> dict[str, Any]:
    """The device and the versions, for a run's record."""
    packages = {name: version(name) for name in ("jax", "jaxlib", "flax", "transformers")}
    return {
        "device": jax.devices()[0].device_kind,
        "versions": {
            "jax_slowfast": jax_slowfast.__version__,
            "python": platform.python_version(),
            **packages,
        },
    }
