"""The canvas: each sequence's given tokens, and then its response."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from flax import struct

from jax_slowfast.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jax.typing import ArrayLike
    from jaxtyping import Array, Bool, Int


class Canvas(struct.PyTreeNode):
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
    gen_length: int = struct.field(pytree_node=False)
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
        own = self.real if self.given is None else self.real & ~self.given
        return own[..., self.context_width :]

    def given_until(self, where: ArrayLike = True) -> Int[Array, " B"] | int:
        """One past the response's last given position, of those in `where`."""
        if self.given is None:
            return 0
        given = self.given[..., self.context_width :] & where
        return jnp.where(given, jnp.arange(self.gen_length) + 1, 0).max(-1)

    def keep(self, tokens: ArrayLike, where: ArrayLike) -> Canvas:
        """A canvas whose response holds `tokens` at `where`, and is sampled around them.

        Each is `[B, G]`, or `[G]` for all sequences alike.
        """
        shape, before = self.response.shape, [(0, 0), (self.context_width, 0)]
        try:
            tokens, where = (jnp.broadcast_to(jnp.asarray(a), shape) for a in (tokens, where))
        except ValueError:
            raise InputError(
                f"keep takes tokens and flags of the response's shape, {shape}"
            ) from None
        if where.dtype != bool or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise InputError("keep takes whole numbers, and then true or false for each of them")
        where = jnp.pad(where, before) & self.real
        return self.replace(
            tokens=jnp.where(where, jnp.pad(tokens, before).astype(jnp.int32), self.tokens),
            given=where if self.given is None else where | self.given,
        )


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
