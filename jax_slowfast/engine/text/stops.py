"""Cuts an answer's text at its stop strings, which may spell special tokens."""

from collections.abc import Sequence

from jax_slowfast.checkpoint.tokenizer import Tokenizer


class Stops:
    """A special token is no part of the text, so one that a stop spells is kept until the cut.

    Stops are not looked for in the first `given` tokens, which would cut a template short.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], given: int = 0) -> None:
        self._tokenizer, self._stops, self._given = tokenizer, stops, given
        self._spelt = {
            token: text
            for stop in stops
            for token, text in tokenizer.specials.items()
            if text in stop
        }

    def are_in(self, ids: Sequence[int]) -> bool:
        return bool(self._stops) and self._first(ids, self._decode(ids)) is not None

    def text(self, ids: Sequence[int], *, partial: bool = False) -> str:
        """A partial text holds back what may yet turn into a stop, or into a whole character."""
        text, stops = self._decode(ids), self._stops
        text = text[: self._first(ids, text)]
        if partial:
            text = text.rstrip("\ufffd")
            begun = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(begun, default=0)]
        for token in self._spelt.keys() & set(ids):
            text = text.replace(self._spelt[token], "")
        return text

    def _first(self, ids: Sequence[int], text: str) -> int | None:
        start = len(self._decode(ids[: self._given])) if self._given else 0
        places = (text.find(stop, start) for stop in self._stops)
        return min((place for place in places if place >= 0), default=None)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, keep=self._spelt)
