"""Compiles the engine's loop at full size for a device that is not here, and prints its memory.

It needs the `tpu` or the `cuda` extra. Run it with no network, since the TPU library would look
for a cloud's metadata server:

    unshare -rn python scripts/check_fit.py 4090

With --targets it estimates an answer's time on a GPU, and counts what a step costs there. It fails
if a figure passes its limit.
With --denoising it compiles DiffusionGemma, and gives its memory and an estimate of its step.
With --estimate it compiles nothing and needs no extra: it prints what the product plans for.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator

import jax

from jax_slowfast.config.presets import presets
from jax_slowfast.engine.devices.memory import GIB, bytes_on_a_device
from jax_slowfast.engine.devices.replicas import peak_bytes
from jax_slowfast.io.tables import Row, print_table
from jax_slowfast.models.narrow.formats import FORMATS
from scripts.absent_devices.denoising import measure_denoising
from scripts.absent_devices.full_size import CACHES, CAUSAL, MOST_SEQUENCES, RENOISING, FullSize
from scripts.absent_devices.step_costs import measure_targets
from scripts.absent_devices.targets import TARGETS
from scripts.benchmarks.shapes import SHAPES


def estimate(loop: FullSize) -> Row:
    return {
        "batch": loop.slots,
        "weights": loop.plan.weight_bytes / GIB,
        "KV cache": bytes_on_a_device(loop.program.cache) / GIB,
        "planned": loop.planned_bytes / GIB,
        "check": "too large" if loop.planned_bytes > loop.plan.capacity else "ok",
    }


def measure(loop: FullSize) -> Row:
    """The estimate, with the compiler's figures beside it."""
    planned = estimate(loop)
    del planned["check"]
    return {
        **planned,
        "temporary": loop.memory.temp_size_in_bytes / GIB,
        "total": peak_bytes(loop.compiled) / GIB,
        "check": ", ".join(loop.faults()) or "ok",
    }


def memory_table(arguments: argparse.Namespace) -> Iterator[Row]:
    for shape in arguments.shapes:
        architecture = SHAPES[shape].narrowed(arguments.quantize)
        plan = TARGETS[arguments.target].plan(architecture, compiles=not arguments.estimate)
        asked = {cache: CACHES[cache] for cache in arguments.caches}
        own = RENOISING if architecture.self_conditioning else CAUSAL
        for cache, settings in (own if architecture.causal_block else asked).items():
            loop = FullSize(plan, settings, arguments.batch_size)
            figures = (estimate if arguments.estimate else measure)(loop)
            yield {"model": shape, "cache": cache, **figures}


def table(arguments: argparse.Namespace) -> Iterator[Row]:
    if arguments.denoising:
        sizes = SHAPES["diffusion-gemma"].narrowed(arguments.quantize)
        return measure_denoising(TARGETS[arguments.target], sizes, arguments.batch_size)
    if arguments.targets:
        compiled = arguments.configs if arguments.compile is None else arguments.compile
        return measure_targets(arguments.target, arguments.configs, compiled)
    return memory_table(arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("target", choices=TARGETS)
    add("--targets", action="store_true", help="print a step's costs, and not the memory")
    add("--denoising", action="store_true", help="do so for DiffusionGemma's step")
    add("--configs", nargs="*", default=list(presets()), help="whose answers --targets estimates")
    add("--compile", nargs="*", help="which --targets compiles whole (default: the same)")
    add("--shapes", nargs="+", choices=SHAPES, default=["llada-8b", "dream-7b"])
    add("--caches", nargs="+", choices=CACHES, default=list(CACHES))
    add("--quantize", choices=FORMATS, help="the format of the layers' matrices")
    add("--batch-size", type=int, help=f"(default: the largest, up to {MOST_SEQUENCES})")
    add("--quick", action="store_true", help="have the TPU's compiler spend less effort on speed")
    add("--estimate", action="store_true", help="print the plan alone, and compile nothing")
    arguments = parser.parse_args()
    if (arguments.targets or arguments.denoising) and not TARGETS[arguments.target].card:
        parser.error("--targets and --denoising are for a GPU")

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", TARGETS[arguments.target].chips)
    if arguments.quick:
        jax.config.update("jax_exec_time_optimization_effort", -1.0)
    shown, rows = itertools.tee(table(arguments))
    print_table(shown)
    return int(any(row["check"] not in ("ok", "slow") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
