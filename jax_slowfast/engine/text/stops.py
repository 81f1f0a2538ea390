"""Cuts an answer's text at its stop strings, which may spell special tokens."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from jax_slowfast.checkpoint.tokenizer import Tokenizer, marked
from jax_slowfast.engine.text.thoughts import Thoughts


class Stops:
    """A special token is no part of the text, so one that a stop spells is kept until the cut.

    Stops are not looked for in the first `given` tokens, which would cut a template short, nor in
    `thoughts`, which the text leaves out. `markers` are special tokens that stay in it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        given: int = 0,
        thoughts: Thoughts | None = None,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        self._tokenizer, self._stops, self._given = tokenizer, stops, given
        self._thoughts, self._markers = thoughts, markers or {}
        self._spelt = {
            token: text
            for stop in stops
            for token, text in tokenizer.specials.items()
            if text in stop and token not in self._markers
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
        answer = self._thoughts.answer(ids) if self._thoughts else ids
        text = "".join(
            "".join(map(self._markers.__getitem__, run)) if are_markers else self._plain([*run])
            for are_markers, run in groupby(answer, self._markers.__contains__)
        )
        return text.lstrip("\n") if len(answer) < len(ids) else text

    def _plain(self, ids: Sequence[int]) -> str:
        """A marker that ordinary tokens spell, as when the model quotes one, is marked as text."""
        text = self._tokenizer.decode(ids, keep=self._spelt)
        for marker in self._markers.values():
            text = text.replace(marker, marked(marker))
        return text
