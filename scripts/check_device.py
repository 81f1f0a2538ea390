"""Checks the product on this machine's device, times it, and writes one report.

The model is the demo, grown in device memory: to LLaDA-8B's shape on an accelerator, and a little
on a CPU. The most telling results come first, and each is written as it comes.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from compare_presets import solve
from flax import nnx
from grow import grow, sizes_of
from race import races
from schedule import time_schedule
from shapes import SHAPES

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.presets import load_settings, presets
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import unseen_chats
from jax_slowfast.engine.environment import environment
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.text_model import load
from jax_slowfast.io.tables import markdown
from jax_slowfast.models.architecture import Experts
from jax_slowfast.models.kernels import packed, padded
from jax_slowfast.models.kernels.inputs import KeyRange, Queries
from jax_slowfast.models.mixture import Mixture

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from jax_slowfast.io.tables import Row
    from jax_slowfast.models.hardware import Hardware

REFERENCE = Path(__file__).parents[1] / "tests" / "reference"


def check(name: str, found: float, limit: float) -> Row:
    result = "ok" if found <= limit else "FAILED"
    return {"check": name, "found": f"{found:.2g}", "at most": f"{limit:.2g}", "result": result}


def replay_traces(file: str, prefix: str) -> Iterator[Row]:
    def differing(traces: list[Row]) -> int:
        checkpoint = Checkpoint(str(REFERENCE / traces[0]["model"]))
        results = Generator(checkpoint, dtype="float32", mesh="data=1", batch_size=2).generate_many(
            [Request(prompt_ids=trace["prompt_ids"]) for trace in traces],
            Settings(**traces[0]["options"], early_stop=checkpoint.family.causality is not None),
        )
        fields = ("token_ids", "unmask_step", "steps")
        return sum(
            any(getattr(result, field) != traces[result.index][field] for field in fields)
            for result in results
        )

    rows = map(json.loads, (REFERENCE / file).read_text().splitlines())
    chosen = [trace for trace in rows if trace["id"].startswith(prefix) and "steps" in trace]
    cases = [list(group) for _, group in groupby(chosen, itemgetter("model", "options"))]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # Most of the time is compiling.
        yield check(f"traces that differ, of {len(chosen)}", sum(pool.map(differing, cases)), 0)


def compare_logits() -> Iterator[Row]:
    """Against those that the original code gave in float32."""
    limits = [
        ("float32", None, "max", 1e-4),
        ("bfloat16", None, "mean", 0.125),
        ("float32", "int8", "mean", 0.05),
    ]
    for name in ("llada-tiny", "dream-tiny"):
        reference = np.load(REFERENCE / f"{name}-logits.npz")
        for dtype, quantize, measure, limit in limits:
            model = load(REFERENCE / name, dtype=dtype, quantize=quantize, mesh="data=1").network
            logits = jax.jit(type(model).__call__)(model, reference["token_ids"])
            error = getattr(abs(np.asarray(logits, np.float32) - reference["logits"]), measure)()
            yield check(f"{name} in {quantize or dtype}: {measure} logit error", error, limit)


def compare_kernels(hardware: Hardware) -> Iterator[Row]:
    """Each in bfloat16 against the portable one in float32, with grouped heads."""
    rng, length = np.random.default_rng(0), 768
    queries = rng.normal(size=(length, 28, 128)).astype(jnp.bfloat16)
    keys, values = rng.normal(size=(2, 4, length, 4, 128)).astype(jnp.bfloat16)
    counts, lengths = np.array([32, 600, 5]), np.array([768, 600, 70])
    positions = np.zeros((len(counts), length), np.int32)

    def on_packed_tokens(queries: Any, keys: Any, values: Any) -> jax.Array:
        limits = np.pad(lengths.repeat(counts), (0, length - counts.sum()))
        own = Queries(queries.reshape(length, -1), *map(jnp.asarray, (counts, limits, limits)))
        runs = map(jnp.asarray, (np.arange(3) * length, lengths, 0 * lengths, positions))
        seen = KeyRange(keys.reshape(4 * length, -1), values.reshape(4 * length, -1), *runs)
        attend = partial(packed.attend, head_size=128, window=None, hardware=hardware)
        return attend(own, [seen], tiles=hardware.query_tiles)[: counts.sum()]

    def on_a_padded_batch(queries: Any, keys: Any, values: Any) -> jax.Array:
        visible, zeros = jnp.arange(length) < lengths[:, None], jnp.asarray(positions)
        seen = padded.Keys(keys[:3].swapaxes(1, 2), values[:3].swapaxes(1, 2), zeros, visible)
        return padded.attend(queries.reshape(3, -1, 28, 128), zeros[:, :256], seen, None, hardware)

    for kernel in (on_packed_tokens, on_a_padded_batch):
        rounded, exact = (
            np.float32(jax.jit(kernel)(*(a.astype(dtype) for a in (queries, keys, values))))
            for dtype in (jnp.bfloat16, jnp.float32)
        )
        name = kernel.__name__.replace("_", " ")
        yield check(f"attention {name}: max error", abs(rounded - exact).max(), 0.02)

    sizes = replace(SHAPES["3m"], experts=Experts(count=16, chosen=4, width=128))
    for int8, count in ((False, 32), (True, 200)):
        mixture = Mixture(replace(sizes, int8=int8), nnx.Rngs(0), replace(hardware, mesh=None))
        h = rng.normal(size=(count, sizes.width)).astype(jnp.bfloat16)
        # Both start from bfloat16 numbers, so that they choose the same experts.
        small = jax.tree.map(
            lambda a: a if a.dtype == jnp.int8 else a.astype(jnp.bfloat16), mixture
        )
        large = jax.tree.map(lambda a: a if a.dtype == jnp.int8 else a.astype(jnp.float32), small)
        rounded, exact = (
            np.float32(jax.jit(Mixture.__call__)(*each))
            for each in ((small, h), (large, np.float32(h)))
        )
        yield check(f"experts{' in int8' * int8}: max error", abs(rounded - exact).max(), 0.02)


def race_the_peer(grown: Generator, rounds: int) -> Iterator[Row]:
    """Without PyTorch, or with one that cannot reach the device, it times ours alone."""
    prompts = [grown.encoder.prompt(Request(messages=chat)) for chat, _ in unseen_chats(8, shots=4)]
    peer, network = None, grown.model
    if find_spec("torch") and not network.architecture.int8:
        import torch
        from peer.model import Model

        if grown.plan.platform == "cpu" or torch.cuda.is_available():
            peer = Model(network, grown.context_length)
    return time_schedule(grown, prompts, rounds, peer)


def time_presets(grown: Generator, names: Sequence[str], problems: int) -> Iterator[Row]:
    chats = unseen_chats(problems, shots=4)
    for name in names:
        settings = load_settings(name)
        warm_up = solve(grown, settings, chats[:1])
        figures = solve(grown, settings, chats)
        yield {"preset": name, **figures, "compile_seconds": warm_up["compile_seconds"]}


class Report:
    def __init__(self, path: Path) -> None:
        self.path, self.failed = path, False
        path.write_text("")

    def write(self, line: str) -> None:
        self.failed |= "FAILED" in line
        with self.path.open("a") as file:
            print(line, file=file)
        print(line, flush=True)

    def table(self, title: str, measure: Callable[..., Iterator[Row]], *arguments: Any) -> None:
        """A part that breaks is reported, and the others still run."""
        self.write(f"\n## {title}\n")
        try:
            for line in markdown(measure(*arguments)):
                self.write(line)
        except Exception:
            self.write(f"\nFAILED:\n\n```\n{traceback.format_exc()}```")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("device-report.md"))
    add("--shape", choices=SHAPES, help="(default: llada-8b, or 3m on a CPU)")
    add("--quantize", choices=["int8"])
    add("--presets", nargs="+", default=list(presets()))
    add("--problems", type=int, default=3, help="for each preset")
    add("--rounds", type=int, default=3, help="of each race")
    add("--traces", default="", metavar="PREFIX", help="replay only the ids that start so")
    add(
        "--race",
        type=int,
        nargs="*",
        default=[512, 256],
        metavar="LENGTH",
        help="of the prompts and the answers, or neither to skip it",
    )
    add("--minutes", type=float, default=9.5, help="when to give up, and report what is done")
    arguments = parser.parse_args(argv)
    prepare_jax()
    shape = arguments.shape or ("3m" if jax.default_backend() == "cpu" else "llada-8b")
    report = Report(arguments.output)
    report.write(f"# Device report\n\n`{json.dumps(environment())}`")

    def give_up() -> None:
        report.write("\nOut of time. Compiled programs are kept, so another run gets further.")
        os._exit(1)

    alarm = threading.Timer(60 * arguments.minutes, give_up)
    alarm.daemon = True
    alarm.start()
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = grow(Path(scratch, "grown"), sizes_of(SHAPES[shape]), arguments.quantize)
        grown = Generator(checkpoint, batch_size=1)
        report.write(f"\nShape {shape}, in {grown.dtype}, on the mesh {grown.plan.mesh}.")
        report.table("Kernels", compare_kernels, grown.plan.hardware)
        report.table("A real model's schedule", race_the_peer, grown, arguments.rounds)
        if arguments.race:
            report.table(
                "Against autoregressive decoding", races, grown, *arguments.race, arguments.rounds
            )
        report.table("Logits", compare_logits)
        report.table("Traces", replay_traces, "traces.jsonl", arguments.traces)
        report.table("Block-causal traces", replay_traces, "block-traces.jsonl", arguments.traces)
        report.table(
            "Presets, at batch 1", time_presets, grown, arguments.presets, arguments.problems
        )
    alarm.cancel()
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        report.write(f"\nPeak device memory: {peak / 2**30:.1f} GiB.")
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
