"""One step's forward pass, for a transformer with or without a KV cache, or for any other model."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.decoding.forward.kv_cache import KVCache, LayerCache, write
from jax_slowfast.decoding.forward.layers import run_layers
from jax_slowfast.decoding.forward.packing import pack
from jax_slowfast.decoding.forward.passes import PassShape, in_passes, pass_shapes
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.models.interface import MaskPredictor
from jax_slowfast.models.tiles import Tile, for_tiles, indices_of
from jax_slowfast.models.transformer import Transformer

Features = Callable[[Int[Array, " W"], Int[Array, " W"]], Float[Array, "W D"]]
"""The features that predict some response positions, by their sequences and positions."""


class Forward(NamedTuple):
    features: Features
    cache: KVCache
    padding: Int[Array, ""]
    """How many tokens that belong to no sequence went through the dense layers."""


def forward(model: MaskPredictor, recipe: Recipe, plan: Plan, cache: KVCache) -> Forward:
    plan = _with_guidance(recipe, plan)
    if not isinstance(model, Transformer):
        return Forward(_one_at_a_time(model, recipe, plan), cache, jnp.int32(0))

    (sequences, length), responses = plan.canvas.tokens.shape, recipe.gen_length
    dtype = model.embedding.dtype
    Carry = tuple["Array", tuple[LayerCache, ...] | None, "Array"]

    def run_pass(shape: PassShape, members: Bool[Array, " N"], carry: Carry) -> Carry:
        outputs, layers, padding = carry
        packed = pack(plan, members, shape.tokens)
        predicted = packed.offsets + plan.shift[packed.sequence]
        wanted = (
            (predicted >= 0) & (predicted < responses) & plan.wanted[packed.sequence, predicted]
        )
        addresses = packed.addresses(wanted, packed.sequence * responses + predicted)
        hidden, layers = run_layers(model, recipe, plan, packed, wanted, shape, layers)

        def keep(tile: Tile, outputs: Float[Array, "N*G D"]) -> Float[Array, "N*G D"]:
            output = tile.read(hidden).astype(outputs.dtype)
            if cache.layers:
                output -= model.embed(tile.read(packed.ids)).astype(outputs.dtype)
            return write(outputs, tile.read(addresses), output)

        outputs = shape.cover(packed.counts.sum(), shape.tokens, keep, outputs, cheap=True)
        return (
            outputs,
            layers,
            padding + shape.padding(plan.recomputed.sum(where=members, dtype=jnp.int32)),
        )

    if cache.layers:
        carry: Carry = cache.total_deltas, cache.layers, jnp.int32(0)
    else:
        carry = (
            jnp.zeros((sequences * responses, model.architecture.width), dtype),
            None,
            jnp.int32(0),
        )
    shapes = pass_shapes(model.hardware, recipe, sequences, length)
    outputs, layers, padding = in_passes(plan, shapes, run_pass, carry, switch=recipe.switches)
    if layers is None:
        return Forward(lambda sequence, at: outputs[sequence * responses + at], cache, padding)

    def features(sequence: Int[Array, " W"], position: Int[Array, " W"]) -> Float[Array, "W D"]:
        """A token that was not recomputed adds its cached deltas to its present embedding."""
        offset = position - plan.shift[sequence]
        embedded = model.embed(plan.canvas.tokens[sequence, plan.canvas.context_width + offset])
        # A draft has outputs only for what it recomputed, and takes the rest from its sequence.
        is_recomputed = (plan.lo[sequence] <= offset) & (offset < plan.hi[sequence])
        source = jnp.where(is_recomputed, sequence, sequence - sequence % recipe.canvases)
        return (embedded.astype(outputs.dtype) + outputs[source * responses + position]).astype(
            dtype
        )

    if (written := cache.written) is not None:
        written = jnp.where(plan.tokens > 0, jnp.maximum(written, plan.final_keys), written)
    return Forward(features, KVCache(layers, outputs, written=written), padding)


def _with_guidance(recipe: Recipe, plan: Plan) -> Plan:
    """Under guidance, the batch is followed by a copy whose prompts are masked."""
    if recipe.cfg_scale is None:
        return plan
    tokens = jnp.where(plan.canvas.is_prompt, recipe.predictor.mask_id, plan.canvas.tokens)
    unconditional = plan._replace(canvas=plan.canvas.replace(tokens=tokens))
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), plan, unconditional)


def _one_at_a_time(model: MaskPredictor, recipe: Recipe, plan: Plan) -> Features:
    """Runs a model that is not a `Transformer` on one sequence at a time, to bound its logits."""
    canvas, shift = plan.canvas, int(recipe.decoder.shifted)
    sequences, length = canvas.tokens.shape
    first = canvas.context_width - shift
    visible = canvas.real & (jnp.arange(length)[None] < canvas.context_width + plan.view[:, None])
    wanted = visible & jnp.pad(plan.wanted, [(0, 0), (first, shift)])
    order = indices_of(plan.tokens > 0, sequences)

    def features_of(sequence: Int[Array, " 1"]) -> Float[Array, "1 G D"]:
        inputs = (a[sequence] for a in (canvas.tokens, canvas.positions, visible, wanted))
        return model.features(*inputs)[:, first : first + canvas.gen_length]

    def run(tile: Tile, outputs: Float[Array, "N G D"]) -> Float[Array, "N G D"]:
        sequence = tile.read(order)
        return outputs.at[sequence].set(features_of(sequence))

    like = jax.eval_shape(features_of, order[:1])
    outputs = jnp.zeros((sequences, *like.shape[1:]), like.dtype)
    outputs = for_tiles((plan.tokens > 0).sum(), [1], run, outputs)
    return lambda sequence, position: outputs[sequence, position]
