"""Times the product beside eager PyTorch, on the same weights and four-shot problems.

python scripts/grow.py grown
python scripts/compare_peer.py grown schedule  # a real model's mix of narrow and wide steps
python scripts/compare_peer.py grown answer    # one whole answer, beside llama.cpp too
python scripts/compare_peer.py grown same      # the published methods, doing what the peer does
python scripts/compare_peer.py grown gains     # from the peer's plain sampler to `fast`
"""

from __future__ import annotations

import argparse
import os
import tempfile
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.presets import load_settings, presets
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import MOST_SHOTS, final_number, unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.text_model import TextModel
from jax_slowfast.io.tables import print_table, ratios, with_spread
from jax_slowfast.jobs.tally import Tally
from scripts.benchmarks.peer.model import Model
from scripts.benchmarks.peer.samplers import Generation
from scripts.benchmarks.schedule import THREE_A_STEP, time_schedule

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    Answers = dict[int, list[int]]
    """Tokens by the problem's number."""
    Solver = Callable[[Settings, Sequence[int]], Answers]

PEER_PRESETS = [name for name in presets() if name != "fast"]
"""The peer has no entropy bound or rolling cache."""


class Benchmark:
    """The problems, and the two programs on one copy of the weights."""

    def __init__(self, name: str, problems: int) -> None:
        self.checkpoint = Checkpoint(name)
        self.generator = Generator(self.checkpoint, mesh="data=1")
        self.text = TextModel(self.generator)
        self.peer_model = Model(self.text.network, self.generator.context_length)
        chats, self._problems = zip(*unseen_chats(problems, MOST_SHOTS), strict=True)
        self.prompts = [self.text.encode(chat) for chat in chats]

    def peer(self, settings: Settings, problems: Sequence[int]) -> Answers:
        conventions = self.text.conventions
        options = self.generator.resolve(settings).in_force()
        return {
            n: Generation(self.peer_model, conventions, self.prompts[n], options).run()
            for n in problems
        }

    def alone(self, settings: Settings, problems: Sequence[int]) -> Answers:
        return {n: self.batched(settings, [n])[n] for n in problems}

    def batched(self, settings: Settings, problems: Sequence[int]) -> Answers:
        requests = [Request(prompt_ids=self.prompts[n]) for n in problems]
        results = Tally(self.generator).answer(requests, settings)
        return {problems[result.index]: result.token_ids for result in results}

    def score(self, answers: Answers) -> float:
        found = {n: final_number(self.text.decode(tokens)) for n, tokens in answers.items()}
        return 100 * fmean(number == self._problems[n].answer for n, number in found.items())


class TimedRun:
    """Takes its share of the problems in each round, and keeps the answers."""

    def __init__(
        self, benchmark: Benchmark, solver: Solver, settings: Settings, problems: int, rounds: int
    ) -> None:
        self._solve = partial(solver, settings)
        self.shares = [range(number, problems, rounds) for number in range(rounds)]
        self.answers: Answers = {}
        # With few steps, since their number is no part of the program.
        brief = settings.override({"steps": 2} if settings.sampler == "fixed" else {})
        # The shortest prompt and the longest may need programs of their own.
        by_length = sorted(range(problems), key=lambda n: len(benchmark.prompts[n]))
        more = by_length[:6] if solver == benchmark.batched else []
        solver(brief, [by_length[0], by_length[-1], *more])

    def __call__(self, number: int) -> None:
        self.answers |= self._solve(self.shares[number])


def seconds_a_problem(runs: dict[Any, TimedRun], rounds: int) -> dict[Any, list[float]]:
    """Of each run in each round. One with fewer problems than rounds has fewer figures."""
    return {
        name: [s / len(share) for s, share in zip(times, runs[name].shares, strict=True) if share]
        for name, times in interleaved(runs, rounds).items()
    }


def same_work(benchmark: Benchmark, names: Sequence[str], rounds: int, steps: int) -> Iterator[Any]:
    for name in names:
        settings = load_settings(name).override({"early_stop": False})
        settings = settings.override({"steps": steps} if settings.sampler == "fixed" else {})
        runs = {
            solver: TimedRun(benchmark, solver, settings, rounds, rounds)
            for solver in (benchmark.peer, benchmark.alone)
        }
        theirs, ours = seconds_a_problem(runs, rounds).values()
        expected, found = (run.answers for run in runs.values())
        yield {
            "preset": name,
            "same tokens": f"{sum(found[n] == expected[n] for n in expected)} of {rounds}",
            "PyTorch, s": with_spread(theirs),
            "ours, s": with_spread(ours),
            "speed-up": ratios(theirs, ours),
        }


def gains(benchmark: Benchmark, rounds: int, plain_problems: int) -> Iterator[Any]:
    fast, every = load_settings("fast"), len(benchmark.prompts)
    whole = fast.override({"early_stop": False})
    uncached = whole.override({"cache": "none", "suffix_window": None})
    plain, few = load_settings("baseline").override({"early_stop": False}), min(every, 2 * rounds)
    stages: dict[str, tuple[Solver, Settings, int]] = {
        "PyTorch, plain": (benchmark.peer, plain, plain_problems),
        "PyTorch, SlowFast with dLLM-Cache": (
            benchmark.peer,
            load_settings("slowfast-cache"),
            every,
        ),
        "ours, plain": (benchmark.alone, plain, plain_problems),
        "+ fewer steps: `fast`'s sampler": (benchmark.alone, uncached, few),
        "+ cheaper steps: its cache and window": (benchmark.alone, whole, few),
        "+ early stop": (benchmark.alone, fast, few),
        "+ batching: `fast` as it ships": (benchmark.batched, fast, every),
    }
    runs = {name: TimedRun(benchmark, *stage, rounds) for name, stage in stages.items()}
    seconds = seconds_a_problem(runs, rounds)
    slowest, published, *_ = seconds.values()
    for name, run in runs.items():
        yield {
            "run": name,
            "problems": len(run.answers),
            "score": f"{benchmark.score(run.answers):.1f}",
            "seconds a problem": with_spread(seconds[name]),
            "over plain": ratios([fmean(slowest)] * rounds, seconds[name], 0),
            "over SlowFast with dLLM-Cache": ratios(published, seconds[name]),
        }


def whole_answers(benchmark: Benchmark, program: Path, rounds: int) -> Iterator[Any]:
    """llama.cpp has only the plain sampler, and is given as many steps as the default takes."""
    from scripts.benchmarks.peer import llama_cpp

    checkpoint, prompt = benchmark.checkpoint, benchmark.prompts[0]
    default, text = Settings(), checkpoint.tokenizer.decode(prompt)
    paced = default.override({**THREE_A_STEP, "early_stop": False})
    with tempfile.TemporaryDirectory() as scratch:
        llama_cpp.write_gguf(checkpoint, benchmark.text.network, file := Path(scratch, "m.gguf"))
        files = {"float32": file, "Q4_K_M": llama_cpp.quantized(program, file, "Q4_K_M")}
        for name, settings in {"the default": default, "at three tokens a step": paced}.items():
            result = benchmark.text.generate(Request(prompt_ids=prompt), settings)
            sizes = len(prompt) + settings.gen_length, result.steps, os.cpu_count() or 1
            seconds: dict[str, list[float]] = defaultdict(list)
            for _ in range(rounds):
                for who, solver in {"ours": benchmark.alone, "PyTorch": benchmark.peer}.items():
                    seconds[who] += timeit.repeat(
                        partial(solver, settings, [0]), repeat=1, number=1
                    )
                for kind, file in files.items():
                    taken = llama_cpp.answer_seconds(program, file, text, *sizes)
                    seconds[f"llama.cpp, {kind}"].append(taken)
            for who, times in seconds.items():
                figures = {
                    "seconds": with_spread(times),
                    "over ours": ratios(times, seconds["ours"]),
                }
                yield {"answer": f"{name}, {result.steps} steps", "program": who, **figures}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="the demo, or a grown one")
    add("comparison", choices=["schedule", "same", "gains", "answer"])
    add("--rounds", type=int, default=5)
    add("--presets", nargs="+", choices=PEER_PRESETS, default=PEER_PRESETS, help="for same")
    add("--steps", type=int, default=256, help="of the plain sampler, for same")
    add("--problems", type=int, default=200, help="for gains")
    add("--plain-problems", type=int, default=1, help="of those, how many the plain sampler gets")
    add("--program", type=Path, default="llama-diffusion-cli", help="llama.cpp's")
    arguments = parser.parse_args(argv)
    prepare_jax()
    benchmark = Benchmark(arguments.model, max(arguments.problems, rounds := arguments.rounds))
    match arguments.comparison:
        case "schedule":
            print_table(
                time_schedule(benchmark.generator, benchmark.prompts, rounds, benchmark.peer_model)
            )
        case "same":
            print_table(same_work(benchmark, arguments.presets, rounds, arguments.steps))
        case "gains":
            print_table(gains(benchmark, rounds, arguments.plain_problems))
        case _:
            print_table(whole_answers(benchmark, arguments.program, rounds))


if __name__ == "__main__":
    main()
