"""Cuts an answer's text at its stop strings, which may spell special tokens."""

from collections.abc import Sequence

from jax_slowfast.checkpoint.tokenizer import Tokenizer


class Stops:
    """A special token is no part of the text, so one that a stop spells is kept until the cut."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._spelt = {
            token: text
            for stop in stops
            for token, text in tokenizer.specials.items()
            if text in stop
        }

    def are_in(self, ids: Sequence[int]) -> bool:
        text = self._tokenizer.decode(ids, keep=self._spelt) if self._stops else ""
        return any(stop in text for stop in self._stops)

    def text(self, ids: Sequence[int], *, partial: bool = False) -> str:
        """A partial text holds back what may yet turn into a stop, or into a whole character."""
        text, stops = self._tokenizer.decode(ids, keep=self._spelt), self._stops
        text = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        if partial:
            text = text.rstrip("\ufffd")
            begun = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(begun, default=0)]
        for token in self._spelt.keys() & set(ids):
            text = text.replace(self._spelt[token], "")
        return text
