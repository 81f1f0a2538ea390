"""A model on its devices: the replicas that the scheduler and the scorer run."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

import jax

from jax_slowfast.engine.devices.program_cache import compile_program
from jax_slowfast.engine.usage import Usage
from jax_slowfast.models.interface import MaskPredictor
from jax_slowfast.models.sharding import shape_of

QUIET_SECONDS = 1.0
"""Compiling is logged only if it takes longer than this. A cache hit usually does not."""

log = logging.getLogger(__name__)


class Replica:
    def __init__(self, model: MaskPredictor) -> None:
        self.model = model
        self.weights, self._structure = jax.tree.flatten(model)
        self.spare_cache: list[jax.Array] = []
        """The last batch's KV cache, if no batch has it now."""
        self.thread = ThreadPoolExecutor(1)
        """Calls the programs, in order. On a GPU a call lasts as long as its loop does."""
        self.fetcher = ThreadPoolExecutor(1)
        """Waits for a call's results, while the next call is made."""

    @cached_property
    def signature(self) -> Hashable:
        """What two replicas must share to run one compiled program."""
        return self._structure, tuple(map(shape_of, self.weights))

    def take_spare_cache(self, shapes: Sequence[jax.ShapeDtypeStruct] = ()) -> list[jax.Array]:
        """Gives it if it has these shapes, and otherwise frees it."""
        self.fetcher.submit(lambda: None).result()  # The last batch may have a call queued.
        spare, self.spare_cache = self.spare_cache, []
        ours, theirs = ([(a.shape, a.dtype) for a in arrays] for arrays in (spare, shapes))
        return spare if ours == theirs else []


class Replicas(list[Replica]):
    def __init__(self, *models: MaskPredictor, usage: Usage | None = None) -> None:
        super().__init__(map(Replica, models))
        self.usage = usage or Usage()

    def compile(
        self, title: str, traces: Mapping[Replica, Callable[[], jax.stages.Traced]]
    ) -> list[jax.stages.Compiled]:
        """Compiles a program for each replica, side by side, and says so if that is slow."""
        with self.usage.compiling():
            for replica in traces:  # A GPU's autotuner needs room for a copy of each input.
                replica.take_spare_cache()
            programs = []
            for replica, trace in traces.items():
                traced = trace()
                arguments = traced.lower(), traced.fun_name, replica.model
                programs.append(replica.thread.submit(compile_program, *arguments))
            if wait(programs, QUIET_SECONDS).not_done:
                log.info("compiling %s; on a large model this takes a minute or two", title)
            return [program.result() for program in programs]


def peak_bytes(program: jax.stages.Compiled) -> int:
    """On one device, with the weights and the KV cache."""
    memory: Any = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes
