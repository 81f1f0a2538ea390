"""The product with a narrow matrix, which never holds more of it widened than it must."""

from __future__ import annotations

import math
from functools import partial

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.narrow.formats import INT8
from jax_slowfast.models.narrow.matrix import Matrix
from jax_slowfast.models.products import project

Axes = tuple[str | None, ...]
"""For each axis of a matrix, the mesh's axis that splits it."""

NARROW_KERNEL = "narrow products"
WIDENED_ROWS = 512
"""The most rows that a CPU holds as floats."""
CHANNELS = 64
"""The GPU's kernels take rows and columns in multiples of this."""


@partial(jax.jit, static_argnums=(0, 1))
def multiply(
    hardware: Hardware, axes: Axes, matrix: Matrix, x: Float[Array, "*T I"]
) -> Float[Array, "*T O"]:
    """Each device of a mesh multiplies by its own part."""
    rows, columns = axes

    def on_a_shard(matrix: Matrix, x: Float[Array, "T I"]) -> Float[Array, "T O"]:
        is_fused = has_kernel(hardware, matrix, x.dtype)
        y = _by_kernel(hardware.cores, matrix, x) if is_fused else portable(matrix, x)
        return jax.lax.psum(y, columns) if columns and hardware.shards > 1 else y

    parts = jax.tree.map(lambda part: jax.P(*axes[: part.ndim]), matrix)
    product = hardware.per_shard(on_a_shard, (parts, jax.P(None, columns)), jax.P(None, rows))
    return product(matrix, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], matrix.shape[0])


def fitted_axes(axes: Axes, matrix: Matrix, shards: int) -> Axes:
    """If the devices cannot share a row's groups and bytes evenly, they share the rows."""
    axes = (None,) * (len(matrix.shape) - len(axes)) + axes
    in_a_row = (part.shape[-1] for part in (matrix.weight, matrix.group_scale) if part is not None)
    if axes[-1] and any(count % shards for count in in_a_row):
        return None if matrix.shape[0] % shards else axes[-1], None
    return axes


def has_kernel(hardware: Hardware, matrix: Matrix, dtype: DTypeLike) -> bool:
    """XLA itself widens int8 inside its products, and no other format."""
    is_cuda = hardware.kernel_for(NARROW_KERNEL, dtype) == "cuda"
    return is_cuda and matrix.format != INT8 and suits_kernels(matrix)


def widened_size(hardware: Hardware, axes: Axes, shard: Matrix, dtype: DTypeLike) -> int:
    """How many weights of its part of a matrix an accelerator may hold as floats at once."""
    if hardware.platform == "cpu" or shard.format == INT8 or has_kernel(hardware, shard, dtype):
        return 0
    takes_all_experts = len(axes) > 2 and hardware.platform == "tpu"
    return 3 * math.prod(shard.shape[-3:]) if takes_all_experts else math.prod(shard.shape[-2:])


def suits_kernels(matrix: Matrix) -> bool:
    group = matrix.format and matrix.format.group
    groups_align = not group or CHANNELS % group == 0 or group % CHANNELS == 0
    return groups_align and all(size % CHANNELS == 0 for size in matrix.shape[-2:])


def portable(matrix: Matrix, x: Float[Array, "T I"]) -> Float[Array, "T O"]:
    return matrix.scaled(jax.lax.platform_dependent(matrix, x, cpu=_in_blocks, default=_whole))


def _whole(matrix: Matrix, x: Float[Array, "T I"]) -> Float[Array, "T O"]:
    if matrix.format != INT8:  # Tied to its input, it cannot be widened ahead of its turn.
        matrix, x = jax.lax.optimization_barrier((matrix, x))
    return project(x, matrix.unscaled(x.dtype))


def _in_blocks(matrix: Matrix, x: Float[Array, "T I"]) -> Float[Array, "T O"]:
    """With `_whole`, XLA on a CPU would widen all weights before the loop starts."""
    outputs = matrix.shape[0]
    size = max(n for n in range(1, WIDENED_ROWS + 1) if outputs % n == 0)
    blocks = jax.tree.map(lambda part: part.reshape(-1, size, *part.shape[1:]), matrix)
    y = jax.lax.map(lambda block: project(x, block.unscaled(x.dtype)), blocks)
    return y.swapaxes(0, 1).reshape(len(x), outputs)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_kernel(cores: int, matrix: Matrix, x: Float[Array, "T I"]) -> Float[Array, "T O"]:
    from jax_slowfast.models.kernels import cuda_narrow

    return cuda_narrow.multiply(matrix, x, cores=cores)


_by_kernel.defjvp(lambda _, inputs, tangents: jax.jvp(portable, inputs, tangents))
