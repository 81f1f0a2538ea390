"""What runs where no config or sampler is named, and what flags do to it."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from support import SCRIPT, SCRIPT_END, SCRIPT_MASK, generator

import jax_slowfast as sf
from jax_slowfast import generate
from jax_slowfast.config.presets import chosen_settings
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.evaluation.configs import Prompting, read_candidates
from jax_slowfast.serving.presets import served_settings

DEFAULT = sf.load_settings("default")
PROMPT = "Tom has 9 coins. He loses 4. He finds 6 coins. How many does he have?"
NO_CACHE = {"cache": "none"}


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (None, {}, DEFAULT),
        (None, {"gen_length": 40}, DEFAULT.override({"gen_length": 40})),
        (None, {"cache": "dual"}, DEFAULT.override({"cache": "dual"})),
        (None, {"cache": "dllm"}, DEFAULT.override(NO_CACHE).override({"cache": "dllm"})),
        (None, {"speculate": 2}, DEFAULT.override(NO_CACHE | {"speculate": 2})),
        (None, {"sampler": "slowfast"}, sf.Settings()),
        (None, {"sampler": "fixed", "steps": 8}, sf.Settings(sampler="fixed", steps=8)),
        ("slowfast", {}, sf.Settings()),
        ("paper", {"gen_length": 40}, sf.Settings(rules="paper", gen_length=40)),
    ],
)
def test_every_command_puts_flags_on_the_default_unless_a_config_or_sampler_is_named(
    config, flags, expected
):
    demo = generator("demo")
    conventions = demo.checkpoint.conventions
    _, (candidate,) = read_candidates([config], "demo", flags, Prompting(), conventions)
    (served,) = served_settings(demo, [config] if config else [], flags).values()
    for found in (chosen_settings(config, flags), candidate.settings, served.said):
        assert in_force(found) == resolve(expected, SCRIPT).in_force()


def in_force(settings, model="demo"):
    return generator(model).resolve(settings).in_force()


def test_named_rules_bring_their_own_thresholds():
    found = in_force(sf.Settings(rules="paper"))
    assert (found["high_confidence"], found["slow_threshold"]) == (0.85, "none")
    assert found["block_length"] == DEFAULT.block_length


def test_a_config_that_names_no_sampler_means_what_it_did(tmp_path):
    (config := tmp_path / "mine.json").write_text('{"gen_length": 32}')
    for model, sampler in [("demo", "slowfast"), ("sdar-tiny", "threshold")]:
        named = sf.Settings(sampler=sampler, gen_length=32)
        assert in_force(sf.load_settings(str(config)), model) == in_force(named, model)


@pytest.mark.parametrize(
    ("name", "sampler"),
    [
        ("demo", "slowfast"),
        ("llada2-tiny", "threshold"),
        ("sdar-tiny", "threshold"),
        ("nemotron-tiny", "threshold"),
    ],
)
def test_settings_keywords_and_a_dict_agree_on_every_kind_of_model(name, sampler, monkeypatch):
    found = []

    def note(self, requests, settings, **_):
        found.append(self.resolve(settings).in_force())
        return [sf.Result(index=0, id=0, finish_reason="eos")]

    monkeypatch.setattr(type(generator(name)), "generate_many", note)
    model = sf.TextModel(generator(name))
    model.generate([1], sf.Settings(gen_length=40))
    model.generate([1], {"gen_length": 40})
    model.generate([1], gen_length=40)
    assert found[0] == found[1] == found[2] and found[0]["sampler"] == sampler
    assert sf.Recipe.build(sf.Settings(gen_length=40), model.conventions).cache.uses_kv_cache


@pytest.mark.slow
def test_the_library_runs_it_too():
    model = sf.TextModel(generator("demo"))
    found, plain = model.generate(PROMPT), model.generate(PROMPT, sampler="slowfast")
    assert found == model.generate(PROMPT, "default") == model.generate(PROMPT, sf.Settings())
    assert plain == model.generate(PROMPT, "slowfast")
    assert found.rows_computed < plain.rows_computed


def chat_model(_, tokens, visible):
    """As LLaDA-8B-Instruct was seen to: sure of the answer's first word and of an end token at the
    right edge, and fairly sure of one more beside each. It has 40 words to say.
    """
    is_end, is_mask = (visible & (tokens == each) for each in (SCRIPT_END, SCRIPT_MASK))
    place = jnp.arange(tokens.shape[1])[None] - 1
    follows_text = jnp.roll(visible & ~is_mask & ~is_end, 1, 1)
    precedes_end = jnp.roll(is_end, -1, 1) | (place == 255)
    end = jnp.where(precedes_end | (follows_text & (place >= 40)), 3.5, 0)
    word = jnp.where(follows_text & (place < 40), jnp.where(place == 0, 9.0, 3.0), 0)
    return jnp.stack([0 * end, end, word, 0 * end], -1)


def test_a_chat_model_s_answer_is_not_crowded_out_by_end_tokens():
    def answer(settings):
        # A cache needs layers, and changes no prediction of this model's.
        recipe = sf.Recipe.build(settings.override(NO_CACHE), SCRIPT)
        state = sf.sample(sf.JaxModel(chat_model), recipe, sf.lay_out([[3]], 256, SCRIPT_MASK))
        return int(np.argmax(state.response[0] == SCRIPT_END)), int(state.steps[0])

    assert answer(sf.load_settings("slowfast")) == (1, 255)
    assert answer(DEFAULT) == (40, 41)


def run(tmp_path, rows, *flags):
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = ["--input", str(source), "--output", str(output := tmp_path / "out.jsonl")]
    status = generate.main([*files, "--mesh", "data=1", "--batch-size", "1", *flags])
    return status, [json.loads(line) for line in output.read_text().splitlines()]


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--block-length", "64"], marks=pytest.mark.slow)]
)
def test_resuming_rows_of_the_former_default_names_the_upgrade_step(tmp_path, capsys, flags):
    rows, former = [{"prompt": PROMPT}], ["--sampler", "slowfast"]
    status, stored = run(tmp_path, rows, *flags, *former)
    assert run(tmp_path, rows, *flags, "--resume") == (2, stored)
    assert "add --sampler slowfast" in capsys.readouterr().err
    assert run(tmp_path, rows, *flags, "--resume", "--seed", "1") == (2, stored)
    assert "--sampler" not in capsys.readouterr().err
    assert run(tmp_path, rows, *flags, "--resume", *former) == (0, stored) and status == 0


def test_the_default_under_another_flag_is_not_taken_for_the_former_one(tmp_path, capsys):
    _, stored = run(tmp_path, [{"prompt": PROMPT}], "--high-confidence", "0.9")
    assert run(tmp_path, [{"prompt": PROMPT}], "--resume") == (2, stored)
    assert "--sampler" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_row_that_names_a_sampler_gets_its_authors_settings(tmp_path):
    rows = [{"prompt": PROMPT}, {"prompt": PROMPT, "sampler": "slowfast"}]
    model = sf.TextModel(generator("demo"))
    found = [row["rows_computed"] for row in run(tmp_path, rows, "--row-settings")[1]]
    assert found == [model.generate(PROMPT, name).rows_computed for name in ("default", "slowfast")]
