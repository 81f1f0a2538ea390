"""Compiles a LoRA step on LLaDA-8B for an RTX 4090 that is not here, and prints its memory.

It needs the `cuda` extra:

    unshare -rn python scripts/absent_devices/check_training.py
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_slowfast as sf
from jax_slowfast.engine.devices.memory import GIB, MemoryPlan, total_bytes
from jax_slowfast.engine.devices.replicas import peak_bytes
from jax_slowfast.io.tables import Row, print_table
from jax_slowfast.models.sharding import sharded
from scripts.absent_devices.targets import TARGETS
from scripts.benchmarks.shapes import SHAPES

RANK, PROMPT_TOKENS, ANSWER_TOKENS = 16, 512, 512
ADAPTED = ("query", "key", "value", "out", "gate", "up", "down")
OPTIMIZER = optax.adamw(1e-4)


def with_lora(network: Any) -> Any:
    """The adapters are stored in float32, and compute in the network's bfloat16."""
    rngs = nnx.Rngs(0)
    for layer in network.layers:
        for name in ADAPTED:
            outputs, inputs = (base := getattr(layer, name)).weight.shape
            adapter = nnx.LoRA(
                inputs, RANK, outputs, base_module=base, dtype=jnp.bfloat16, rngs=rngs
            )
            setattr(layer, name, adapter)
    return network


def measure(plan: MemoryPlan, batch: int, remat: bool) -> Row:
    parts: Any = nnx.split(jax.eval_shape(with_lora, plan.models[0]), nnx.LoRAParam, ...)
    graph, lora, frozen = parts
    canvas = sf.lay_out([[2] * PROMPT_TOKENS] * batch, ANSWER_TOKENS, mask_id=1)

    def update(lora: Any, moments: Any, frozen: Any, canvas: sf.Canvas, answers: Any) -> Any:
        def loss(lora: Any) -> Any:
            network, conventions = nnx.merge(graph, lora, frozen), sf.Conventions(mask_id=1)
            key = jax.random.key(0)
            return sf.diffusion_loss(network, conventions, canvas, answers, key, remat=remat)

        updates, moments = OPTIMIZER.update(jax.grad(loss)(lora), moments, lora)
        return optax.apply_updates(lora, updates), moments

    state = lora, jax.eval_shape(OPTIMIZER.init, lora)
    arguments = sharded((*state, frozen, canvas, canvas.response), plan.replicas[0])
    # Left on, XLA would do some rematerialising of its own near the limit, and blur the comparison.
    options = {"xla_disable_hlo_passes": "rematerialization"}
    program = jax.jit(update, donate_argnums=(0, 1), compiler_options=options)
    total = peak_bytes(program.lower(*arguments).compile())
    return {
        "batch": batch,
        "remat": str(remat),
        "weights": total_bytes(frozen) / GIB,
        "adapters and Adam": total_bytes(state) / GIB,
        "total": total / GIB,
        "fits": "yes" if total <= plan.capacity else "no",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4])
    sizes = parser.parse_args().batch_sizes
    jax.config.update("jax_platforms", "cpu")
    plan = TARGETS["4090"].plan(SHAPES["llada-8b"])
    cases = [(sizes[0], False), *((size, True) for size in sizes)]
    print_table(measure(plan, *case) for case in cases)


if __name__ == "__main__":
    main()
