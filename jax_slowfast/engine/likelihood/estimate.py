"""One continuation's likelihood in progress: the passes that it needs, and what they add up to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from jax_slowfast.engine.batch.scheduler import context_width_for
from jax_slowfast.engine.likelihood.masking import LogProbs, MaskedBatch, draw_counts, draw_rates
from jax_slowfast.engine.request import Likelihood
from jax_slowfast.engine.text.detokenizer import NON_FINITE
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.base import Scoring
from jax_slowfast.models.interface import Conventions

Mask = Bool[np.ndarray, " L"]


class Estimate:
    """Each draw masks some of one block. For a bidirectional model, all is one block."""

    def __init__(
        self,
        index: int,
        id: str | int,
        parts: Sequence[Sequence[int]],
        conventions: Conventions,
        scoring: Scoring,
        draws: int,
        key: Sequence[int],
        block_length: int | None = None,
    ) -> None:
        self.index, self.id, self.conventions = index, id, conventions
        self.tokens = np.array([token for part in parts for token in part], np.int32)
        self.start, self.length = len(parts[0]), len(parts[1])
        self.checks_greedy = scoring.checks_greedy
        self.scored: dict[bytes, LogProbs] = {}
        """By mask, so that one which is drawn twice costs one pass."""
        self.exact, self.block_length = conventions.causality is Causality.TOKENS, block_length
        self.ends = self._limits(np.arange(self.length))
        """Where each position's block ends."""
        self.draws: list[tuple[Mask, float]] = []
        """Each mask, and what its positions' log-probabilities are divided by."""
        if self.exact:
            self.draws = [(np.ones(self.length, bool), 1)]
            return
        rng = np.random.default_rng(key)
        draw = draw_rates if scoring.masks_by_chance else draw_counts
        blocks = [self.ends == end for end in np.unique(self.ends)]
        for block in blocks:
            masks, rates = draw(rng, int(block.sum()), -(-draws // len(blocks)))
            for in_block, rate in zip(masks, rates, strict=True):
                mask = block.copy()
                mask[block] = in_block
                self.draws.append((mask, rate / len(blocks)))
        if conventions.causality and blocks:  # The rest of the last block is not known: masks.
            rest = 0, int(self.ends[-1]) - self.length
            self.tokens = np.pad(self.tokens, rest, constant_values=conventions.mask_id)

    @property
    def shape(self) -> tuple[int, int]:
        """The compiled widths of the whole sequence and of the continuation."""
        width = context_width_for(len(self.tokens))
        return width, min(width, next(8**n for n in range(1, 9) if self.length <= 8**n))

    def pending(self) -> list[Mask]:
        """The masks whose passes are still needed, as far as can be told yet."""
        masks = [mask for mask, _ in self.draws] + [self._check_greedy()[1]]
        distinct = {mask.tobytes(): mask for mask in masks if mask.any()}
        return [mask for name, mask in distinct.items() if name not in self.scored]

    def masked(self, mask: Mask) -> MaskedBatch:
        (width, window), mask_id = self.shape, self.conventions.mask_id
        columns = self.start + np.minimum(np.arange(window), self.length - 1)
        tokens = np.pad(self.tokens, (0, width - len(self.tokens)))
        if not self.exact:
            tokens[self.start + np.flatnonzero(mask)] = mask_id
        unconditional = np.where(np.arange(width) < self.start, mask_id, tokens)
        outputs, targets = columns - self.conventions.predicts_from_before, self.tokens[columns]
        limits = self.start + self._limits(np.arange(width) - self.start)
        return MaskedBatch(
            tokens,
            len(self.tokens),
            unconditional,
            outputs,
            targets,
            limits if self.conventions.causality else None,
        )

    def result(self, guided: bool) -> Likelihood:
        total = sum(
            float(self.scored[mask.tobytes()].target[mask].sum()) / float(rate)
            for mask, rate in self.draws
            if mask.any()
        )
        if not np.isfinite(total):
            return Likelihood.failure(self.index, self.id, NON_FINITE)
        return Likelihood(
            index=self.index,
            id=self.id,
            finish_reason="length",
            tokens=self.length,
            passes=len(self.scored),
            rows_computed=(1 + guided) * len(self.scored) * len(self.tokens),
            log_likelihood=total / max(1, len(self.draws)),
            is_greedy=self._check_greedy()[0],
        )

    def _check_greedy(self) -> tuple[bool, Mask]:
        """Whether greedy unmasking gives the continuation, and the next mask that needs a pass."""
        mask, nothing = np.ones(self.length, bool), np.zeros(self.length, bool)
        if not self.checks_greedy:
            return False, nothing
        while mask.any() and (scored := self.scored.get(mask.tobytes())):
            if self.exact:
                return bool((scored.target == scored.best).all()), nothing
            first_block = mask & (self.ends == self.ends[mask.argmax()])
            best = np.where(first_block, scored.best, -np.inf).argmax()
            if scored.target[best] != scored.best[best]:
                return False, nothing
            mask[best] = False
        return True, mask

    def _limits(self, offsets: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        if (causality := self.conventions.causality) is None:
            return np.full_like(offsets, self.length)
        return causality.limit(offsets, self.start, self.block_length or 1)
