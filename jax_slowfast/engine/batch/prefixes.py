"""Computes a prefix that prompts share only once, for the causal models, where that is exact.

A slot keeps the keys and values of its prompt and answer until another sequence overwrites them. A
sequence that starts takes the longest prefix that any slot holds, by a copy on the device unless it
lies in its own, and computes only the rest.

A chunked prefill is the same thing. The slot takes one step on the prompt's start, whose tokens are
thrown away, and then starts again on a longer one, until it has the whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jax_slowfast.models.causality import Causality

WORTH_A_WAIT = 16
"""A sequence waits a pass for another's prefill if that saves it this many tokens, and a quarter
of those that it would compute."""
EMPTY_THOUGHT = 4
"""The most tokens with which a template opens a reply, and which it then drops from the history.
Prompts whose last messages differ part sooner, since the end of a turn takes more."""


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
    written: int = 0
    """The furthest that the slot's keys have reached. A ring has lost those long before that."""


class Prefixes:
    """What each slot of one batch holds."""

    def __init__(
        self, causality: Causality, block_length: int, slots: int, window: int | None = None
    ) -> None:
        """`window` is the shortest of any layer, whose ring holds that and a block."""
        self._causality, self._block_length, self._window = causality, block_length, window
        self._unit = 1 if causality.by_token else block_length
        self._held = [self._of([])] * slots
        self._prompts = [np.zeros(0, np.int32)] * slots
        """The prompt that each slot last started on."""
        self._used, self._clock = [0] * slots, count(1)

    def best_slot(self, prompt: Sequence[int], free: Sequence[int]) -> int:
        """That of its chat's last turn, or else the least recently used."""
        if turns := [slot for slot in free if self.continues(prompt, slot)]:
            return max(turns, key=lambda slot: len(self._prompts[slot]))
        return min(free, key=self._used.__getitem__)

    def continues(self, prompt: Sequence[int], slot: int) -> bool:
        """Whether it repeats or goes on from the slot's prompt. Strangers share only a start."""
        earlier = self._prompts[slot]
        stem = earlier[: max(len(earlier) - EMPTY_THOUGHT, EMPTY_THOUGHT)]
        may = 0 < len(earlier) <= len(prompt) and prompt[len(stem) - 1] == stem[-1]
        return may and np.array_equal(prompt[: len(stem)], stem)

    def held(self, prompt: Sequence[int]) -> int:
        """How many of its tokens need not be computed."""
        return max(self._lengths(self._of(prompt)))

    def start(
        self, prompts: Mapping[int, Sequence[int]], allowances: Mapping[int, int] | None = None
    ) -> tuple[dict[int, int], Shared]:
        """The slots that start now, each with how much of its prompt it starts on.

        The others will share more by waiting. A slot with no allowance takes its whole prompt.
        """
        shared, starting, ends = Shared.nothing(len(self._held)), dict[int, _Held](), {}
        for slot, prompt in sorted(prompts.items()):  # In the order of the device's copies.
            lengths = self._lengths(wanted := self._of(prompt))
            now = max(lengths)
            later = max((self._usable(wanted, other) for other in starting.values()), default=0)
            if later - now >= max(WORTH_A_WAIT, (len(prompt) - now) // 4):
                continue
            end = now + (allowances or {}).get(slot, len(prompt))
            ends[slot] = len(prompt) if end >= len(prompt) else self._whole_blocks(end, wanted)
            shared.sources[slot] = slot if lengths[slot] == now else lengths.index(now)
            shared.lengths[slot] = now
            written = self._held[shared.sources[slot]].written if now else 0
            self._held[slot] = _Held(wanted.tokens[:now], wanted.grid, written)
            starting[slot] = self._of(prompt[: ends[slot]])._replace(
                written=max(written, ends[slot])
            )
            self._prompts[slot] = np.array(prompt, np.int32)
            self._used[slot] = next(self._clock)
        for slot, held in starting.items():
            self._held[slot] = held
        return ends, shared

    def follow(self, slot: int, response: Int[np.ndarray, " G"], cached: int) -> None:
        """Notes a step, after which the keys are final up to the response's position `cached`."""
        prompt, held = self._prompts[slot], self._held[slot]
        tokens = np.concatenate([prompt, response])[: len(prompt) + cached]
        self._held[slot] = _Held(tokens, held.grid, max(held.written, len(tokens)))
        self._used[slot] = next(self._clock)

    def forget(self, slot: int) -> None:
        self._held[slot], self._used[slot] = self._of([]), 0

    def _of(self, prompt: Sequence[int]) -> _Held:
        """Causal by token, the last one is computed anyway, since its output predicts the next."""
        start = len(prompt) + self._causality.block_start(0, len(prompt), self._unit)
        end = len(prompt) - (self._causality is Causality.TOKENS)
        return _Held(np.array(prompt[:end], np.int32), start % self._unit)

    def _lengths(self, wanted: _Held) -> list[int]:
        return [self._usable(wanted, held) for held in self._held]

    def _usable(self, wanted: _Held, held: _Held) -> int:
        """How many of the wanted tokens' keys are final there: those of whole, equal blocks."""
        most = min(len(wanted.tokens), len(held.tokens)) * (wanted.grid == held.grid)
        alike = int(np.argmin(np.append(wanted.tokens[:most] == held.tokens[:most], False)))
        usable = self._whole_blocks(alike, wanted)
        is_lost = self._window and held.written > max(usable, self._window) + self._block_length
        return 0 if is_lost else usable

    def _whole_blocks(self, length: int, wanted: _Held) -> int:
        return max(0, length - (length - wanted.grid) % self._unit)
