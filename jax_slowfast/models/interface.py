"""All that the loop knows about a model.

Axis letters, here and everywhere: B sequences in a batch (N with their drafts and guidance copies),
S canvas positions, G response positions, T packed tokens, W tokens in a tile, P positions in the KV
cache, D width, H query heads, K key heads, E head size, V vocabulary.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Array, Bool, Float, Int


class MaskPredictor(Protocol):
    """A pytree that every sampler can run. The caches need a `Transformer`'s layers as well."""

    def features(
        self,
        tokens: Int[Array, "B W"],
        positions: Int[Array, "B W"],
        visible: Bool[Array, "B W"],
        wanted: Bool[Array, "B W"],
    ) -> Float[Array, "B W D"]:
        """One pass over the visible tokens. They come in no set order, so go by `positions`.

        Only the wanted positions of the result are read.
        """

    def logits(self, features: Float[Array, "W D"]) -> Float[Array, "W V"]:
        """The head, which runs only on the positions that a step may commit."""


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a model expects to be sampled."""

    mask_id: int
    end_ids: tuple[int, ...] = ()
    shifted: bool = False
    """Position i is predicted by the output at i - 1, as in Dream."""
    rules: str = "llada"
    """The SlowFast rules to follow where the settings name none."""
    tempered_confidence: bool = False
    """A drawn token's confidence is taken after temperature, top-k and top-p, as in Dream."""
    vocab_size: int | None = field(default=None, compare=False, repr=False)
    tokens_for: Callable[[str], list[int]] | None = field(default=None, compare=False, repr=False)
    """The tokens that a ban on some text rules out."""
