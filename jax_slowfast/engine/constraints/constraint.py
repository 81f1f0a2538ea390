"""A regex, a JSON Schema or tool calls as an automaton over tokens, which llguidance builds."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import UInt32

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.config.values import Schema
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.engine.request import ToolCall
from jax_slowfast.engine.text.stops import Stops
from jax_slowfast.engine.text.thoughts import Thoughts
from jax_slowfast.engine.text.tools import CallFormat, Tools
from jax_slowfast.errors import DeadEnd, InputError, InvalidAnswer

if TYPE_CHECKING:  # Loaded on first use, so that a run without a constraint needs neither library.
    from llguidance import LLMatcher, LLTokenizer

    from jax_slowfast.engine.constraints.languages import Language

BUILDING = {"max_items_in_row": 50_000, "step_max_items": 2_000_000, "step_lexer_fuel": 20_000_000}
"""llguidance's limits, at which a bitmask takes about a second."""
FOLLOWING = BUILDING | {"initial_lexer_fuel": 10**12}
"""Each token that is read also uses up that fuel, so its limit goes once a trial has passed."""


@dataclass(frozen=True)
class Constraint:
    setting: str
    language: Language
    tokenizer: Tokenizer
    stops: Stops
    thoughts: Thoughts | None

    @classmethod
    def of(
        cls,
        settings: Resolved,
        tokenizer: Tokenizer,
        stops: tuple[str, ...] = (),
        thoughts: Thoughts | None = None,
        tools: Tools | None = None,
    ) -> Constraint | None:
        """Refuses one that cannot be followed."""
        name = settings.constraint
        answer = (name, getattr(settings, name)) if name else None
        if tools and (answer or tools.is_constrained):
            name, language = "tools", _of_tools(settings, tools, answer)
        elif answer:
            name, language = answer[0], _language(tokenizer, *answer)
        else:
            return None
        return cls(name, language, tokenizer, Stops(tokenizer, stops, 0, thoughts), thoughts)

    def matcher(self) -> Matcher:
        """Before any token. Each is new, since copies of llguidance's share their limits."""
        return Matcher(self.tokenizer, self.language, self.thoughts)

    def matches_up_to_a_stop(self, final: list[int]) -> bool:
        """A stop string is no part of the answer, so it need not match."""
        ids = list(takewhile(lambda n: n >= 0 and n not in self.tokenizer.end_ids, final))
        if not self.stops.are_in(ids):
            return False
        ids = vocabulary(self.tokenizer).tokenize_str(self.stops.text(ids))
        matcher = Matcher(self.tokenizer, self.language, None)
        return matcher.consume(ids) and matcher.is_accepting()

    def fault_in(self, answer: str, calls: Sequence[ToolCall] = ()) -> InvalidAnswer | None:
        """For an answer that has ended by itself."""
        judges = self.language.arguments
        faults = [
            judges[name](json.dumps(call["arguments"]))
            if (name := call["name"]) in judges
            else f"it calls {name!r:.80}, which is none of them"
            for call in calls
        ]
        if fault := next(filter(None, faults or [self.language.fault_in(answer)]), None):
            return InvalidAnswer(f"the answer does not satisfy {self.setting}: {fault}")
        return None

    def dead_end_after(self, ids: Sequence[int], settings: Resolved) -> DeadEnd | None:
        """Why no token may follow these, if that is so."""
        matcher = self.matcher()
        matcher.consume(ids)
        bits = np.unpackbits(matcher.bitmask().view(np.uint8), bitorder="little")
        if cause := matcher.error():
            return DeadEnd(f"{self.setting} cannot be followed past token {len(ids)}: {cause}")
        ruled_out: dict[str, Collection[int]] = {
            "min_length": self.tokenizer.end_ids if len(ids) < (settings.min_length or 0) else (),
            "ban": [n for text in settings.ban or () for n in self.tokenizer.tokens_for(text)],
        }
        allowed = set(np.flatnonzero(bits).tolist())
        if allowed.difference(*ruled_out.values()):
            return None
        if not allowed:
            cause = "after a thought, no text starts with a line break"
            return DeadEnd(f"{self.setting} cannot be followed: {cause}")
        names = " and ".join(name for name, tokens in ruled_out.items() if allowed & {*tokens})
        return DeadEnd(
            f"{self.setting} contradicts {names}: after {len(ids)} tokens, "
            "every token that could keep to it is ruled out"
        )


class Matcher:
    """Reads an answer by its grammar, and says what a forced position may hold.

    A thought before the answer is free, and so are the line breaks after it, which are no text.
    """

    def __init__(self, tokenizer: Tokenizer, language: Language, thoughts: Thoughts | None) -> None:
        self._tokenizer, self._language, self._thoughts = tokenizer, language, thoughts
        self._is_thinking, self._has_begun = bool(thoughts and thoughts.begun), False
        self._has_thought = self._is_thinking
        self._reader = _automaton(tokenizer, language.grammar, FOLLOWING)
        self._ids: list[int] = []
        self._steerer: LLMatcher | None = None
        self._steered = 0
        """How many of the tokens the steering automaton has read, or 0 if it must start anew."""

    def consume(self, ids: Sequence[int]) -> bool:
        """Reads as many as lead to a match, and says whether that is all of them."""
        while ids and (thoughts := self._thoughts):
            opens = not self._has_begun and ids[0] == thoughts.opening
            self._has_begun = True
            if not (opens or self._is_thinking):
                break
            self._is_thinking, self._has_thought, ids = ids[0] != thoughts.closing, True, ids[1:]
        while ids and self._drops_breaks:
            if not (piece := vocabulary(self._tokenizer).decode_bytes([ids[0]])).startswith(b"\n"):
                break
            if piece.strip(b"\n"):
                return False
            ids = ids[1:]
        count = self._reader.try_consume_tokens(list(ids))
        self._ids += ids[:count]
        return count == len(ids)

    def is_accepting(self) -> bool:
        return not self._is_thinking and self._reader.is_accepting()

    def error(self) -> str | None:
        return _cause(self._reader.get_error()) if self._reader.is_error() else None

    def bitmask(self) -> UInt32[np.ndarray, " words"]:
        allowed = np.frombuffer(self._reader.compute_bitmask(), np.uint32)
        if self._is_thinking:
            return _all_but(self._tokenizer.end_ids, len(allowed))
        if self._reader.is_error():  # Having run into its limits, it would allow an end token.
            return np.zeros_like(allowed)
        if self._drops_breaks:
            allowed = allowed & _all_but(_line_breaks(self._tokenizer), len(allowed))
        if steerer := self._steering():
            narrower = allowed & np.frombuffer(steerer.compute_bitmask(), np.uint32)
            if narrower.any() and not steerer.is_error():
                return narrower
        return allowed

    @property
    def _drops_breaks(self) -> bool:
        return self._has_thought and not self._ids

    def _steering(self) -> LLMatcher | None:
        """The steering automaton after the tokens so far, if it can follow them."""
        if not (grammar := self._language.steering):
            return None
        from jax_slowfast.engine.constraints.json_grammar import for_steering

        steerer = self._steerer = self._steerer or _automaton(self._tokenizer, grammar, FOLLOWING)
        new, was_following = self._ids[self._steered :], self._steered > 0
        self._steered = len(self._ids)
        if was_following and steerer.try_consume_tokens(new) == len(new):
            return steerer
        words = vocabulary(self._tokenizer)
        with suppress(UnicodeError):  # It ends inside a character.
            for text in for_steering(words.decode_bytes(self._ids).decode()):
                ids = words.tokenize_bytes(text.encode())
                if steerer.reset() and steerer.try_consume_tokens(ids) == len(ids):
                    return steerer
        self._steered = 0
        return None


def _all_but(tokens: Collection[int], words: int) -> UInt32[np.ndarray, " words"]:
    bits = np.ones(words * 32, bool)
    bits[[*tokens]] = False
    return np.packbits(bits, bitorder="little").view(np.uint32)


@lru_cache(maxsize=4)
def _line_breaks(tokenizer: Tokenizer) -> list[int]:
    """The tokens that start with one."""
    words = vocabulary(tokenizer)
    return [n for n in range(words.vocab_size) if words.decode_bytes([n]).startswith(b"\n")]


@lru_cache(maxsize=4)
def vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    """Each token's bytes. A large vocabulary takes a second or two."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if not tokenizer.is_byte_level:
        raise InputError("regex and json_schema need a byte-level tokenizer, and this is not one")
    return LLTokenizer(TokenizerWrapper(_Bytes(tokenizer)), eos_token=list(tokenizer.end_ids))


class _Bytes:
    """A tokenizer as llguidance takes one.

    Left to itself, it takes every added token such as <tool_call> for a special one, and asks for
    the tokens of a normalised text.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        from llguidance.hf import from_tokenizer

        known, self.eos_token_id = len(tokenizer.backend), tokenizer.end_ids[0]
        size = max(tokenizer.vocab_size, known)
        self._plain = from_tokenizer(tokenizer.backend, size, self.eos_token_id, slices=[])
        self.tokens = [self._plain.decode_bytes([token]) for token in range(size)]
        hidden = {*tokenizer.specials, *tokenizer.end_ids, tokenizer.mask_id, *range(known, size)}
        self.special_token_ids = sorted(token for token in hidden if token < size)
        self._special = hidden

    def __call__(self, text: str | bytes) -> list[int]:
        text = text if isinstance(text, str) else text.decode()
        ids = self._plain.tokenize_str(text)
        is_exact = b"".join(self.tokens[token] for token in ids) == text.encode()
        is_exact = is_exact and self._special.isdisjoint(ids)
        return ids if is_exact else self._plain.greedy_tokenize(text)


@lru_cache(maxsize=32)
def _language(tokenizer: Tokenizer, setting: str, text: str) -> Language:
    from jax_slowfast.engine.constraints import languages

    vocabulary(tokenizer)
    try:
        language = (languages.of_regex if setting == "regex" else languages.of_schema)(text)
    except InputError as error:
        raise InputError(f"{setting} is refused: {error}") from None
    return _tried(tokenizer, setting, language)


def _of_tools(settings: Resolved, tools: Tools, answer: tuple[str, str] | None) -> Language:
    schemas = json.dumps(tools.schemas)
    for name, schema in tools.schemas.items():
        Schema().check(f"the parameters of {name}", schema or {})
    try:
        settings.override({"json_schema": {}})
        vocabulary(tools.tokenizer)
    except InputError as error:
        message = f"a required or strict tool is enforced as a schema is, and {error}"
        raise InputError(message, "tools") from None
    answer = None if (required := bool(tools.required)) else answer
    return _calls(tools.tokenizer, tools.format, schemas, required, tools.parallel, answer)


@lru_cache(maxsize=32)
def _calls(
    tokenizer: Tokenizer,
    form: CallFormat,
    schemas: str,
    required: bool,
    parallel: bool,
    answer: tuple[str, str] | None,
) -> Language:
    from jax_slowfast.engine.constraints.calls import of_calls

    other = _language(tokenizer, *answer) if answer else None
    named = json.loads(schemas)
    try:
        language = of_calls(
            form, tokenizer.added, named, required=required, parallel=parallel, answer=other
        )
    except InputError as error:
        raise InputError(f"tools is refused: {error}", "tools") from None
    return _tried(tokenizer, "tools", language)


def _tried(tokenizer: Tokenizer, setting: str, language: Language) -> Language:
    trial = _automaton(tokenizer, language.grammar, BUILDING)
    trial.compute_bitmask()
    if trial.is_error():
        raise InputError(f"{setting} is refused: {_cause(trial.get_error())}")
    return language


def _automaton(tokenizer: Tokenizer, grammar: str, limits: dict[str, int]) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    bounds = LLParserLimits(**limits)  # type: ignore[arg-type]
    return LLMatcher(vocabulary(tokenizer), grammar, log_level=0, limits=bounds)


def _cause(error: str) -> str:
    """Without what speaks of the library's own grammar and state."""
    if error.startswith("NoExtensionBias"):
        return "no text matches it"
    noise = r"(?m)^at \d+\(\d+\): |^ *\d* \| .*|^ *\^+$|<state>[\s\S]*"
    return " ".join(re.sub(noise, "", error).split())[:500]
