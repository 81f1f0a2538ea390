"""Devices that a compiler can target although they are not here."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jax_slowfast.engine.memory import GIB, GPU_SHARE, MemoryPlan
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import GPU, TPU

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

    def plan(self, architecture: Architecture, *, compiles: bool = True) -> MemoryPlan:
        """Without the compiler, CPU devices stand in."""
        plan = MemoryPlan.choose(
            architecture,
            dtype="bfloat16",
            mesh=f"model={self.chips}",
            devices=self._devices() if compiles else jax.devices(),
            capacity=int(self.gib * GIB),
        )
        hardware = TPU if self.topology else GPU
        return replace(plan, hardware=hardware.running(architecture, plan.replicas[0]))

    def _devices(self) -> list[Any]:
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
