"""What training needs from a masked diffusion model: how well it recovers masked tokens.

Each function takes the canvas that `sample` takes, and a `response` for it. Tokens that the canvas
keeps, and positions that still hold the mask, are never scored. With `lengths`, each response is
cut to its own length, and the model does not see the rest. With `remat`, the backward pass computes
each layer again, and so keeps only the layers' inputs.
"""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jax_slowfast.decoding.canvas import Canvas, checked_tokens
from jax_slowfast.engine.likelihood.masking import LEAST_RATE
from jax_slowfast.errors import InputError
from jax_slowfast.models.interface import Conventions, MaskPredictor
from jax_slowfast.models.transformer import Transformer, check_conventions
from jax_slowfast.samplers.base import surest


def diffusion_loss(
    network: MaskPredictor,
    conventions: Conventions,
    canvas: Canvas,
    response: Int[Array, "B G"],
    key: PRNGKeyArray | None = None,
    *,
    weights: Float[Array, "B G"] | None = None,
    lengths: Int[Array, " B"] | None = None,
    remat: bool = False,
) -> Float[Array, ""]:
    """LLaDA's loss, in nats a token: mask each token with chance t, and weigh its loss by 1/t.

    In place of a `key`, `weights` say which tokens to mask, and what each one's loss counts for.
    """
    if (key is None) == (weights is None):
        raise InputError("give either a key, to draw the masks, or weights")
    canvas, scored = _filled(network, conventions, canvas, response, lengths)
    if key is not None:
        rate_key, mask_key = jax.random.split(key)
        # The batch's rates are spread evenly, which lowers the variance.
        spread = (jax.random.uniform(rate_key) + jnp.arange(len(scored)) / len(scored)) % 1
        rates = ((1 - LEAST_RATE) * spread + LEAST_RATE)[:, None]
        weights = jnp.where(jax.random.uniform(mask_key, scored.shape) < rates, 1 / rates, 0)
    elif jnp.asarray(weights).shape != scored.shape:
        raise InputError(f"weights must have the response's shape, {scored.shape}")
    weights = jnp.where(scored, jnp.asarray(weights, jnp.float32), 0)
    log_probs = _log_probs(network, conventions, canvas, weights != 0, remat=remat)
    return -((weights * log_probs).sum(1) / jnp.maximum(scored.sum(1, dtype=jnp.float32), 1)).mean()


def elbo(
    network: MaskPredictor,
    conventions: Conventions,
    canvas: Canvas,
    response: Int[Array, "B G"],
    key: PRNGKeyArray,
    *,
    draws: int = 8,
    lengths: Int[Array, " B"] | None = None,
    remat: bool = False,
) -> Float[Array, " B"]:
    """An unbiased estimate of a lower bound on each response's log-likelihood, in nats.

    Each draw masks exactly l of the L tokens and weighs them by L/l, with the l spread evenly. The
    masks depend on the key and not on the network, so one key gives two networks the same.
    """
    if not (isinstance(draws, int) and draws > 0):
        raise InputError(f"draws must be a whole number from 1 up, and not traced: {draws!r}")
    canvas, scored = _filled(network, conventions, canvas, response, lengths)
    total = scored.sum(1, keepdims=True, dtype=jnp.float32)
    offset_key, mask_key = jax.random.split(key)
    offsets = jax.random.uniform(offset_key, total.shape)

    def estimate(draw: Int[Array, ""]) -> Float[Array, " B"]:
        share = (offsets + draw.astype(jnp.float32)) / draws
        count = 1 + jnp.floor(share * total).clip(max=total - 1).clip(min=0)
        noise = jax.random.uniform(jax.random.fold_in(mask_key, draw), scored.shape)
        masked = surest(jnp.where(scored, -noise, -jnp.inf), count.astype(jnp.int32))
        log_probs = _log_probs(network, conventions, canvas, masked, remat=remat)
        return (log_probs * total / count).sum(1)

    return jax.lax.map(jax.checkpoint(estimate) if remat else estimate, jnp.arange(draws)).mean(0)


def token_log_probs(
    network: MaskPredictor,
    conventions: Conventions,
    canvas: Canvas,
    response: Int[Array, "B G"],
    key: PRNGKeyArray | None = None,
    *,
    prompt_mask_rate: ArrayLike = 0.15,
    lengths: Int[Array, " B"] | None = None,
    remat: bool = False,
) -> Float[Array, "B G"]:
    """diffu-GRPO's estimate (Zhao et al., arXiv 2504.12216): one pass with all the response masked.

    With a `key`, it also masks some of the prompt. A position that is not scored gives 0.
    """
    canvas, scored = _filled(network, conventions, canvas, response, lengths)
    if key is not None:
        hidden = canvas.is_prompt & (jax.random.uniform(key, canvas.real.shape) < prompt_mask_rate)
        canvas = canvas.replace(tokens=jnp.where(hidden, conventions.mask_id, canvas.tokens))
    return _log_probs(network, conventions, canvas, scored, remat=remat)


def _filled(
    network: MaskPredictor,
    conventions: Conventions,
    canvas: Canvas,
    response: Int[Array, "B G"],
    lengths: Int[Array, " B"] | None,
) -> tuple[Canvas, Bool[Array, "B G"]]:
    """The canvas with the response in it, and the positions to score."""
    check_conventions(
        network, is_causal=bool(conventions.causality), is_shifted=conventions.shifted
    )
    if conventions.causality:
        raise InputError(
            "these losses are for bidirectional models: a block-causal or autoregressive one "
            "must see clean text before each block"
        )
    canvas = jax.tree.map(jnp.asarray, canvas).opened(conventions.mask_id)
    response, start = jnp.asarray(response), canvas.context_width
    if response.shape != canvas.response.shape:
        raise InputError(f"the response is {response.shape}, the canvas's {canvas.response.shape}")
    if lengths is not None:
        if not isinstance(lengths, jax.core.Tracer) and np.min(lengths) < 0:
            raise InputError(f"a response cannot have a length of {np.min(lengths)}")
        ends = start + jnp.minimum(jnp.asarray(lengths), canvas.response_length)[:, None]
        real = canvas.real & (jnp.arange(canvas.real.shape[1])[None] < ends)
        # A suffix moves up, so that it still follows the response.
        is_suffix = ~canvas.is_prompt & (jnp.arange(real.shape[1])[None] < start)
        dropped = (canvas.real & ~real).sum(1, keepdims=True)
        positions = canvas.positions - jnp.where(is_suffix, dropped, 0)
        canvas = canvas.replace(real=real, positions=jnp.where(real, positions, 0))
    response = jnp.where(canvas.to_write, response, canvas.response)
    response = checked_tokens(response, conventions.vocab_size)
    return canvas.with_response(response), canvas.to_write & (response != conventions.mask_id)


def _log_probs(
    network: MaskPredictor,
    conventions: Conventions,
    canvas: Canvas,
    masked: Bool[Array, "B G"],
    *,
    remat: bool,
) -> Float[Array, "B G"]:
    """Of the response's tokens at `masked`, in a pass that has masks there. Elsewhere 0."""
    start = canvas.context_width
    tokens = canvas.with_response(jnp.where(masked, conventions.mask_id, canvas.response)).tokens
    if isinstance(network, Transformer):
        features = network.features(tokens, canvas.positions, canvas.real, remat=remat)
    elif not hasattr(network, "features"):
        raise InputError(f"give a network, such as model.network, not a {type(network).__name__}")
    else:
        forward = partial(network.features, tokens, canvas.positions, canvas.real, canvas.real)
        features = (jax.checkpoint(forward) if remat else forward)()

    columns = jnp.broadcast_to(start + jnp.arange(canvas.gen_length), masked.shape)
    if conventions.shifted:  # As in Dream's training, a text's first token has its own output.
        columns -= (canvas.positions[:, start:] > 0).astype(jnp.int32)

    def head(inputs: tuple[Float[Array, "G D"], Int[Array, " G"]]) -> Float[Array, " G"]:
        scores = jax.nn.log_softmax(network.logits(inputs[0]).astype(jnp.float32))
        return jnp.take_along_axis(scores, inputs[1][:, None], 1)[:, 0]

    inputs = jnp.take_along_axis(features, columns[..., None], 1), canvas.response
    # One sequence's logits are often larger than all of its layers' inputs.
    found = jax.lax.map(jax.checkpoint(head), inputs) if remat else jax.vmap(head)(inputs)
    return jnp.where(masked, found, 0)
