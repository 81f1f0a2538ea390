"""The log-probabilities of a prompt's tokens, by one causal pass."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from jax_slowfast.engine.devices.replicas import peak_bytes
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.likelihood.masking import MaskedBatch, log_probs
from jax_slowfast.engine.text.detokenizer import NON_FINITE
from jax_slowfast.errors import PromptTooLong
from jax_slowfast.serving.api.logprobs import Token, tokens_of
from jax_slowfast.serving.api.query import MOST_TOP
from jax_slowfast.serving.errors import ApiError

SHORT_PROMPT = 256
"""Prompts up to this length have a program of their own, since a pass costs its whole width."""


class PromptScorer:
    """For a model that is causal by token. It compiles when it is made."""

    def __init__(self, generator: Generator, width: int) -> None:
        self._tokenizer, self._replica = generator.checkpoint.tokenizer, generator.replicas[0]
        self._programs: dict[int, jax.stages.Compiled] = {}
        for size in sorted({min(SHORT_PROMPT, width), width}):
            trace = partial(
                log_probs.trace, self._replica.model, _batch([0], size), None, top=MOST_TOP
            )
            title = f"the pass that scores prompts of {size} tokens"
            (self._programs[size],) = generator.replicas.compile(title, {self._replica: trace})
        self.bytes_needed = peak_bytes(self._programs[width]) - generator.plan.weight_bytes

    def score(self, ids: Sequence[int], top: int) -> list[Token]:
        """Each with the `top` likeliest tokens at its position."""
        if len(ids) > (longest := max(self._programs)):
            limit = f"echo with logprobs takes {longest}, unless --max-prompt-tokens says more"
            raise PromptTooLong(f"it has {len(ids)} tokens, and {limit}", "prompt")
        width = min(size for size in self._programs if size >= len(ids))
        run = partial(self._programs[width], self._replica.model, _batch(ids, width), None)
        # On the replica's thread, so that the pass falls between two steps.
        scores = self._replica.thread.submit(lambda: jax.device_get(run())).result()
        targets, bests, best_ids = (part[0, : len(ids) - 1].tolist() for part in scores)
        if not np.isfinite(bests).all():
            raise ApiError(NON_FINITE, status=500)
        likeliest = [[*zip(*pair, strict=True)][:top] for pair in zip(best_ids, bests, strict=True)]
        return [*tokens_of(self._tokenizer, ids, [None, *targets], [(), *likeliest])]


def _batch(ids: Sequence[int], width: int) -> MaskedBatch:
    """Nothing is masked: each position predicts the next."""
    tokens = np.pad(np.array([ids], np.int32), [(0, 0), (0, width - len(ids))])
    columns = np.minimum(np.arange(width, dtype=np.int32), len(ids) - 1)[None]
    return MaskedBatch(tokens, np.array([len(ids)], np.int32), tokens, columns, np.roll(tokens, -1))
