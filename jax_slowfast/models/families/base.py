"""What sets one family of checkpoints apart: its config, its tensor names and its conventions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.causality import Causality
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
    block_length: int | None = None
    """Of the blocks that it was trained on, where the config says."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How the authors' code estimates a continuation's likelihood. The defaults are LLaDA's."""

    masks_by_chance: bool = False
    """A draw masks each position at some rate, and not an exact number of them."""
    checks_greedy: bool = True
    """Without the check, no continuation counts as greedy."""
    adds_bos_and_eos: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    """`Conventions`, in `models/interface.py`, explains the fields that the two share."""

    describe: Callable[[ConfigFile], Description]
    tensor_names: Mapping[str, str]
    """The published name of each `Transformer` parameter, with {} for the layer's number.

    Parameters that share a name are parts of that tensor's rows, in this table's order.
    A * stands for an expert's number.
    """
    fused_experts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Float tensors that hold all of a layer's experts, and the matrices that make their rows."""
    skipped: tuple[str, ...] = ()
    """How the names begin of tensors that text does not need."""
    tied_layers: tuple[str, ...] = ()
    """How the names begin of layers that transformers holds twice, on the same weights."""
    turn_ends: tuple[str, ...]
    """Markers that end a chat model's reply, besides the config's end token."""
    spare_templates: Mapping[str, str] = field(default_factory=dict)
    """Chat templates for a tokenizer that has none, by a token that tells which it needs."""
    template_options: Mapping[str, Any] = field(default_factory=lambda: {"enable_thinking": False})
    """Qwen3's conversions were trained without its thinking, which would not fit a canvas."""
    rules: str = "llada"
    shifted: bool = False
    tempered_confidence: bool = False
    strict_threshold: bool = False
    has_mask: bool = True
    """False for an autoregressive model, and where the noise is random tokens."""
    scoring: Scoring = field(default_factory=Scoring)
    causality: Causality | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    published_settings: Callable[[ConfigFile], Mapping[str, Any]] | None = None
    """Reads further defaults from generation_config.json."""
    variants: Mapping[str, "Family | None"] = field(default_factory=dict)
    """Siblings with the same files, by the name that tells them apart. None is this one."""
    draft_adapter: str | None = None
    """The name of a published adapter that must not be merged."""

    @property
    def embedding_name(self) -> str:
        return self.tensor_names["embedding"]

    @property
    def head_name(self) -> str:
        return self.tensor_names["head.weight"]
