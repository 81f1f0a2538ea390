import copy
import json
import pickle
from dataclasses import replace

import pytest
from support import SCRIPT, exactly, resolved

from jax_slowfast.caches.base import CacheRule
from jax_slowfast.config.presets import load_settings, presets
from jax_slowfast.config.registry import register
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.errors import InputError


def in_force(settings):
    return resolve(settings, SCRIPT).in_force()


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
    for values in (
        resolved(replace(SCRIPT, rules=rules)).in_force(),
        resolved(rules=rules).in_force(),
    ):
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
        resolved(**changes)


def test_another_sampler_or_cache_drops_the_old_ones_values():
    changed = load_settings("fast-dllm").override({"sampler": "fixed"})
    assert changed == exactly(sampler="fixed", block_length=32, cache="dual")
    assert load_settings("slowfast-cache").override({"cache": "none"}) == exactly(
        sampler="slowfast", cache="none"
    )


def test_a_feature_that_is_turned_off_leaves_no_trace():
    on = Settings(block_length=8, suffix_window=0, speculate=2)
    assert in_force(on).items() >= {"suffix_window": 0, "speculate": 2}.items()
    off = on.override({"suffix_window": "none", "speculate": 0})
    assert in_force(off) == in_force(Settings(block_length=8))
    assert not {"suffix_window", "speculate"} & in_force(off).keys()


def test_the_settings_in_force_keep_their_released_order():
    """The harness's response cache is tied to a digest of them, in this order."""
    common = "sampler gen_length block_length cache cfg_scale temperature seed early_stop "
    slowfast = "rules min_confidence high_confidence slow_steps slow_threshold slow_tokens "
    slowfast += "fast_tokens window max_variance prompt_interval response_interval refresh_ratio"
    assert list(in_force(Settings(cache="dllm"))) == (common + slowfast).split()
    fixed = in_force(Settings(sampler="fixed"))
    assert list(fixed) == (common + "steps schedule confidence").split()


def test_the_measure_of_confidence_is_named_only_where_it_changes_something():
    for sampler, default in (("threshold", "probability"), ("entropy", "entropy")):
        released = in_force(Settings(sampler=sampler))
        assert not {"confidence", "defer_repeats"} & released.keys()
        same = Settings(sampler=sampler, confidence=default, defer_repeats=False)
        assert in_force(same) == released
        margin = Settings(sampler=sampler, confidence="margin")
        assert in_force(margin) == released | {"confidence": "margin"}
        assert margin.override({"sampler": "slowfast"}) == Settings(sampler="slowfast")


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
    stored = in_force(load_settings("paper"))
    (tmp_path / "c.json").write_text(json.dumps(stored, indent=1), "utf-8-sig", newline="\r\n")
    assert in_force(load_settings(str(tmp_path / "c.json"))) == stored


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


def test_settings_hold_only_what_was_said():
    settings = Settings(gen_length=40, top_k=None)
    assert (settings.given, repr(settings)) == ({"gen_length": 40}, "Settings(gen_length=40)")
    assert (settings.sampler, settings.threshold, settings.temperature) == (None, None, 0)
    assert pickle.loads(pickle.dumps(settings)) == copy.deepcopy(settings) == settings
    with pytest.raises(AttributeError):
        settings.gen_length = 8


@pytest.mark.parametrize("off", [0, -1, 0.0])
def test_a_top_k_that_other_libraries_take_for_off_is_off(off):
    assert Settings(temperature=1, top_k=5).override({"top_k": off}) == Settings(temperature=1)


def test_a_config_that_names_no_sampler_counts_as_slowfasts():
    config = exactly(confidence="margin", high_confidence=0.7)
    assert config.override({"sampler": "threshold"}).given == {"sampler": "threshold"}
    assert config.override({"sampler": "slowfast"}).given == config.given | {"sampler": "slowfast"}


def test_a_none_that_takes_nothing_back_drops_nothing():
    assert Settings(prompt_interval=8).override({"cache": None}) == Settings(prompt_interval=8)


def test_self_is_no_setting():
    with pytest.raises(InputError, match="unknown setting 'self'"):
        exactly().override({"self": 1})
