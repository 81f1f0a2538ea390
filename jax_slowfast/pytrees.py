"""The base of the loop's swappable parts."""

from flax import struct


class Part(struct.PyTreeNode):
    """A pytree whose class is a part of its structure.

    JAX takes two dataclasses with like fields for equal, whatever their classes, and its caches
    would now and then run one's program for the other.
    """

    _class: type | None = struct.field(pytree_node=False, default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_class", type(self))
