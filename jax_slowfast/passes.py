"""Runs one step's forward passes, each row's in the narrowest compiled shape that holds it.

A mask would save no work, since XLA computes masked rows too. So a window is cut around the rows
that a cache rule names, and the lanes that need the same shape take turns in it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from jax_slowfast.caches.cached_pass import Rows, cached_pass
from jax_slowfast.caches.rules import Extent, PassShape
from jax_slowfast.caches.store import Store, take_rows, wipe
from jax_slowfast.groups import for_groups

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from jaxtyping import Array, Bool, Float, Int

    from jax_slowfast.canvas import Canvas
    from jax_slowfast.models.interface import MaskPredictor
    from jax_slowfast.models.transformer import Transformer
    from jax_slowfast.recipe import Recipe
    from jax_slowfast.samplers.base import Block

Carry = TypeVar("Carry")

MOST_LANES = 8
"""The most lanes in one turn. With more, their keys and values outweigh the weights they share."""


class Demand(NamedTuple):
    """What each lane needs from this step."""

    canvas: Canvas
    visible: Bool[Array, "N S"]
    rows: Bool[Array, "N S"]
    wanted: Bool[Array, "N S"]
    verify: Bool[Array, " N"]
    fresh_count: Int[Array, " N"]
    starting: Bool[Array, " N"]


def plan(
    recipe: Recipe, canvas: Canvas, block: Block, view: Int[Array, ""], running: Bool[Array, ""]
) -> Demand:
    """One row's demand, by the cache's rule."""
    refresh = recipe.cache.refresh(block, view)
    offsets = jnp.arange(len(canvas.tokens)) - canvas.context_width
    context = running & canvas.real & (offsets < 0) & refresh.context
    response = running & (refresh.lo <= offsets) & (offsets < refresh.hi)
    fresh_count = context.sum() + jnp.where(running & refresh.verify, refresh.picks, response.sum())
    undecided = block.masked | (
        recipe.cache.outlasts_block & (jnp.arange(canvas.gen_length) >= block.hi)
    )
    shift = int(recipe.shifted)
    return Demand(
        canvas=canvas,
        visible=canvas.real & (offsets < view),
        rows=context | response,
        wanted=jnp.pad(undecided, (canvas.context_width - shift, shift)),
        verify=jnp.asarray(refresh.verify),
        fresh_count=fresh_count,
        starting=running & (block.step == 0),
    )


def forward(
    model: MaskPredictor, recipe: Recipe, demand: Demand, store: Store | None
) -> tuple[Float[Array, "N G D"], Store | None]:
    """The features that predict each response position, and the updated store.

    Under guidance the batch's lanes are followed by as many whose prompt is masked.
    """
    if recipe.cfg_scale is not None:
        demand = _with_unconditional_lanes(demand, recipe.predictor.mask_id)
    canvas, shift = demand.canvas, int(recipe.shifted)
    extent = Extent(
        canvas.context_width, canvas.gen_length, recipe.block_length, recipe.sampler.shortens_view
    )
    shapes = recipe.cache.shapes(extent)
    if getattr(model, "needs_whole_canvas", False):
        shapes = shapes[-1:]

    if store is None:

        def plain(rows: Rows, _: PassShape, kept: Float[Array, "N G D"]) -> Float[Array, "N G D"]:
            features = model.features(rows.tokens, rows.positions, rows.real, rows.wanted)
            return rows.write_response(kept, features, shift)

        like = jax.eval_shape(
            model.features, canvas.tokens, canvas.positions, canvas.real, canvas.real
        )
        blank = jnp.zeros((like.shape[0], canvas.gen_length, like.shape[2]), like.dtype)
        return _in_turns(recipe, shapes, demand, plain, blank), None

    transformer = cast("Transformer", model)

    def cached(rows: Rows, shape: PassShape, store: Store) -> Store:
        return cached_pass(transformer, store, rows, shape, shift)

    store = _in_turns(recipe, shapes, demand, cached, wipe(store, demand.starting))
    first = canvas.context_width - shift
    embedded = transformer.embed(canvas.tokens[:, first : first + canvas.gen_length])
    return (embedded.astype(jnp.float32) + store.drift).astype(embedded.dtype), store


def _in_turns(
    recipe: Recipe,
    shapes: Sequence[PassShape],
    demand: Demand,
    run: Callable[[Rows, PassShape, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Gives every lane that has rows to `run` once. Wide passes go alone, narrow ones together."""

    def turn(shape: PassShape, lanes: Int[Array, " B"], carry: Carry) -> Carry:
        group = jax.tree.map(lambda array: array[lanes], demand)
        count, length = demand.rows.shape
        starts = jnp.minimum(group.rows.argmax(1), length - shape.width)
        starts = jnp.where(lanes < count, starts, length)  # Ties even a lone lane to its turn.
        columns = starts[:, None] + jnp.arange(shape.width)[None]
        real = take_rows(group.rows, columns)
        wanted = real & take_rows(group.wanted, columns) & (lanes < count)[:, None]
        rows = Rows(lanes, group.canvas, group.visible, columns, real, wanted, group.fresh_count)
        with jax.named_scope(f"pass_of_{shape.width}"):
            return run(rows, shape, carry)

    counts = demand.rows.sum(1)
    waiting = counts > 0
    for shape in shapes:
        if shape.whole:
            fits = ~demand.verify & (demand.rows == demand.visible).all(1)
        elif shape.picks is None:
            fits = ~demand.verify
        else:
            fits = demand.verify & (demand.fresh_count <= shape.picks)
        served = waiting & fits & (counts <= shape.width)
        lanes_at_once = min(MOST_LANES, max(1, recipe.turn_rows // (shape.picks or shape.width)))
        carry = for_groups(served, lanes_at_once, partial(turn, shape), carry)
        waiting &= ~served
    return carry


def _with_unconditional_lanes(demand: Demand, mask_id: int) -> Demand:
    canvas = demand.canvas
    blind = canvas.replace(tokens=jnp.where(canvas.is_prompt, mask_id, canvas.tokens))
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), demand, demand._replace(canvas=blind))
