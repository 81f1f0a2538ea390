"""Works round two faults of JAX's compilation cache."""

import logging
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"

log = logging.getLogger(__name__)


def avoid_cached_programs_off_chip_0(replicas: Sequence[Mesh]) -> None:
    """Loading one onto chips that leave out chip 0 can halt a TPU: see docs/tpu.md."""
    config: Any = jax.config
    at_risk = any(
        all(chip.platform == "tpu" and chip.id for chip in each.devices.flat) for each in replicas
    )
    if at_risk and config.jax_enable_compilation_cache and config.jax_compilation_cache_dir:
        log.info("the compilation cache is off, since it is unsafe on a replica without chip 0")
        config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def replace_damaged_programs() -> None:
    """JAX warns of a damaged entry and compiles anew, but never overwrites a file that exists."""
    warnings.filterwarnings("always", UNREADABLE)
    if getattr(warnings.showwarning, "func", None) is not _show_or_delete:
        warnings.showwarning = partial(_show_or_delete, warnings.showwarning)


def _show_or_delete(show: Callable[..., None], message: Any, *rest: Any, **options: Any) -> None:
    config: Any = jax.config
    found, folder = re.match(UNREADABLE, str(message)), config.jax_compilation_cache_dir
    # The warning names the function and not the entry, so all of that function's go.
    entries = list(Path(folder).glob(f"{found[1]}-*-cache")) if found and folder else []
    try:
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        entries = []
    if entries:
        log.info("a compiled program in %s was damaged, and is made anew", folder)
    else:
        show(message, *rest, **options)
