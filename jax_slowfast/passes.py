"""Runs one step's forward passes, each row's in the narrowest compiled shape that holds it.

A mask would save no work, since XLA computes masked rows too. So a window is cut around the rows
that a cache rule names, and the lanes that need the same shape take turns in it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from jax_slowfast.caches.cached_pass import Rows, cached_pass, draft_pass
from jax_slowfast.caches.rules import Extent, PassShape, near_passes
from jax_slowfast.caches.store import Store, take_rows, wipe
from jax_slowfast.groups import for_groups

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from jaxtyping import Array, Bool, Float, Int

    from jax_slowfast.decoding.canvas import Canvas
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.interface import MaskPredictor
    from jax_slowfast.models.transformer import Transformer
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
    if recipe.suffix_window is not None:
        canvas = _with_last_position_at(canvas, jnp.minimum(recipe.sight(block), canvas.gen_length))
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
    demand = _guided(recipe, demand)
    canvas, shift, shapes = demand.canvas, int(recipe.shifted), _shapes(model, recipe, demand)
    if store is None:
        like = jax.eval_shape(
            model.features, canvas.tokens, canvas.positions, canvas.real, canvas.real
        )
        blank = jnp.zeros((like.shape[0], canvas.gen_length, like.shape[2]), like.dtype)
        return _in_turns(recipe, shapes, demand, partial(_plain, model, shift), blank), None

    transformer = cast("Transformer", model)

    def cached(rows: Rows, shape: PassShape, store: Store) -> Store:
        return cached_pass(transformer, store, rows, shape, shift)

    store = _in_turns(recipe, shapes, demand, cached, wipe(store, demand.starting))
    first = canvas.context_width - shift
    embedded = transformer.embed(canvas.tokens[:, first : first + canvas.gen_length])
    return (embedded.astype(jnp.float32) + store.drift).astype(embedded.dtype), store


def forward_drafts(
    model: MaskPredictor,
    recipe: Recipe,
    demand: Demand,
    features: Float[Array, "N G D"],
    store: Store | None,
) -> tuple[Float[Array, "N*C G D"], Store | None]:
    """The same for C canvases a lane, in one turn. Stale rows keep the lane's `features`."""
    demand, copies = _guided(recipe, demand), recipe.canvases
    shift, shapes = int(recipe.shifted), _shapes(model, recipe, demand)
    features = features.repeat(copies, 0)
    if store is None:
        plain = partial(_plain, model, shift)
        return _in_turns(recipe, shapes, demand, plain, features, copies), None

    def cached(rows: Rows, _: PassShape, carry: tuple[Array, Store]) -> tuple[Array, Store]:
        features, store = carry
        new, store = draft_pass(cast("Transformer", model), store, rows, rows.lanes // copies)
        return rows.write_response(features, new, shift), store

    narrow = [shape for shape in shapes if not shape.whole]
    return _in_turns(recipe, narrow, demand, cached, (features, store), copies)


def _plain(
    model: MaskPredictor, shift: int, rows: Rows, _: PassShape, kept: Float[Array, "N G D"]
) -> Float[Array, "N G D"]:
    features = model.features(rows.tokens, rows.positions, rows.real, rows.wanted)
    return rows.write_response(kept, features, shift)


def _shapes(model: MaskPredictor, recipe: Recipe, demand: Demand) -> list[PassShape]:
    sizes = demand.canvas.context_width, recipe.gen_length, recipe.block_length
    extent = Extent(*sizes, recipe.sampler.shortens_view, recipe.suffix_window)
    shapes = recipe.cache.shapes(extent)
    if getattr(model, "needs_whole_canvas", False):
        return shapes[-1:]
    return near_passes(shapes, extent) + shapes


def _in_turns(
    recipe: Recipe,
    shapes: Sequence[PassShape],
    demand: Demand,
    run: Callable[[Rows, PassShape, Carry], Carry],
    carry: Carry,
    copies: int = 1,
) -> Carry:
    """Gives every lane that has rows to `run` once. Wide passes go alone, narrow ones together.

    Each run of `copies` lanes stays together, in the shape that the widest of them needs.
    """

    def turn(shape: PassShape, runs: Int[Array, " R"], carry: Carry) -> Carry:
        lanes = (runs[:, None] * copies + jnp.arange(copies)[None]).ravel()
        group = jax.tree.map(lambda array: array[lanes], demand)
        count, length = demand.rows.shape
        starts = jnp.minimum(group.rows.argmax(1), (shape.reach or length) - shape.width)
        starts = jnp.where(lanes < count, starts, length)  # Ties even a lone lane to its turn.
        columns = starts[:, None] + jnp.arange(shape.width)[None]
        real = take_rows(group.rows, columns)
        wanted = real & take_rows(group.wanted, columns) & (lanes < count)[:, None]
        visible = group.visible[:, : shape.reach]
        rows = Rows(lanes, group.canvas, visible, columns, real, wanted, group.fresh_count)
        with jax.named_scope(f"pass_of_{shape.width}"):
            return run(rows, shape, carry)

    counts = demand.rows.sum(1)
    waiting = (counts > 0).reshape(-1, copies).any(1)
    for shape in shapes:
        if shape.whole:
            fits = ~demand.verify & (demand.rows == demand.visible).all(1)
        elif shape.picks is None:
            fits = ~demand.verify
        else:
            fits = demand.verify & (demand.fresh_count <= shape.picks)
        if shape.reach is not None:
            fits &= ~demand.visible[:, shape.reach :].any(1)
        fits = (counts == 0) | (fits & (counts <= shape.width))
        served = waiting & fits.reshape(-1, copies).all(1)
        lanes_at_once = min(MOST_LANES, recipe.turn_rows // (shape.picks or shape.width))
        carry = for_groups(served, max(1, lanes_at_once // copies), partial(turn, shape), carry)
        waiting &= ~served
    return carry


def _with_last_position_at(canvas: Canvas, view: Int[Array, ""]) -> Canvas:
    """Has two masks swap positions, so that all in view, with the last, lie side by side."""
    pair = canvas.context_width + jnp.stack([view, canvas.gen_length]) - 1
    return canvas.replace(positions=canvas.positions.at[pair].set(canvas.positions[pair[::-1]]))


def _guided(recipe: Recipe, demand: Demand) -> Demand:
    if recipe.cfg_scale is None:
        return demand
    canvas, mask_id = demand.canvas, recipe.predictor.mask_id
    blind = canvas.replace(tokens=jnp.where(canvas.is_prompt, mask_id, canvas.tokens))
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), demand, demand._replace(canvas=blind))
