"""Tunes the demo with many seeds, and holds each result to its budget on unseen problems.

Each seed draws its problems from one pool, which the plain sampler answers once for all. Its result
is scored on problems from outside the pool, where every wrong answer counts as lost.
"""

from __future__ import annotations

import argparse
import math
import random
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.commands.files import OutputFile
from jax_slowfast.commands.runtime import prepare_jax
from jax_slowfast.demo.problems import final_number, unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.presets import load_settings
from jax_slowfast.tables import print_table, with_spread
from jax_slowfast.timing.comparison import Entrant
from jax_slowfast.timing.rounds import interleaved
from jax_slowfast.tuning.journal import Journal, Run
from jax_slowfast.tuning.judge import Judge
from jax_slowfast.tuning.report import Report
from jax_slowfast.tuning.search import Search
from jax_slowfast.tuning.space import SHAPING, Space

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jax_slowfast.settings import Settings
    from jax_slowfast.tuning.questions import Answer, Outcome

    Chat = tuple[list[dict[str, str]], int]

TIMED_PROBLEMS, ROUNDS = 64, 5


class Problems:
    """The demo's task, without the harness around it."""

    measure = "score"

    def __init__(self, chats: Sequence[Chat]) -> None:
        self.requests = [[Request(messages=chat)] for chat, _ in chats]
        self._expected = [number for _, number in chats]

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        results = answer([self.requests[row][0] for row in rows], settings)
        pairs = zip(rows, results, strict=True)
        return [float(final_number(each.text) == self._expected[row]) for row, each in pairs]


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.generator = arguments, Generator(Checkpoint("demo"))
        self.held = {"gen_length": arguments.gen_length}
        chats = unseen_chats(arguments.pool + arguments.unseen, arguments.shots)
        self.chats, self.unseen = chats[: arguments.pool], chats[arguments.pool :]
        self.pool = self._judge(self.chats, Run(), seed=0)
        self.pool.answer_plainly(Space(self.held).plain, math.inf, save=lambda: None)
        self.plain = dict(zip(self.pool.order, self.pool.plain.outcomes, strict=True))

    def seed(self, seed: int, scratch: Path) -> dict[str, Any]:
        rows = random.Random(seed).sample(range(len(self.chats)), self.arguments.problems)
        settings = self._tune(rows, seed, scratch)
        judge, run = self._judge(self.unseen, Run(), seed), Run()
        list(judge.rounds(run, settings, range(len(self.unseen)), math.inf))
        values, shown = settings.in_force("llada"), (*SHAPING, "threshold", "entropy_bound")
        return {
            "seed": seed,
            "settings": " ".join(str(values[name]) for name in shown if name in values),
            "wrong (%)": 100 - 100 * run.outcomes.count(1) / len(run.outcomes),
            "over slowfast-cache": self._speed_up(settings),
        }

    def _tune(self, rows: list[int], seed: int, scratch: Path) -> Settings:
        journal = Journal(OutputFile(str(scratch / "search.json"), scratch), {})
        judge = self._judge([self.chats[row] for row in rows], journal.plain, seed)
        journal.plain.outcomes = [self.plain[rows[place]] for place in judge.order]
        journal.plain.seconds = [self.pool.plain.pace * len(rows)]
        limits = self.arguments.max_loss, time.monotonic(), 60 * self.arguments.time_limit
        search = Search(judge, Space(self.held), journal, *limits)
        return Report(search, search.run(self.arguments.trials)).settings

    def _judge(self, chats: Sequence[Chat], plain: Run, seed: int) -> Judge:
        return Judge(self.generator, Problems(chats), False, plain, seed, len(chats))

    def _speed_up(self, settings: Settings) -> str:
        rivals = load_settings("slowfast-cache").override(self.held), settings
        requests = [Request(messages=chat) for chat, _ in self.unseen[:TIMED_PROBLEMS]]
        runs = [Entrant(self.generator, each, requests, raw=False).answer for each in rivals]
        runs[0]()
        theirs, ours = interleaved(dict(enumerate(runs)), ROUNDS).values()
        return with_spread([a / b for a, b in zip(theirs, ours, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--seeds", type=int, default=10)
    add("--problems", type=int, default=300, help="that each seed's search is given")
    add("--pool", type=int, default=900)
    add("--unseen", type=int, default=1000)
    add("--shots", type=int, default=0)
    add("--gen-length", type=int, default=64)
    add("--max-loss", type=float, default=1)
    add("--trials", type=int, default=60)
    add("--time-limit", type=float, default=60, help="minutes for each seed")
    arguments = parser.parse_args()
    prepare_jax()
    study = Study(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(study.seed(seed, Path(scratch)) for seed in range(arguments.seeds))


if __name__ == "__main__":
    main()
