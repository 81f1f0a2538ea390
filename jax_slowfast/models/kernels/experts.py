"""Takes each token through the experts that were chosen for it, and through no others.

The pairs of a token and an expert are sorted by expert, and cut into tiles that each belong to one.
`lax.ragged_dot` would say the same, but on a GPU or a CPU it computes every expert for every token.
X counts the experts, and C those that a token chooses.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.modules import Linear, Mlp, gated
from jax_slowfast.models.narrow.products import suits_kernels
from jax_slowfast.models.products import precision_for
from jax_slowfast.models.tiles import Runs, cut_into_tiles, round_up

FEWEST_ROWS = 16


class Routes(NamedTuple):
    chosen: Int[Array, "T C"]
    """A number that is no expert's chooses none."""
    weights: Float[Array, "T C"]


class Pairs(NamedTuple):
    """The pairs of a token and an expert, sorted by expert. Those of no expert come last."""

    order: Int[Array, " T*C"]
    """Each one's index in the flattened routes."""
    tokens: Int[Array, " T*C"]
    weights: Float[Array, " T*C"]
    runs: Runs

    @classmethod
    def of(cls, routes: Routes, experts: int) -> Pairs:
        chosen = jnp.where(routes.chosen < 0, experts, routes.chosen).ravel()
        order, counts = jnp.argsort(chosen), jnp.bincount(chosen, length=experts)
        tokens = order // routes.chosen.shape[1]
        return cls(order, tokens, routes.weights.ravel()[order], Runs.end_to_end(counts))

    def summed(self, outputs: Float[Array, "T*C D"], tokens: int) -> Float[Array, "T D"]:
        """Each token's weighted sum. The outputs of pairs that have no expert may hold anything."""
        places = jnp.arange(len(self.order))
        has_expert = places < self.runs.counts.sum()
        weighted = jnp.where(
            has_expert[:, None], outputs.astype(jnp.float32) * self.weights[:, None], 0
        )
        by_token = jnp.zeros_like(places).at[self.order].set(places, unique_indices=True)
        return weighted[by_token.reshape(tokens, -1)].sum(1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
@jax.named_scope("experts")
def mix(
    hardware: Hardware, experts: Mlp, h: Float[Array, "T D"], routes: Routes
) -> Float[Array, "T D"]:
    """The weighted sum of the chosen experts' outputs."""
    count = len(experts.gate.weight)
    kernel = _kernel(hardware, experts, h, load=-(-routes.chosen.size // count))

    def shard_sum(experts: Mlp, h: Float[Array, "T D"], routes: Routes) -> Float[Array, "T D"]:
        held = len(experts.gate.weight)
        chosen = routes.chosen - held * jax.lax.axis_index("model")
        pairs = Pairs.of(Routes(chosen, routes.weights), held)
        return jax.lax.psum(kernel(experts, h, pairs), "model")

    if hardware.shards == 1:
        return kernel(experts, h, Pairs.of(routes, count)).astype(h.dtype)
    shared = hardware.per_shard(shard_sum, (jax.P("model"), jax.P(), jax.P()), jax.P())
    return shared(experts, h, routes).astype(h.dtype)


def _kernel(hardware: Hardware, experts: Mlp, h: Array, load: int) -> Callable[..., Array]:
    """`load` is how many tokens an expert gets on average. Tiles go up to twice that."""
    kernel = hardware.kernel_for("experts", h.dtype)
    matrices = [linear.matrix for linear in (experts.gate, experts.up, experts.down)]
    if kernel == "cuda" and all(map(suits_kernels, matrices)):
        from jax_slowfast.models.kernels import cuda_experts

        return partial(cuda_experts.mix, rows=rows_on_a_gpu(load))
    if hardware.platform == "tpu":
        from jax_slowfast.models.kernels import tpu_experts

        # JAX's grouped product takes no narrow weights.
        is_narrow = any(matrix.format for matrix in matrices)
        suits = not is_narrow and all(size % 128 == 0 for size in matrices[0].shape[1:])
        return tpu_experts.grouped if kernel == "tpu" and suits else tpu_experts.dense
    unit = round_up(-(-2 * load // hardware.expert_tile_sizes), FEWEST_ROWS)
    return partial(portable, sizes=range(unit, 2 * load + unit, unit))


def rows_on_a_gpu(load: int) -> int:
    return next((rows for rows in (FEWEST_ROWS, 32) if 2 * load <= rows), 64)


def portable(
    experts: Mlp, h: Float[Array, "T D"], pairs: Pairs, *, sizes: range
) -> Float[Array, "T D"]:
    """An expert's tokens go in the smallest tile that holds them, so its weights are read once."""
    mixed, counts = jnp.zeros(h.shape, jnp.float32), pairs.runs.counts
    for size in sizes:
        suits = (counts > size - sizes.step) & ((counts <= size) | (size == sizes[-1]))
        runs = pairs.runs._replace(counts=jnp.where(suits, counts, 0))
        tiles = cut_into_tiles(runs, size, len(pairs.order))

        def add_tile(index: Array, mixed: Array, tiles: Any = tiles, size: int = size) -> Array:
            owner, start, count = (column[index] for column in tiles)
            rows = jnp.arange(size)
            tokens = jnp.where(rows < count, pairs.tokens[start + rows], len(h) + rows)
            output = jax.tree.map(lambda stack: stack[owner], experts)(h[tokens])
            output = output.astype(jnp.float32) * pairs.weights[start + rows][:, None]
            return mixed.at[tokens].add(output, mode="drop", unique_indices=True)

        mixed = jax.lax.fori_loop(0, (tiles.counts > 0).sum(), add_tile, mixed)
    return mixed


def differentiable(experts: Mlp, h: Float[Array, "T D"], routes: Routes) -> Float[Array, "T D"]:
    """The same sum with no loop of varying length, which JAX could not differentiate."""
    pairs = Pairs.of(routes, len(experts.gate.weight))

    def product(linear: Linear, x: Float[Array, "T*C I"]) -> Float[Array, "T*C O"]:
        weight = linear.matrix.widened(x.dtype)
        return jax.lax.ragged_dot(x, weight.mT, pairs.runs.counts, precision_for(x.dtype))

    outputs = gated(experts, h[pairs.tokens], product).astype(jnp.float32)
    mixed = jnp.zeros(h.shape, jnp.float32).at[pairs.tokens].add(outputs * pairs.weights[:, None])
    return mixed.astype(h.dtype)


mix.defvjp(
    lambda hardware, *inputs: (mix(hardware, *inputs), inputs),
    lambda _, inputs, cotangent: jax.vjp(differentiable, *inputs)[1](cotangent),
)
