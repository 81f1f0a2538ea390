"""DiffusionGemma through the library and the commands, with no sampler flag."""

import json
import re
import shutil

import numpy as np
import pytest
import tokenizers
from flax import nnx
from safetensors.numpy import load_file, save_file
from support import REFERENCE, edit_json
from tokenizers import decoders

import jax_slowfast as sf
from jax_slowfast import bench, convert, evaluate, generate, tune
from jax_slowfast.benchmark.floor import Rates
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.presets import load_settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError, Unsupported

GEMMA = REFERENCE / "gemma-tiny"
ROWS = [json.loads(line) for line in (REFERENCE / "gemma-answers.jsonl").read_text().splitlines()]
FLAGS = ["--model", str(GEMMA), "--mesh", "data=1", "--batch-size", "1"]


def words(ids):
    return " ".join(f"w{token}" for token in ids if token < 196)


SHORT = [row for row in ROWS if 196 not in row["prompt_ids"]]
PROMPT, ANSWER = words(SHORT[0]["prompt_ids"]), words(SHORT[0]["token_ids"])


@pytest.fixture(scope="module")
def model():
    return sf.load(str(GEMMA), batch_size=1, mesh="data=1")


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (json.dumps({"prompt_ids": row["prompt_ids"]}) for row in ROWS[:6])
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    return ["--input", "in.jsonl"]


@pytest.mark.slow
def test_a_stream_shows_only_finished_blocks(model):
    frames = [*model.stream(PROMPT)]
    assert (frames[-1].result.text, frames[-1].result.finish_reason) == (ANSWER, "eos")
    texts = [frame.text for frame in frames]
    assert all(ANSWER.startswith(text) for text in texts)
    assert {len(text.split()) for text in texts} >= {0, 8}


@pytest.mark.slow
def test_a_stop_string_ends_the_steps(model):
    stop = f" {ANSWER.split()[3]} "
    result = model.generate(sf.Request(PROMPT, stop=[stop]))
    assert result.text == ANSWER.partition(stop)[0]
    assert result.steps < model.generate(PROMPT).steps


@pytest.mark.slow
def test_a_ban(model):
    banned = ANSWER.split()[1]
    found = model.generate(PROMPT, ban=[banned]).text.split()
    assert found and banned not in found


@pytest.mark.slow
def test_a_regex_changes_only_an_answer_that_breaks_it(tmp_path):
    """With a tokenizer of the published kind, which a grammar can follow."""
    folder = shutil.copytree(GEMMA, tmp_path / "gemma")
    special = ["<|bos|>", "<|endoftext|>", "<|pad|>", "<|unk|>"]
    tokens = [f"▁w{n}" for n in range(196)] + special
    tokens[160:172] = "▁w0123456789"  # In place of fillers, so that any text can be spelt.
    vocabulary = {token: n for n, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    parts = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence(list(parts))
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    model = sf.load(str(folder), batch_size=1, mesh="data=1")
    prompt = sf.Request(prompt_ids=SHORT[0]["prompt_ids"])

    free = model.generate(prompt, regex=r"( w\d+)+")
    assert free.token_ids == SHORT[0]["token_ids"]
    assert free.unmask_step == model.generate(prompt).unmask_step
    pattern = f" {words(free.token_ids[:2])} w177( w1\\d\\d){{9}}"
    forced = model.generate(prompt, regex=pattern)
    assert forced.finish_reason == "eos" and re.fullmatch(pattern, forced.text)


def test_it_draws_without_being_asked_to(caplog):
    generator = Generator(Checkpoint(str(GEMMA)))
    settings = generator.resolve(sf.Settings(top_k=5, top_p=0.9))
    assert (settings.top_k, settings.top_p) == (5, 0.9)
    generator.encoder.sequence(sf.Request(PROMPT, sample=1), 0, settings, raw=True)
    assert not caplog.text


@pytest.mark.slow
def test_another_dtype_and_int4_give_the_same_answers():
    model = sf.load(str(GEMMA), batch_size=4, mesh="data=1", dtype="bfloat16", quantize="int4")
    results = model.generate_many(sf.Request(prompt_ids=row["prompt_ids"]) for row in SHORT)
    found = {result.index: result.token_ids for result in results}
    assert found == dict(enumerate(row["token_ids"] for row in SHORT))


def test_likelihoods_are_refused():
    with pytest.raises(Unsupported, match="likelihoods are refused"):
        next(Generator(Checkpoint(str(GEMMA))).score_many([], sf.Settings()))


@pytest.mark.slow
def test_generate_writes_a_trace_page(tmp_path, capsys):
    assert generate.main([*FLAGS, "--prompt", PROMPT, "--trace", str(tmp_path / "t.html")]) == 0
    assert ANSWER in capsys.readouterr().out
    assert ANSWER.split()[-1] in (tmp_path / "t.html").read_text()


@pytest.mark.slow
def test_bench(prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(Rates, "measure", lambda model: Rates(1e9, 1e15))
    assert bench.main([*FLAGS, *prompts, "--rounds", "1", "--output", "b.json"]) == 0
    [figures] = json.loads((tmp_path / "b.json").read_text())["configs"].values()
    assert figures["settings"]["sampler"] == "renoising"
    assert figures["passes_by_width"][-1]["rows"] == 8


@pytest.mark.slow
def test_tune_searches_its_own_settings(prompts, tmp_path):
    flags = ["--output", "t.json", "--max-loss", "50", "--trials", "3"]
    assert tune.main([*FLAGS, *prompts, *flags]) == 0
    assert load_settings("t.json").sampler == "renoising"
    points = [
        run["point"] for run in json.loads((tmp_path / "t.search.json").read_text())["candidates"]
    ]
    assert {*points[0]} == {"entropy_bound", "stable_steps", "mean_entropy"}
    assert points[0] not in points[1:]


@pytest.mark.slow
def test_evaluate(tmp_path):
    flags = ["--tasks", "demo", "--shots", "0", "--limit", "2", "--output", str(tmp_path / "out")]
    assert evaluate.main([*FLAGS, *flags]) == 0
    written = "".join(path.read_text() for path in tmp_path.rglob("*.json"))
    assert '"renoising"' in written and '"canvas_tokens": 64' in written


def test_the_published_settings_are_the_defaults(tmp_path):
    folder = shutil.copytree(GEMMA, tmp_path / "gemma")
    edit_json(folder / "generation_config.json", t_min=0.3, sampler_config={"entropy_bound": 0.2})
    assert Checkpoint(str(folder)).defaults == {
        **{"sampler": "renoising", "gen_length": 32, "block_length": 8, "denoising_steps": 48},
        **{"first_temperature": 0.8, "last_temperature": 0.3, "entropy_bound": 0.2},
        **{"stable_steps": 1, "mean_entropy": 0.005},
    }
    edit_json(folder / "generation_config.json", sampler_config={"_cls_name": "AnotherConfig"})
    with pytest.raises(InputError, match=r"_cls_name .*AnotherConfig"):
        Checkpoint(str(folder))
    edit_json(folder / "generation_config.json", sampler_config={}, max_denoising_steps=0)
    with pytest.raises(InputError, match=r"generation_config\.json.*denoising_steps"):
        Checkpoint(str(folder))


@pytest.mark.parametrize("layout", ["orbax", "safetensors"])
def test_a_conversion_has_the_same_weights(tmp_path, layout, capsys):
    assert convert.main([str(GEMMA), str(tmp_path / "out"), "--format", layout]) == 0
    source, converted = Checkpoint(str(GEMMA)), Checkpoint(str(tmp_path / "out"))
    assert converted.fingerprint() == source.fingerprint()
    assert converted.defaults == source.defaults and "note:" not in capsys.readouterr().err
    for name in source.placements:
        assert np.array_equal(converted.tensors.read(name), source.tensors.read(name))
    if layout == "safetensors":
        published = {k: v for p in GEMMA.glob("*.safetensors") for k, v in load_file(p).items()}
        assert any("vision" in name for name in published)
        np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), published)
    else:
        folders = [str(tmp_path / name) for name in ("out", "back")]
        assert convert.main([*folders, "--format", "safetensors"]) == 0
        assert "model.encoder.vision_tower.*, which a converted" in capsys.readouterr().err


@pytest.mark.parametrize("stack", ["decoder", "encoder.language_model"])
def test_an_adapter_for_the_shared_layers_is_refused(tmp_path, stack):
    module = f"model.{stack}.layers.0.self_attn.q_proj"
    outputs, inputs = Checkpoint(str(GEMMA)).tensors.shapes[
        "model.decoder.layers.0.self_attn.q_proj.weight"
    ]
    factors = {"A": np.ones((2, inputs), np.float32), "B": np.ones((outputs, 2), np.float32)}
    tensors = {f"base_model.model.{module}.lora_{k}.weight": v for k, v in factors.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    with pytest.raises(InputError, match="encoder and decoder share their layers"):
        sf.load(GEMMA, adapter=tmp_path)


def test_a_lora_is_not_saved_as_an_adapter_that_peft_would_give_to_the_decoder_alone(tmp_path):
    model = sf.load(GEMMA, mesh="data=1")
    layer = model.network.layers[0]
    outputs, inputs = layer.query.weight.shape
    layer.query = nnx.LoRA(inputs, 2, outputs, base_module=layer.query, rngs=nnx.Rngs(0))
    with pytest.raises(InputError, match="encoder and decoder share their layers"):
        model.save_adapter(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()
