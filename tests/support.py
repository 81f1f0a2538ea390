"""Models and short cuts that several test files use."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct
from safetensors.numpy import save_file

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tensors import parameters, unstacked
from jax_slowfast.config.settings import settings_from
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.batch.scheduler import Scheduler, context_width_for
from jax_slowfast.engine.devices.memory import MemoryPlan
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.a2d import QWEN3
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.modernbert import MODERNBERT
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import Transformer, abstract_model

REFERENCE = Path(__file__).parent / "reference"
TRACES = [json.loads(line) for line in (REFERENCE / "traces.jsonl").read_text().splitlines()]
BLOCK_TRACES = list(map(json.loads, (REFERENCE / "block-traces.jsonl").read_text().splitlines()))
STACKED = Hardware(stacks_layers=True, ridge=512, writes_runs=True)
"""A TPU's layers and KV cache, with few sizes of pass."""
A2D_SIZES = {"vocab_size": 200, "hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2}
A2D_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def random_model(family, entries):
    """With norm weights and biases that differ, so that leaving one out shows."""
    rng = np.random.default_rng(0)

    def random(weight):
        values = rng.normal(size=weight.shape)
        values = values * 2 / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 1 + values / 4
        return jnp.asarray(values.astype(np.float32))

    return jax.tree.map(random, abstract_model(family.describe(ConfigFile(entries)).architecture))


@cache
def generator(name, batch_size=2):
    checkpoint = Checkpoint(name if name == "demo" else str(REFERENCE / name))
    return Generator(checkpoint, batch_size=batch_size, mesh="data=1")


@cache
def tiny(name):
    """A model and its conventions. Two are random: Qwen3's has heads that add up to more than its
    width, and ModernBERT's a window shorter than a canvas. bd3lm is SDAR's network on its grid.
    """
    if name == "a2d-qwen3":
        return random_model(QWEN3, A2D_SIZES), Conventions(mask_id=198, end_ids=(197,))
    if name == "bd3lm":
        model, conventions = tiny("sdar-tiny")
        return model, replace(conventions, causality=Causality.RESPONSE_BLOCKS)
    if name != "modernbert":
        return generator(name).network, generator(name).checkpoint.conventions
    sizes = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 48, "local_attention": 16}
    config = ConfigFile({**sizes, "num_attention_heads": 2, "num_hidden_layers": 3})
    model = Transformer(MODERNBERT.describe(config).architecture, nnx.Rngs(0))
    return model, Conventions(mask_id=198, end_ids=(197,))


def on_devices(name, mesh):
    """A tiny model's replicas."""
    checkpoint = Checkpoint(str(REFERENCE / name))
    return checkpoint.load(MemoryPlan.choose(checkpoint.description.architecture, mesh=mesh).models)


def load_model(checkpoint, dtype=None, mesh="data=1"):
    return Generator(checkpoint, dtype=dtype, mesh=mesh).model


def exactly(**options):
    """Settings as a config gives them, with no preset beneath."""
    return settings_from(options, from_config=True)


def resolved(conventions=None, **options):
    return resolve(exactly(**options), conventions or SCRIPT)


def sample(model, conventions, prompts, *, suffixes=None, slots=2, ids=None, **options):
    """Each prompt's last state. `model` may be a list of models, or `Replicas`."""
    settings = resolved(conventions, **{"early_stop": False, **options})
    sequences = [
        Sequence(ids[n] if ids else n, prompt, settings, suffixes[n] if suffixes else [])
        for n, prompt in enumerate(prompts)
    ]
    if not isinstance(replicas := model, Replicas):
        replicas = Replicas(*model) if isinstance(model, list) else Replicas(model)
    width = context_width_for(max(each.context_length for each in sequences))
    with Scheduler(replicas, settings, context_width=width, slots=slots) as scheduler:
        return finish(scheduler, sequences)


def finish(scheduler, sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    states = {}
    while scheduler.has_work:
        states |= {output.sequence: output.state for output in scheduler.step()}
    return [states[sequence] for sequence in sequences]


def assert_matches(state, expected):
    """Compares a sequence with a trace, or with the plain implementation's record."""
    assert state.canvas.response.tolist() == expected["token_ids"]
    assert state.unmask_step.tolist() == expected["unmask_step"]
    assert state.steps == expected["steps"]
    assert state.views[: state.steps].tolist() == expected["view"]
    np.testing.assert_allclose(state.confidence, expected["confidence"], atol=1e-3)
    if "fresh_rows" in expected:
        assert state.recomputed[: state.steps].tolist() == expected["fresh_rows"]


def without_compiling(stderr):
    """That notice comes or not by the clock."""
    return re.sub(r"(?m)^note: compiling .*\n", "", stderr)


def thinned(cases, every):
    """Marks all but one case in `every` as slow, since each compiles a program of its own."""
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case],
            marks=pytest.mark.slow if n % every else (),
        )
        for n, case in enumerate(cases)
    ]


def edit_json(path, **changes):
    """Sets keys of a JSON file, and deletes those given as `...`."""
    entries = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in entries.items() if value is not ...}))


def add_tokens(folder, **markers):
    """Turns words of a tiny model's tokenizer into special tokens."""
    entries = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = entries["model"]["vocab"], entries["added_tokens"]
    for word, marker in markers.items():
        vocabulary[marker] = vocabulary.pop(word)
        added.append(added[0] | {"id": vocabulary[marker], "content": marker})
    edit_json(folder / "tokenizer.json", **entries)


def publish(folder, model_type, entries):
    """A random checkpoint of any family, with the tiny Dream's tokenizer."""
    shutil.copytree(REFERENCE / "dream-tiny", folder, ignore=shutil.ignore_patterns("model*"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **entries}))
    checkpoint = Checkpoint(str(folder), variant="mdlm" if "a2d" in model_type else None)
    own = parameters(random_model(checkpoint.family, entries))
    tensors = dict(
        each
        for name, (_, paths) in checkpoint.placements.items()
        for each in unstacked(name, np.concatenate([own[path][...] for path in paths]))
    )
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_adapter(folder, tensors, **config):
    """As peft saves one. The tensors' names are given without its prefix."""
    folder.mkdir(parents=True)
    entries = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, **config}
    (folder / "adapter_config.json").write_text(json.dumps(entries))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def with_lora(network, **ranks):
    network, rngs = nnx.clone(network), nnx.Rngs(0)
    for layer in network.layers:
        for name, rank in ranks.items():
            outputs, inputs = (base := getattr(layer, name)).weight.shape
            options = {"base_module": base, "b_initializer": jax.nn.initializers.normal(0.3)}
            setattr(layer, name, nnx.LoRA(inputs, rank, outputs, rngs=rngs, **options))
    return network


def weights(folder, dtype="float32", **options):
    model = load_model(Checkpoint(str(folder), **options), dtype)
    return {name: np.asarray(weight[...]) for name, weight in parameters(model).items()}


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
