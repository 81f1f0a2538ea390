"""Tokens with their log-probabilities, as chats and completions list them."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.engine.request import Result
from jax_slowfast.engine.text.thoughts import Thoughts
from jax_slowfast.engine.text.tools import Tools

LEAST = -9999.0
"""As in OpenAI's API, since JSON has no infinity."""

Candidates = Sequence[tuple[int, float]]
"""The likeliest tokens at a position, with their log-probabilities."""


class Token(NamedTuple):
    spelling: bytes
    """Its own bytes, which may be part of a character, or a special token's name."""
    length: int
    """How many characters it adds to the text."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: Sequence["Token"] = ()


def tokens_of(
    tokenizer: Tokenizer,
    ids: Sequence[int],
    logprobs: Sequence[float | None],
    candidates: Sequence[Candidates],
) -> Iterator[Token]:
    pieces = [piece or "" for piece in tokenizer.pieces(ids)]
    for token, piece, logprob, likeliest in zip(ids, pieces, logprobs, candidates, strict=True):
        own = _spelling(tokenizer, token, piece)
        top = [
            Token(own if other == token else _spelling(tokenizer, other), 0, max(value, LEAST))
            for other, value in likeliest
        ]
        yield Token(own, len(piece), None if logprob is None else max(logprob, LEAST), top)


def answer_tokens(
    tokenizer: Tokenizer, result: Result, thoughts: Thoughts | None, tools: Tools | None
) -> list[Token]:
    """Those of the text, to which their bytes add up: no thought, call, stop or end token."""
    ids = result.token_ids[: result.tokens]
    logprobs = [math.log(p) if p > 0 else LEAST for p in result.confidence[: len(ids)]]
    inside = thoughts.inside(ids) if thoughts else [False] * len(ids)
    hidden = {*tokenizer.specials, *tokenizer.end_ids} - {*(tools.markers if tools else ())}
    candidates = (result.top_logprobs or [[]] * len(ids))[: len(ids)]
    every = zip(tokens_of(tokenizer, ids, logprobs, candidates), ids, inside, strict=True)
    tokens = [token for token, n, is_thought in every if not (is_thought or n in hidden)]
    spelt, text = b"".join(token.spelling for token in tokens), result.text.encode()
    owners = [n for n, token in enumerate(tokens) for _ in token.spelling]
    places = _outside_calls(spelt, tools) if tools and result.tool_calls else range(len(spelt))
    start = bytes(spelt[place] for place in places).find(text)
    if start < 0:  # Its bytes are not UTF-8.
        return tokens
    return [
        tokens[owner]._replace(spelling=bytes(spelt[place] for place in own))
        for owner, own in groupby(places[start : start + len(text)], owners.__getitem__)
    ]


def for_a_chat(tokens: Sequence[Token]) -> dict[str, Any]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": _name(token), "logprob": token.logprob, "bytes": [*token.spelling]}

    content = [entry(token) | {"top_logprobs": [*map(entry, token.top)]} for token in tokens]
    return {"content": content, "refusal": None}


def for_a_completion(tokens: Sequence[Token]) -> dict[str, Any]:
    """As in OpenAI's API, a token follows the likeliest if it is not among them."""

    def top(token: Token) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        for each in (*token.top, token):
            found.setdefault(_name(each), each.logprob)
        return found

    return {
        "tokens": [*map(_name, tokens)],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [None if token.logprob is None else top(token) for token in tokens],
        "text_offset": [*accumulate((token.length for token in tokens), initial=0)][:-1],
    }


def _outside_calls(spelt: bytes, tools: Tools) -> Sequence[int]:
    """The places of the bytes that belong neither to a call nor to the white space before one."""
    text, inside = spelt.decode(errors="surrogateescape"), set[int]()
    for start, end, call in tools.calls_in(text):
        if call:
            edges = text[:start].rstrip(), text[:end]
            inside.update(range(*(len(edge.encode(errors="surrogateescape")) for edge in edges)))
    return [place for place in range(len(spelt)) if place not in inside]


def _name(token: Token) -> str:
    try:
        return token.spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


def _spelling(tokenizer: Tokenizer, token: int, piece: str | None = None) -> bytes:
    """`piece` is what it added to a text, which only some decoders make depend on the others."""
    if token in tokenizer.specials:
        return tokenizer.specials[token].encode()
    name = tokenizer.backend.convert_ids_to_tokens(token) or ""
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
        return bytes.fromhex(byte[1])
    alone = tokenizer.decode([token])
    if tokenizer.is_byte_level and "\ufffd" in alone and _BYTES.keys() >= set(name):
        return bytes(map(_BYTES.__getitem__, name))
    if tokenizer.is_byte_level:
        return alone.encode()
    if piece is None or not piece.endswith(alone.strip()):  # As it reads after another word.
        piece = tokenizer.decode([token, token])[len(alone) :]
    return piece.encode()


_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
"""The byte that each letter of a byte-level vocabulary stands for."""
