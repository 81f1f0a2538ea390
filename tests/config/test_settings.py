import json

import pytest

from jax_slowfast.caches.base import CacheRule
from jax_slowfast.config.presets import load_settings, presets
from jax_slowfast.config.registry import register
from jax_slowfast.config.settings import Settings
from jax_slowfast.errors import InputError


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("paper", [0.1, 0.85, 8, "none"]),
        ("llada", [0.3, 0.9, 6, 0.9]),
        ("dream", [0.1, 0.9, 6, 0.8]),
    ],
)
def test_the_rule_sets(rules, expected):
    names = ["min_confidence", "high_confidence", "slow_steps", "slow_threshold"]
    for values in (Settings().in_force(rules), Settings(rules=rules).in_force("llada")):
        assert [values[name] for name in names] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"high_confidence": 85}, "high_confidence must be a number from 0 to 1, not 85"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"cfg_scale": float("inf")}, "cfg_scale must be"),
        ({"gen_length": 0}, "gen_length must be a whole number"),
        ({"gen_length": True}, "gen_length must be a whole number"),
        ({"gen_length": "64"}, "gen_length must be a whole number"),
        ({"early_stop": "no"}, "true or false"),
        ({"sampler": "fast"}, "one of slowfast, threshold, fixed"),
        ({"threshold": 0.5}, "belongs to sampler threshold"),
        ({"refresh_ratio": 0.5}, "belongs to cache dllm"),
        ({"top_p": 0.5}, "needs a temperature"),
        ({"suffix_window": 8}, "needs a block_length"),
        ({"speculate": 17}, "speculate must be a whole number from 0 to 16"),
        ({"speculate": 4, "cache": "dllm"}, "speculate cannot go with cache dllm"),
        ({"speculate": 4, "temperature": 0.5}, "speculate is for greedy sampling"),
        ({"gen-length": 5}, "did you mean gen_length"),
    ],
    ids=str,
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        Settings().override(changes)


def test_another_sampler_or_cache_drops_the_old_ones_values():
    changed = load_settings("fast-dllm").override({"sampler": "fixed"})
    assert changed == Settings(sampler="fixed", block_length=32, cache="dual")
    assert load_settings("slowfast-cache").override({"cache": "none"}) == Settings()


def test_a_feature_that_is_turned_off_leaves_no_trace():
    on = Settings(block_length=8, suffix_window=0, speculate=2)
    assert on.in_force("llada").items() >= {"suffix_window": 0, "speculate": 2}.items()
    off = on.override({"suffix_window": "none", "speculate": 0})
    assert off == Settings(block_length=8)
    assert not {"suffix_window", "speculate"} & off.in_force("llada").keys()


def test_the_settings_in_force_keep_their_released_order():
    """The harness's response cache is tied to a digest of them, in this order."""
    common = "sampler gen_length block_length cache cfg_scale temperature seed early_stop "
    slowfast = "rules min_confidence high_confidence slow_steps slow_threshold slow_tokens "
    slowfast += "fast_tokens window max_variance prompt_interval response_interval refresh_ratio"
    assert list(Settings(cache="dllm").in_force("llada")) == (common + slowfast).split()
    fixed = Settings(sampler="fixed").in_force("llada")
    assert list(fixed) == (common + "steps schedule confidence").split()


def test_the_measure_of_confidence_is_named_only_where_it_changes_something():
    for sampler, default in (("threshold", "probability"), ("entropy", "entropy")):
        released = Settings(sampler=sampler).in_force("llada")
        assert not {"confidence", "defer_repeats"} & released.keys()
        same = Settings(sampler=sampler, confidence=default, defer_repeats=False)
        assert same.in_force("llada") == released
        margin = Settings(sampler=sampler, confidence="margin")
        assert margin.in_force("llada") == released | {"confidence": "margin"}
        assert margin.override({"sampler": "slowfast"}) == Settings()


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="already a cache named dual"):
        register("dual")(type("Another", (CacheRule,), {}))


def test_the_presets():
    assert set(presets()) == {
        "baseline",
        "slowfast",
        "paper",
        "slowfast-cache",
        "fast-dllm",
        "fast",
        "balanced",
        "default",
        "slowfast-prompt-cache",
    }
    assert len({load_settings(name) for name in presets()}) == 9


def test_the_settings_in_force_are_a_config_file(tmp_path):
    in_force = load_settings("paper").in_force("dream")
    (tmp_path / "c.json").write_text(json.dumps(in_force, indent=1), "utf-8-sig", newline="\r\n")
    assert load_settings(str(tmp_path / "c.json")).in_force("llada") == in_force


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 2}', "format_version is 2"),
        ('{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("[]", "one JSON object"),
        ('{\n"seed": one}', "line 2"),
    ],
)
def test_bad_config_files(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(str(tmp_path / "c.json"))
