"""The caches where no trace covers them, and the KV cache's life in memory."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from flax import nnx
from support import (
    SCRIPT,
    TRACES,
    assert_matches,
    exactly,
    on_devices,
    random_script,
    sample,
    thinned,
    tiny,
)

from jax_slowfast.caches.base import CacheRule, Recompute
from jax_slowfast.caches.by_block import DualCache, PrefixCache
from jax_slowfast.caches.dllm import DllmCache
from jax_slowfast.caches.none import NoCache
from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.forward import passes
from jax_slowfast.decoding.forward.v_verify import movement
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Status
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.hardware import GPU, TPU
from jax_slowfast.models.transformer import Transformer
from jax_slowfast.samplers.base import Block, ranks
from jax_slowfast.samplers.threshold import Threshold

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
    thinned(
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
        3,
    ),
)
def test_blocks_suffixes_and_guidance_follow_the_plain_rules(family, sampler, cache, cfg_scale):
    follows_the_plain_rules(family, sampler, cache, block_length=16, cfg_scale=cfg_scale)


@pytest.mark.parametrize(
    ("family", "sampler", "cache", "window"),
    thinned(
        [
            ("modernbert", "threshold", "none", 0),
            ("llada-tiny", "slowfast", "dllm", 7),
            ("dream-tiny", "entropy", "prefix", 3),
            ("dream-tiny", "slowfast", "rolling", 5),
            ("llada-tiny", "threshold", "rolling", None),
        ],
        3,
    ),
)
def test_suffix_windows_and_the_rolling_cache_do_too(family, sampler, cache, window):
    follows_the_plain_rules(family, sampler, cache, block_length=9, suffix_window=window)


def follows_the_plain_rules(family, sampler, cache, **more):
    model, conventions = tiny(family)
    options = {"gen_length": 40, "sampler": sampler, **SAMPLERS[sampler], **CACHES[cache], **more}
    rows = sample(model, conventions, PROMPTS, suffixes=SUFFIXES, **options)
    for row, prompt, suffix in zip(rows, PROMPTS, SUFFIXES, strict=True):
        record = plain.generate(
            lambda: plain.Network(model), conventions, prompt, exactly(**options), suffix
        )
        assert_matches(row, record)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "family", "sampler", "cache", "more"),
    [
        (GPU, "llada-tiny", "slowfast", "dllm", {"cfg_scale": 0.5}),
        (GPU, "dream-tiny", "threshold", "dual", {"block_length": 9, "suffix_window": 4}),
        (TPU, "dream-tiny", "fixed", "dllm", {}),
        (TPU, "llada-tiny", "threshold", "prefix", {"block_length": 16}),
    ],
    ids=["gpu-dllm", "gpu-dual", "tpu-dllm", "tpu-prefix"],
)
def test_an_accelerator_s_passes_follow_the_plain_rules(
    monkeypatch, hardware, family, sampler, cache, more
):
    """Its shapes, with a budget so small that a step takes several passes."""
    monkeypatch.setattr(passes, "UNTILED_TOKENS", 200)
    monkeypatch.setattr(passes, "MOST_RUNGS", 1)
    model, conventions = tiny(family)
    hardware = dataclasses.replace(hardware, kernel="portable", ridge=96)
    monkeypatch.setattr(type(hardware), "of", lambda *_: hardware)
    options = {"gen_length": 37, "sampler": sampler, **SAMPLERS[sampler], **CACHES[cache], **more}
    rows = sample(
        on_devices(family, "data=1"),
        conventions,
        PROMPTS * 4,
        suffixes=SUFFIXES * 4,
        slots=7,
        **options,
    )
    for index, (prompt, suffix) in enumerate(zip(PROMPTS, SUFFIXES, strict=True)):
        record = plain.generate(
            lambda: plain.Network(model), conventions, prompt, exactly(**options), suffix
        )
        for row in rows[index :: len(PROMPTS)]:
            assert_matches(row, record)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llada-00-3", "dream-22-1"])
def test_intervals_of_one_equal_no_cache(case):
    (trace,) = (trace for trace in TRACES if trace["id"] == case)
    every_step = {"cache": "dllm", "prompt_interval": 1, "response_interval": 1}
    (row,) = sample(*tiny(trace["model"]), [trace["prompt_ids"]], **trace["options"], **every_step)
    assert_matches(row, trace)


def test_the_verified_share_is_that_of_float64():
    block = Block(0, 90, jnp.ones(90, bool), jnp.int32(1), 90, taken=1)
    assert DllmCache(15, 5, 0.7).recompute(block, jnp.int32(90)).picks == 62


def test_cosines_from_the_cut_off_up_tie_and_go_by_position():
    angles = np.arccos([0.99999, 0.99992, 0.99988, 0.5])
    new = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], -1), jnp.float32)
    assert ranks(movement(jnp.zeros_like(new).at[:, 0].set(2), new)).tolist() == [2, 3, 1, 0]


class Ranged(CacheRule):
    """Asks for one range at every step, whatever the view."""

    context: bool
    lo: int
    hi: int

    def recompute(self, block, view):
        return Recompute(self.context, self.lo, self.hi)


def test_any_range_that_a_rule_asks_for_is_computed():
    trace = TRACES[0]
    model, recipe, state, _ = start(
        *tiny(trace["model"]), [trace["prompt_ids"]], **trace["options"]
    )
    given, length = len(trace["prompt_ids"]), recipe.gen_length

    def run(*fields):
        own = recipe.replace(cache=Ranged(*fields), early_stop=False)
        done, _ = loop.run(model, own, state, loop.init_store(model, own, state.canvas))
        assert done.status == Status.DONE and not done.masked.any()
        return jax.tree.map(lambda a: a[0], done)

    assert_matches(run(True, -5, 999), trace)
    assert run(False, 3, 40).recomputed[:2].tolist() == [given + length, 37]
    assert run(False, 9, 2).recomputed[:2].tolist() == [given + length, 0]


def start(model, conventions, prompts, **options):
    settings = exactly(**options)
    recipe = Recipe.build(settings, conventions)
    canvas = lay_out(prompts, settings.gen_length, conventions.mask_id)
    state = loop.init(recipe, canvas)
    return model, recipe, state, loop.init_store(model, recipe, canvas)


@pytest.mark.parametrize(
    "options",
    [
        {"cache": "dllm", "cfg_scale": 1},
        {"temperature": 1, "top_p": 0.5},
        {"cache": "dual", "speculate": 2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error::FutureWarning")  # JAX will refuse a scatter that narrows.
def test_the_loop_traces_where_a_user_has_turned_on_64_bits(options, default_promotion):
    model, conventions = tiny("dream-tiny")
    with jax.enable_x64(True):
        recipe = Recipe.build(exactly(gen_length=8, **options), conventions)
        state = jax.eval_shape(loop.sample, model, recipe, lay_out(PROMPTS, 8, 0))
    assert state.unmask_step.shape == (3, 8)


def buffers(store):
    return sorted(array.unsafe_buffer_pointer() for array in jax.tree.leaves(store))


def test_the_kv_cache_is_consumed_and_comes_back_in_the_same_memory():
    *arguments, store = start(
        *tiny("llada-tiny"), PROMPTS, gen_length=8, cache="dual", sampler="fixed"
    )
    before = buffers(store)
    _, returned = loop.run(*arguments, store)
    assert all(array.is_deleted() for array in jax.tree.leaves(store))
    assert buffers(returned) == before


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dllm", "prefix", "dual"])
def test_temporaries_hold_no_second_kv_cache(cache, monkeypatch):
    monkeypatch.setattr(passes, "TILED_TOKENS", 128)  # Else a pass outweighs so small a cache.
    sizes = {"vocab_size": 64, "width": 128, "mlp_width": 32, "heads": 1, "kv_heads": 1}
    architecture = Architecture(**sizes, layers=(LayerSpec(1e4),) * 3, norm_eps=1e-5)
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
@pytest.mark.slow
def test_no_tile_s_work_is_hoisted_out_of_its_loop(cache):
    """XLA would then always run it. It does that to whatever depends on neither tile nor carry."""
    arguments = start(*tiny("modernbert"), [[2] * 20], gen_length=128, sampler="fixed", cache=cache)
    bodies = loop.run.lower(*arguments).compile().as_text().split("\n}\n")
    # The MLP's products, by their tokens.
    found = (re.findall(r"= f32\[(?:48,(\d+)|(\d+),48)\].*mlp/.*dot_general", b) for b in bodies)
    tiles = [{a or b for a, b in pairs} for pairs in found]
    assert set().union(*tiles) == {"32", "128"}
    assert max(map(len, tiles)) == 1


@pytest.mark.parametrize("cache", ["none", "dllm", "dual"])
@pytest.mark.slow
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


def test_a_replica_reuses_its_kv_cache_from_batch_to_batch():
    model, conventions = tiny("llada-tiny")
    replicas, seen = Replicas(model), []
    for prompt in PROMPTS[:2]:
        sample(replicas, conventions, [prompt], sampler="threshold", gen_length=48, cache="dual")
        seen.append((cache := replicas[0].spare_cache, buffers(cache)))
    assert seen[0][0][-1].is_deleted()
    assert seen[0][1] == seen[1][1]


def test_a_cache_refuses_a_model_without_layers():
    with pytest.raises(InputError, match="needs a model with layers"):
        sample(random_script(0), SCRIPT, [[2]], gen_length=8, cache="dual")


def test_rules_of_different_classes_never_share_a_program():
    structure = jax.tree.structure
    assert structure(NoCache()) != structure(PrefixCache()) != structure(DualCache())
    assert structure(PrefixCache()) == structure(PrefixCache())

    class Stricter(Threshold):
        pass

    assert structure(Stricter(0.9)) != structure(Threshold(0.9)) == structure(Threshold(0.5))
