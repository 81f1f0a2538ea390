"""What a model must know about the devices that it is compiled for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from jax.sharding import AbstractMesh, Mesh

if TYPE_CHECKING:
    from jax_slowfast.models.architecture import Architecture

EXPERT_TOKEN_TILES = (2048, 512, 128)
"""On an accelerator. Each tile reads nearly all experts, and gives each only a few tokens."""


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The defaults suit a CPU. Lists of tiles go from the largest size to the smallest."""

    platform: Literal["cpu", "gpu", "tpu"] = "cpu"
    kernel: Literal["portable", "cuda", "tpu"] = "portable"
    mesh: AbstractMesh | None = None
    stacks_layers: bool = False
    """Loops over like layers in one stack, which compiles many times sooner. That is free on a TPU;
    elsewhere XLA copies each layer's weights out of the stack, which doubles a narrow pass."""
    token_tiles: tuple[int, ...] = (512, 128, 32)
    """How many packed tokens go through a dense layer at a time. Each size is compiled once for
    every layer, and the smallest sets the padding."""
    query_tiles: tuple[int, ...] = (256, 32)
    """How many queries of one sequence attend at a time."""
    head_tile: int = 32
    """How many candidates go through the head at a time."""
    expert_tile_sizes: int = 4
    """How many sizes of tile the portable kernel has for an expert's tokens."""
    untiled_below: int = 32
    """A typical step with fewer tokens, such as one of autoregressive decoding, gets a pass of its
    own size."""

    @property
    def bandwidth_bound(self) -> bool:
        """Whether a small pass is limited by reading the weights, so they must be read once."""
        return self.platform != "cpu"

    @classmethod
    def of(cls, mesh: Mesh, architecture: Architecture) -> Hardware:
        return cls.of_device(mesh.devices.flat[0]).running(architecture, mesh)

    def running(self, architecture: Architecture, mesh: Mesh) -> Hardware:
        hardware = self
        if self.platform == "cpu" and architecture.width <= 256:
            hardware = SMALL_ON_A_CPU
        elif self.platform != "cpu" and architecture.experts:
            # The experts' loop inside a loop over layers would copy each layer's experts.
            hardware = replace(self, stacks_layers=False, token_tiles=EXPERT_TOKEN_TILES)
        return replace(hardware, mesh=mesh.abstract_mesh)

    @classmethod
    def of_device(cls, device: Any) -> Hardware:
        if device.platform == "cpu":
            return cls()
        if device.platform == "tpu":
            return TPU
        # The kernels need NVIDIA Ampere or later. AMD's GPUs have names such as gfx942 here.
        generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return (
            GPU
            if generation.isdigit() and int(generation) >= 8
            else replace(GPU, kernel="portable")
        )


SMALL_ON_A_CPU = Hardware(
    token_tiles=(64,), query_tiles=(64,), expert_tile_sizes=1, untiled_below=0
)
"""A small model gains nothing from large tiles, and compiles sooner with one size."""
GPU = Hardware(
    platform="gpu", kernel="cuda", token_tiles=(512, 128), query_tiles=(64, 32), head_tile=512
)
TPU = Hardware(
    platform="tpu",
    kernel="tpu",
    stacks_layers=True,
    token_tiles=(256,),
    query_tiles=(128, 32),
    head_tile=512,
    expert_tile_sizes=1,
)
