"""Times a mixture of experts against a dense MLP of the same active size, on random weights.

python scripts/benchmarks/time_experts.py
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.io.tables import Row, print_table, ratios, with_spread
from jax_slowfast.models.architecture import Experts
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.mixture import Mixture
from jax_slowfast.models.modules import Mlp
from scripts.benchmarks.shapes import SHAPES


def measure(widths: list[int], tokens: int, rounds: int) -> Iterator[Row]:
    """In LLaDA-MoE's proportions: 8 of 64 experts, each half as wide as the model."""
    call = jax.jit(lambda module, h: module(h))

    def run(module: Any, h: jax.Array, _round: int) -> None:
        call(module, h).block_until_ready()

    for width in widths:
        experts = Experts(count=64, chosen=8, width=width // 2)
        sizes = replace(SHAPES["100m"], width=width, experts=experts)
        modules = {
            "experts": Mixture(sizes, nnx.Rngs(0), Hardware.of_device(jax.devices()[0])),
            "dense": Mlp(sizes, experts.chosen * experts.width, nnx.Rngs(0)),
        }
        h = jax.numpy.asarray(np.random.default_rng(0).normal(size=(tokens, width)), "float32")
        runs = {name: partial(run, module, h) for name, module in modules.items()}
        interleaved(runs, 1)
        seconds = interleaved(runs, rounds)
        times = {f"{name}, ms": with_spread([1000 * s for s in seconds[name]]) for name in runs}
        yield {"width": width, **times, "over dense": ratios(seconds["experts"], seconds["dense"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[2048, 1024])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print_table(measure(arguments.widths, arguments.tokens, arguments.rounds))
