"""Mask predictors made of a plain function from tokens to logits. They take no cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.errors import InputError
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.interface import MaskPredictor
from jax_slowfast.models.transformer import Transformer
from jax_slowfast.pytrees import PyTree, static

PROBE = 8


class _InReadingOrder(PyTree):
    """Shows a function each sequence as text is written: from position 0, with the padding last."""

    _longest: int | None = static(default=None, kw_only=True)
    """A text model's context, past which there is only padding, which the function is not shown."""

    def features(
        self,
        tokens: Int[Array, "B S"],
        positions: Int[Array, "B S"],
        visible: Bool[Array, "B S"],
        wanted: Bool[Array, "B S"],
    ) -> Float[Array, "B S V"]:
        batch = jnp.arange(len(tokens))[:, None]
        padding = ~visible & (positions == 0)
        places = batch, jnp.where(padding, tokens.shape[1], positions)
        ordered = (jnp.zeros_like(x).at[places].set(x, mode="drop") for x in (tokens, visible))
        logits = self._call(*(x[:, : self._longest] for x in ordered))
        return logits.at[batch, positions].get(mode="fill")  # NaN past the context.

    def logits(self, features: Float[Array, "W V"]) -> Float[Array, "W V"]:
        return features

    def _call(
        self, tokens: Int[Array, "B S"], visible: Bool[Array, "B S"]
    ) -> Float[Array, "B S V"]:
        raise NotImplementedError


class JaxModel(_InReadingOrder):
    """`apply(params, tokens, visible)` gives logits `[B, S, V]`, and attends only where visible.

    `params` are traced, so new ones do not recompile.
    """

    apply: Callable[..., Array] = static()
    params: Any = None

    def _call(
        self, tokens: Int[Array, "B S"], visible: Bool[Array, "B S"]
    ) -> Float[Array, "B S V"]:
        logits = self.apply(self.params, tokens, visible)
        _check_shape(logits.shape, (*tokens.shape, logits.shape[-1]))
        return logits


class HostModel(_InReadingOrder):
    """`function(tokens)` gives logits `[S, V]` for one unpadded NumPy array, in any framework.

    The loop calls back to the host for each pass. With a suffix, the function sees the whole
    response, since it could not be told of a gap.
    """

    function: Callable[[np.ndarray], ArrayLike] = static()
    vocab_size: int = static()

    def _call(
        self, tokens: Int[Array, "B S"], visible: Bool[Array, "B S"]
    ) -> Float[Array, "B S V"]:
        like = jax.ShapeDtypeStruct((*tokens.shape, self.vocab_size), jnp.float32)
        return jax.pure_callback(self._on_host, like, tokens, visible)

    def _on_host(
        self, tokens: Int[Any, "B S"], visible: Bool[Any, "B S"]
    ) -> Float[np.ndarray, "B S V"]:
        logits = np.zeros((*tokens.shape, self.vocab_size), np.float32)
        for sequence, seen, out in zip(np.array(tokens), np.asarray(visible), logits, strict=True):
            if length := np.flatnonzero(seen).max(initial=-1) + 1:
                found = np.asarray(self.function(sequence[:length]))
                _check_shape(found.shape, (int(length), self.vocab_size))
                out[:length] = found
        return logits


def hardware_of(model: MaskPredictor) -> Hardware:
    """A model that is a function runs on the default device."""
    if isinstance(model, Transformer):
        return model.hardware
    return Hardware.of_device(jax.local_devices()[0])


def vocab_size_of(model: MaskPredictor) -> int:
    if isinstance(model, Transformer):
        return model.architecture.vocab_size
    return jax.eval_shape(probe, model).shape[1]


def probe(model: MaskPredictor) -> Float[Array, "S V"]:
    """Its logits for a few tokens that any vocabulary has."""
    positions, flags = jnp.arange(PROBE)[None], jnp.ones((1, PROBE), bool)
    return model.logits(model.features(positions % 2, positions, flags, flags)[0])


def _check_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise InputError(f"the model's function gave logits of shape {found}, not {expected}")
