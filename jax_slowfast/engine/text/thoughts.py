"""Tells a reply's reasoning from its answer, by the tokens that open and close a thought."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax_slowfast.checkpoint.tokenizer import CHANNEL, Tokenizer

MARKERS = [(*CHANNEL, "<channel|>"), ("<think>", "", "</think>")]
"""Gemma's and Qwen3's: the opening token, the label after it, and the closing token."""
LONGEST_OPENING = 16
"""In tokens: the most that a chat template writes of a thought which it leaves open."""


@dataclass(frozen=True)
class Thoughts:
    opening: int
    label: str
    closing: int
    are_special: bool
    """Markers that are ordinary tokens may be talked about, and count only at a reply's start."""
    begun: bool
    """Whether the prompt ends inside a thought."""

    @classmethod
    def after(cls, prompt: Sequence[int], tokenizer: Tokenizer, *, raw: bool) -> Thoughts | None:
        """None if the model has no markers, or if they are to stay in the text of a raw answer."""
        for opening, label, closing in MARKERS:
            first, last = tokenizer.added.get(opening), tokenizer.added.get(closing)
            if first is None or last is None or (raw and first not in tokenizer.specials):
                continue
            tail = prompt[-LONGEST_OPENING:]
            ending = tokenizer.decode(tail, keep=tail).rstrip()
            begun = ending.endswith((opening, opening + label.rstrip()))
            return cls(first, label, last, first in tokenizer.specials, begun)
        return None

    def inside(self, ids: Sequence[int]) -> list[bool]:
        """For each token, whether it belongs to a thought or is its marker."""
        flags, is_open = [], self.begun
        for place, token in enumerate(ids):
            is_open |= token == self.opening and (self.are_special or not place)
            flags.append(is_open)
            is_open &= token != self.closing
        return flags

    def answer(self, ids: Sequence[int]) -> list[int]:
        return [token for token, inside in zip(ids, self.inside(ids), strict=True) if not inside]

    def text(self, ids: Sequence[int], tokenizer: Tokenizer, *, partial: bool = False) -> str:
        """Of all the thoughts. A partial text only grows as tokens are added."""
        thoughts: list[list[int]] = [[]]
        for token, inside in zip(ids, self.inside(ids), strict=True):
            if inside and token == self.opening:
                thoughts.append([])
            elif inside and token != self.closing:
                thoughts[-1].append(token)
        texts = (
            text for text in map(tokenizer.decode, thoughts) if not self.label.startswith(text)
        )
        whole = "\n".join(filter(None, (text.removeprefix(self.label).strip() for text in texts)))
        return whole.rstrip("\ufffd").rstrip() if partial else whole
