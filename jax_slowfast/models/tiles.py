"""Work on a varying number of items, in fixed shapes.

A mask would save no work, since XLA computes masked items too. So the items lie at the front of an
array, and a loop goes over just as many tiles as cover them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

Carry = TypeVar("Carry")
Count = TypeVar("Count", int, "Array")


class Tile(NamedTuple):
    """The items [start, start + size)."""

    start: Int[Array, ""] | int
    size: int

    @property
    def indices(self) -> Int[Array, " size"]:
        return self.start + jnp.arange(self.size)

    def read(self, array: Shaped[Array, "T ..."]) -> Shaped[Array, "size ..."]:
        return jax.lax.dynamic_slice_in_dim(
            array, self.start, self.size, allow_negative_indices=False
        )

    def write(
        self, array: Shaped[Array, "T ..."], new: Shaped[Array, "size ..."]
    ) -> Shaped[Array, "T ..."]:
        return jax.lax.dynamic_update_slice_in_dim(
            array, new, self.start, 0, allow_negative_indices=False
        )


def for_tiles(
    count: Int[Array, ""] | int,
    sizes: Sequence[int],
    work: Callable[[Tile, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Covers `count` items with tiles, the largest size first, and with none if there are none.

    All that is costly in `work` must depend on the tile or on the carry. Otherwise XLA hoists it
    out of the loop and always runs it.
    """
    end, start = round_up(jnp.asarray(count), sizes[-1]), jnp.int32(0)
    for size in sizes:

        def run(index: Array, carry: Carry, start: Array = start, size: int = size) -> Carry:
            return work(Tile(start + index * size, size), carry)

        tiles = (end - start) // size
        carry = jax.lax.fori_loop(0, tiles, run, carry)
        start += tiles * size
    return carry


def round_up(count: Count, multiple: int) -> Count:
    return (count + multiple - 1) // multiple * multiple


def indices_of(chosen: Bool[Array, " T"], size: int) -> Int[Array, " size"]:
    """The chosen items' indices, followed by some past the end, which a scatter drops."""
    place = jnp.where(chosen, jnp.cumsum(chosen) - 1, size)
    return (len(chosen) + jnp.arange(size)).at[place].set(jnp.arange(len(chosen)), mode="drop")


def spread(counts: Int[Array, " N"], size: int) -> tuple[Int[Array, " size"], Int[Array, " size"]]:
    """Lays `counts[n]` items of each owner n end to end, and gives each item's owner and its
    number there. Items past the last have the owner N.
    """
    items = jnp.arange(size)
    before = jnp.cumsum(counts)[None] <= items[:, None]
    return before.sum(1), items - jnp.where(before, counts[None], 0).sum(1)


class Runs(NamedTuple):
    """Each of N owners has a run of items in one array."""

    starts: Int[Array, " N"]
    counts: Int[Array, " N"]

    @classmethod
    def end_to_end(cls, counts: Int[Array, " N"]) -> Runs:
        return cls(jnp.cumsum(counts) - counts, counts)


class Tiles(NamedTuple):
    """Pieces of runs. Those at the end are empty."""

    owners: Int[Array, " M"]
    starts: Int[Array, " M"]
    counts: Int[Array, " M"]


def cut_into_tiles(runs: Runs, size: int, items: int) -> Tiles:
    """Cuts each run into pieces of at most `size`. All runs together have at most `items`."""
    owners = len(runs.counts)
    most = min(items, (items + owners * (size - 1)) // size)
    owner, number = spread(-(-runs.counts // size), most)
    used, owner = owner < owners, jnp.minimum(owner, owners - 1)
    starts = runs.starts[owner] + number * size
    counts = jnp.minimum(runs.counts[owner] - number * size, size)
    return Tiles(owner, jnp.where(used, starts, 0), jnp.where(used, counts, 0))


def copy_runs(
    source: Shaped[Array, "T C"],
    runs: Runs,
    target: Shaped[Array, "P C"],
    places: Int[Array, " N"],
    size: int,
) -> Shaped[Array, "P C"]:
    """Writes each run of the source's rows at its place in the target, `size` rows at a time.

    A TPU does that far sooner than a scatter, which goes row by row. The target needs `size` rows
    of room after its last run.
    """
    tiles = cut_into_tiles(runs, size, len(source))
    source = jnp.pad(source, [(0, size), (0, 0)])

    def copy_tile(index: Int[Array, ""], target: Shaped[Array, "P C"]) -> Shaped[Array, "P C"]:
        owner, start, count = (column[index] for column in tiles)
        place, new = Tile(places[owner] + start - runs.starts[owner], size), Tile(start, size)
        in_run = jnp.arange(size)[:, None] < count
        return place.write(target, jnp.where(in_run, new.read(source), place.read(target)))

    return jax.lax.fori_loop(0, (tiles.counts > 0).sum(), copy_tile, target)
