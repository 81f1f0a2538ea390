"""The canvas: each sequence's given tokens, and then its response."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jax_slowfast.errors import InputError
from jax_slowfast.pytrees import PyTree, static


class Canvas(PyTree):
    """Sequences laid out as `padding, suffix, prompt, response`.

    A model orders tokens by `positions`, not by column, so the suffix is stored with the prompt.
    Together they are the *context*, which is always in view and is cached as one. Every response
    starts at the same column, just after its last prompt token.
    """

    tokens: Int[Array, "B S"]
    positions: Int[Array, "B S"]
    real: Bool[Array, "B S"]
    """False on padding, which cannot be told by its id, and past the end of a shorter response."""
    is_prompt: Bool[Array, "B S"]
    gen_length: int = static()
    given: Bool[Array, "B S"] | None = None
    """The response's tokens that `keep` put there. Sampling starts the others as masks."""

    @property
    def context_width(self) -> int:
        return self.tokens.shape[-1] - self.gen_length

    @property
    def context_length(self) -> Int[Array, " B"]:
        return self.real[..., : self.context_width].sum(-1)

    @property
    def response_length(self) -> Int[Array, " B"]:
        return self.real[..., self.context_width :].sum(-1)

    @property
    def response(self) -> Int[Array, "B G"]:
        return self.tokens[..., self.context_width :]

    @property
    def to_write(self) -> Bool[Array, "B G"]:
        """The response positions that are the sampler's."""
        free = self.real if self.given is None else self.real & ~self.given
        return free[..., self.context_width :]

    def given_until(self, where: ArrayLike = True) -> Int[Array, " B"] | int:
        """One past the response's last given position, of those in `where`."""
        if self.given is None:
            return 0
        given = self.given[..., self.context_width :] & where
        return jnp.where(given, jnp.arange(self.gen_length) + 1, 0).max(-1)

    def keep(self, tokens: ArrayLike, where: ArrayLike = True) -> Canvas:
        """A canvas whose response holds `tokens` at `where`, and is sampled around them.

        Each is `[B, G]`, or `[G]` for all sequences alike. Shorter ones cover the response's start.
        """
        batch, length = self.response.shape
        try:
            ids, flags = jnp.broadcast_arrays(
                jnp.atleast_1d(jnp.asarray(tokens)), jnp.asarray(where)
            )
            sides = [(0, 0), (self.context_width, length - ids.shape[-1])]
            ids, flags = (
                jnp.pad(jnp.broadcast_to(a, (batch, a.shape[-1])), sides) for a in (ids, flags)
            )
        except ValueError:
            raise InputError(
                f"keep takes tokens and flags of one shape, within {batch, length}"
            ) from None
        if flags.dtype != bool or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise InputError("keep takes whole numbers, and then true or false for each of them")
        flags &= self.real
        return self.replace(
            tokens=checked_tokens(jnp.where(flags, ids, self.tokens)),
            given=flags if self.given is None else flags | self.given,
        )

    def with_response(self, response: Int[Array, "B G"]) -> Canvas:
        return self.replace(tokens=self.tokens.at[..., self.context_width :].set(response))

    def widened(self, columns: int) -> Canvas:
        """With more room after the response, which is not yet a part of it."""
        if not columns:
            return self
        wider = jax.tree.map(lambda a: jnp.pad(a, [(0, 0), (0, columns)]), self)
        return wider.replace(gen_length=self.gen_length + columns)

    def opened(self, mask_id: int) -> Canvas:
        """A mask that was kept is a position to fill, like any other."""
        if self.given is None:
            return self
        return self.replace(given=self.given & (self.tokens != mask_id))


def checked_tokens(tokens: Int[Array, "*T"], vocab_size: int | None = None) -> Int[Array, "*T"]:
    """Refuses those outside the vocabulary. Under `jit` it cannot, and makes them give NaN."""
    beyond = np.iinfo(np.int32).max
    outside = (tokens < 0) | (tokens >= (vocab_size or beyond))
    if not isinstance(outside, jax.core.Tracer) and outside.any():
        raise InputError(f"token {tokens[outside][0]} is outside the model's vocabulary")
    return jnp.where(outside, beyond, tokens).astype(jnp.int32)


def lay_out(
    prompts: Sequence[Sequence[int]],
    gen_length: int,
    mask_id: int,
    *,
    suffixes: Sequence[Sequence[int]] | None = None,
    context_width: int | None = None,
) -> Canvas:
    """Builds a canvas on the host. By default it is just wide enough for the longest prompt."""
    suffixes = [()] * len(prompts) if suffixes is None else suffixes
    if not 0 < len(prompts) == len(suffixes):
        raise InputError("give at least one prompt and, if any suffixes, one for each prompt")
    pairs = list(zip(prompts, suffixes, strict=True))
    longest = max(len(prompt) + len(suffix) for prompt, suffix in pairs)
    start = longest if context_width is None else context_width
    if longest > start:
        raise InputError(f"a prompt and suffix of {longest} tokens do not fit in {start} columns")
    shape = (len(pairs), start + gen_length)
    tokens, positions = np.full(shape, mask_id, np.int32), np.zeros(shape, np.int32)
    real, is_prompt = np.zeros(shape, bool), np.zeros(shape, bool)
    for index, (prompt, suffix) in enumerate(pairs):
        first = start - len(prompt) - len(suffix)
        tokens[index, first:start] = [*suffix, *prompt]
        positions[index, first:] = np.roll(np.arange(shape[1] - first), len(suffix))
        real[index, first:] = True
        is_prompt[index, start - len(prompt) : start] = True
    arrays: tuple[Any, Any, Any, Any] = tokens, positions, real, is_prompt
    return Canvas(*arrays, gen_length)
