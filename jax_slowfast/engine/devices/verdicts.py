"""Tries each kernel the first time that a device and a JAX version meet it, and keeps the verdict.

A kernel that does not compile, does not agree or ends its process gives way to the portable one.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import pickle
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jax_slowfast.errors import is_out_of_memory
from jax_slowfast.io.files import replacing
from jax_slowfast.io.folders import cache_folder
from jax_slowfast.io.locks import acquired
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels import trials
from jax_slowfast.models.narrow.products import NARROW_KERNEL

FORMAT_VERSION = 1
LOOPS_IN_GRAPHS = "loops in CUDA graphs"
"""Only the device check gives a verdict on this."""
TRIAL_SECONDS = 300
UNFINISHED = "its trial crashed or never ended"
BUSY = "the device had no memory free for its trial"
REPLY = "fault: "
"""Starts the lines by which a trial's process tells how far it got."""

log = logging.getLogger(__name__)


class Verdict:
    """On one subject, for one kind of device, its runtime, JAX and this package's kernels."""

    def __init__(self, device: Any, *subject: object) -> None:
        self._setup = [device.device_kind, device.client.platform_version, jaxlib.__version__]
        self._setup += [jax.__version__, _kernels_digest(), *map(str, subject)]
        name = hashlib.sha256(json.dumps([FORMAT_VERSION, self._setup]).encode()).hexdigest()
        self.path = cache_folder("verdicts") / f"{name[:16]}.json"

    def read(self) -> str | None:
        """The fault, which is empty after a pass, or None if there is no verdict."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads(self.path.read_bytes())["fault"])
        return None

    def write(self, fault: str) -> None:
        """Where the folder cannot be written, every run has its own trial."""
        entries = {"format_version": FORMAT_VERSION, "setup": self._setup, "fault": fault}
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as new:
                new.write_text(json.dumps(entries, indent=2) + "\n")

    def forget(self) -> None:
        with suppress(OSError):
            self.path.unlink()


@cache  # So that a process says it once.
def vetted(hardware: Hardware, sizes: Architecture, dtype: str, device: Any) -> Hardware:
    """The hardware, as far as it was found to work for such a model."""
    if hardware.platform == "gpu":
        hardware = replace(hardware, loops_in_graphs=Verdict(device, LOOPS_IN_GRAPHS).read() == "")
    if hardware.kernel == "portable" or dtype != "bfloat16":
        return hardware
    shard = _on_one_device(sizes, hardware.shards)
    alone = replace(hardware, mesh=None)
    rejected = set()
    for kernel in trials.trials_for(hardware, sizes):
        verdict = _verdict_on(kernel, shard, device)
        if fault := _judged(verdict, kernel, alone, shard, device):
            rejected.add(kernel)
            advice = f"; delete {verdict.path} to try it again" if verdict.path.exists() else ""
            message = "the kernel for %s fails on this device (%s), so a slower one is used%s"
            log.warning(message, kernel, fault, advice)
    return replace(hardware, rejected=frozenset(rejected))


def _on_one_device(sizes: Architecture, shards: int) -> Architecture:
    def share(count: int) -> int:
        return max(1, count // shards)

    layers = (replace(spec, kv_heads=share(sizes.of_layer(spec).kv_heads)) for spec in sizes.layers)
    heads, kv_heads = share(sizes.heads), share(sizes.kv_heads)
    return replace(
        sizes, heads=heads, kv_heads=kv_heads, head_dim=sizes.head_size, layers=tuple(layers)
    )


def _verdict_on(kernel: str, sizes: Architecture, device: Any) -> Verdict:
    kinds = ((sizes.of_layer(spec), spec.window or 0) for spec in sizes.layers)
    shape = sorted({(kind.heads, kind.kv_heads, kind.head_size, window) for kind, window in kinds})
    formats = sorted({str(format) for _, format in sizes.formats})
    products = {"experts": (sizes.width, sizes.experts, formats), NARROW_KERNEL: formats}
    return Verdict(device, kernel, products.get(kernel, shape))


def _judged(
    verdict: Verdict, kernel: str, hardware: Hardware, sizes: Architecture, device: Any
) -> str:
    if (fault := verdict.read()) is not None and fault != UNFINISHED:
        return fault
    with ExitStack() as stack:
        # Another process may be in the middle of this trial, or may have been killed in it.
        with suppress(OSError):
            stack.callback(acquired(verdict.path.with_suffix(".lock"), TRIAL_SECONDS).release)
        if (fault := verdict.read()) is not None:
            return fault
        log.info("trying the kernel for %s, which is new to this device", kernel)
        if hardware.platform == "gpu":  # A TPU serves only one process.
            fault = _try_in_another_process(kernel, hardware, sizes, device)
        if fault is None:
            verdict.write(UNFINISHED)  # For the next run to find, if the trial ends this one.
            try:
                fault = _try(kernel, hardware, sizes, device)
            except KeyboardInterrupt:
                verdict.forget()
                raise
        if fault == BUSY:
            verdict.forget()
        else:
            verdict.write(fault)
        return fault


def _try(kernel: str, hardware: Hardware, sizes: Architecture, device: Any) -> str:
    try:
        with jax.core.eval_context(), jax.default_device(device):
            for case, error in trials.trials_for(hardware, sizes)[kernel](hardware, sizes):
                if error > trials.TOLERANCE:
                    return f"with {case}, it is off by {error:.2g}"
    except Exception as error:  # A compiler can raise anything.
        # XLA has one status for a full device and for a kernel that is too large for the chip.
        if is_out_of_memory(error) and not re.search("(?i)shared memory|vmem", str(error)):
            return BUSY
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return ""


def _try_in_another_process(
    kernel: str, hardware: Hardware, sizes: Architecture, device: Any
) -> str | None:
    """A bad address would leave this process's GPU unusable. None if no other can reach it."""
    trial = pickle.dumps((kernel, hardware, sizes, device.local_hardware_id))
    changes = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-u", "-m", __name__]
    try:
        said: bytes | None = subprocess.run(
            command,
            input=trial,
            env=os.environ | changes,
            capture_output=True,
            timeout=TRIAL_SECONDS,
        ).stdout
    except subprocess.TimeoutExpired as error:
        said = error.stdout
    replies = re.findall(rf"(?m)^{REPLY}(.*)$", (said or b"").decode(errors="replace"))
    return replies[-1].strip() if replies else None


@cache
def _kernels_digest() -> str:
    files = sorted(Path(trials.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


if __name__ == "__main__":
    kernel, hardware, sizes, number = pickle.load(sys.stdin.buffer)
    (device,) = (gpu for gpu in jax.local_devices() if gpu.local_hardware_id == number)
    print(REPLY + UNFINISHED)
    print(REPLY + _try(kernel, hardware, sizes, device))
