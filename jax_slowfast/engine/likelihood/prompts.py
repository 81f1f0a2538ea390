"""Scores a prompt for a server, a chunk at a time, so that its batches step in between."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.forward.kv_cache import LayerCache, cache_shapes
from jax_slowfast.decoding.forward.layers import run_layers
from jax_slowfast.decoding.forward.packing import pack
from jax_slowfast.decoding.forward.passes import PassShape
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.recipe import Recipe, build_recipe
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.batch.program import compiler_options
from jax_slowfast.engine.devices.replicas import Replicas, peak_bytes
from jax_slowfast.engine.likelihood.masking import LogProbs
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.sharding import mesh_of, sharded
from jax_slowfast.models.tiles import round_up
from jax_slowfast.models.transformer import Transformer

Caches = tuple[LayerCache, ...]


class PromptScorer:
    """For a model that is causal by token. It compiles when it is made, and has a slot of its own.

    One thread at a time may use it.
    """

    def __init__(self, replicas: Replicas, conventions: Conventions, width: int, top: int) -> None:
        self.width, self._replica = width, replicas[0]
        model = self._replica.model
        assert isinstance(model, Transformer)
        hardware, mesh = model.hardware, mesh_of(model)
        self.chunk = chunk = round_up(hardware.ridge or hardware.token_tiles[-1], 16)
        tiles = [tile for tile in hardware.query_tiles if tile <= chunk] or [chunk]
        recipe = build_recipe(resolve(Settings(sampler="autoregressive"), conventions))
        shapes = cache_shapes(model, recipe, 1, width)._replace(total_deltas=None)
        self._shapes = (sharded(shapes, mesh) if mesh else shapes).layers
        self._caches: Caches | None = None

        jitted = jax.jit(
            partial(score_chunk, recipe, PassShape(chunk, chunk, (tiles[0],)), top),
            donate_argnums=1,
            out_shardings=(None, jax.tree.map(lambda like: like.sharding, self._shapes)),
            compiler_options=compiler_options(model),
        )
        trace = partial(jitted.trace, model, self._shapes, np.zeros(width, np.int32), 0, 0)
        (self._program,) = replicas.compile("the pass that scores prompts", {self._replica: trace})
        self.peak_bytes = peak_bytes(self._program)

    def score(self, ids: Sequence[int]) -> LogProbs:
        """Of each token but the first, with the `top` likeliest at its position."""
        tokens, count = np.pad(np.array(ids, np.int32), (0, self.width - len(ids))), len(ids) - 1
        chunks = [
            self._replica.thread.submit(self._run, tokens, start, count).result()
            for start in range(0, max(count, 1), self.chunk)
        ]
        return LogProbs(*(np.concatenate(parts)[:count] for parts in zip(*chunks, strict=True)))

    def _run(self, tokens: Int[np.ndarray, " S"], start: int, count: int) -> LogProbs:
        def zeros(like: Any) -> Array:
            return jax.device_put(np.zeros(like.shape, like.dtype), like.sharding)

        # They are donated, so a call that fails uses them up.
        caches, self._caches = self._caches or jax.tree.map(zeros, self._shapes), None
        end = min(start + self.chunk, count)
        scores, caches = self._program(self._replica.model, caches, tokens, start, end)
        scores, self._caches = jax.device_get(scores), caches
        return scores


def score_chunk(
    recipe: Recipe,
    shape: PassShape,
    top: int,
    model: Transformer,
    caches: Caches,
    tokens: Int[Array, " S"],
    start: Int[Array, ""],
    end: Int[Array, ""],
) -> tuple[LogProbs, Caches | None]:
    """One causal pass over [start, end), with the prompt laid out as a response to nothing."""
    real, (lo, hi) = jnp.ones((1, len(tokens)), bool), jnp.int32([[start], [end]])
    canvas = Canvas(tokens[None], jnp.arange(len(tokens))[None], real, ~real, len(tokens))
    plan = Plan(canvas, hi, 0 * lo, lo, hi, hi - lo, real, 0 * lo, two_way_from=hi)
    packed = pack(plan, real[:, 0], shape.tokens)
    hidden, updated = run_layers(model, recipe, plan, packed, packed.real, shape, caches)
    logits = model.logits(hidden.astype(model.embedding.dtype))
    scores = jax.nn.log_softmax(logits.astype(jnp.float32))
    target = scores[jnp.arange(shape.tokens), tokens[packed.offsets + 1]]
    return LogProbs(target, *jax.lax.top_k(scores, min(top, scores.shape[1]))), updated
