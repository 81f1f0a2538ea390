"""The engine's own program at a real model's size, made of shapes alone."""

from functools import cached_property
from typing import Any

import jax

from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.engine.batch.program import BatchShape, Program
from jax_slowfast.engine.devices.memory import GIB, MemoryPlan, bytes_on_a_device
from jax_slowfast.engine.devices.replicas import peak_bytes
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.gemma import GEMMA
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.modules import linears
from scripts.absent_devices.hlo import FREE, Module, is_blank

MOST_SEQUENCES = 256
LONG = Settings(sampler="slowfast", gen_length=1024)
CACHES = {
    "default": load_settings("default").override({"gen_length": LONG.gen_length}),
    "none": LONG,
    "dllm": LONG.override({"cache": "dllm"}),
    "prefix": LONG.override({"cache": "prefix", "block_length": 32}),
    "dual": LONG.override({"cache": "dual", "block_length": 32}),
    "rolling": LONG.override({"cache": "rolling", "block_length": 32, "suffix_window": 32}),
    "klass": Settings(sampler="klass", gen_length=256),
    "drafts": LONG.override({"cache": "dual", "block_length": 32, "speculate": 4}),
}
CAUSAL = {"exact": LONG.override({"sampler": "threshold"})}
RENOISING = {"exact": Settings(gen_length=LONG.gen_length)}


def conventions_for(architecture: Architecture) -> Conventions:
    if architecture.self_conditioning:
        return Conventions(
            mask_id=architecture.vocab_size,
            vocab_size=architecture.vocab_size,
            end_ids=(0,),
            causality=Causality.CANVASES,
            defaults={**GEMMA.defaults, "block_length": 256},
            signal_width=architecture.width,
        )
    if not (block := architecture.causal_block):
        return Conventions(mask_id=1, end_ids=(0,), shifted=architecture.shifted)
    causality, block = (Causality.TOKENS, 32) if block == 1 else (Causality.BLOCKS, block)
    return Conventions(
        mask_id=1, end_ids=(0,), causality=causality, defaults={"block_length": block}
    )


class FullSize:
    """By default the batch is the largest that the product would run."""

    def __init__(
        self,
        plan: MemoryPlan,
        settings: Settings,
        slots: int | None,
        context_width: int = 1536,
        most_slots: int = MOST_SEQUENCES,
        kernel_file: str = "",
    ) -> None:
        self._options = {"xla_gpu_kernel_cache_file": kernel_file} if kernel_file else None
        recipe = Recipe.build(settings, conventions_for(plan.architecture))
        self.plan, self.positions = plan, context_width + settings.gen_length
        self.slots = slots or max(1, min(most_slots, plan.largest_batch(recipe, context_width)))
        self.planned_bytes = plan.bytes_needed(recipe, context_width, self.slots)
        self.recipe, self.context_width = recipe, context_width
        self.program = Program(plan.models[0], recipe, BatchShape(self.slots, context_width))

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        traced = self.program.trace()
        # From jax 0.11, Pallas lowers a kernel for the default device.
        with jax.default_device(self.plan.replicas[0].devices[0]):
            return traced.lower().compile(self._options)

    @cached_property
    def module(self) -> Module:
        return Module(self.compiled.as_text() or "")

    @property
    def memory(self) -> Any:
        return self.compiled.memory_analysis()

    def faults(self) -> list[str]:
        total, cache = peak_bytes(self.compiled), bytes_on_a_device(self.program.cache)
        found = {
            "too large": total > self.plan.capacity,
            "over the plan": total > self.planned_bytes,
            "KV cache not donated": self.memory.alias_size_in_bytes < cache,
            # At a small batch, activations are well under 1 GiB.
            "temporaries outweigh a slot": self.slots <= 8
            and GIB < cache / self.slots < self.memory.temp_size_in_bytes,
            "copies": self.copies(),
            "widens weights": self.plan.platform == "gpu" and self.widenings(),
        }
        return [fault for fault, is_there in found.items() if is_there]

    def copies(self) -> int:
        """How many times the program copies a whole weight or array of the KV cache."""
        # S(1) is a TPU's on-chip memory. A blank buffer of activations can have a weight's shape.
        return sum(
            instruction.arrays[0].shape in self._large_shapes
            for computation in self.module.unfused()
            for instruction in computation.values()
            if instruction.kind in ("copy", "transpose") and "S(1)" not in instruction.type
            if not is_blank(computation, instruction.operands[0])
        )

    def widenings(self) -> int:
        """How many of XLA's kernels read 4-bit or FP8 codes, which it could only write out wide."""
        weights = (linear.weight for linear in linears(self.plan.models[0]).values())
        codes = {f"u8{list(w.sharding.shard_shape(w.shape))}".replace(" ", "") for w in weights}
        return sum(
            any(computation[name].type.partition("{")[0] in codes for name in kernel.operands)
            for computation in self.module.unfused()
            for kernel in computation.values()
            if kernel.kind not in {*FREE, "while", "conditional", "call"}
            if not kernel.is_kernel("narrow_product", "expert_product")
        )

    @cached_property
    def _large_shapes(self) -> set[tuple[int, ...]]:
        arrays = jax.tree.leaves([self.plan.models[0], self.program.cache])
        return {a.sharding.shard_shape(a.shape) for a in arrays if a.size > 2**20}
