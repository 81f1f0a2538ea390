"""The sizes and switches that tell one bidirectional transformer from another."""

from dataclasses import dataclass
from typing import Literal

from jax_slowfast.errors import InputError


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
class LayerSpec:
    """One layer's RoPE and attention window."""

    rope_theta: float
    window: int | None = None
    """The farthest distance that a query sees, inclusive. None sees everything."""
    rope_scaling: RopeScaling | None = None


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
    own_head_size: int | None = None
    """None means `width // heads`."""
    norm: Literal["rms", "layer"] = "rms"
    activation: Literal["silu", "gelu"] = "silu"
    qkv_bias: bool = False
    qk_norm: bool = False
    """Norms each head's queries and keys, before RoPE."""
    rope_in_float32: bool = True
    tied_head: bool = False
    embedding_norm: bool = False
    """Norms the embeddings, in place of the first layer's attention norm."""
    head_transform: bool = False
    """Puts a dense layer, the activation and a norm before the head, and a bias after it."""
    int8: bool = False
    """The layers' matrices are whole numbers, with a scale for each row."""

    def __post_init__(self) -> None:
        if self.own_head_size and self.own_head_size % 2:
            raise InputError(f"RoPE needs an even head size, not {self.own_head_size}")
        if not self.own_head_size and self.width % (2 * self.heads):
            raise InputError(f"width {self.width} does not make {self.heads} heads of even size")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")

    @property
    def head_size(self) -> int:
        return self.own_head_size or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size
