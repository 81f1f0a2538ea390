"""Greedy sampling of a whole canvas. Positions count from the response's start."""

from __future__ import annotations

import math
import statistics
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from scripts.benchmarks.peer.caches import Passes

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from jaxtyping import Float, Int

    from jax_slowfast.models.interface import Conventions
    from scripts.benchmarks.peer.model import Model


class _AnswerEnded(Exception):
    """Leaves a sampler from the middle of its block."""


class Generation:
    """`options` are the resolved settings' `in_force()`."""

    def __init__(
        self,
        model: Model,
        conventions: Conventions,
        prompt: Sequence[int],
        options: Mapping[str, Any],
    ) -> None:
        if options["temperature"] or options.get("confidence") == "random":
            raise ValueError("the peer draws nothing")
        ours_alone = options["sampler"] == "entropy" or options["cache"] == "rolling"
        if ours_alone or "speculate" in options:
            raise ValueError("the peer has no entropy bound, rolling cache or speculation")
        self.conventions, self.options = conventions, options
        self.length, self.offset = options["gen_length"], len(prompt)
        self.passes = [Passes(model, len(prompt), options)]
        if options["cfg_scale"]:
            self.passes.append(Passes(model, len(prompt), options))
        masks = [conventions.mask_id] * self.length
        self.tokens = torch.tensor([*prompt, *masks], device=model.embedding.device)
        self.unmask_step = np.full(self.length, -1)
        self.steps = 0

    @torch.inference_mode()
    def run(self) -> list[int]:
        size = self.options["block_length"]
        sampler = {"slowfast": self._slowfast, "threshold": self._threshold, "fixed": self._fixed}
        for lo in range(0, self.length, size):
            self.block = range(lo, min(lo + size, self.length))
            with suppress(_AnswerEnded):
                sampler[self.options["sampler"]]()
            if self._has_ended():
                break
        return self.tokens[self.offset :].tolist()

    def _threshold(self) -> None:
        while self._masked(self.block.stop).size:
            self._step(self.block.stop, threshold=self.options["threshold"])

    def _fixed(self) -> None:
        size = len(self.block)
        steps = max(1, self.options["steps"] * size // self.length)
        times = np.linspace(1, 0.001, steps + 1)
        for j in range(steps):
            share = left = len(self._masked(self.block.stop))
            if self.options["schedule"] == "even":
                share = size // steps + (j < size % steps)
            elif j < steps - 1:
                share = int(left * (1 - times[j + 1] / times[j]))
            if share:
                self._step(self.block.stop, at_least=share)

    def _slowfast(self) -> None:
        start = self.block.start
        while self._masked(self.block.stop).size:
            start = self._slow_phase(start)
            for taken in count():
                if not self._masked(start).size:
                    break
                threshold, at_least = self.options["high_confidence"], self.options["fast_tokens"]
                self._step(start, threshold, at_least, view=start if taken else None)

    def _slow_phase(self, start: int) -> int:
        """Gives the end of the span."""
        options, end, stable = self.options, start, False
        threshold = math.inf if options["slow_threshold"] == "none" else options["slow_threshold"]
        horizons: list[int] = []
        for _ in range(options["slow_steps"]):
            if not self._masked(self.block.stop).size or (stable and options["rules"] == "paper"):
                break
            places, scores = self._step(self.block.stop, threshold, options["slow_tokens"])
            if stable:
                continue
            horizons.append(int(places[scores >= options["min_confidence"]].max(initial=start)) + 1)
            last = horizons[-options["window"] :]
            stable = len(last) == options["window"] and (
                statistics.pvariance(last) < options["max_variance"]
            )
            mean = statistics.fmean(last)
            end = round(mean) if options["rules"] == "dream" else int(mean)
            end = last[-1] if stable and options["rules"] != "paper" else end
        return end

    def _has_ended(self) -> bool:
        if not self.options["early_stop"]:
            return False
        settled = self._masked(self.length).min(initial=self.length)
        known = self.tokens[self.offset : self.offset + settled].tolist()
        return any(token in self.conventions.end_ids for token in known)

    def _masked(self, end: int) -> Int[np.ndarray, " C"]:
        return np.flatnonzero(self.unmask_step[:end] < 0)

    def _step(
        self, end: int, threshold: float = math.inf, at_least: int = 1, view: int | None = None
    ) -> tuple[Int[np.ndarray, " C"], Float[np.ndarray, " C"]]:
        """Commits among the masked positions before `end`, and gives those with their scores."""
        places = self._masked(end)
        rows = torch.from_numpy(places + self.offset).to(self.tokens.device)
        predictions, scores = self._predict(rows, view or self.length)
        chosen = scores >= threshold
        chosen[np.argsort(-scores, kind="stable")[:at_least]] = True
        taken = torch.from_numpy(np.flatnonzero(chosen)).to(rows.device)
        self.tokens[rows[taken]] = predictions[taken]
        self.unmask_step[places[chosen]] = self.steps
        self.steps += 1
        if self._has_ended():
            raise _AnswerEnded
        return places, scores

    def _predict(
        self, rows: Int[Tensor, " C"], view: int
    ) -> tuple[Int[Tensor, " C"], Float[np.ndarray, " C"]]:
        longest = min(
            self.block.stop + self.options.get("suffix_window", math.inf) + 1, self.length
        )
        mask_id, tokens = self.conventions.mask_id, self.tokens[: self.offset + min(view, longest)]
        positions = torch.arange(len(tokens), device=tokens.device)
        if view >= longest:  # The mask that follows the suffix window stands for the last one.
            positions[-1] = self.offset + self.length - 1
        block = range(self.offset + self.block.start, self.offset + self.block.stop)
        opens_block = len(self._masked(self.block.stop)) == len(block)
        where = positions, rows - int(self.conventions.shifted), self.steps, block, opens_block
        logits = self.passes[0](tokens, *where)
        if scale := self.options["cfg_scale"]:
            blind = tokens.clone()
            blind[: self.offset] = mask_id
            logits += scale * (logits - self.passes[1](blind, *where))

        probabilities = logits.softmax(1)
        measure = self.options.get("confidence")
        if measure == "entropy":
            entropy = (probabilities * (probabilities + 1e-10).log()).sum(1)
        probabilities[:, mask_id] = -1
        scores, predictions = probabilities.max(1)
        if measure == "margin":
            scores -= probabilities.topk(2).values[:, 1]
        return predictions, (entropy if measure == "entropy" else scores).cpu().numpy()
