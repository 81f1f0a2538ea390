"""Work on a varying number of items, in fixed shapes."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Array, Bool, Int

Carry = TypeVar("Carry")


def for_groups(
    wanted: Bool[Array, " N"],
    size: int,
    work: Callable[[Int[Array, " size"], Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `work` on the indices of the wanted items, `size` at a time, and never if none is.

    A group is filled up with the index N, which a gather clips and a scatter drops. A group of all
    N items has each at its own index, so that `work` can skip the gather.

    This is also the loop's only way to branch: unlike `lax.cond` and `lax.switch`, a loop of zero
    or more turns updates a large carry in place on every backend. But XLA moves work that is the
    same in each turn out of the loop, where it always runs. So even a lone group is made to depend
    on the turn, and `work` must make all that is costly depend on its indices.
    """
    total = len(wanted)
    if size >= total:
        size, queue = total, jnp.where(wanted, jnp.arange(total), total)
    else:
        (queue,) = jnp.nonzero(wanted, size=total + -total % size, fill_value=total)
    groups = queue.reshape(-1, size)
    turns = (wanted.sum() + size - 1) // size

    def take_turn(turn: Int[Array, ""], carry: Carry) -> Carry:
        return work(jnp.where(turn < turns, groups[turn], total), carry)

    return jax.lax.fori_loop(0, turns, take_turn, carry)
