"""What a model must know about the devices that it is compiled for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jax_slowfast.models.architecture import Architecture

VMEM_MIB = {"TPU v5 lite": 128, "TPU v5": 64, "TPU v6 lite": 128, "TPU7x": 64}
VMEM_MIB |= {"TPU v5e": 128, "TPU v5p": 64, "TPU v6e": 128}
"""By a chip's kind. The earlier ones have 16."""
EXPERT_TOKEN_TILES = (2048, 512, 128)
"""On a TPU. Each tile reads nearly all experts, and gives each only a few tokens."""
EXPERT_RIDGE, EXPERT_RUNG = 512, 2
"""On a GPU. Its kernel for the experts skips the padding, and each size is slow to compile."""
LARGE_VOCABULARY = 2**18
"""From here on, an accelerator halves the head's tile, to keep the logits in the same memory."""


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The defaults suit a CPU. Lists of tiles go from the largest size to the smallest."""

    platform: Literal["cpu", "gpu", "tpu"] = "cpu"
    kernel: Literal["portable", "cuda", "tpu"] = "portable"
    mesh: AbstractMesh | None = None
    rejected: frozenset[str] = frozenset()
    """The kernels that failed their trial on this device."""
    vmem_bytes: int = 16 * 2**20
    """A TPU core's on-chip memory."""
    cores: int = 1
    """A GPU's multiprocessors."""
    loops_in_graphs: bool = False
    """Whether a GPU runs loops and branches inside CUDA graphs, and so never waits for the host."""
    stacks_layers: bool = False
    """Loops over like layers in one stack, which compiles many times sooner. That is free on a TPU;
    elsewhere XLA copies each layer's weights out of the stack, which doubles a narrow pass."""
    ridge: int | None = None
    """About how many tokens take as long to compute as the weights take to read. With one, passes
    have no tiles, and come in a ladder of sizes from there up."""
    rung: float = 1.2
    """The ratio between the ladder's sizes. It grows if there would be too many to compile."""
    token_tiles: tuple[int, ...] = (512, 128, 32)
    """How many tokens of a tiled pass go through a dense layer at a time. Each size is compiled
    once for every layer, and the smallest sets the padding."""
    query_tiles: tuple[int, ...] = (256, 32)
    """How many queries of one sequence attend at a time."""
    writes_runs: bool = False
    """Whether keys and values go to the KV cache in runs, and not by a scatter."""
    head_tile: int = 32
    """How many candidates go through the head at a time."""
    expert_tile_sizes: int = 4
    """How many sizes of tile the portable kernel has for an expert's tokens."""
    untiled_below: int = 32
    """A typical step of a causal model with fewer tokens gets a pass of its own size, beside the
    tiled one."""

    @property
    def is_accelerator(self) -> bool:
        """One takes no core from the host, and spends a small pass on reading the weights."""
        return self.platform != "cpu"

    @property
    def shards(self) -> int:
        """How many devices share a replica's weights."""
        return self.mesh.size if self.mesh else 1

    def per_shard(self, kernel: Callable[..., Any], inputs: Any, output: Any) -> Callable[..., Any]:
        """XLA cannot split a kernel, so each device runs it on its part, as these specs say."""
        if self.shards == 1:
            return kernel
        return jax.shard_map(
            kernel, mesh=self.mesh, in_specs=inputs, out_specs=output, check_vma=False
        )

    def kernel_for(self, work: str, dtype: DTypeLike) -> str:
        """Whose kernel does it. The devices' own are for bfloat16."""
        return self.kernel if dtype == jnp.bfloat16 and work not in self.rejected else "portable"

    @classmethod
    def of(cls, mesh: Mesh, architecture: Architecture) -> Hardware:
        return cls.of_device(mesh.devices.flat[0]).running(architecture, mesh)

    def running(self, architecture: Architecture, mesh: Mesh) -> Hardware:
        hardware = self
        if self.platform == "cpu" and architecture.width <= 256:
            hardware = SMALL_ON_A_CPU
        elif self.stacks_layers and architecture.experts:
            # A loop over layers would copy each one's experts, and without it a ladder would take
            # too long to compile.
            tiled: dict[str, Any] = {"token_tiles": EXPERT_TOKEN_TILES, "untiled_below": 2048}
            hardware = replace(self, stacks_layers=False, ridge=None, **tiled)
        elif self.ridge and architecture.experts:
            hardware = replace(self, ridge=EXPERT_RIDGE, rung=EXPERT_RUNG)
        elif self.ridge and (format := architecture.format_of("layers.0.up")):
            hardware = replace(self, ridge=self.ridge * format.bits // 16)
        if self.is_accelerator and architecture.vocab_size >= LARGE_VOCABULARY:
            hardware = replace(hardware, head_tile=hardware.head_tile // 2)
        return replace(hardware, mesh=mesh.abstract_mesh)

    @classmethod
    def of_device(cls, device: Any) -> Hardware:
        if device.platform == "cpu":
            return cls()
        if device.platform == "tpu":
            return replace(TPU, vmem_bytes=VMEM_MIB.get(device.device_kind, 16) * 2**20)
        # The kernels need NVIDIA Ampere or later. AMD's GPUs have names such as gfx942 here.
        generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
        if generation.isdigit() and int(generation) >= 8:
            return replace(GPU, cores=device.core_count)
        return replace(GPU, kernel="portable")


SMALL_ON_A_CPU = Hardware(
    token_tiles=(64,), query_tiles=(64,), expert_tile_sizes=1, untiled_below=0
)
"""A small model gains nothing from large tiles, and compiles sooner with one size."""
GPU = Hardware(
    platform="gpu",
    kernel="cuda",
    ridge=176,
    token_tiles=(1024, 256),
    query_tiles=(64, 32),
    head_tile=512,
)
"""The ridge is an RTX 4090's. An H100's is at 320."""
TPU = Hardware(
    platform="tpu",
    kernel="tpu",
    stacks_layers=True,
    ridge=256,
    token_tiles=(256,),
    query_tiles=(128, 32),
    head_tile=512,
    writes_runs=True,
)
