"""Teaches the demo a new wording, and saves it for `slowfast generate --model FOLDER`.

python examples/finetune.py FOLDER
"""

import random
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jax_slowfast as sf
from jax_slowfast.demo.problems import draw_problem  # Your own data goes in its place.

STEPS, BATCH, PROMPT_TOKENS, ANSWER_TOKENS = 200, 8, 52, 48


def reworded(solution: str) -> str:
    solution = solution.replace("begins with", "starts with")
    return re.sub(r"(?:So|That leaves) (\w+) (?:has|with)", r"Finally \1 owns", solution)


def draw_batch(model: sf.TextModel, rng: random.Random) -> tuple[sf.Canvas, Any]:
    """The prompts on a canvas, and their answers, filled up with end tokens."""
    problems = [draw_problem(rng, "train") for _ in range(BATCH)]
    prompts = [model.encode(problem.question) for problem in problems]
    answers = np.full((BATCH, ANSWER_TOKENS), model.conventions.end_ids[0])
    for answer, problem in zip(answers, problems, strict=True):
        tokens = model.encode(" " + reworded(problem.solution), raw=True)
        answer[: len(tokens)] = tokens
    mask_id = model.conventions.mask_id
    return sf.lay_out(prompts, ANSWER_TOKENS, mask_id, context_width=PROMPT_TOKENS), answers


def main(folder: Path) -> None:
    model, rng = sf.load("demo", dtype="float32", mesh="data=1"), random.Random(0)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(1e-3, STEPS))
    )

    @jax.jit
    def update(network: Any, moments: Any, canvas: sf.Canvas, answers: Any, key: Any) -> Any:
        loss, gradients = jax.value_and_grad(sf.diffusion_loss)(
            network, model.conventions, canvas, answers, key
        )
        with jax.numpy_dtype_promotion("standard"):  # optax fails under strict promotion.
            updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(network, updates), moments, loss

    network, moments = model.network, optimizer.init(model.network)
    for step in range(STEPS):
        batch = draw_batch(model, rng)
        network, moments, loss = update(network, moments, *batch, jax.random.key(step))
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")

    tuned = model.with_network(network)
    print(tuned.generate(draw_problem(rng, "test").question, gen_length=ANSWER_TOKENS).text)
    tuned.save(folder)


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("give the name of a new folder")
    main(Path(sys.argv[1]))
