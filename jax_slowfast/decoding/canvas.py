"""The canvas: each sequence's given tokens, and then its response."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from flax import struct

from jax_slowfast.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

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
