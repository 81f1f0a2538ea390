"""A user's own function, with text, in the library and in the commands."""

import copy
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from evaluating import read_rows, results, write_rows
from lm_eval.api.instance import Instance
from tokenizers.processors import TemplateProcessing

import jax_slowfast as sf
from jax_slowfast import bench, generate
from jax_slowfast.checkpoint.own import OWN_MODELS
from jax_slowfast.config.plugins import load_plugin
from jax_slowfast.harness import SlowFastLM
from jax_slowfast.serving.presets import extra_settings
from jax_slowfast.tuning.space import Space

PLUGIN = """
import jax.numpy as jnp
import tokenizers
import transformers

import jax_slowfast as sf

WORDS = ["<mask>", "one", "two", "three", "four", "five", "<end>", "<unk>"]


def count(params, tokens, visible):
    assert tokens.shape[1] <= 32
    before = jnp.roll(tokens, 1, axis=1)
    return jnp.where(before[..., None] > 0, params["next"][before], 0)


@sf.register_model("counter")
def counter():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, mask_token="<mask>", eos_token="<end>"
    )
    network = sf.JaxModel(count, {"next": 9 * jnp.eye(8)[jnp.array([0, 2, 3, 4, 5, 6, 6, 6])]})
    return sf.text_model(network, tokenizer, context_length=32, batch_size=3)
"""
FLAGS = ["--plugin", "counter.py", "--model", "counter", "--gen-length", "8", "--mesh", "data=1"]


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch, registries):
    monkeypatch.chdir(tmp_path)
    Path("counter.py").write_text(PLUGIN)
    load_plugin("counter.py")
    yield
    OWN_MODELS.clear()


def test_it_gets_text_streaming_other_weights_and_the_harness():
    model = sf.load("counter", mesh="data=1")
    *frames, last = model.stream("two", gen_length=8)
    assert (last.result.text, last.result.finish_reason) == ("three four five", "eos")
    assert frames[0].text == "three"
    skipping = jax.tree.map(lambda table: np.roll(table, -1, 0), model.network)
    assert model.with_network(skipping).generate("one", gen_length=8).text == "three five"
    scaled = sf.JaxModel(
        lambda params, *rest: params["scale"] * model.network.apply(params, *rest),
        skipping.params | {"scale": 2.0},
    )
    assert model.with_network(scaled).generate("one", gen_length=8).text == "three five"
    assert (
        model._generator.most_slots,
        sf.load("counter", batch_size=2)._generator.most_slots,
    ) == (3, 2)
    lm = SlowFastLM(model, gen_length=8)
    assert lm.generate_until([Instance("generate_until", {}, ("three", {}), 0)]) == ["four five"]
    pairs = [Instance("loglikelihood", {}, ("one", word), 0) for word in (" two", " five")]
    assert [is_greedy for _, is_greedy in lm.loglikelihood(pairs)] == [True, False]


def test_what_a_function_cannot_do_is_named(tmp_path):
    model = sf.load("counter")
    maskless = copy.deepcopy(model._generator.checkpoint.tokenizer.backend)
    maskless.mask_token = None
    for attempt, cause in [
        (lambda: model.generate("one", "balanced", gen_length=8), "this one is a function"),
        (lambda: model.generate("one " * 30, gen_length=8), "context of 32"),
        (lambda: model.save(tmp_path / "out"), "no published tensors"),
        (lambda: model.save_adapter(tmp_path / "out"), "no published tensors"),
        (lambda: model.with_network(sf.HostModel(np.eye(9).__getitem__, 9)), "for 8 tokens"),
        (lambda: sf.text_model(model.network, maskless, context_length=8), "or mask_id"),
        (lambda: sf.load("counter", quantize="int8"), "quantize would have no effect"),
        (lambda: sf.load("counter", dtype="bfloat16"), "dtype would have no effect"),
        (lambda: sf.load("counter", context_length=64), "above the one that text_model"),
        (lambda: sf.load("counter", mesh="model=2"), "cannot be split"),
        (lambda: sf.text_model(model.network, "gpt2", context_length=8), "one of transformers"),
    ]:
        with pytest.raises(sf.InputError, match=cause):
            attempt()
    generator = model._generator
    assert extra_settings(generator, generator.resolve(sf.Settings(gen_length=8))) == {}
    space = Space({"gen_length": 8}, model.conventions)
    assert all(generator.resolve(space.settings(start)) for start in space.starts)


def test_its_tokenizers_frame_is_kept_and_weights_outside_params_are_noticed():
    tokenizer = sf.load("counter")._generator.checkpoint.tokenizer.backend
    frame = TemplateProcessing("one $A <end>", special_tokens=[("one", 1), ("<end>", 6)])
    tokenizer.backend_tokenizer.post_processor = frame
    prints = set()
    for table in (np.eye(8), np.eye(8), 2 * np.eye(8)):
        model = sf.text_model(sf.HostModel(table.__getitem__, 8), tokenizer, context_length=32)
        (checkpoint := model._generator.checkpoint).code_digest = "the same code"
        prints.add(checkpoint.fingerprint())
    canvas = model.lay_out(["two"], 1)
    assert canvas.tokens[0][canvas.positions[0].argsort()].tolist() == [1, 2, 0, 6]
    assert len(prints) == 2


@pytest.mark.slow
def test_it_runs_on_replicas_and_as_a_host_model():
    model, prompts = sf.load("counter", mesh="data=2", batch_size=1), ["one", "three", "four"]
    found = sorted(model.generate_many(prompts, gen_length=8), key=lambda result: result.index)
    assert [result.text for result in found] == ["two three four five", "four five", "five"]
    table, tokenizer = np.array(model.network.params["next"]), model._generator.checkpoint.tokenizer

    def count(tokens):
        return (np.roll(tokens, 1) > 0)[:, None] * table[np.roll(tokens, 1)]

    hosted = sf.text_model(sf.HostModel(count, 8), tokenizer.backend, context_length=32)
    assert hosted.generate("three", sampler="klass", gen_length=8).text == "four five"


@pytest.mark.slow
def test_the_commands_take_it_and_resume_notices_an_edit(capsys):
    write_rows(Path("in.jsonl"), [{"prompt": "three"}])
    flags = [*FLAGS, "--input", "in.jsonl", "--output", "out.jsonl"]
    assert generate.main([*flags, "--trace", "run.html"]) == 0
    assert read_rows(Path("out.jsonl"))[0]["text"] == "four five"
    assert generate.main([*flags, "--resume"]) == 0
    write_rows(Path("rows.jsonl"), [{"question": "four", "answer": "five"}])
    data = ["--tasks", "demo", "--data", "demo=rows.jsonl"]
    assert results(Path("run"), *FLAGS, *data)["model"] == "counter"
    assert read_rows(Path("run/demo.default.samples.jsonl"))[0]["responses"] == ["five"]
    assert bench.main([*FLAGS, "--input", "in.jsonl", "--rounds", "1", "--output", "b.json"]) == 0
    assert json.loads(Path("b.json").read_text())["configs"]["default"]["tokens"] == 3
    Path("counter.py").write_text(PLUGIN.replace("> 0", ">= 1"))
    assert generate.main([*flags, "--resume"]) == 2
    assert "another model" in capsys.readouterr().err
