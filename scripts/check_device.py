"""Checks the product on this machine's GPU or TPU, times it, and writes one report to send us.

Each stage is a process of its own with a time limit, so one that crashes or hangs costs only its
own results. Correctness comes first. The stages are in `device_check/`, and this file imports
nothing that could fail.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

FAILED = "FAILED"
LAST_LINES = 30
"""Of a failed stage's standard error."""


class Stage(NamedTuple):
    name: str
    title: str
    seconds: float
    group: str = ""
    """Stages of one group run side by side, unless a TPU is used, which serves one process."""
    program: Path = Path(__file__).parent / "device_check" / "stages.py"


STAGES = [
    Stage("rates", "Versions, and the device's rates", 60),
    Stage("kernels", "Each kernel against the portable one", 180, "correctness"),
    Stage("narrow", "FP8, int4 and NVFP4 weights, and their kernels", 420, "correctness"),
    Stage("logits", "Logits against the original code's", 180, "correctness"),
    Stage("traces", "Recorded runs", 300, "correctness"),
    Stage("answers", "Whole answers with the kernels, and without", 420, "correctness"),
    Stage("passes", "Passes of four layers", 180),
    Stage("graphs", "The same with loops in CUDA graphs", 360),
    Stage("int8", "The same in int8", 300),
    Stage("streaming", "Whole answers at full size, streamed and not", 480),
    Stage("peer", "A real model's schedule, beside PyTorch", 480),
    Stage("memory", "A second program, in an RTX 4090's memory", 480),
    Stage("int4", "A cached step in int4, and its largest batch in that memory", 600),
    Stage("denoising", "DiffusionGemma, and its step in int4 in that memory", 900),
]


def run(stage: Stage, flags: Sequence[str], slack: float) -> str:
    """The stage's part of the report, with all that it printed before any failure."""
    began, limit = time.monotonic(), stage.seconds * slack
    shares = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if stage.group else {}
    command = [sys.executable, "-u", str(stage.program), stage.name, *flags]
    ended: subprocess.CompletedProcess[bytes] | subprocess.TimeoutExpired
    try:
        ended = subprocess.run(command, env=os.environ | shares, capture_output=True, timeout=limit)
        fault = f"it ended with status {ended.returncode}" if ended.returncode else ""
    except subprocess.TimeoutExpired as error:
        ended, fault = error, f"it was stopped after {limit:.0f} s"
    output, log = ((data or b"").decode(errors="replace") for data in (ended.stdout, ended.stderr))
    parts = [f"## {stage.title} (`{stage.name}`, {time.monotonic() - began:.0f} s)", output.strip()]
    if fault:
        tail = "\n".join(log.replace(str(Path.home()), "~").splitlines()[-LAST_LINES:])
        parts += [f"{FAILED}: {fault}.", f"```\n{tail}\n```" if tail else ""]
    return "\n\n".join(filter(None, parts))


def main(argv: Sequence[str] | None = None, stages: Sequence[Stage] = STAGES) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, names = parser.add_argument, [stage.name for stage in stages]
    add("--output", type=Path, default=Path("device-report.md"))
    add("--stages", nargs="+", choices=names, default=names)
    add("--slack", type=float, default=1, help="multiplies each stage's time limit")
    add("--rounds", type=int, default=3, help="of each timing")
    add("--traces", type=int, default=10, help="how many kinds of recorded run to replay")
    add(
        "--cpu-layers",
        type=int,
        default=4,
        choices=range(1, 5),
        help="of the model that a CPU times",
    )
    arguments = parser.parse_args(argv)
    flags = [f"--rounds={arguments.rounds}", f"--traces={arguments.traces}"]
    flags += [f"--cpu-layers={arguments.cpu_layers}"]
    flags += [f"--profile={arguments.output.with_suffix('.profile')}"]
    chosen, failed = [stage for stage in stages if stage.name in arguments.stages], []
    with arguments.output.open("w", encoding="utf-8") as report:

        def write(part: str) -> None:
            for file in (report, sys.stdout):
                print(part + "\n", file=file, flush=True)

        write("# Device report")
        for _, group in groupby(chosen, lambda stage: stage.group or stage.name):
            together = list(group)
            with ThreadPoolExecutor(1 if find_spec("libtpu") else len(together)) as pool:
                parts = pool.map(lambda stage: run(stage, flags, arguments.slack), together)
                for stage, part in zip(together, parts, strict=True):
                    write(part)
                    if FAILED in part:
                        failed.append(stage.name)
        write(f"**{FAILED}: {', '.join(failed)}.**" if failed else "**Every stage passed.**")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
