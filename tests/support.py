"""Models and short cuts that several test files use."""

import json
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.scheduler import Engine
from jax_slowfast.engine.slots import Job
from jax_slowfast.models.config import Config
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.modernbert import MODERNBERT
from jax_slowfast.models.transformer import Transformer
from jax_slowfast.recipe import Recipe
from jax_slowfast.settings import Settings

REFERENCE = Path(__file__).parent / "reference"
TRACES = [json.loads(line) for line in (REFERENCE / "traces.jsonl").read_text().splitlines()]


@cache
def generator(name, batch_size=2):
    checkpoint = Checkpoint(name if name == "demo" else str(REFERENCE / name))
    return Generator(checkpoint, batch_size=batch_size, mesh="data=1")


@cache
def tiny(name):
    """A model and its conventions. ModernBERT's is random, with a window shorter than a canvas."""
    if name != "modernbert":
        return generator(name).engine.replicas[0].model, generator(name).checkpoint.conventions
    sizes = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 48, "local_attention": 16}
    config = Config({**sizes, "num_attention_heads": 2, "num_hidden_layers": 3})
    model = Transformer(MODERNBERT.describe(config).architecture, nnx.Rngs(0))
    return model, Conventions(mask_id=198, end_ids=(197,))


def sample(model, conventions, prompts, *, suffixes=None, slots=2, keys=None, **options):
    """Each prompt's finished row, from the batch engine. `model` may be a list of replicas."""
    settings = Settings(**{"early_stop": False, **options})
    jobs = [
        Job(index, prompt, suffixes[index] if suffixes else (), (0, keys[index] if keys else index))
        for index, prompt in enumerate(prompts)
    ]
    engine = Engine(*model) if isinstance(model, list) else Engine(model)
    done = engine.run(jobs, Recipe.build(settings, conventions), slots)
    return [row for _, row in sorted(done, key=lambda pair: pair[0].index)]


def assert_matches(row, expected):
    """Compares a row with a trace, or with the plain implementation's record."""
    assert row.canvas.response.tolist() == expected["token_ids"]
    assert row.unmask_step.tolist() == expected["unmask_step"]
    assert row.steps == expected["steps"]
    assert row.views[: row.steps].tolist() == expected["view"]
    np.testing.assert_allclose(row.confidence, expected["confidence"], atol=1e-3)
    if "fresh_rows" in expected:
        assert row.fresh_rows[: row.steps].tolist() == expected["fresh_rows"]


def edit_json(path, **changes):
    """Sets keys of a JSON file, and deletes those given as `...`."""
    entries = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in entries.items() if value is not ...}))


SCRIPT_MASK, SCRIPT_END = 0, 1
SCRIPT = Conventions(mask_id=SCRIPT_MASK, end_ids=(SCRIPT_END,))


class Scripted(struct.PyTreeNode):
    """Looks each position's logits up in `table[state, position]`.

    The state is the sum of the visible tokens, so it moves with every commit and with the view.
    """

    table: jax.Array

    def features(self, tokens, positions, visible, wanted):
        state = jnp.where(visible, tokens + 1, 0).sum(1, keepdims=True) % len(self.table)
        return self.table[state, positions]

    def logits(self, features):
        return features


def random_script(seed, states=7, positions=48, vocabulary=6):
    rng = np.random.default_rng(seed)
    sharpness = rng.choice([0.5, 2, 6], (states, positions, 1))
    logits = rng.normal(size=(states, positions, vocabulary)) * sharpness
    return Scripted(jnp.asarray(logits, jnp.float32))
