"""Raises a reward with diffu-GRPO (Zhao et al., arXiv 2504.12216).

The demo ends its answers in either of two ways. Only one of them is rewarded here, and only with
the right number.

python examples/grpo.py
"""

import random
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_slowfast as sf
from jax_slowfast.demo.problems import Problem, draw_problem  # Your own task goes in its place.

ROUNDS, PROMPTS, GROUP, UPDATES, CLIP = 30, 2, 4, 2, 0.2
PROMPT_TOKENS = 52
# Committing the surest draws first would give a group much the same answer, and nothing to learn.
SETTINGS = sf.Settings(
    sampler="fixed", confidence="random", temperature=1.0, gen_length=48, early_stop=False
)


def reward(text: str, problem: Problem) -> float:
    return float("That leaves" in text and text.endswith(f"#### {problem.answer}"))


def mean_reward(model: sf.TextModel) -> float:
    rng = random.Random(1)
    problems = [draw_problem(rng, "test") for _ in range(64)]
    results = model.generate_many([problem.question for problem in problems], SETTINGS)
    return fmean(reward(result.text, problems[result.index]) for result in results)


def main() -> None:
    model, rng = sf.load("demo", dtype="float32", mesh="data=1"), random.Random(0)
    conventions, recipe = model.conventions, sf.Recipe.build(SETTINGS, model.conventions)
    rate = optax.cosine_decay_schedule(4e-4, ROUNDS * UPDATES)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))

    @jax.jit
    def update(network: Any, old: Any, moments: Any, rollouts: Any, key: Any) -> Any:
        canvas, answers, advantages = rollouts

        def loss(network: Any) -> Any:
            # One key, so that both networks see the same masked prompt.
            now = sf.token_log_probs(network, conventions, canvas, answers, key)
            then = sf.token_log_probs(old, conventions, canvas, answers, key)
            ratio = jnp.exp(now - then)
            clipped = ratio.clip(1 - CLIP, 1 + CLIP)
            return -jnp.minimum(ratio * advantages, clipped * advantages).mean()

        gradients = jax.grad(loss)(network)
        with jax.numpy_dtype_promotion("standard"):  # optax fails under strict promotion.
            updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(network, updates), moments

    network, moments = model.network, optimizer.init(model.network)
    for number in range(ROUNDS):
        drawn = [draw_problem(rng, "train") for _ in range(PROMPTS)]
        problems = [problem for problem in drawn for _ in range(GROUP)]
        prompts = [model.encode(problem.question) for problem in problems]
        canvas = sf.lay_out(
            prompts, SETTINGS.gen_length, conventions.mask_id, context_width=PROMPT_TOKENS
        )
        # A new key each round, or each round would make the same draws.
        sampling_key, *keys = jax.random.split(jax.random.key(number), 1 + UPDATES)
        answers = sf.sample(network, recipe, canvas, sampling_key).response
        texts = map(model.decode, np.asarray(answers))
        rewards = np.reshape([*map(reward, texts, problems)], (PROMPTS, GROUP))
        advantages = (rewards - rewards.mean(1, keepdims=True)).reshape(-1, 1)
        old = network
        for key in keys:
            network, moments = update(network, old, moments, (canvas, answers, advantages), key)
        print(f"round {number}: reward {rewards.mean():.2f}")

    before, after = mean_reward(model), mean_reward(model.with_network(network))
    print(f"on unseen problems, the reward went from {before:.2f} to {after:.2f}")


if __name__ == "__main__":
    main()
