"""The process-wide JAX set-up that a command makes and the library never does."""

import os
from contextlib import suppress
from pathlib import Path

import jax

from jax_slowfast.engine.devices.memory import GPU_SHARE
from jax_slowfast.io.folders import cache_folder
from jax_slowfast.io.terminal import notice

SYSTEM = Path("/")
NVIDIA_FILES = ("dev/nvidia0", "dev/nvidiactl", "dev/dxg")
"""On Linux, in a container, and under WSL."""
TPU_PCI_IDS = {f"0x1ae0:0x00{chip}" for chip in ("27", "5e", "62", "63", "6f", "76")}
"""Google's vendor id, with the device ids of v3, v4, v5p, v5e, v6e and 7x."""


def prepare_jax() -> None:
    """Uses most of a GPU and keeps compiled programs on disk, unless the user has chosen."""
    # JAX's own 75% of a 24 GB card leaves an 8B model little room for a cache.
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("programs")))


def note_idle_accelerator() -> None:
    """Says so if the machine has an accelerator that JAX has no plugin for."""
    if jax.default_backend() != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    has_tpu = any(_pci_id(path) in TPU_PCI_IDS for path in SYSTEM.glob("sys/bus/pci/devices/*"))
    has_gpu = any((SYSTEM / name).exists() for name in NVIDIA_FILES)
    gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if has_tpu or (has_gpu and not gpu_hidden):
        device, extra = ("a TPU", "tpu") if has_tpu else ("an NVIDIA GPU", "cuda")
        notice(
            f"note: this machine has {device}, but JAX runs on the CPU: install the {extra} extra "
            f"(pip install '.[{extra}]' in the clone), or set JAX_PLATFORMS=cpu"
        )


def _pci_id(device: Path) -> str | None:
    with suppress(OSError):
        return ":".join((device / name).read_text().strip() for name in ("vendor", "device"))
    return None
