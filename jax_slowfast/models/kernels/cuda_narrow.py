"""The product with a narrow matrix on NVIDIA GPUs, in Pallas on its Triton backend.

It widens a tile at a time on the chip. XLA would write the whole widened matrix to device memory,
and read it back.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from jax_slowfast.models.narrow.formats import E4M3
from jax_slowfast.models.narrow.matrix import Matrix
from jax_slowfast.models.narrow.products import CHANNELS

TOKEN_TILES = (32, 64, 128)
MOST_SPLITS = 8


class Grid(NamedTuple):
    """The sizes of a tile, and among how many blocks the sum over the inputs is split."""

    tokens: int
    outputs: int
    inputs: int
    splits: int

    @classmethod
    def of(cls, matrix: Matrix, tokens: int, cores: int) -> Grid:
        """The largest tile that needs no split, whose partial sums would go to memory and back."""
        first = next((size for size in TOKEN_TILES if size >= tokens), TOKEN_TILES[-1])
        grids = [cls._of_tile(tile, matrix, tokens, cores) for tile in (first, min(first, 64))]
        return next((grid for grid in grids if grid.splits == 1), grids[0])

    @classmethod
    def _of_tile(cls, tile: int, matrix: Matrix, tokens: int, cores: int) -> Grid:
        """With few tokens there are few tiles, and the split gives every multiprocessor one."""
        outputs, inputs = matrix.shape
        is_large = tile == TOKEN_TILES[-1]
        width = 2 * CHANNELS if is_large and outputs % (2 * CHANNELS) == 0 else CHANNELS
        depth = CHANNELS if is_large else inputs_at_a_time(matrix)
        blocks = pl.cdiv(tokens, tile) * outputs // width
        even = [n for n in range(1, MOST_SPLITS + 1) if inputs // depth % n == 0]
        return cls(tile, width, depth, next((n for n in even if n * blocks >= cores), even[-1]))


def inputs_at_a_time(matrix: Matrix) -> int:
    """Twice the usual, where that divides a row and a group, to keep more reads in flight."""
    if matrix.format is None or matrix.shape[-1] % (2 * CHANNELS):
        return CHANNELS
    group = matrix.format.group or CHANNELS
    return 2 * CHANNELS if group <= CHANNELS or group % (2 * CHANNELS) == 0 else CHANNELS


def multiply(
    matrix: Matrix, x: Float[Array, "T I"], *, cores: int, interpret: bool = False
) -> Float[Array, "T O"]:
    grid, outputs = Grid.of(matrix, len(x), cores), matrix.shape[0]
    tiles, dtype = pl.cdiv(len(x), grid.tokens), x.dtype if grid.splits == 1 else jnp.float32
    sums = pl.pallas_call(
        partial(_kernel, grid=grid),
        # Neighbouring blocks share their weights, which the L2 cache then has.
        grid=(tiles, outputs // grid.outputs, grid.splits),
        out_shape=jax.ShapeDtypeStruct((grid.splits, tiles * grid.tokens, outputs), dtype),
        compiler_params=triton.CompilerParams(num_warps=4 * grid.outputs // CHANNELS, num_stages=3),
        interpret=interpret,
        name="narrow_product",
    )(jnp.pad(x, [(0, -len(x) % grid.tokens), (0, 0)]), matrix)
    return sums[:, : len(x)].sum(0).astype(x.dtype)


def _kernel(x: Any, matrix: Matrix, output: Any, *, grid: Grid) -> None:
    """The arrays are references to device memory."""
    tokens = pl.ds(pl.program_id(0) * grid.tokens, grid.tokens)
    rows = pl.ds(pl.program_id(1) * grid.outputs, grid.outputs)
    split, steps = pl.program_id(2), x.shape[1] // grid.inputs // grid.splits
    total = tile_product(
        lambda inputs: x[tokens, inputs], matrix, (rows,), grid, split * steps, steps
    )
    output[split, tokens, rows] = total.astype(output.dtype)


def tile_product(
    read: Callable[[Any], Float[Array, "T I"]],
    matrix: Matrix,
    rows: tuple[Any, ...],
    grid: Grid,
    first: Int[Array, ""] | int,
    steps: int,
) -> Float[Array, "T O"]:
    """Inside a kernel: the tokens that `read` gives, times some `rows` of a matrix of references.

    It sums over so many `steps` of `grid.inputs` columns, from the `first`.
    """

    def add(step: Int[Array, ""], total: Array) -> Array:
        x = read(pl.ds((first + step) * grid.inputs, grid.inputs))
        weights = _widened(matrix, rows, first + step, grid.inputs, x.dtype)
        return total + jnp.dot(x, weights.T, preferred_element_type=jnp.float32)

    total = jax.lax.fori_loop(0, steps, add, jnp.zeros((grid.tokens, grid.outputs), jnp.float32))
    return (
        total if matrix.scale is None else replace(matrix, scale=matrix.scale[rows]).scaled(total)
    )


def _widened(
    matrix: Matrix, rows: tuple[Any, ...], step: Int[Array, ""], size: int, dtype: DTypeLike
) -> Float[Array, "O I"]:
    format = matrix.format
    stored = size * format.bits // 8 if format else size
    codes = matrix.weight[*rows, pl.ds(step * stored, stored)]
    if format is None:
        return codes.astype(dtype)
    if format.bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], -1).reshape(-1, size)
    values = DECODERS[format.codes](codes)
    if matrix.group_scale is None or not format.group:
        return values.astype(dtype)

    count = pl.cdiv(size, format.group)
    groups = *rows, pl.ds(step * count // pl.cdiv(format.group, size), count)
    scales, values = matrix.group_scale[groups], values.reshape(-1, count, size // count)
    scales = _e4m3(scales) if format.group_type == E4M3 else scales.astype(jnp.float32)
    if matrix.zero_point is not None:
        values -= matrix.zero_point[groups].astype(jnp.float32)[:, :, None]
    return (values * scales[:, :, None]).astype(dtype).reshape(-1, size)


def _small_float(codes: UInt8[Array, "*N"], *, exponent: int, mantissa: int) -> Float[Array, "*N"]:
    """Puts the fields where a float16 has them, subnormals included, and corrects the bias."""
    bits, sign = codes.astype(jnp.uint16), 1 << exponent + mantissa
    bits = (bits & sign) << 15 - exponent - mantissa | (bits & sign - 1) << 10 - mantissa
    half = jax.lax.bitcast_convert_type(bits, jnp.float16)
    return half.astype(jnp.float32) * 2.0 ** (16 - 2 ** (exponent - 1))


def _int4(codes: UInt8[Array, "*N"]) -> Float[Array, "*N"]:
    """As the last bits of 2²³, since a GPU converts whole numbers at a fraction of its speed."""
    shifted = jax.lax.bitcast_convert_type(codes.astype(jnp.int32) | 0x4B000000, jnp.float32)
    return shifted - (2.0**23 + 8)


_e4m3 = partial(_small_float, exponent=4, mantissa=3)
DECODERS: dict[str, Callable[[Array], Array]] = {
    "int8": lambda codes: codes.astype(jnp.float32),
    "int4": _int4,
    E4M3: _e4m3,
    "e2m1": partial(_small_float, exponent=2, mantissa=1),
}
