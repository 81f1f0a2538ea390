"""A response that is partly given: texts, and holes for the model to fill."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.errors import InputError


@dataclass(frozen=True)
class Template:
    tokens: list[int]
    """With the mask in the holes."""
    holes: list[range]

    @classmethod
    def encode(cls, parts: Sequence[str | int], tokenizer: Tokenizer, gen_length: int) -> Self:
        encoded = [tokenizer.encode(part) if isinstance(part, str) else part for part in parts]
        length = sum(part if isinstance(part, int) else len(part) for part in encoded)
        if length > gen_length:
            raise InputError(f"the template has {length} tokens, and gen_length is {gen_length}")
        tokens: list[int] = []
        holes = []
        for part in encoded:
            if isinstance(part, int):
                holes.append(range(len(tokens), len(tokens) + part))
            tokens += [tokenizer.mask_id] * part if isinstance(part, int) else part
        for end in set(tokens) & set(tokenizer.end_ids):
            text = tokenizer.decode([end], keep=[end])
            raise InputError(f"the template holds {text}, which would end the answer there")
        return cls(tokens, holes)

    @cached_property
    def given(self) -> list[bool]:
        inside = {position for hole in self.holes for position in hole}
        return [position not in inside for position in range(len(self.tokens))]

    @cached_property
    def given_until(self) -> int:
        """One past the last given token. The answer cannot end before it."""
        return max((position + 1 for position, given in enumerate(self.given) if given), default=0)
