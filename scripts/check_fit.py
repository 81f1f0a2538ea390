"""Compiles the engine's loop at full size for a device that is not here, and prints its memory.

It needs the `tpu` or the `cuda` extra. Run it with no network, since the TPU library would look
for a cloud's metadata server:

    unshare -rn python scripts/check_fit.py v6e

With --estimate it compiles nothing and needs no extra: it prints what the product plans for.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import os
import re
import sys
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from shapes import SHAPES

from jax_slowfast.commands.runtime import GPU_SHARE
from jax_slowfast.decoding.recipe import ACCELERATOR_ROWS, Recipe
from jax_slowfast.devices.plan import GIB, Plan, bytes_on_a_device
from jax_slowfast.engine.scheduler import bytes_needed
from jax_slowfast.engine.slots import Slots
from jax_slowfast.models.interface import Conventions
from jax_slowfast.passes import MOST_LANES
from jax_slowfast.settings import Settings
from jax_slowfast.tables import print_table

PROMPT, RESPONSE = 1536, 1024
MOST_ROWS = 256
CACHES = {
    "none": Settings(),
    "dllm": Settings(cache="dllm"),
    "prefix": Settings(cache="prefix", block_length=32),
    "dual": Settings(cache="dual", block_length=32),
    "rolling": Settings(cache="rolling", block_length=32, suffix_window=32),
    "drafts": Settings(cache="dual", block_length=32, speculate=4),
}
RTX_4090 = """
platform_name: "CUDA"
device_description_str: "NVIDIA GeForce RTX 4090"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 8 minor: 9 }
  device_memory_size: 25769803776
  memory_bandwidth: 1008000000000
  l2_cache_size: 75497472
  clock_rate_ghz: 2.52
  core_count: 128
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 1536
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 101376
  shared_memory_per_core: 102400
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


class Target(NamedTuple):
    gib: float
    """What a program may use of each device."""
    chips: int = 1
    accelerator_type: str = ""
    topology: str = ""

    def devices(self) -> list[Any]:
        if not self.topology:
            found = topologies.get_topology_desc(
                "4090", "cuda", target_config=RTX_4090, topology="1x1x1"
            )
            return found.devices
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=self.accelerator_type,
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
            TPU_LOG_DIR="disabled",
        )
        return topologies.get_topology_desc(self.topology, "tpu").devices[: self.chips]


TARGETS = {
    "4090": Target(23.5 * GPU_SHARE),
    "v6e": Target(31.25, 1, "v6e-4", "v6e:2x2"),
    "v5p": Target(95, 1, "v5p-8", "v5p:2x2x1"),
    "v5e": Target(15.75, 1, "v5litepod-4", "v5e:2x2"),
    "v5e-4": Target(15.75, 4, "v5litepod-4", "v5e:2x2"),
}


def whole_copies(program: str, arrays: Any) -> int:
    """Counts the program's copies, in main memory, of anything shaped like one of the arrays."""
    shapes = {
        ",".join(map(str, array.sharding.shard_shape(array.shape)))
        for array in jax.tree.leaves(arrays)
        if array.size > 2**22
    }
    # Inside a fusion a copy is only a way of reading, and S(1) is a TPU's on-chip memory.
    unfused = re.sub(r"(?ms)^%?\S*(fus|wrapped).*?^}", "", program)
    copies = re.findall(r"= \w+\[([\d,]+)\](\S*) (?:copy|transpose)\(", unfused)
    return sum(shape in shapes and "S(1)" not in layout for shape, layout in copies)


def full_size(plan: Plan, cache: str, shifted: bool, batch: int | None = None) -> Slots:
    """By default the batch is the largest that the product would run."""
    settings = CACHES[cache].override({"gen_length": RESPONSE})
    recipe = Recipe.build(settings, Conventions(mask_id=1, end_ids=(0,), shifted=shifted))
    recipe = recipe.replace(turn_rows=ACCELERATOR_ROWS, head_rows=ACCELERATOR_ROWS)
    batch = batch or max(1, min(MOST_ROWS, plan.largest_batch(recipe, PROMPT)))
    return Slots(plan.models[0], recipe, PROMPT, batch)


def estimate(plan: Plan, slots: Slots) -> dict[str, Any]:
    planned = plan.bytes_needed(slots.recipe, PROMPT)(slots.count)
    return {
        "batch": slots.count,
        "weights": plan.weight_bytes / GIB,
        "store": bytes_on_a_device(slots.store) / GIB,
        "planned": planned / GIB,
        "check": "too large" if planned > plan.capacity else "ok",
    }


def measure(plan: Plan, slots: Slots) -> dict[str, Any]:
    """The estimate, with the compiler's figures beside it."""
    program = slots.compile()
    memory: Any = program.memory_analysis()
    total = bytes_needed(program)
    planned = estimate(plan, slots)
    del planned["check"]
    # A part of the store with few lanes looks just like a turn's own keys.
    parts = [part for part in jax.tree.leaves(slots.store) if part.shape[0] > MOST_LANES]
    row_store = bytes_on_a_device(slots.store) / slots.count
    faults = {
        "too large": total > plan.capacity,
        "over the plan": total / GIB > planned["planned"],
        "store not donated": memory.alias_size_in_bytes < bytes_on_a_device(slots.store),
        # Activations are well under 1 GiB, except at a large batch.
        "a row's store": slots.count <= MOST_LANES and GIB < row_store < memory.temp_size_in_bytes,
        "copies": whole_copies(program.as_text() or "", [plan.models[0], parts]),
    }
    return {
        **planned,
        "temporary": memory.temp_size_in_bytes / GIB,
        "total": total / GIB,
        "check": ", ".join(fault for fault, found in faults.items() if found) or "ok",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("target", choices=TARGETS)
    add("--shapes", nargs="+", choices=SHAPES, default=["llada-8b", "dream-7b"])
    add("--caches", nargs="+", choices=CACHES, default=list(CACHES))
    add("--quantize", choices=["int8"])
    add("--batch-size", type=int, help=f"(default: the largest, up to {MOST_ROWS})")
    add("--quick", action="store_true", help="have the TPU's compiler spend less effort on speed")
    add("--estimate", action="store_true", help="print the plan alone, and compile nothing")
    arguments = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    if arguments.quick:
        jax.config.update("jax_exec_time_optimization_effort", -1.0)
    target, verdicts = TARGETS[arguments.target], set()
    jax.config.update("jax_num_cpu_devices", target.chips)

    def row(shape: str, cache: str) -> dict[str, Any]:
        plan = Plan.choose(
            dataclasses.replace(SHAPES[shape], int8=bool(arguments.quantize)),
            dtype="bfloat16",
            mesh=f"model={target.chips}",
            devices=jax.devices() if arguments.estimate else target.devices(),
            capacity=int(target.gib * GIB),
        )
        slots = full_size(plan, cache, shape == "dream-7b", arguments.batch_size)
        figures = (estimate if arguments.estimate else measure)(plan, slots)
        verdicts.add(figures["check"])
        return {"model": shape, "cache": cache, **figures}

    print_table(itertools.starmap(row, itertools.product(arguments.shapes, arguments.caches)))
    return int(verdicts != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
