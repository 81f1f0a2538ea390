"""The sizes in which the forward pass is compiled, and which of them a step's tokens go through.

A CPU covers the tokens with a loop over tiles. On an accelerator each tile would read the weights
again, and a GPU would wait for the host at each. So there the pass is compiled in a ladder of
sizes, and the tokens go through the smallest that holds them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.decoders.base import NARROW_TOKENS
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.tiles import Tile, for_tiles, round_up

Carry = TypeVar("Carry")

TILED_TOKENS, UNTILED_TOKENS = 4096, 2048
"""The most tokens in a pass, unless one sequence has more. Those that do not fit take another."""
LONGEST_UNTILED = 3072
"""A longer canvas goes through tiles, which are then so many that the last one hardly counts."""
MOST_RUNGS = 10
VERIFIED = 4
"""Under V-verify, the most tokens that a pass has room for, for each that it recomputes."""


class PassShape(NamedTuple):
    """The static sizes of one compiled variant of the forward pass."""

    tokens: int
    recomputed: int
    """Fewer than `tokens` only under V-verify."""
    query_tiles: tuple[int, ...]
    token_tiles: tuple[int, ...] = ()
    """The tiles that cover the real tokens. With none, all go at once, padding included."""

    @property
    def name(self) -> str:
        return "tiled_pass" if self.token_tiles else f"pass_of_{self.recomputed}"

    def holds(self, tokens: Int[Array, "*N"], recomputed: Int[Array, "*N"]) -> Bool[Array, "*N"]:
        return (tokens <= self.tokens) & (recomputed <= self.recomputed)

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
    """The compiled variants, smallest first. The last holds any one sequence."""
    typical = recipe.decoder.typical_tokens(recipe.block_length, sequences)
    everything = sequences * length

    def untiled(size: int) -> PassShape:
        tokens = size
        if recipe.cache.verifies:
            most = min(size + sequences * recipe.gen_length, VERIFIED * size, everything)
            tokens = max(size, round_up(most, 16))
        tiles = (tile for tile in hardware.query_tiles if tile * sequences <= size)
        return PassShape(tokens, size, (next(tiles, hardware.query_tiles[-1]),))

    if ridge := hardware.ridge:
        rung, top = hardware.rung, max(length, min(everything, UNTILED_TOKENS))
        # A loop over tiles inside the loop over a stack would copy each layer's weights.
        if top <= LONGEST_UNTILED or hardware.stacks_layers:
            return [*map(untiled, _ladder(ridge, rung, top, typical))]
        return [
            *map(untiled, _ladder(ridge, rung, UNTILED_TOKENS, typical)),
            _tiled(hardware, top, top),
        ]

    tiled = _tiled(hardware, max(length, min(everything, TILED_TOKENS)), length)
    if recipe.decoder.causality and typical < min(hardware.untiled_below, tiled.tokens):
        query_tile = max(recipe.block_length, hardware.query_tiles[-1] * hardware.is_accelerator)
        return [PassShape(typical, typical, (query_tile,)), tiled]
    return [tiled]


def _ladder(ridge: int, rung: float, top: int, typical: int) -> list[int]:
    """Sizes in even ratios from the ridge to `top`, one that is typical, and one that is small."""
    top, typical = round_up(top, 16), round_up(min(typical, top), 16)
    span = max(1, top / ridge)
    rungs = min(MOST_RUNGS, math.ceil(math.log(span, rung)))
    sizes = [round_up(round(top / span ** (n / rungs)), 16) for n in range(1, rungs + 1)]
    if typical >= ridge:  # It takes the place of the nearest, unless that is the top.
        nearest = min([top, *sizes], key=lambda size: abs(size - typical))
        sizes = [size for size in sizes if size != nearest]
    return sorted({typical if typical < ridge else NARROW_TOKENS, typical, *sizes, top})


def _tiled(hardware: Hardware, tokens: int, length: int) -> PassShape:
    tiles = _up_to(round_up(tokens, hardware.token_tiles[-1]), hardware.token_tiles)
    # With room for one tile alone, XLA would hoist its work out of the loop.
    room = max(round_up(tokens, tiles[0]), 2 * tiles[0])
    return PassShape(room, room, _up_to(length, hardware.query_tiles), tiles)


def _up_to(count: int, tiles: tuple[int, ...]) -> tuple[int, ...]:
    """Leaves out the sizes that could never be filled."""
    return tuple(size for size in tiles if size <= max(count, tiles[-1]))


def next_pass(
    plan: Plan, waiting: Bool[Array, " N"], shapes: Sequence[PassShape]
) -> tuple[Bool[Array, " N"], Int[Array, ""]]:
    """The first of the waiting sequences that fit together, and the smallest shape for them."""
    tokens, recomputed = (jnp.where(waiting, n, 0).cumsum() for n in (plan.tokens, plan.recomputed))
    members = waiting & shapes[-1].holds(tokens, recomputed)
    tokens, recomputed = (n.max(where=members, initial=0) for n in (tokens, recomputed))
    return members, jnp.array([shape.holds(tokens, recomputed) for shape in shapes]).argmax()


def in_passes(
    plan: Plan,
    shapes: Sequence[PassShape],
    run: Callable[[PassShape, Bool[Array, " N"], Carry], Carry],
    carry: Carry,
    *,
    switch: bool,
) -> Carry:
    """Gives every sequence that has tokens to `run` once, as many together as a pass holds."""
    branches = [jax.named_scope(shape.name)(partial(run, shape)) for shape in shapes]
    choose = jax.lax.switch if switch or len(shapes) == 1 else _switch_by_loops

    def run_pass(loop: tuple[Array, Carry]) -> tuple[Array, Carry]:
        waiting, carry = loop
        members, index = next_pass(plan, waiting, shapes)
        return waiting & ~members, choose(index, branches, members, carry)

    return jax.lax.while_loop(lambda loop: loop[0].any(), run_pass, (plan.tokens > 0, carry))[1]


def _switch_by_loops(
    index: Int[Array, ""],
    branches: Sequence[Callable[[Array, Carry], Carry]],
    members: Bool[Array, " N"],
    carry: Carry,
) -> Carry:
    """Each branch is a loop that runs once or never. `lax.switch` would copy the KV cache."""
    for number, branch in enumerate(branches):
        # The members are carried, or XLA would hoist the first layer out of the loop.
        def once(loop: tuple[Array, Carry], branch: Callable[..., Carry] = branch) -> tuple:
            return jnp.zeros_like(members), branch(*loop)

        start = members & (index == number), carry
        carry = jax.lax.while_loop(lambda loop: loop[0].any(), once, start)[1]
    return carry
