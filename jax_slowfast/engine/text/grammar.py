"""A regex or a JSON Schema as an automaton over a model's tokens, which llguidance builds.

`decoding/grammar.py` says how the loop uses it.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, UInt32

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.decoding.grammar import GrammarOutput
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.decoding.state import State, Status
from jax_slowfast.engine.text.stops import Stops
from jax_slowfast.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# White space is bounded, since a model that is kept from its own words may write nothing else.
AROUND_JSON, WITHIN_JSON = r"[ \n]{1,2}", r"[ \t]|\n[ \t]{0,24}"


@dataclass(frozen=True)
class Constraint:
    start: LLMatcher
    """The automaton before any token. It is only ever copied."""
    tokenizer: Tokenizer
    stops: Stops

    @classmethod
    def of(
        cls, settings: Resolved, tokenizer: Tokenizer, stops: tuple[str, ...] = ()
    ) -> Constraint | None:
        """Refuses one that cannot be followed."""
        if not (name := settings.constraint):
            return None
        start = _automaton(tokenizer, name, getattr(settings, name))
        return cls(start, tokenizer, Stops(tokenizer, stops))

    def matches_up_to_a_stop(self, final: list[int]) -> bool:
        """A stop string is no part of the answer, so it need not match."""
        ids = list(takewhile(lambda n: n >= 0 and n not in self.tokenizer.end_ids, final))
        if not self.stops.are_in(ids):
            return False
        ids = vocabulary(self.tokenizer).tokenize_str(self.stops.text(ids))
        matcher = self.start.deep_copy()
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


class BatchMatcher:
    """Reads the answers in one batch's slots after each pass, for the loop's next call."""

    def __init__(self, slots: int, words: int) -> None:
        self._shape = slots, words
        self._matchers: dict[int, _Matcher] = {}
        self._refused: list[int] = []

    def admit(self, slot: int, constraint: Constraint | None, length: int) -> None:
        self._matchers.pop(slot, None)
        if constraint:
            self._matchers[slot] = _Matcher(constraint, length)

    def read(self, state: State, occupied: Bool[np.ndarray, " B"]) -> bool:
        """Whether any answer must be rewound."""
        if not self._matchers:
            return False
        final = np.where(state.open, -1, state.response)
        live = occupied & np.isin(state.status, (Status.RUNNING, Status.DONE))
        # An ended answer needs no more bitmasks. An idle slot may also await its shared prefix.
        for slot in [
            n for n, matcher in self._matchers.items() if matcher.has_refused and not live[n]
        ]:
            del self._matchers[slot]
        self._refused = [
            slot
            for slot, matcher in self._matchers.items()
            if live[slot] and not matcher.accepts(final[slot].tolist())
        ]
        return bool(self._refused)

    def output(self) -> GrammarOutput | None:
        """For the next call, or None if no grammar is enforced. A rewind is given once."""
        if not (
            enforced := {n: matcher for n, matcher in self._matchers.items() if matcher.has_refused}
        ):
            return None
        output, words = GrammarOutput.blank(*self._shape), self._shape[1]
        for slot, matcher in enforced.items():
            output.valid[slot], output.bitmask[slot] = matcher.valid, matcher.bitmask(words)
        output.rewinds[self._refused], self._refused = True, []
        return output


class _Matcher:
    """Follows one answer of at most `length` tokens, as it becomes final from the left."""

    def __init__(self, constraint: Constraint, length: int) -> None:
        self._matcher, self._length = constraint.start.deep_copy(), length
        self._constraint = constraint
        self.valid = 0
        """How many tokens are known to lead to a match."""
        self.has_refused = False
        self._bitmask: UInt32[np.ndarray, " words"] | None = None

    def accepts(self, final: list[int]) -> bool:
        """Reads on to the first position that is not final, which is -1, or to a wrong token."""
        for token in takewhile(lambda token: token >= 0, final[self.valid : self._length]):
            matcher, ends = self._matcher, token in self._constraint.tokenizer.end_ids
            if not (matcher.is_accepting() if ends else matcher.try_consume_tokens([token])):
                if self._constraint.matches_up_to_a_stop(final[: self._length]):
                    self._length = self.valid
                    break
                # The matcher rejected a token that its own bitmask allowed. Fail, since a retry
                # would pick it again.
                if self._bitmask is not None:
                    self._bitmask = self._bitmask * 0
                self.has_refused = True
                return False
            self.valid, self._bitmask = self.valid + 1, None
            if ends:
                self._length = self.valid
                break
        return True

    def bitmask(self, words: int) -> UInt32[np.ndarray, " words"]:
        """A bit for each token that may come next. What follows the answer is free."""
        if self.valid == self._length:
            return np.full(words, 2**32 - 1, np.uint32)
        if self._bitmask is None:
            self._bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[:words]
        # A matcher that has run into its limits would allow an end token.
        return self._bitmask * (not self._matcher.is_error())


@lru_cache(maxsize=4)
def vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    """Each token's bytes. A large vocabulary takes about a second."""
    from llguidance.hf import from_tokenizer
    from tokenizers.decoders import ByteLevel

    # Other decoders add and drop spaces, so that a text is not its tokens' bytes in a row.
    if not isinstance(tokenizer.backend.backend_tokenizer.decoder, ByteLevel):
        raise InputError("regex and json_schema need a byte-level tokenizer, and this is not one")
    size = max(tokenizer.vocab_size, len(tokenizer.backend))
    return from_tokenizer(tokenizer.backend, n_vocab=size, eos_token=list(tokenizer.end_ids))


@lru_cache(maxsize=32)
def _automaton(tokenizer: Tokenizer, setting: str, text: str) -> LLMatcher:
    from llguidance import LLMatcher

    if setting == "regex":
        grammar = LLMatcher.grammar_from_regex(text)
    else:
        grammar = LLMatcher.grammar_from_lark(_json_grammar(text))
    matcher = LLMatcher(vocabulary(tokenizer), grammar, log_level=0)
    trial = matcher.deep_copy()
    trial.compute_bitmask()
    if trial.is_error():
        raise InputError(f"{setting} is refused: {_cause(trial.get_error())}")
    return matcher


def _json_grammar(schema: str) -> str:
    if re.search(r'"minProperties":([2-9]|1\d)', schema):  # The automaton lets a key repeat.
        raise InputError("json_schema is refused: minProperties above 1 is not supported")
    # The schema's own x-guidance could ask for unsupported keywords to be ignored.
    options = {"x-guidance": {"whitespace_pattern": WITHIN_JSON}}
    value = json.dumps(json.loads(schema, parse_int=_exact) | options)
    return f"start: SPACE? value SPACE?\nSPACE: /{AROUND_JSON}/\nvalue: %json {value}"


def _exact(digits: str) -> int:
    """llguidance holds numbers as floats, and would write another."""
    if abs(number := int(digits)) > 2**53:
        raise InputError(f"json_schema is refused: the number {digits:.40} is beyond 2**53")
    return number


def _cause(error: str) -> str:
    """Without what speaks of the library's own grammar, state and options."""
    if error.startswith("NoExtensionBias"):
        return "no text matches it"
    noise = r"(?m)^at \d+\(\d+\): |^ *\d* \| .*|^ *\^+$|<state>[\s\S]*|Enable 'coerce_one_of'.*"
    return " ".join(re.sub(noise, "", error).split())[:500]
