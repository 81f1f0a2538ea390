"""Which positions a block-causal or autoregressive model lets each position see.

The block that is being filled sees itself in both directions, and all that came before it. Nothing
after it exists, so the keys and values of what is finished never change, and caching them is exact.
"""

from enum import Enum, auto
from typing import Any, TypeVar

Whole = TypeVar("Whole", bound=Any)
"""A whole number, or an array of them from NumPy or JAX."""


class Causality(Enum):
    """How the prompt and the finished blocks see each other."""

    BLOCKS = auto()
    """By blocks that count from the prompt's first token, as in LLaDA2 and SDAR."""
    RESPONSE_BLOCKS = auto()
    """By blocks that count from the response's first position, as in bd3lm."""
    TOKENS = auto()
    """Token by token, where position i predicts token i + 1, as in Nemotron and Llama."""
    CANVASES = auto()
    """Token by token, where only a block of noise is predicted, as in DiffusionGemma."""

    @property
    def by_token(self) -> bool:
        return self in (Causality.TOKENS, Causality.CANVASES)

    @property
    def fills_whole_blocks(self) -> bool:
        """Whether the last block is filled past `gen_length`, and then cut."""
        return self is not Causality.RESPONSE_BLOCKS

    def block_start(self, offset: Whole, prompt_length: Any, block_length: int) -> Whole:
        """Where the block that holds `offset` starts. Both count from the response's start."""
        shared = prompt_length if self is Causality.BLOCKS else 0
        return offset - (offset + shared) % block_length

    def limit(self, offset: Whole, prompt_length: Any, block_length: int) -> Whole:
        """A finished position sees the offsets below this."""
        if self.by_token:
            return offset + 1
        return self.block_start(offset, prompt_length, block_length) + block_length
