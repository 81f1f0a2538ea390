"""What sets one family of checkpoints apart: its config, its tensor names and its conventions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.families.config_file import ConfigFile


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a config.json says."""

    architecture: Architecture
    context_length: int
    mask_id: int | None
    """None where only the tokenizer knows it."""
    end_ids: tuple[int, ...]
    opening_ids: tuple[int, ...] = ()
    """Tokens that go before every prompt given as text."""
    closing_ids: tuple[int, ...] = ()
    """Tokens that end every canvas."""


@dataclass(frozen=True, kw_only=True)
class Family:
    describe: Callable[[ConfigFile], Description]
    tensor_names: Mapping[str, str]
    """The published name of each `Transformer` parameter, with {} for the layer's number.

    Parameters that share a name are equal parts of that tensor's rows, in this table's order.
    """
    turn_ends: tuple[str, ...]
    """Markers that end a chat model's reply, besides the config's end token."""
    spare_templates: Mapping[str, str] = field(default_factory=dict)
    """Chat templates for a tokenizer that has none, by a token that tells which it needs."""
    rules: str = "llada"
    shifted: bool = False
    tempered_confidence: bool = False

    @property
    def embedding_name(self) -> str:
        return self.tensor_names["embedding"]

    @property
    def head_name(self) -> str:
        return self.tensor_names["head.weight"]
