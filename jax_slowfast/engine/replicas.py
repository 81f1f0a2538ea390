"""A model on its devices: the replicas that the scheduler and the scorer run."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import jax

from jax_slowfast.decoding.kv_cache import KVCache
from jax_slowfast.engine.usage import Usage
from jax_slowfast.models.interface import MaskPredictor

QUIET_SECONDS = 1.0
"""Compiling is logged only if it takes longer than this. A cache hit usually does not."""

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Replica:
    model: MaskPredictor
    spare_cache: KVCache | None = None
    """The last batch's KV cache, if no batch has it now."""
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    """Waits for the device, so that other replicas go on meanwhile."""


class Engine:
    def __init__(self, *models: MaskPredictor, usage: Usage | None = None) -> None:
        self.replicas = [Replica(model) for model in models]
        self.usage = usage or Usage()

    def compile(
        self, title: str, traces: Mapping[Replica, Callable[[], jax.stages.Traced]]
    ) -> list[jax.stages.Compiled]:
        """Compiles a program for each replica, side by side, and says so if that is slow."""
        with self.usage.compiling():
            lowered = {replica: trace().lower() for replica, trace in traces.items()}
            programs = [replica.thread.submit(each.compile) for replica, each in lowered.items()]
            if wait(programs, QUIET_SECONDS).not_done:
                log.info("compiling %s; on a large model this takes a minute or two", title)
            return [program.result() for program in programs]


def peak_bytes(program: jax.stages.Compiled) -> int:
    """On one device, with the weights and the KV cache."""
    memory: Any = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes
