"""Log-probabilities: of a prompt's tokens by one causal pass, and of an answer's by confidence."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.engine.devices.replicas import peak_bytes
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.likelihood.masking import MaskedBatch, log_probs
from jax_slowfast.engine.request import Result
from jax_slowfast.engine.text.detokenizer import NON_FINITE
from jax_slowfast.serving.errors import ApiError

SHORT_PROMPT = 256
"""Prompts up to this length have a program of their own, since a pass costs its whole width."""
LEAST = -9999.0
"""As in OpenAI's API, since JSON has no infinity."""


class Token(NamedTuple):
    name: str
    """Its text, or a special token's spelling."""
    length: int
    """How many characters it adds to the text."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    best: dict[str, float]
    """The likeliest token at this position, if that is known to be another."""


class PromptScorer:
    """For a model that is causal by token. It compiles when it is made."""

    def __init__(self, generator: Generator, width: int) -> None:
        self._tokenizer, self._replica = generator.checkpoint.tokenizer, generator.replicas[0]
        self._programs: dict[int, jax.stages.Compiled] = {}
        for size in sorted({min(SHORT_PROMPT, width), width}):
            trace = partial(log_probs.trace, self._replica.model, _batch([0], size), None)
            title = f"the pass that scores prompts of {size} tokens"
            (self._programs[size],) = generator.replicas.compile(title, {self._replica: trace})
        self.bytes_needed = peak_bytes(self._programs[width]) - generator.plan.weight_bytes

    def score(self, ids: Sequence[int]) -> list[Token]:
        width = min(size for size in self._programs if size >= len(ids))
        run = partial(self._programs[width], self._replica.model, _batch(ids, width), None)
        # On the replica's thread, so that the pass falls between two steps.
        scores = self._replica.thread.submit(lambda: jax.device_get(run())).result()
        targets, bests, best_ids = (part[0, : len(ids) - 1].tolist() for part in scores)
        if not np.isfinite(bests).all():
            raise ApiError(NON_FINITE, status=500)
        first, *rest = _tokens(self._tokenizer, ids)
        return [first] + [
            token._replace(
                logprob=max(target, LEAST),
                best={self._tokenizer.decode([top], keep=[top]): best} if best > target else {},
            )
            for token, target, best, top in zip(rest, targets, bests, best_ids, strict=True)
        ]


def answer_tokens(tokenizer: Tokenizer, result: Result) -> list[Token]:
    """Up to and with the end token or stop string."""
    tokens = _tokens(tokenizer, result.token_ids[: result.tokens])
    return [
        token._replace(logprob=math.log(confidence) if confidence > 0 else LEAST)
        for token, confidence in zip(tokens, result.confidence, strict=False)
    ]


def _tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> list[Token]:
    pieces = [piece or "" for piece in tokenizer.pieces(ids)]
    return [
        Token(tokenizer.specials.get(token, piece), len(piece), None, {})
        for token, piece in zip(ids, pieces, strict=True)
    ]


def _batch(ids: Sequence[int], width: int) -> MaskedBatch:
    """Nothing is masked: each position predicts the next."""
    tokens = np.pad(np.array([ids], np.int32), [(0, 0), (0, width - len(ids))])
    columns = np.minimum(np.arange(width, dtype=np.int32), len(ids) - 1)[None]
    return MaskedBatch(tokens, np.array([len(ids)], np.int32), tokens, columns, np.roll(tokens, -1))
