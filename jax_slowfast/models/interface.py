"""All that the loop knows about a model.

Axis letters, here and everywhere: B sequences in a batch (N with their drafts and guidance copies),
S canvas positions, G response positions, T packed tokens, W tokens in a tile, P positions in the KV
cache, D width, H query heads, K key heads, E head size, V vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.models.causality import Causality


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
    """One past the vocabulary, for an autoregressive model and for DiffusionGemma."""
    end_ids: tuple[int, ...] = ()
    shifted: bool = False
    """Position i is predicted by the output at i - 1, as in Dream."""
    rules: str = "llada"
    """The SlowFast rules to follow where the settings name none."""
    tempered_confidence: bool = False
    """A drawn token's confidence is taken after temperature, top-k and top-p, as in Dream."""
    causality: Causality | None = None
    """None where attention is bidirectional."""
    strict_threshold: bool = False
    """The threshold sampler commits what is above its threshold, and not what equals it."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Its authors' settings, where they are not this product's defaults."""
    vocab_size: int | None = field(default=None, compare=False, repr=False)
    tokens_for: Callable[[str], list[int]] | None = field(default=None, compare=False, repr=False)
    """The tokens that a ban on some text rules out."""
    preset: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What runs where neither a config nor a sampler is named."""
    signal_width: int = 0
    """Of the signal for self-conditioning, if the model takes one."""
    has_layers: bool = True
    """False for a plain function, which can take no cache."""

    @property
    def has_mask(self) -> bool:
        return self.mask_id != self.vocab_size

    @property
    def diffuses(self) -> bool:
        return self.has_mask or self.causality is Causality.CANVASES

    @property
    def predicts_from_before(self) -> bool:
        """Whether a text's first token has no output to predict it."""
        return self.shifted or self.causality is Causality.TOKENS
