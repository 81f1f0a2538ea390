"""The process-wide JAX set-up that a command makes and the library never does."""

import os
import platform
from importlib.metadata import version
from typing import Any

import jax
import platformdirs

import jax_slowfast

GPU_SHARE = 0.92


def prepare_jax() -> None:
    """Uses most of a GPU and keeps compiled programs on disk, unless the user has chosen."""
    # JAX's own 75% of a 24 GB card leaves an 8B model little room for a cache.
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jax_slowfast") / "programs"
        jax.config.update("jax_compilation_cache_dir", str(folder))


def environment() -> dict[str, Any]:
    """The device and the versions, for a run's record."""
    packages = {name: version(name) for name in ("jax", "jaxlib", "flax", "transformers")}
    return {
        "device": jax.local_devices()[0].device_kind,
        "hosts": jax.process_count(),
        "versions": {
            "jax_slowfast": jax_slowfast.__version__,
            "python": platform.python_version(),
            **packages,
        },
    }
