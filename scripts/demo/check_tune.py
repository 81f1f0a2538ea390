"""Tunes the demo with many seeds, and holds each result to its budget on unseen problems.

Each seed has problems of its own. The plain sampler, which would take most of the time, is not
run: it is taken to be always right, so every wrong answer and every repeat counts as lost.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import Chat, final_number, unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.tables import print_table, ratios
from jax_slowfast.jobs.tally import Tally
from jax_slowfast.tuning.evaluator import Evaluator
from jax_slowfast.tuning.journal import Journal, Run
from jax_slowfast.tuning.objectives import Answer, Outcome
from jax_slowfast.tuning.report import Report
from jax_slowfast.tuning.search import Search
from jax_slowfast.tuning.space import STATIC, Space

TIMED_PROBLEMS, ROUNDS = 64, 3


class Problems:
    """The demo's task, without the harness around it."""

    measure, plain_result = "score", ""

    def __init__(self, chats: Sequence[Chat]) -> None:
        self.requests = [[Request(messages=chat)] for chat, _ in chats]
        self._expected = [problem.answer for _, problem in chats]

    def ask(self, rows: Sequence[int], settings: Settings, answer: Answer) -> list[Outcome]:
        results = answer([self.requests[row][0] for row in rows], settings)
        pairs = zip(rows, results, strict=True)
        return [float(final_number(result.text) == self._expected[row]) for row, result in pairs]


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.generator = arguments, Generator(Checkpoint("demo"))
        self.held = {"gen_length": arguments.gen_length}
        chats = unseen_chats(
            arguments.unseen + arguments.seeds * arguments.problems, arguments.shots
        )
        self.unseen, self.chats = chats[: arguments.unseen], chats[arguments.unseen :]

    def seed(self, seed: int, scratch: Path) -> dict[str, Any]:
        settings = self._tune(self.chats[seed :: self.arguments.seeds], seed, scratch)
        evaluator, run = self._evaluator(self.unseen, Run(), seed), Run()
        list(evaluator.rounds(run, settings, range(len(self.unseen)), math.inf))
        values = self.generator.resolve(settings).in_force()
        shown = *STATIC, "threshold", "entropy_bound"
        return {
            "seed": seed,
            "settings": " ".join(str(values[name]) for name in shown if name in values),
            "wrong (%)": 100 - 100 * run.outcomes.count(1) / len(run.outcomes),
            "repeats (%)": 100 * fmean(run.repeats),
            "over slowfast-cache": self._speed_up(settings),
        }

    def _tune(self, chats: Sequence[Chat], seed: int, scratch: Path) -> Settings:
        plain = Run(outcomes=[1.0] * len(chats), repeats=[False] * len(chats), seconds=[math.inf])
        file = OutputFile(str(scratch / "search.json"), scratch)
        journal = Journal(file=file, fingerprint={}, plain=plain)
        evaluator = self._evaluator(chats, plain, seed)
        limits = self.arguments.max_loss, time.monotonic(), 60 * self.arguments.time_limit
        search = Search(
            evaluator, Space(self.held, self.generator.checkpoint.conventions), journal, *limits
        )
        return Report(search, search.run(self.arguments.trials)).settings

    def _evaluator(self, chats: Sequence[Chat], plain: Run, seed: int) -> Evaluator:
        return Evaluator(self.generator, Problems(chats), False, plain, seed, len(chats))

    def _speed_up(self, settings: Settings) -> str:
        rivals = load_settings("slowfast-cache").override(self.held), settings
        requests = [Request(messages=chat) for chat, _ in self.unseen[:TIMED_PROBLEMS]]

        def answer(settings: Settings, _round: int = 0) -> None:
            Tally(self.generator).answer(requests, settings)

        runs = [partial(answer, rival) for rival in rivals]
        runs[0]()
        theirs, ours = interleaved(dict(enumerate(runs)), ROUNDS).values()
        return ratios(theirs, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--seeds", type=int, default=10)
    add("--problems", type=int, default=300, help="that each seed's search is given")
    add("--unseen", type=int, default=1000)
    add("--shots", type=int, default=0)
    add("--gen-length", type=int, default=256)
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
