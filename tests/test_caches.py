"""The caches where no trace covers them, and the store's life in memory."""

import re
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from flax import nnx
from support import SCRIPT, TRACES, assert_matches, random_script, sample, tiny

from jax_slowfast.caches import rules
from jax_slowfast.caches.cached_pass import Rows, _movement
from jax_slowfast.caches.rules import (
    DllmCache,
    DualCache,
    Extent,
    NoCache,
    PrefixCache,
    RollingCache,
)
from jax_slowfast.decoding import loop
from jax_slowfast.decoding import recipe as recipes
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Status
from jax_slowfast.engine.scheduler import Engine
from jax_slowfast.engine.slots import Job
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture, Reach
from jax_slowfast.models.transformer import Transformer
from jax_slowfast.ranking import ranks
from jax_slowfast.samplers.base import Block
from jax_slowfast.samplers.threshold import Threshold
from jax_slowfast.settings import Settings

PROMPTS = [trace["prompt_ids"] for trace in TRACES[3:6]]
SUFFIXES = [[7, 8, 9], [], [197]]
SAMPLERS = {
    "slowfast": {"slow_steps": 2, "high_confidence": 0.97, "slow_threshold": 0.97},
    "threshold": {"threshold": 0.95},
    "fixed": {"steps": 17},
    "entropy": {"entropy_bound": 0.8},
}
CACHES = {
    "none": {},
    "dllm": {"cache": "dllm", "prompt_interval": 3, "response_interval": 4, "refresh_ratio": 0.3},
    "dllm-0": {"cache": "dllm", "prompt_interval": 2, "response_interval": 3, "refresh_ratio": 0},
    "prefix": {"cache": "prefix"},
    "dual": {"cache": "dual"},
    "rolling": {"cache": "rolling"},
}


# Every cache meets every family, every sampler and guidance.
@pytest.mark.parametrize(
    ("family", "sampler", "cache", "cfg_scale"),
    [
        ("dream-tiny", "threshold", "none", 0.5),
        ("modernbert", "slowfast", "none", 0),
        ("llada-tiny", "threshold", "dllm", 0.5),
        ("dream-tiny", "slowfast", "dllm", 0),
        ("modernbert", "fixed", "dllm", 0),
        ("dream-tiny", "fixed", "dllm-0", 0.5),
        ("llada-tiny", "slowfast", "prefix", 0.5),
        ("dream-tiny", "fixed", "prefix", 0),
        ("modernbert", "threshold", "prefix", 0),
        ("llada-tiny", "fixed", "dual", 0),
        ("dream-tiny", "slowfast", "dual", 0.5),
        ("modernbert", "threshold", "dual", 0),
    ],
)
def test_blocks_suffixes_and_guidance_follow_the_plain_rules(family, sampler, cache, cfg_scale):
    follows_the_plain_rules(family, sampler, cache, block_length=16, cfg_scale=cfg_scale)


@pytest.mark.parametrize(
    ("family", "sampler", "cache", "window"),
    [
        ("modernbert", "threshold", "none", 0),
        ("llada-tiny", "slowfast", "dllm", 7),
        ("dream-tiny", "entropy", "prefix", 3),
        ("dream-tiny", "slowfast", "rolling", 5),
        ("llada-tiny", "threshold", "rolling", None),
    ],
)
def test_suffix_windows_and_the_rolling_cache_do_too(monkeypatch, family, sampler, cache, window):
    monkeypatch.setattr(rules, "NEAR_VIEWS", [20])  # So that some passes read a part of the store.
    follows_the_plain_rules(family, sampler, cache, block_length=9, suffix_window=window)


def follows_the_plain_rules(family, sampler, cache, **more):
    model, conventions = tiny(family)
    options = {"gen_length": 40, "sampler": sampler, **SAMPLERS[sampler], **CACHES[cache], **more}
    rows = sample(model, conventions, PROMPTS, suffixes=SUFFIXES, **options)
    for row, prompt, suffix in zip(rows, PROMPTS, SUFFIXES, strict=True):
        record = plain.generate(
            lambda: plain.Network(model), conventions, prompt, Settings(**options), suffix
        )
        assert_matches(row, record)


def test_an_accelerator_s_wider_turns_follow_the_plain_rules(monkeypatch):
    monkeypatch.setattr(recipes, "CPU_TURN_ROWS", recipes.ACCELERATOR_ROWS)
    model, conventions = tiny("llada-tiny")
    options = {"gen_length": 37, "cfg_scale": 0.5, **SAMPLERS["slowfast"], **CACHES["dllm"]}
    rows = sample(model, conventions, PROMPTS * 4, suffixes=SUFFIXES * 4, slots=7, **options)
    for index, (prompt, suffix) in enumerate(zip(PROMPTS, SUFFIXES, strict=True)):
        record = plain.generate(
            lambda: plain.Network(model), conventions, prompt, Settings(**options), suffix
        )
        for row in rows[index :: len(PROMPTS)]:
            assert_matches(row, record)


@pytest.mark.parametrize("case", ["llada-00-3", "dream-22-1"])
def test_intervals_of_one_equal_no_cache(case):
    (trace,) = (trace for trace in TRACES if trace["id"] == case)
    every_step = {"cache": "dllm", "prompt_interval": 1, "response_interval": 1}
    (row,) = sample(*tiny(trace["model"]), [trace["prompt_ids"]], **trace["options"], **every_step)
    assert_matches(row, trace)


def test_the_verified_share_is_that_of_float64():
    block = Block(0, 90, jnp.ones(90, bool), jnp.int32(1), 90)
    assert DllmCache(15, 5, 0.7).refresh(block, jnp.int32(90)).picks == 62


def test_cosines_from_the_cut_off_up_tie_and_go_by_position():
    angles = np.arccos([0.99999, 0.99992, 0.99988, 0.5])
    new = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], -1)[None, None], jnp.float32)
    old = jnp.zeros_like(new).at[..., 0].set(2)
    canvas = lay_out([[]], 4, 0)
    lanes, columns = jnp.array([0]), jnp.arange(4)[None]
    rows = Rows(lanes, canvas, canvas.real, columns, canvas.real, canvas.real, jnp.array([4]))
    assert ranks(_movement(old, new, rows)).tolist() == [[2, 3, 1, 0]]


RULES = {
    "none": lambda block, window: NoCache(),
    "dllm": lambda block, window: DllmCache(2, 3, 0.7, window is not None),
    "prefix": lambda block, window: PrefixCache(),
    "dual": lambda block, window: DualCache(),
    "rolling": lambda block, window: RollingCache(block),
}


@pytest.mark.parametrize("window", [None, 0, 20])
@pytest.mark.parametrize("name", RULES)
def test_some_compiled_shape_holds_every_pass(name, window):
    for context, response, length in [(0, 1, 1), (3, 5, 2), (64, 90, 90), (1024, 256, 48)]:
        rule = RULES[name](length, window)
        shapes = rule.shapes(Extent(context, response, length, True, window))
        for lo, step in product(range(0, response, length), range(6)):
            hi = min(lo + length, response)
            masked = np.isin(np.arange(response), range(lo + step % 2, hi))
            block = Block(lo, hi, masked, np.int32(step + 6 * lo), length)
            full = response if window is None else min(response, hi + window + 1)
            for view in {lo + 1, (3 * lo + full + 3) // 4, full}:
                refresh = jax.tree.map(int, rule.refresh(block, np.int32(view)))
                given = context * refresh.context
                assert any(
                    shape.width >= given + refresh.hi - refresh.lo
                    and (not shape.whole or (refresh.context and refresh.hi == view))
                    and (shape.picks is not None) == refresh.verify
                    and (shape.picks is None or shape.picks >= given + refresh.picks)
                    for shape in shapes
                )


@pytest.mark.parametrize("name", RULES)
def test_with_a_window_the_first_block_s_passes_do_not_grow_with_gen_length(name):
    def narrowest(gen_length, rows):
        shapes = RULES[name](32, 32).shapes(Extent(512, gen_length, 32, False, 32))
        return min(shape.width for shape in shapes if shape.width >= rows)

    for rows in (32, 65, 400, 512 + 65):
        assert narrowest(4096, rows) <= 1.1 * narrowest(256, rows)


def start(model, conventions, prompts, **options):
    settings = Settings(**options)
    recipe = Recipe.build(settings, conventions)
    canvas = lay_out(prompts, settings.gen_length, conventions.mask_id)
    state = loop.init(recipe, canvas)
    return model, recipe, state, loop.init_store(model, recipe, canvas)


def buffers(store):
    return sorted(array.unsafe_buffer_pointer() for array in jax.tree.leaves(store))


def test_the_store_is_consumed_and_comes_back_in_the_same_memory():
    *arguments, store = start(
        *tiny("llada-tiny"), PROMPTS, gen_length=8, cache="dual", sampler="fixed"
    )
    before = buffers(store)
    _, returned = loop.run(*arguments, store)
    assert all(array.is_deleted() for array in jax.tree.leaves(store))
    assert buffers(returned) == before


@pytest.mark.parametrize("cache", ["dllm", "prefix", "dual"])
def test_temporaries_hold_no_second_store(cache):
    sizes = {"vocab_size": 64, "width": 128, "mlp_width": 32, "heads": 1, "kv_heads": 1}
    architecture = Architecture(**sizes, layers=(Reach(1e4),) * 3, norm_eps=1e-5)
    model = Transformer(architecture, nnx.Rngs(0))
    arguments = start(
        model, SCRIPT, [[2] * 96] * 64, gen_length=16, block_length=8, cache=cache, sampler="fixed"
    )
    memory = loop.run.lower(*arguments).compile().memory_analysis()
    store = arguments[-1]
    assert memory.alias_size_in_bytes == sum(array.nbytes for array in jax.tree.leaves(store))
    # Less than the keys of a single layer, so not even a part of the store is copied whole.
    assert memory.temp_size_in_bytes < store.layers[0].keys.nbytes


@pytest.mark.parametrize("cache", ["none", "prefix"])
def test_a_lone_row_runs_one_width_and_not_all(cache):
    """XLA moves a pass out of its loop, and so always runs it, unless it depends on the turn."""
    arguments = start(
        *tiny("llada-tiny"), [[2] * 256], gen_length=128, sampler="threshold", cache=cache
    )
    bodies = loop.run.lower(*arguments).compile().as_text().split("\n}\n")
    # Results of the layers' matrix products, by their rows.
    widths = [set(re.findall(r"= f32\[(\d{3}),(?:64|176)\].*dot_general", body)) for body in bodies]
    assert len(set().union(*widths)) > 2
    assert max(map(len, widths)) == 1


@pytest.mark.parametrize("cache", ["none", "dllm", "dual"])
def test_a_request_after_a_non_finite_one_is_clean(cache):
    model, conventions = tiny("llada-tiny")
    traces = {"none": "llada-16-1", "dllm": "llada-08-1", "dual": "llada-18-2"}
    (trace,) = (trace for trace in TRACES if trace["id"] == traces[cache])
    poisoned = nnx.clone(model)
    poisoned.embedding[...] = poisoned.embedding[...].at[199].set(jnp.nan)
    # The long prompt leaves NaN where the next one has padding.
    rows = sample(
        poisoned, conventions, [[199] * 60, trace["prompt_ids"]], slots=1, **trace["options"]
    )
    assert rows[0].status == Status.NON_FINITE
    assert_matches(rows[1], trace)


def test_an_engine_reuses_its_store_from_batch_to_batch():
    model, conventions = tiny("llada-tiny")
    settings = Settings(sampler="threshold", gen_length=48, block_length=16, cache="dual")
    engine, seen = Engine(model), []
    for prompt in PROMPTS[:2]:
        list(engine.run([Job(0, prompt)], Recipe.build(settings, conventions), 1))
        seen.append((engine.replicas[0].spare_store[0], buffers(engine.replicas[0].spare_store[0])))
    assert seen[0][0].drift.is_deleted()
    assert seen[0][1] == seen[1][1]


def test_a_cache_refuses_a_model_without_layers():
    with pytest.raises(InputError, match="needs a model with layers"):
        sample(random_script(0), SCRIPT, [[2]], gen_length=8, cache="dual")


def test_parts_of_different_classes_never_share_a_program():
    structure = jax.tree.structure
    assert structure(NoCache()) != structure(PrefixCache()) != structure(DualCache())
    assert structure(PrefixCache()) == structure(PrefixCache())

    class Stricter(Threshold):
        pass

    assert structure(Stricter(0.9)) != structure(Threshold(0.9)) == structure(Threshold(0.5))
