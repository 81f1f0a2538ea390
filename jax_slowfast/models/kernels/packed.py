"""Attention for packed tokens, which reads keys and values where they lie.

Each backend has a flash-attention kernel: a tile of one sequence's queries goes over that
sequence's keys a tile at a time, so the work follows the true lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels import portable
from jax_slowfast.models.kernels.inputs import Attended, KeyRange, Queries, merged


@jax.named_scope("attention")
def attend(
    queries: Queries,
    ranges: Sequence[KeyRange],
    *,
    head_size: int,
    window: int | None,
    tiles: Sequence[int],
    hardware: Hardware,
) -> Float[Array, "T H*E"]:
    """softmax(q·k / √E) v over the keys of all the ranges. H/K query heads share a key head."""
    kernel = _kernel(hardware, queries.vectors.dtype, head_size, window)
    kernel = partial(kernel, head_size=head_size, tiles=tiles)
    heads: Any = jax.P(None, "model")
    whole: Any = jax.P()
    specs = Queries(heads, *[whole] * 4), *[KeyRange(heads, heads, *[whole] * 4)] * len(ranges)
    return hardware.per_shard(kernel, specs, heads)(queries, *ranges)[0]


def _range_by_range(
    kernel: Callable[..., Attended], queries: Queries, *ranges: KeyRange, **options: Any
) -> Attended:
    """Merges the results of a kernel that takes one range."""
    found = (kernel(queries, key_range, **options) for key_range in ranges)
    return merged(*map(jnp.stack, zip(*found, strict=True)))


def _kernel(
    hardware: Hardware, dtype: Any, head_size: int, window: int | None
) -> Callable[..., Attended]:
    # Pallas is slow to import, so only the devices that use it do.
    kernel = hardware.kernel_for("attention", dtype)
    if kernel == "cuda" and head_size in (32, 64, 128, 256, 512):
        from jax_slowfast.models.kernels import cuda

        return partial(_range_by_range, cuda.attend, window=window, cores=hardware.cores)
    if kernel == "tpu" and head_size % 128 == 0 and window is None:
        from jax_slowfast.models.kernels import tpu

        return partial(_range_by_range, tpu.attend, vmem_bytes=hardware.vmem_bytes)
    return partial(portable.attend, window=window)
