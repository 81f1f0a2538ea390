"""The process-wide JAX set-up that a command makes and the library never does."""

import os

import jax
import platformdirs
from jax._src import hardware_utils

from jax_slowfast.io.terminal import notice

GPU_SHARE = 0.92


def prepare_jax() -> None:
    """Uses most of a GPU and keeps compiled programs on disk, unless the user has chosen."""
    # JAX's own 75% of a 24 GB card leaves an 8B model little room for a cache.
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jax_slowfast") / "programs"
        jax.config.update("jax_compilation_cache_dir", str(folder))


def note_idle_accelerator() -> None:
    """Says so if the machine has an accelerator that JAX lacks the plugin for."""
    if jax.default_backend() != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    has_tpu, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if has_tpu or (hardware_utils.has_visible_nvidia_gpu() and not gpu_hidden):
        device, extra = ("a TPU", "tpu") if has_tpu else ("an NVIDIA GPU", "cuda")
        notice(
            f"note: this machine has {device}, but JAX runs on the CPU: install the {extra} extra "
            f"(pip install '.[{extra}]' in the clone), or set JAX_PLATFORMS=cpu"
        )
