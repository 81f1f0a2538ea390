"""A plugin that lets a test hold the server's engine, so that no test races with a step.

While the folder $GATE exists, each step waits for a file in it, and removes that as it ends. One
named "fail" makes it fail.
The regex "held" makes the file $GATE.regex, and its automaton is built once that file has gone.
"""

import os
import time
from concurrent.futures import wait
from contextlib import suppress
from functools import cache
from pathlib import Path

from jax_slowfast.engine.batch.scheduler import Scheduler
from jax_slowfast.engine.constraints.constraint import Constraint

step, constraint_of = Scheduler.step, Constraint.of


def wait_for_a_ticket():
    with suppress(FileNotFoundError):
        while not (ticket := next(Path(os.environ["GATE"]).iterdir(), None)):
            time.sleep(0.002)
        return ticket


def gated_step(self, *arguments):
    ticket = wait_for_a_ticket()
    try:
        return one_step(self, *arguments, fails=ticket and ticket.name == "fail")
    finally:
        if ticket:
            ticket.unlink(missing_ok=True)


def one_step(self, *arguments, fails):
    if fails:
        for runner in self.runners:
            wait(runner.calls)
            runner._cache = []  # As when the program fails, to which it was donated.
        raise RuntimeError("the device was lost")
    if not self.running:  # A call that was queued for sequences that have gone takes no ticket.
        for runner in self.runners:
            while runner.calls:
                runner.collect(self._usage)
    return step(self, *arguments)


@cache
def wait_once():
    (marker := Path(os.environ["GATE"] + ".regex")).touch()
    while marker.exists():
        time.sleep(0.002)


def gated_constraint(settings, *others):
    if settings.regex == "held":
        wait_once()
    return constraint_of(settings, *others)


Scheduler.step, Constraint.of = gated_step, gated_constraint
