"""Which rows each step recomputes. A rule is written for one row, which has its own clock."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct

from jax_slowfast.parts import Part

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jax.typing import ArrayLike
    from jaxtyping import Array, Int

    from jax_slowfast.samplers.base import Block

NEAR_VIEWS = (256, 1024)


class Refresh(NamedTuple):
    """The rows of one pass: the context or not, and the response positions [lo, hi).

    They are consecutive on the canvas, so with the context `lo` is 0.
    """

    context: ArrayLike
    lo: ArrayLike
    hi: ArrayLike
    verify: ArrayLike = False
    """V-verify picks, in each layer, which of those positions are fresh. Otherwise all are."""
    picks: ArrayLike = 0


class PassShape(NamedTuple):
    """A pass that is compiled."""

    width: int
    """The rows that go through the layers."""
    picks: int | None = None
    """Under V-verify, the most of them that can be fresh in one layer."""
    whole: bool = False
    """All that is in view is fresh, so attention can skip the store, and its padding with it."""
    reach: int | None = None
    """The canvas's columns that attention reads from the store, if not all."""


class Extent(NamedTuple):
    """The sizes from which a rule works out the passes that it needs."""

    context: int
    response: int
    block: int
    shortens_view: bool
    suffix_window: int | None = None

    @property
    def first_view(self) -> int:
        if self.suffix_window is None:
            return self.response
        return min(self.response, self.block + self.suffix_window + 1)

    @property
    def full_views(self) -> list[int]:
        """A few of those that a suffix window goes through, from block to block."""
        return _spread(self.first_view, self.response, 3)


class CacheRule(Part):
    """Names a step's fresh rows. Step 0 must name them all."""

    stores: ClassVar[bool] = True
    outlasts_block: ClassVar[bool] = False
    """Whether a row's output may be read in a later block than the one that computed it."""

    @property
    def verifies(self) -> bool:
        return False

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        raise NotImplementedError

    def shapes(self, extent: Extent) -> list[PassShape]:
        """The passes to compile, narrowest first. Each costs compile time, and saves padding."""
        raise NotImplementedError


class NoCache(CacheRule):
    """Every row in view is fresh."""

    stores: ClassVar[bool] = False

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        return Refresh(True, 0, view)

    def shapes(self, extent: Extent) -> list[PassShape]:
        views = [extent.first_view // part for part in (2, 8) if extent.shortens_view]
        return _plain_passes(extent, [extent.context * 3 // 4 + view for view in views])


class DllmCache(CacheRule):
    """dLLM-Cache (Liu et al., arXiv 2506.06295): each part is refreshed at its own interval.

    Between the response's refreshes, V-verify recomputes the share of it whose values moved most.
    """

    outlasts_block: ClassVar[bool] = True

    prompt_interval: int  # K_p
    response_interval: int  # K_r
    refresh_ratio: float = struct.field(pytree_node=False)  # ρ, which sets a compiled width
    windowed: bool = False
    """Each block brings rows into view that the store lacks, so it starts with the response due."""

    @property
    def verifies(self) -> bool:
        return self.refresh_ratio > 0

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        context_due = block.step % self.prompt_interval == 0
        response_due = (block.step % self.response_interval == 0) | self.windowed & block.untouched
        if not self.verifies:
            return Refresh(context_due, 0, jnp.where(response_due, view, 0))
        # ⌊view · ρ⌋ comes from a table, since float32 can round it to another number.
        picks = (np.arange(len(block.masked) + 1) * self.refresh_ratio).astype(np.int32)
        return Refresh(context_due, 0, view, ~response_due, jnp.asarray(picks)[view])

    def shapes(self, extent: Extent) -> list[PassShape]:
        context, response = extent.context, extent.response
        views = extent.full_views + [extent.first_view // 4] * extent.shortens_view
        shapes = _ladder(views, response) + _plain_passes(extent)
        if self.verifies:
            for width, *_ in _ladder(views, response):
                shapes.append(PassShape(width, max(1, int(width * self.refresh_ratio))))
            for view in sorted({extent.first_view, response}):
                picks = context + max(1, int(view * self.refresh_ratio))
                shapes.append(PassShape(context + view, picks))
        else:
            shapes.append(PassShape(context))
        return shapes


class PrefixCache(CacheRule):
    """Fast-dLLM's prefix cache: after a block's first step, all before the block is stale."""

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        return Refresh(block.untouched, jnp.where(block.untouched, 0, block.lo), view)

    def shapes(self, extent: Extent) -> list[PassShape]:
        rests = [extent.first_view * part // 4 for part in (1, 2, 3)]
        return _ladder(rests, extent.first_view) + _plain_passes(extent)


class DualCache(CacheRule):
    """Fast-dLLM's dual cache: after a block's first step, only the block is fresh."""

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        first = block.untouched
        hi = jnp.where(first, view, jnp.minimum(block.hi, view))
        return Refresh(first, jnp.where(first, 0, block.lo), hi)

    def shapes(self, extent: Extent) -> list[PassShape]:
        views = [extent.block // 4] if extent.shortens_view else []
        return _ladder(views, extent.block) + _plain_passes(extent)


class RollingCache(DualCache):
    """The dual cache, but a later block's first step goes back only to the block before it.

    So the prompt is computed once, and with a suffix window no later pass grows with the canvas.
    """

    block_length: int

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        lo = jnp.maximum(0, block.lo - self.block_length * block.untouched)
        return Refresh(block.step == 0, lo, super().refresh(block, view).hi)

    def shapes(self, extent: Extent) -> list[PassShape]:
        widest = min(extent.response, extent.block + extent.first_view)
        views = [extent.block, widest // 2] + [extent.block // 4] * extent.shortens_view
        return _ladder(views, widest) + _plain_passes(extent._replace(response=extent.first_view))


def near_passes(shapes: Sequence[PassShape], extent: Extent) -> list[PassShape]:
    """The cached passes again, for a suffix window that leaves most of a long store unread."""
    return [
        shape._replace(reach=extent.context + view)
        for view in NEAR_VIEWS
        for shape in shapes
        if extent.first_view <= view <= extent.response // 2
        if shape.width <= view and not shape.whole
    ]


def _plain_passes(extent: Extent, more: Sequence[int] = ()) -> list[PassShape]:
    """For contexts that fill more or less of their bucket, and for views that grow."""
    first, widest = extent.context + extent.first_view, extent.context + extent.response
    widths = [extent.context * eighths // 8 + extent.first_view for eighths in (5, 6, 7)]
    shapes = _ladder([*widths, *_spread(first, widest, 5), *more], widest)
    return [shape._replace(whole=True) for shape in shapes]


def _spread(least: int, most: int, count: int) -> list[int]:
    return np.geomspace(least, most, count).round().astype(int).tolist()


def _ladder(widths: list[int], widest: int) -> list[PassShape]:
    """`widest` and those of `widths`, rounded up to whole tiles, that each save enough."""
    kept = [widest]
    for width in sorted((width + -width % 32 for width in widths), reverse=True):
        if 0 < width <= 0.92 * kept[-1]:
            kept.append(width)
    return [PassShape(width) for width in reversed(kept)]
