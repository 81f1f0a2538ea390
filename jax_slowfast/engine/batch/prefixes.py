"""Computes a prefix that prompts share only once, for the causal models, where that is exact.

A slot keeps its prompt's keys and values until another sequence overwrites them. A sequence that
starts takes the longest prefix that any slot holds, by a copy on the device unless it lies in its
own, and computes only the rest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jax_slowfast.models.causality import Causality

WORTH_A_WAIT = 16
"""A sequence waits a pass for another's prefill if that saves it this many tokens, and a quarter
of those that it would compute."""


class Shared(NamedTuple):
    """For each slot, the slot that holds its prompt's start, and how many tokens of it."""

    sources: Int[Any, " B"]
    lengths: Int[Any, " B"]

    @classmethod
    def nothing(cls, slots: int) -> Shared:
        return cls(np.arange(slots, dtype=np.int32), np.zeros(slots, np.int32))


class _Held(NamedTuple):
    tokens: Int[np.ndarray, " n"]
    grid: int
    """The start of the prompt's first whole block. Keys are alike only on the same grid."""


class Prefixes:
    """What each slot of one batch holds."""

    def __init__(self, causality: Causality, block_length: int, slots: int) -> None:
        self._causality = causality
        self._unit = 1 if causality is Causality.TOKENS else block_length
        self._held = [self._of([])] * slots

    def best_slot(self, prompt: Sequence[int], free: Sequence[int]) -> int:
        wanted = self._of(prompt)
        return max(free, key=lambda slot: self._usable(wanted, self._held[slot]))

    def start(self, prompts: Mapping[int, Sequence[int]]) -> tuple[list[int], Shared]:
        """Of these slots' prompts, those that start now. The others will share more by waiting."""
        shared, starting = Shared.nothing(len(self._held)), dict[int, _Held]()
        for slot, prompt in sorted(prompts.items()):  # In the order of the device's copies.
            wanted = self._of(prompt)
            lengths = [self._usable(wanted, held) for held in self._held]
            now = max(lengths)
            later = max((self._usable(wanted, other) for other in starting.values()), default=0)
            if later - now < max(WORTH_A_WAIT, (len(prompt) - now) // 4):
                shared.sources[slot] = slot if lengths[slot] == now else lengths.index(now)
                shared.lengths[slot], starting[slot] = now, wanted
                self._held[slot] = wanted._replace(tokens=wanted.tokens[:now])
        for slot, held in starting.items():
            self._held[slot] = held
        return list(starting), shared

    def forget(self, slot: int) -> None:
        self._held[slot] = self._of([])

    def _of(self, prompt: Sequence[int]) -> _Held:
        """Causal by token, the last one is computed anyway, since its output predicts the next."""
        start = len(prompt) + self._causality.block_start(0, len(prompt), self._unit)
        end = len(prompt) - (self._causality is Causality.TOKENS)
        return _Held(np.array(prompt[:end], np.int32), start % self._unit)

    def _usable(self, wanted: _Held, held: _Held) -> int:
        """How many of the wanted tokens' keys are final there: those of whole, equal blocks."""
        most = min(len(wanted.tokens), len(held.tokens)) * (wanted.grid == held.grid)
        alike = int(np.argmin(np.append(wanted.tokens[:most] == held.tokens[:most], False)))
        return max(0, alike - (alike - wanted.grid) % self._unit)
