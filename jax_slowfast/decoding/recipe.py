"""Turns settings into the parts that the loop runs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import struct

from jax_slowfast.caches.rules import (
    CacheRule,
    DllmCache,
    DualCache,
    NoCache,
    PrefixCache,
    RollingCache,
)
from jax_slowfast.decoding.logits import Predictor
from jax_slowfast.samplers.entropy import EntropyBounded
from jax_slowfast.samplers.fixed import Fixed, step_counts
from jax_slowfast.samplers.slowfast import SlowFast
from jax_slowfast.samplers.threshold import Threshold

if TYPE_CHECKING:
    from jaxtyping import Array, Int, UInt32

    from jax_slowfast.models.interface import Conventions
    from jax_slowfast.samplers.base import Block, Sampler
    from jax_slowfast.settings import Settings

CPU_TURN_ROWS, CPU_HEAD_ROWS, ACCELERATOR_ROWS = 128, 32, 512


class Recipe(struct.PyTreeNode):
    """How to sample. Its numbers are traced, except for those that fix a shape."""

    sampler: Sampler
    cache: CacheRule
    predictor: Predictor
    cfg_scale: float | None
    early_stop: bool
    seed: UInt32[np.ndarray, " 2"]
    """A Threefry key's data, for draws that are given no key."""
    end_ids: tuple[int, ...] = struct.field(pytree_node=False)
    gen_length: int = struct.field(pytree_node=False)
    block_length: int = struct.field(pytree_node=False)
    shifted: bool = struct.field(pytree_node=False)
    turn_rows: int = struct.field(pytree_node=False)
    """About how many rows keep the device busy. Narrower work is grouped up to this size."""
    head_rows: int = struct.field(pytree_node=False)
    """How many candidates go through the head at a time."""
    suffix_window: int | None = struct.field(pytree_node=False, default=None)
    drafts: int = struct.field(pytree_node=False, default=0)
    records: bool = struct.field(pytree_node=False, default=False)
    """Keeps each step's predictions in the state, and has the engine hand back every step."""

    @property
    def lanes_per_row(self) -> int:
        return 1 if self.cfg_scale is None else 2

    @property
    def canvases(self) -> int:
        """How many a row's pass holds, and so the most steps that it yields."""
        return 1 + self.drafts

    def sight(self, block: Block) -> Int[Array, ""] | int:
        """The most response positions in view: to the suffix window's end, and the last one."""
        return self.gen_length if self.suffix_window is None else block.hi + self.suffix_window + 1

    @classmethod
    def build(cls, settings: Settings, conventions: Conventions) -> Recipe:
        values, on_a_cpu = settings.in_force(conventions.rules), jax.default_backend() == "cpu"
        predictor = Predictor(
            mask_id=conventions.mask_id,
            temperature=settings.temperature or None,
            top_k=settings.top_k,
            top_p=None if settings.top_p == 1 else settings.top_p,
            tempered_confidence=conventions.tempered_confidence,
        )
        return cls(
            sampler=_sampler(values),
            cache=_cache(values),
            predictor=predictor,
            cfg_scale=settings.cfg_scale or None,
            early_stop=settings.early_stop,
            seed=np.array(divmod(settings.seed, 2**32), np.uint32),
            end_ids=conventions.end_ids,
            gen_length=settings.gen_length,
            block_length=values["block_length"],
            shifted=conventions.shifted,
            turn_rows=CPU_TURN_ROWS if on_a_cpu else ACCELERATOR_ROWS,
            head_rows=CPU_HEAD_ROWS if on_a_cpu else ACCELERATOR_ROWS,
            suffix_window=settings.suffix_window,
            drafts=settings.speculate or 0,
        )


def _sampler(values: dict[str, Any]) -> Sampler:
    match values["sampler"]:
        case "threshold":
            return Threshold(values["threshold"])
        case "entropy":
            return EntropyBounded(values["entropy_bound"])
        case "fixed":
            counts = step_counts(
                values["gen_length"], values["block_length"], values["steps"], values["schedule"]
            )
            return Fixed(counts, values["confidence"])
    return SlowFast(
        min_confidence=values["min_confidence"],
        high_confidence=values["high_confidence"],
        slow_steps=values["slow_steps"],
        slow_threshold=math.inf if values["slow_threshold"] == "none" else values["slow_threshold"],
        slow_tokens=values["slow_tokens"],
        fast_tokens=values["fast_tokens"],
        max_variance=values["max_variance"],
        window=values["window"],
        leaves_when_stable=values["rules"] == "paper",
        ends_at_last_horizon=values["rules"] != "paper",
        rounds_to_nearest=values["rules"] == "dream",
    )


def _cache(values: dict[str, Any]) -> CacheRule:
    if values["cache"] == "dllm":
        intervals = values["prompt_interval"], values["response_interval"]
        return DllmCache(*intervals, values["refresh_ratio"], "suffix_window" in values)
    if values["cache"] == "rolling":
        return RollingCache(values["block_length"])
    return {"none": NoCache, "prefix": PrefixCache, "dual": DualCache}[values["cache"]]()
