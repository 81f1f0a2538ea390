"""The sampling loop: `init` makes a state, `step` advances it, and `run` steps on the device."""

from __future__ import annotations

from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct

from jax_slowfast import passes
from jax_slowfast.caches.store import Store, empty_store
from jax_slowfast.errors import InputError
from jax_slowfast.groups import for_groups
from jax_slowfast.samplers.base import Block, Focus, Phase, surest

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

    from jax_slowfast.canvas import Canvas
    from jax_slowfast.models.interface import MaskPredictor
    from jax_slowfast.models.transformer import Transformer
    from jax_slowfast.recipe import Recipe


class Status(IntEnum):
    IDLE = 0
    RUNNING = 1
    DONE = 2
    NON_FINITE = 3


class State(struct.PyTreeNode):
    """A batch of rows, each at its own step and in its own phase."""

    canvas: Canvas
    status: Int[Array, " B"]
    steps: Int[Array, " B"]
    unmask_step: Int[Array, "B G"]
    """The step that committed each position, or -1 while it is masked."""
    confidence: Float[Array, "B G"]
    views: Int[Array, "B G"]
    """Each step's view."""
    fresh_rows: Int[Array, "B G"]
    """How many rows each step put through a layer."""
    memory: Any
    """The sampler's own."""
    keys: UInt32[Array, "B 2"]
    """Each row's Threefry key, from which all its draws come."""
    record: tuple[Guess, Phase] | None = None
    """Of the latest step, if the recipe records."""

    @property
    def response(self) -> Int[Array, "B G"]:
        """The tokens so far, with the mask at the positions that no step has committed."""
        return self.canvas.response

    @property
    def running(self) -> Bool[Array, " B"]:
        return self.status == Status.RUNNING.value


class Guess(NamedTuple):
    """A step's predictions. Positions that were not candidates score -inf."""

    tokens: Int[Array, "*B G"]
    confidence: Float[Array, "*B G"]
    scores: Float[Array, "*B G"]


def init(recipe: Recipe, canvas: Canvas, key: PRNGKeyArray | None = None) -> State:
    """The state before step 0. Draws come from `key`, or else from the settings' seed."""
    _refuse_explicit_axes(canvas)
    if key is None:
        key = jax.random.wrap_key_data(jnp.asarray(recipe.seed), impl="threefry2x32")
    return start_rows(recipe, canvas, jax.random.bits(key, (len(canvas.tokens), 2), jnp.uint32))


def start_rows(recipe: Recipe, canvas: Canvas, keys: UInt32[Array, "B 2"]) -> State:
    """The same with each row's own key, so that its draws do not depend on its place."""
    if canvas.gen_length != recipe.gen_length:
        raise InputError(
            f"the canvas has gen_length {canvas.gen_length}, and the settings {recipe.gen_length}"
        )

    def init_row(canvas: Canvas, key: UInt32[Array, " 2"]) -> State:
        blank = jnp.zeros(canvas.gen_length, jnp.int32)
        tokens = canvas.tokens.at[canvas.context_width :].set(recipe.predictor.mask_id)
        row = State(
            canvas=canvas.replace(tokens=tokens),
            status=jnp.int32(Status.RUNNING),
            steps=jnp.int32(0),
            unmask_step=blank - 1,
            confidence=blank.astype(jnp.float32),
            views=blank,
            fresh_rows=blank,
            memory=(),
            keys=key,
        )
        row = row.replace(memory=recipe.sampler.begin(block := _block(recipe, row)))
        return _recorded(recipe, row, block, Guess(blank, row.confidence, row.confidence))

    return jax.vmap(init_row)(canvas, keys)


def init_store(model: MaskPredictor, recipe: Recipe, canvas: Canvas) -> Store | None:
    """The store that the recipe's cache needs, if any. It serves every canvas of this shape."""
    if not recipe.cache.stores:
        return None
    if not hasattr(model, "layers"):
        raise InputError("a cache needs a model with layers, such as a Transformer")
    rows, width = canvas.tokens.shape
    return empty_store(
        cast("Transformer", model),
        rows * recipe.lanes_per_row,
        width,
        canvas.gen_length,
        deltas=recipe.cache.verifies,
    )


def step(
    model: MaskPredictor, recipe: Recipe, state: State, store: Store | None = None
) -> tuple[State, Store | None]:
    """One pass and one commit for every running row. The other rows cost no pass, and stay put."""
    _refuse_explicit_axes(model)
    if recipe.cache.stores != (store is not None):
        raise InputError("the store does not go with the recipe's cache: make it with init_store")
    blocks = jax.vmap(partial(_block, recipe))(state)
    focus = jax.vmap(recipe.sampler.focus)(state.memory, blocks)
    demand = jax.vmap(partial(passes.plan, recipe))(state.canvas, blocks, focus.view, state.running)
    features, store = passes.forward(model, recipe, demand, store)
    guess = _predict(model, recipe, state, features, focus.candidates & state.running[:, None])
    after = jax.vmap(partial(_commit, recipe))(state, blocks, focus, guess, demand.fresh_count)
    return choose_rows(state.running, after, state), store


@partial(jax.jit, donate_argnames="store")
def run(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    store: Store | None = None,
    *,
    max_steps: int | Int[Array, ""] | None = None,
    min_running: int | Int[Array, ""] = 1,
) -> tuple[State, Store | None]:
    """Steps until fewer than `min_running` rows are running, or for `max_steps` steps.

    By default that is to the end of every row. The store is donated: use the one that comes back.
    """
    limit = state.canvas.gen_length if max_steps is None else max_steps
    Carry = tuple[Any, State, Store | None]

    def unfinished(carry: Carry) -> Bool[Array, ""]:
        taken, state, _ = carry
        return (taken < limit) & (state.running.sum() >= min_running)

    def advance(carry: Carry) -> Carry:
        taken, state, store = carry
        return taken + 1, *step(model, recipe, state, store)

    return jax.lax.while_loop(unfinished, advance, (0, state, store))[1:]


@jax.jit
def sample(
    model: MaskPredictor, recipe: Recipe, canvas: Canvas, key: PRNGKeyArray | None = None
) -> State:
    """Fills a canvas from start to end. No gradient passes through it."""
    model = jax.lax.stop_gradient(model)
    return run(model, recipe, init(recipe, canvas, key), init_store(model, recipe, canvas))[0]


def choose_rows(rows: Bool[Array, " B"], chosen: State, otherwise: State) -> State:
    return jax.tree.map(partial(jax.vmap(jnp.where), rows), chosen, otherwise)


def _refuse_explicit_axes(arrays: Any) -> None:
    if any(any(jax.typeof(array).sharding.spec) for array in jax.tree.leaves(arrays)):
        raise InputError(
            "the loop leaves sharding to the compiler: make the mesh with AxisType.Auto"
        )


def _block(recipe: Recipe, row: State) -> Block:
    """The block that holds one row's first masked position."""
    masked = row.unmask_step < 0
    lo = masked.argmax() // recipe.block_length * recipe.block_length
    hi = jnp.minimum(lo + recipe.block_length, len(masked))
    return Block(lo, hi, masked & (jnp.arange(len(masked)) < hi), row.steps)


def _recorded(recipe: Recipe, row: State, block: Block, guess: Guess) -> State:
    if not recipe.records:
        return row
    return row.replace(record=(guess, recipe.sampler.phase(row.memory, block, guess.scores)))


@jax.named_scope("head")
def _predict(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    features: Float[Array, "N G D"],
    candidates: Bool[Array, "B G"],
) -> Guess:
    """Runs the head on the whole batch's candidates, a group at a time, so logits stay small."""
    batch, length = candidates.shape

    def predict_position(
        logits: Float[Array, " V"], row: Int[Array, ""], position: Int[Array, ""]
    ) -> Guess:
        key = jax.random.wrap_key_data(state.keys[row], impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, state.steps[row]), position)
        token_key, score_key = jax.random.split(key)
        belief = recipe.predictor(logits, token_key)
        return Guess(belief.token, belief.confidence, recipe.sampler.score(belief, score_key))

    def predict_group(indices: Int[Array, " W"], guess: Guess) -> Guess:
        rows, positions = jnp.divmod(indices, length)
        logits = model.logits(features[rows, positions]).astype(jnp.float32)
        if recipe.cfg_scale is not None:
            unconditional = model.logits(features[batch + rows, positions]).astype(jnp.float32)
            # A token that the model rules out on both sides would give -inf + inf.
            logits += recipe.cfg_scale * jnp.where(
                logits == unconditional, 0, logits - unconditional
            )
        found = jax.vmap(predict_position)(logits, rows, positions)
        return jax.tree.map(
            lambda a, new: a.at[rows, positions].set(new, mode="drop"), guess, found
        )

    zeros = jnp.zeros(candidates.shape, jnp.float32)
    nothing = Guess(zeros.astype(jnp.int32), zeros, zeros - jnp.inf)
    size = min(recipe.head_rows, batch * recipe.block_length)
    return for_groups(candidates.ravel(), size, predict_group, nothing)


@jax.named_scope("commit")
def _commit(
    recipe: Recipe, row: State, block: Block, focus: Focus, guess: Guess, fresh: Int[Array, ""]
) -> State:
    """Writes the tokens that the sampler selects into one row."""
    row = _recorded(recipe, row, block, guess)
    chosen, memory = recipe.sampler.select(row.memory, block, guess.scores)
    # Whatever a sampler says, only candidates are written, and at least one, so the loop ends.
    chosen &= focus.candidates
    chosen = jnp.where(chosen.any(), chosen, surest(guess.scores, 1))
    broken = jnp.isnan(guess.confidence).any()
    chosen &= ~broken

    response = jnp.where(chosen, guess.tokens, row.canvas.response)
    unmask_step = jnp.where(chosen, row.steps, row.unmask_step)
    settled = jnp.cumsum(unmask_step < 0) == 0
    ended = (settled & jnp.isin(response, jnp.array(recipe.end_ids, jnp.int32))).any()
    done = settled.all() | (recipe.early_stop & ended)
    status = jnp.select([broken, done], [Status.NON_FINITE, Status.DONE], Status.RUNNING)

    tokens = row.canvas.tokens.at[row.canvas.context_width :].set(response)
    row = row.replace(
        canvas=row.canvas.replace(tokens=tokens),
        status=status.astype(jnp.int32),
        steps=row.steps + 1,
        unmask_step=unmask_step,
        confidence=jnp.where(chosen, guess.confidence, row.confidence),
        views=row.views.at[row.steps].set(focus.view),
        fresh_rows=row.fresh_rows.at[row.steps].set(fresh * recipe.lanes_per_row),
    )
    following = _block(recipe, row)
    restart = partial(jnp.where, following.lo != block.lo)
    return row.replace(memory=jax.tree.map(restart, recipe.sampler.begin(following), memory))
