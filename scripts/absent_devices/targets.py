"""Devices that a compiler can target although they are not here."""

import os
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jax_slowfast.engine.devices.memory import GIB, GPU_SHARE, MemoryPlan
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import GPU, Hardware


class Card(NamedTuple):
    """An NVIDIA GPU, by its maker's figures."""

    name: str
    capability: str
    bytes: int
    bytes_per_second: float
    operations_per_second: float
    """Dense, in bfloat16, summed in float32."""
    l2_bytes: int
    gigahertz: float
    cores: int
    threads_per_core: int
    shared_bytes: int

    @property
    def description(self) -> str:
        """Without the versions, XLA would leave out CUDA graphs."""
        return f"""
        platform_name: "CUDA"
        device_description_str: "{self.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
          cuda_compute_capability {{ {self.capability} }}
          driver_version: "12.9.0"
          runtime_version: "12.9.0"
          device_memory_size: {self.bytes}
          memory_bandwidth: {self.bytes_per_second:.0f}
          l2_cache_size: {self.l2_bytes}
          clock_rate_ghz: {self.gigahertz}
          core_count: {self.cores}
          fpus_per_core: 128
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {self.threads_per_core}
          registers_per_block_limit: 65536
          registers_per_core_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {self.shared_bytes - 1024}
          shared_memory_per_core: {self.shared_bytes}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
        """


RTX_4090 = Card(
    name="NVIDIA GeForce RTX 4090",
    capability="major: 8 minor: 9",
    bytes=24 * GIB,
    bytes_per_second=1.008e12,
    operations_per_second=165.2e12,
    l2_bytes=72 * 2**20,
    gigahertz=2.52,
    cores=128,
    threads_per_core=1536,
    shared_bytes=100 * 1024,
)
H100 = Card(
    name="NVIDIA H100 80GB HBM3",
    capability="major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES",
    bytes=85 * 10**9,
    bytes_per_second=3.35e12,
    operations_per_second=989e12,
    l2_bytes=50 * 2**20,
    gigahertz=1.98,
    cores=132,
    threads_per_core=2048,
    shared_bytes=228 * 1024,
)


class Target(NamedTuple):
    gib: float
    """What a program may use of each device."""
    chips: int = 1
    accelerator_type: str = ""
    topology: str = ""
    kind: str = ""
    """A TPU's, as JAX names it."""
    card: Card | None = None
    kernel_file: str = ""
    """Where XLA keeps a GPU's machine code, so that programs with a kernel in common share it."""

    def plan(self, architecture: Architecture, *, compiles: bool = True) -> MemoryPlan:
        """Without the compiler, CPU devices stand in."""
        plan = MemoryPlan.choose(
            architecture,
            dtype="bfloat16",
            mesh=f"model={self.chips}",
            devices=self._devices() if compiles else jax.devices(),
            capacity=int(self.gib * GIB),
        )
        device = SimpleNamespace(platform="tpu", device_kind=self.kind)
        hardware = replace(GPU, cores=self.card.cores) if self.card else Hardware.of_device(device)
        return replace(plan, hardware=hardware.running(architecture, plan.replicas[0]))

    def _devices(self) -> list[Any]:
        if self.card:
            options = {"target_config": self.card.description, "topology": "1x1x1"}
            return topologies.get_topology_desc(self.card.name, "cuda", **options).devices
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=self.accelerator_type,
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
            TPU_LOG_DIR="disabled",
        )
        return topologies.get_topology_desc(self.topology, "tpu").devices[: self.chips]


TARGETS = {
    "4090": Target(23.5 * GPU_SHARE, card=RTX_4090),
    "h100": Target(79 * GPU_SHARE, card=H100),
    "v6e": Target(31.25, 1, "v6e-4", "v6e:2x2", "TPU v6 lite"),
    "v5p": Target(95, 1, "v5p-8", "v5p:2x2x1", "TPU v5"),
    "v4": Target(30.75, 1, "v4-8", "v4:2x2x1", "TPU v4"),
    "v5e": Target(15.75, 1, "v5litepod-4", "v5e:2x2", "TPU v5 lite"),
    "v5e-4": Target(15.75, 4, "v5litepod-4", "v5e:2x2", "TPU v5 lite"),
}
