"""The sizes and switches that tell one transformer from another."""

import re
from dataclasses import dataclass, replace
from typing import Literal, Self

from jax_slowfast.errors import InputError
from jax_slowfast.models.narrow.formats import FORMATS, LAYER_MATRICES, Format


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's RoPE scaling, by each channel's rotations over the original context.

    Below `low_freq_factor` it is slowed by `factor`, and above `high_freq_factor` not at all.
    """

    factor: float
    original_context: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class Yarn:
    """YaRN's RoPE scaling (arXiv 2309.00071), whose ramp is linear in the channel's number."""

    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    query_beta: float = 0
    """A query is multiplied by 1 + this · ln(1 + ⌊position / `original_context`⌋)."""


@dataclass(frozen=True)
class Proportional:
    """Gemma's partial RoPE: it pairs the channels of the whole head, and turns only the fastest."""

    share: float


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts, and how its router chooses among them."""

    count: int
    chosen: int
    width: int
    shared_width: int = 0
    """Of one more expert, which every token goes through."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False
    groups: int = 1
    """The experts are cut into runs, each of which scores the sum of its best two."""
    chosen_groups: int = 1
    renormalised: bool = False
    """The chosen experts' weights add up to `scale`."""
    scale: float = 1
    normed: bool = False
    """As in Gemma, each part has norms of its own, and each expert a factor on its weight."""

    def __post_init__(self) -> None:
        size, rest = divmod(self.count, self.groups)
        if rest or self.chosen_groups > self.groups or (self.groups > 1 and size < 2):
            raise InputError(
                f"{self.count} experts do not make {self.groups} groups of two or more, "
                f"with {self.chosen_groups} to keep"
            )
        if self.chosen > (offered := size * self.chosen_groups):
            raise InputError(f"a token cannot choose {self.chosen} experts among {offered}")


@dataclass(frozen=True)
class LayerSpec:
    """What may differ from one layer to the next."""

    rope_theta: float
    window: int | None = None
    """The farthest distance that a query sees, inclusive. None sees everything."""
    rope_scaling: RopeScaling | Yarn | Proportional | None = None
    rotary_size: int | None = None
    """How many of a head's channels rotate. None means all."""
    routed: bool = False
    """Whether its MLP is the mixture of experts."""
    head_dim: int | None = None
    kv_heads: int | None = None
    """These two replace the architecture's."""
    keys_as_values: bool = False
    """The keys' projection gives the values too."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything that fixes a model's maths. The defaults are LLaDA's."""

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    head_dim: int | None = None
    """The head size, where the config gives one. None means `width // heads`."""
    norm: Literal["rms", "layer"] = "rms"
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    qkv_bias: bool = False
    qk_norm: bool = False
    """Norms each head's queries and keys, before RoPE."""
    value_norm: bool = False
    """Norms each head's values, with no weight."""
    scaled_scores: bool = True
    """Whether attention's scores are divided by the root of the head size."""
    attention_out_norm: bool = False
    scaled_embedding: bool = False
    """Multiplies the embeddings by the root of the width."""
    logit_cap: float | None = None
    self_conditioning: bool = False
    """A denoising pass reads the last step's predictions, and scales each layer's output by
    another number than a causal pass does."""
    rope_in_float32: bool = True
    tied_head: bool = False
    embedding_norm: bool = False
    """Norms the embeddings, in place of the first layer's attention norm."""
    head_transform: bool = False
    """Puts a dense layer, the activation and a norm before the head, and a bias after it."""
    formats: tuple[tuple[str, Format], ...] = ()
    """Of the narrow matrices, each with a pattern of their paths, such as `layers.0.query`."""
    experts: Experts | None = None
    causal_block: int | None = None
    """A position sees its own block and those before it: 1 is causal, and None bidirectional.
    This is the mask of a plain call. The loop takes its own from the settings."""
    shifted: bool = False
    """It was trained to predict position i at i - 1. Only checked against the conventions."""

    def __post_init__(self) -> None:
        if self.head_dim and self.head_dim % 2:
            raise InputError(f"RoPE needs an even head size, not {self.head_dim}")
        if not self.head_dim and self.width % (2 * self.heads):
            raise InputError(f"width {self.width} does not make {self.heads} heads of even size")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    def of_layer(self, spec: LayerSpec) -> Self:
        """With that layer's own heads."""
        kv_heads, head_dim = spec.kv_heads or self.kv_heads, spec.head_dim or self.head_dim
        return replace(self, kv_heads=kv_heads, head_dim=head_dim)

    def narrowed(self, name: str | None, matrices: str = LAYER_MATRICES) -> Self:
        """With the matrices whose paths match in one of `FORMATS`, or with none narrow."""
        return replace(self, formats=((matrices, FORMATS[name]),) if name else ())

    def format_of(self, path: str) -> Format | None:
        return next((format for paths, format in self.formats if re.fullmatch(paths, path)), None)

    def active_units(self, spec: LayerSpec) -> int:
        """How many MLP units a token goes through in such a layer."""
        if not (spec.routed and self.experts):
            return self.mlp_width
        return self.experts.chosen * self.experts.width + self.experts.shared_width
