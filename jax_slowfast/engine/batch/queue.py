"""The sequences that wait for a slot, and whose turn it is."""

import threading
from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.engine.sequence import Sequence


class Ticket(NamedTuple):
    sequence: Sequence
    recipe: Recipe
    owner: Hashable


class Queue:
    """The owner with the fewest slots goes first, and equals take turns. Any thread may add."""

    def __init__(self) -> None:
        self._by_owner: dict[Hashable, deque[Ticket]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._by_owner.values()))

    def count(self, owner: Hashable) -> int:
        with self._lock:
            return len(self._by_owner.get(owner, ()))

    def add(self, ticket: Ticket, *, first: bool = False) -> None:
        """`first` puts it before its owner's others."""
        with self._lock:
            own = self._by_owner.setdefault(ticket.owner, deque())
            own.insert(0 if first else len(own), ticket)

    def peek(self, slots: Counter[Hashable]) -> Ticket | None:
        """The next, given how many slots each owner has."""
        while True:
            with self._lock:
                if not self._by_owner:
                    return None
                ticket = self._by_owner[min(self._by_owner, key=slots.__getitem__)][0]
            if not ticket.sequence.aborted:
                return ticket
            self.pop(ticket.owner)

    def pop(self, owner: Hashable) -> None:
        """Takes out the owner's first, and sends the owner to the back."""
        with self._lock:
            (own := self._by_owner.pop(owner)).popleft()
            if own:
                self._by_owner[owner] = own
