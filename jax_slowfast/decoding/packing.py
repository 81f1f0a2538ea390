"""Packs all sequences' recomputed tokens into one array, so that the weights are read once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_slowfast.decoding.kv_cache import NOWHERE
from jax_slowfast.models.tiles import Tile, for_tiles, round_up, spread

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Array, Bool, Int

    from jax_slowfast.decoding.plan import Plan
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.hardware import Hardware

Carry = TypeVar("Carry")

TOKEN_BUDGET = 4096
"""The most tokens in a pass, unless one sequence has more. Those that do not fit take another."""
NARROW_TOKENS = 64
"""The most recomputed tokens for each sequence that the narrow pass has room for."""
FINISHED_TOKENS = 256
"""The most that it has room for beside them, of a causal model's finished blocks."""


class PassShape(NamedTuple):
    """The static sizes of one compiled variant of the forward pass."""

    tokens: int
    recomputed: int
    """Fewer than `tokens` only under V-verify."""
    query_tiles: tuple[int, ...]
    token_tiles: tuple[int, ...] = ()
    """The tiles that cover the real tokens. With none, all go at once, padding included."""
    fewest: int = 0
    """With fewer tokens to recompute, a tiled pass costs less."""

    def suits(self, tokens: Int[Array, ""], recomputed: Int[Array, ""]) -> Bool[Array, ""]:
        return (
            (tokens <= self.tokens) & (self.fewest <= recomputed) & (recomputed <= self.recomputed)
        )

    def cover(
        self,
        count: Int[Array, ""],
        room: int,
        work: Callable[[Tile, Carry], Carry],
        carry: Carry,
        *,
        cheap: bool = False,
        eager: bool = False,
    ) -> Carry:
        """Runs `work` on the first `count` of `room` tokens. Cheap work needs no small tiles.

        `eager` is for work whose cost is more in each tile than in each token.
        """
        if not self.token_tiles:
            return work(Tile(0, room), carry)
        for size in self.token_tiles[:-1] if eager else ():
            count = jnp.where(count % size > size // 2, round_up(count, size), count)
        return for_tiles(count, self.token_tiles[:1] if cheap else self.token_tiles, work, carry)

    def padding(self, recomputed: Int[Array, ""]) -> Int[Array, ""]:
        if not self.token_tiles:
            return self.recomputed - recomputed
        return -recomputed % self.token_tiles[-1]


def pass_shapes(hardware: Hardware, recipe: Recipe, sequences: int, length: int) -> list[PassShape]:
    """The compiled variants, largest first. The largest takes any pass that suits no other."""
    smallest = hardware.token_tiles[-1]
    most = round_up(max(length, min(sequences * length, TOKEN_BUDGET)), smallest)
    query_tiles = _up_to(length, hardware.query_tiles)
    if hardware.stacks_layers:
        # A loop over tiles inside the loop over layers would copy each layer's weights.
        sizes = [smallest]
        while sizes[0] < most:
            sizes.insert(0, min(most, round_up(sizes[0] * 4 // 3, smallest)))
        shapes = [PassShape(size, size, query_tiles) for size in sizes]
    else:
        tiles = _up_to(most, hardware.token_tiles)
        # With room for one tile alone, XLA would hoist its work out of the loop.
        room = max(round_up(most, tiles[0]), 2 * tiles[0])
        shapes = [PassShape(room, room, query_tiles, tiles)]

    typical = _typical_tokens(recipe, sequences)
    if hardware.bandwidth_bound and recipe.cache.uses_kv_cache:
        # A typical cached step gets an untiled pass, since each inner loop syncs with the host.
        size = min(most, round_up(typical, 16))
        tokens = max(size, min(most, sequences * recipe.gen_length * recipe.cache.verifies))
        fewest = size // 2 if size > hardware.token_tiles[0] else 0
        shapes.append(PassShape(tokens, size, hardware.query_tiles[-1:], fewest=fewest))
    elif recipe.causality and typical < hardware.untiled_below:
        shapes.append(PassShape(typical, typical, (recipe.block_length,)))
    return shapes


def _typical_tokens(recipe: Recipe, sequences: int) -> int:
    """A block for each sequence and, for a causal model, some finished ones to cache with them."""
    tokens = sequences * min(recipe.block_length, NARROW_TOKENS)
    if recipe.causality and not recipe.causal_by_token:
        return tokens + min(tokens, FINISHED_TOKENS)
    return tokens


def _up_to(count: int, tiles: tuple[int, ...]) -> tuple[int, ...]:
    """Leaves out the sizes that could never be filled."""
    return tuple(size for size in tiles if size <= max(count, tiles[-1]))


def in_passes(
    plan: Plan,
    shapes: list[PassShape],
    run: Callable[[Bool[Array, " N"], PassShape, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Gives every sequence that has tokens to `run` once, as many together as a pass holds.

    Each shape has a loop of zero or more passes. Unlike `lax.switch`, that updates the KV cache in
    place on every backend.
    """
    Loop = tuple["Array", Any]
    loop: Loop = plan.tokens > 0, carry
    for index, shape in enumerate(shapes):

        def is_needed(loop: Loop, narrower: list[PassShape] = shapes[index + 1 :]) -> Array:
            waiting, _ = loop
            totals = plan.tokens.sum(where=waiting), plan.recomputed.sum(where=waiting)
            return (
                waiting.any() & ~jnp.array([each.suits(*totals) for each in narrower], bool).any()
            )

        def run_pass(loop: Loop, shape: PassShape = shape) -> Loop:
            waiting, carry = loop
            chosen = waiting & (jnp.cumsum(plan.tokens * waiting) <= shape.tokens)
            with jax.named_scope(
                "tiled_pass" if shape.token_tiles else f"pass_of_{shape.recomputed}"
            ):
                return waiting & ~chosen, run(chosen, shape, carry)

        loop = jax.lax.while_loop(is_needed, run_pass, loop)
    return loop[1]


class Packed(NamedTuple):
    """One pass's tokens. Those past the last sequence's are padding."""

    counts: Int[Array, " N"]
    sequence: Int[Array, " T"]
    """N on padding."""
    ids: Int[Array, " T"]
    positions: Int[Array, " T"]
    offsets: Int[Array, " T"]
    """Columns counted from the response's start, so negative in the context."""

    @property
    def real(self) -> Bool[Array, " T"]:
        return self.sequence < len(self.counts)

    def addresses(self, where: Bool[Array, " T"], addresses: Int[Array, " T"]) -> Int[Array, " T"]:
        """Sends padding, and the tokens outside `where`, each to its own place past the end."""
        return jnp.where(self.real & where, addresses, NOWHERE + jnp.arange(len(addresses)))


def pack(plan: Plan, chosen: Bool[Array, " N"], size: int) -> Packed:
    counts = plan.tokens * chosen
    sequence, number = spread(counts, size)
    offsets = number - plan.context[sequence]
    offsets += jnp.where(offsets < 0, 0, plan.lo[sequence])
    place = sequence, plan.canvas.context_width + offsets
    ids = jnp.where(sequence < len(counts), plan.canvas.tokens[place], 0)
    return Packed(counts, sequence, ids, plan.canvas.positions[place], offsets)
