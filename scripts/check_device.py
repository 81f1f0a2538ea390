"""Checks the product on this machine's device, times it, and writes one report.

It replays the traces, compares bfloat16 and the fused kernel with float32, and times each preset on
the demo model grown in device memory: to LLaDA-8B's shape on an accelerator, and a little on a CPU.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from compare_presets import solve
from grow import grow, sizes_of
from shapes import SHAPES

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.commands.runtime import environment, prepare_jax
from jax_slowfast.demo.problems import unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.models.attention import Hardware, Keys, attend
from jax_slowfast.presets import load_settings, presets
from jax_slowfast.settings import Settings
from jax_slowfast.tables import markdown

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

REFERENCE = Path(__file__).parents[1] / "tests" / "reference"
Row = dict[str, Any]


def check(name: str, found: float, limit: float) -> Row:
    result = "ok" if found <= limit else "FAILED"
    return {"check": name, "found": f"{found:.2g}", "at most": f"{limit:.2g}", "result": result}


def replay_traces(prefix: str) -> Iterator[Row]:
    def differing(traces: list[Row]) -> int:
        checkpoint = Checkpoint(str(REFERENCE / traces[0]["model"]))
        results = Generator(checkpoint, dtype="float32", mesh="data=1", batch_size=2).generate_many(
            [Request(prompt_ids=trace["prompt_ids"]) for trace in traces],
            Settings(**traces[0]["options"], early_stop=False),
        )
        fields = ("token_ids", "unmask_step", "steps")
        return sum(
            any(getattr(result, field) != traces[result.index][field] for field in fields)
            for result in results
        )

    rows = map(json.loads, (REFERENCE / "traces.jsonl").read_text().splitlines())
    chosen = [trace for trace in rows if trace["id"].startswith(prefix)]
    cases = [list(group) for _, group in groupby(chosen, lambda trace: trace["id"][:-2])]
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
            model = Checkpoint(str(REFERENCE / name), quantize=quantize).load_model(dtype)
            logits = jax.jit(type(model).__call__)(model, reference["token_ids"])
            error = getattr(abs(np.asarray(logits, np.float32) - reference["logits"]), measure)()
            yield check(f"{name} in {quantize or dtype}: {measure} logit error", error, limit)


def compare_kernel(hardware: Hardware) -> Iterator[Row]:
    """With padding, a shortened view, grouped heads, and fewer queries than keys."""
    rng, columns = np.random.default_rng(0), np.arange(768)
    visible = (columns >= [[0], [300]]) & (columns < [[768], [600]])
    run = jax.jit(attend, static_argnums=(3, 4))
    for rows in (8, 32, 768):
        shapes = (2, rows, 28, 128), (2, 4, 768, 128), (2, 4, 768, 128)
        inputs = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
        outputs = []
        for dtype in (jnp.bfloat16, jnp.float32):
            queries, keys, values = (jnp.asarray(array, dtype) for array in inputs)
            positions = jnp.zeros(visible.shape, jnp.int32)
            seen = Keys(keys, values, positions, jnp.asarray(visible))
            outputs.append(np.float32(run(queries, positions[:, :rows], seen, None, hardware)))
        error = abs(outputs[0] - outputs[1]).max()
        yield check(f"{hardware.kernel} attention, {rows} queries: max error", error, 0.02)


def time_presets(grown: Generator, names: Sequence[str], problems: int) -> Iterator[Row]:
    chats = unseen_chats(problems, shots=4)
    for name in names:
        settings = load_settings(name)
        warm_up = solve(grown, settings, chats[:1])
        outcome = solve(grown, settings, chats)._replace(compile_seconds=warm_up.compile_seconds)
        yield {
            "preset": name,
            **outcome._asdict(),
            "tokens_per_second": outcome.tokens * problems / outcome.seconds,
        }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("device-report.md"))
    add("--shape", choices=SHAPES, help="(default: llada-8b, or 3m on a CPU)")
    add("--quantize", choices=["int8"])
    add("--presets", nargs="+", default=list(presets()))
    add("--problems", type=int, default=3)
    add("--traces", default="", metavar="PREFIX", help="replay only the ids that start so")
    add("--minutes", type=float, default=9.5, help="when to give up, and report what is done")
    arguments = parser.parse_args(argv)
    prepare_jax()
    shape = arguments.shape or ("3m" if jax.default_backend() == "cpu" else "llada-8b")
    checks: list[Row] = []
    timings: list[Row] = []

    def report(ending: str) -> None:
        peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        parts = [
            f"# Device report\n\n`{json.dumps(environment())}`",
            "\n".join(markdown(checks)),
            f"Shape {shape}, batch 1, {arguments.problems} four-shot problems:",
            "\n".join(markdown(timings)),
            peak and f"Peak device memory: {peak / 2**30:.1f} GiB.",
            ending,
        ]
        arguments.output.write_text("\n\n".join(map(str, filter(None, parts))) + "\n")
        print(arguments.output.read_text(), flush=True)

    def give_up() -> None:
        report("Out of time. Compiled programs are kept, so another run gets further.")
        os._exit(1)

    alarm = threading.Timer(60 * arguments.minutes, give_up)
    alarm.start()
    ending = "Stopped by an error."
    try:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = grow(Path(scratch, "grown"), sizes_of(SHAPES[shape]), arguments.quantize)
            grown = Generator(checkpoint, batch_size=1)
            checks.extend(compare_logits())
            checks.extend(compare_kernel(Hardware.of(grown.plan.replicas[0])))
            checks.extend(replay_traces(arguments.traces))
            timings.extend(time_presets(grown, arguments.presets, arguments.problems))
        ending = f"Finished, in {grown.dtype} on the mesh {grown.plan.mesh}."
    finally:
        alarm.cancel()
        report(ending)
    return int(any(row["result"] != "ok" for row in checks))


if __name__ == "__main__":
    sys.exit(main())
