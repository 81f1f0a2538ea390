"""The device and the versions, for a run's record."""

import platform
from importlib.metadata import version
from typing import Any

import jax

import jax_slowfast


def environment() -> dict[str, Any]:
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
