"""Trains the demo model from a seed, and writes it in LLaDA's published layout.

python scripts/demo/train_demo.py NEW_FOLDER
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import optax
import tokenizers
from flax import nnx
from tqdm import trange

import jax_slowfast as sf
from jax_slowfast.demo.problems import LARGEST, MOST_SHOTS, draw_problem
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.llada import LLADA
from jax_slowfast.models.transformer import Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

END, MASK = "<|endoftext|>", "<|mdm_mask|>"
END_ID, MASK_ID = 0, 1
VOCAB_SIZE = 640
QUESTION_TOKENS, SOLUTION_TOKENS = 50, 46
"""No question with its "Question:" and "Answer:", and no solution with its end, is longer."""
TOKENS_PER_BATCH = 2304
NUMBER_WEIGHT = 3
"""Numbers count for more in the loss: they are few, hardest to learn, and all that is scored."""
CONFIG = {
    "model_type": "llada",
    "architectures": ["LLaDAModelLM"],
    "d_model": 128,
    "n_layers": 4,
    "n_heads": 4,
    "n_kv_heads": 4,
    "mlp_hidden_size": 256,
    "vocab_size": VOCAB_SIZE,
    "embedding_size": VOCAB_SIZE,
    "max_sequence_length": 4096,
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rms_norm_eps": 1e-5,
    "rope": True,
    "rope_theta": 500000.0,
    "weight_tying": False,
    "mask_token_id": MASK_ID,
    "eos_token_id": END_ID,
    "pad_token_id": END_ID,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ ' ' + message.content | trim + '\n\n' }}"
    "{% elif message.role == 'user' %}{{ 'Question: ' + message.content | trim + '\nAnswer:' }}"
    "{% else %}{{ message.content | trim + '\n\n' }}{% endif %}"
    "{% endfor %}"
)


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "B S"]
    visible: Bool[np.ndarray, "B S"]
    weights: Float[np.ndarray, "B S"]
    """1 / (the chance of being masked) where a token is masked, and 0 elsewhere."""


def train_tokenizer(rng: random.Random) -> tokenizers.Tokenizer:
    """Byte-level BPE, so that any text encodes and each of the task's words is one token."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[END, MASK],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    problems = [draw_problem(rng, "train") for _ in range(2000)]
    texts = [f"Question: {problem.question}\nAnswer: {problem.solution}" for problem in problems]
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def draw_mask_weights(rng: random.Random, length: int) -> list[float]:
    """Masks each token of an answer with one chance t, and weighs it by 1/t.

    Half of the time the answer is also masked from some point on. Samplers leave canvases like
    that, and it makes the model work out a sum that it could otherwise copy from further right.
    """
    t = rng.uniform(0.1, 1)
    cut = rng.randint(-4, SOLUTION_TOKENS) if rng.random() < 0.5 else length
    return [1 if i >= cut else (rng.random() < t) / t for i in range(length)]


def draw_batch(
    rng: random.Random, tokenizer: tokenizers.Tokenizer, shots: int, longest_response: int
) -> Batch:
    length = shots * 80 + QUESTION_TOKENS + longest_response
    shape = (TOKENS_PER_BATCH // length, length)
    batch = Batch(np.zeros(shape, np.int32), np.zeros(shape, bool), np.zeros(shape, np.float32))
    numbers = [tokenizer.encode(f" {number}").ids[0] for number in range(2, LARGEST + 1)]
    for row in range(shape[0]):
        tokens: list[int] = []
        weights: list[float] = []
        for shot in range(shots + 1):
            problem = draw_problem(rng, "train")
            question = tokenizer.encode(f"Question: {problem.question}\nAnswer:").ids
            answer = tokenizer.encode(f" {problem.solution}").ids
            if shot == shots:
                shortest = max(len(answer) + 1, longest_response // 2)
                answer += [END_ID] * (rng.randint(shortest, longest_response + 16) - len(answer))
            # Some solved examples are masked too, so that long prompts are not wasted work.
            scored = shot == shots or rng.random() < 0.5
            gap = [] if shot == shots else tokenizer.encode("\n").ids * 2
            tokens += question + answer + gap
            weights += [0] * len(question)
            weights += draw_mask_weights(rng, len(answer)) if scored else [0] * len(answer)
            weights += [0] * len(gap)
        used = min(len(tokens), length)
        batch.tokens[row, :used], batch.weights[row, :used] = tokens[:used], weights[:used]
        batch.visible[row, :used] = True
    batch.weights[np.isin(batch.tokens, numbers)] *= NUMBER_WEIGHT
    return batch


def draw_shape(rng: random.Random, progress: float) -> tuple[int, int]:
    """Shots and response length. Short canvases come first, since they teach the most per token."""
    if progress < 0.3 or rng.random() < 0.3:
        return 0, SOLUTION_TOKENS
    if progress < 0.6:
        return rng.choice([(1, 64), (1, 64), (2, 64), (0, 128)])
    return rng.randint(0, MOST_SHOTS), rng.choice([64, 64, 272])


def batch_loss(model: Transformer, batch: Batch) -> Float[Array, ""]:
    """A whole text is the response, since solved examples are scored too."""
    (count, width), lengths = batch.tokens.shape, batch.visible.sum(1)
    # The loss is a mean over texts. This makes it one over the batch's weights.
    weights = batch.weights * lengths[:, None].astype(np.float32) * count / batch.weights.sum()
    canvas, conventions = sf.lay_out([[]] * count, width, MASK_ID), sf.Conventions(mask_id=MASK_ID)
    inputs: Any = {"response": batch.tokens, "weights": weights, "lengths": lengths}
    return sf.diffusion_loss(model, conventions, canvas, **inputs)


def make_optimizer(steps: int) -> optax.GradientTransformation:
    """Muon for the layers' matrices and Adam for the rest, with a long linear decay."""
    schedule = optax.join_schedules(
        [optax.linear_schedule(0, 1, 100), optax.linear_schedule(1, 0.02, steps // 2)], [steps // 2]
    )

    def label(path: Any, weight: Array) -> str:
        return "muon" if weight.ndim == 2 and "layers" in jax.tree_util.keystr(path) else "adam"

    rules = {
        "muon": optax.contrib.muon(0.008, weight_decay=0.03),
        "adam": optax.adam(0.004, b2=0.98),
    }
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition(rules, lambda weights: jax.tree.map_with_path(label, weights)),
        optax.scale_by_schedule(schedule),
    )


def train(seed: int, steps: int) -> tuple[Transformer, tokenizers.Tokenizer]:
    rng = random.Random(seed)
    tokenizer = train_tokenizer(rng)
    model = Transformer(LLADA.describe(ConfigFile(CONFIG)).architecture, nnx.Rngs(seed))
    optimizer = make_optimizer(steps)
    moments = optimizer.init(model)

    @jax.jit
    def update(model: Any, moments: Any, batch: Batch) -> tuple[Any, Any, Float[Array, ""]]:
        loss, gradients = jax.value_and_grad(batch_loss)(model, batch)
        with jax.numpy_dtype_promotion("standard"):  # optax fails under strict promotion.
            updates, moments = optimizer.update(gradients, moments, model)
        return optax.apply_updates(model, updates), moments, loss

    for step in (bar := trange(steps)):
        batch = draw_batch(rng, tokenizer, *draw_shape(rng, step / steps))
        model, moments, loss = update(model, moments, batch)
        if step % 100 == 0:
            bar.set_postfix(loss=float(loss))
    return model, tokenizer


def save(model: Transformer, tokenizer: tokenizers.Tokenizer, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as bare:
        describe(tokenizer, Path(bare))
        sf.load(bare).with_network(model).save(folder, dtype="bfloat16")


def describe(tokenizer: tokenizers.Tokenizer, folder: Path) -> None:
    """Writes all of a checkpoint but its weights."""
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "pad_token": END,
        "chat_template": CHAT_TEMPLATE,
    }
    for name, entries in {"config": CONFIG, "tokenizer_config": tokenizer_config}.items():
        (folder / f"{name}.json").write_text(json.dumps(entries, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=8000)
    arguments = parser.parse_args()
    if arguments.output.exists() and any(arguments.output.iterdir()):
        parser.error(f"{arguments.output} exists: name a new or empty folder")
    save(*train(arguments.seed, arguments.steps), arguments.output)


if __name__ == "__main__":
    main()
