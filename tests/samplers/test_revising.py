"""Samplers that mask a token again or overwrite it, and ReMDM."""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from support import (
    SCRIPT,
    assert_matches,
    exactly,
    generator,
    on_devices,
    random_script,
    resolved,
    sample,
    thinned,
    tiny,
)

import jax_slowfast as sf
from jax_slowfast.engine.sequence import random_key

PROMPTS = [[5, 9, 2, 7, 11], [3, 4]]
REMDM = {"sampler": "remdm", "gen_length": 22, "steps": 33, "confidence": "probability"}


def draws(sequence, length, step):
    """The uniform numbers that `Block.key` gives."""
    key = jax.random.wrap_key_data(np.array(random_key(0, sequence), np.uint32))
    key = jax.random.fold_in(jax.random.fold_in(key, step), 2**31 - 1)
    return np.asarray(
        jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(key, n)))(np.arange(length))
    )


def check(model, network, conventions, options):
    settings = exactly(**options)
    for n, state in enumerate(sample(model, conventions, PROMPTS, **options)):
        own = partial(draws, n, settings.gen_length)
        expected = plain.generate(network, conventions, PROMPTS[n], settings, draws=own)
        assert expected["remasks"] > 0
        assert_matches(state, expected)


@pytest.mark.parametrize("schedule", thinned(["loop", "cap", "conf", "rescale"], 2))
def test_remdm_is_the_plain_reading(schedule):
    model, rate = random_script(3), None if schedule == "conf" else 0.15
    options = REMDM | {"remask_schedule": schedule, "remask_rate": rate, "block_length": 16}
    check(model, partial(plain.script_network, model), SCRIPT, options)


CASES = [
    ("dream-tiny", {"cache": "dllm", "response_interval": 4}),
    ("llada-tiny", {"cache": "rolling", "suffix_window": 2}),
    ("dream-tiny", {"cache": "dual", "cfg_scale": 0.5}),
    ("llada-tiny", {"cache": "prefix"}),
    ("llada-tiny", {"cache": "dllm", "refresh_ratio": 0}),
]


@pytest.mark.parametrize(("name", "more"), thinned(CASES, 5), ids=str)
def test_the_caches_recompute_what_was_revised(name, more):
    model, conventions = tiny(name)
    options = REMDM | {"remask_rate": 0.1, "block_length": 8} | more
    check(model, partial(plain.Network, model), conventions, options)


@pytest.mark.slow
def test_remdm_on_a_mesh():
    model, conventions = tiny("llada-tiny")
    options = REMDM | {"remask_rate": 0.1, "block_length": 8, "cache": "dual"}
    check(
        on_devices("llada-tiny", "data=2,model=2"),
        partial(plain.Network, model),
        conventions,
        options,
    )


def test_remasking_leaves_the_papers_share_of_tokens_standing():
    settings = exactly(
        sampler="remdm", gen_length=32, steps=8, remask_schedule="rescale", remask_rate=0.5
    )
    recipe, model = sf.Recipe.build(settings, sf.Conventions(mask_id=0)), random_script(0)
    state = sf.init(recipe, sf.lay_out([[2]] * 64, 32, 0))
    for step in range(8):
        before, (state, _) = state.masked, sf.run(model, recipe, state, max_steps=1)
        assert float((~state.masked).mean()) == pytest.approx((step + 1) / 8, abs=0.035)
        if step:
            chance = 0.5 * min(1, (7 - step) / step)
            assert float(state.masked[~before].mean()) == pytest.approx(chance, abs=0.08)
    assert not state.running.any()


class Fickle(sf.RevisingSampler):
    """Never content."""

    mood: int

    def select(self, memory, block, scores):
        return jnp.where(self.mood == 0, False, scores > -1), memory

    def revise(self, memory, block, scores, commit):
        return jnp.full_like(commit, self.mood == 1), True


@pytest.mark.parametrize("mood", [0, 1, 2], ids=["idles", "masks all", "stays"])
def test_any_revising_sampler_ends_within_its_bound(mood):
    settings = exactly(gen_length=12, block_length=5, early_stop=False)
    recipe = sf.Recipe.build(settings, SCRIPT).replace(sampler=Fickle(mood, extra_steps=7))
    state = sf.sample(random_script(1), recipe, sf.lay_out([[2], [3, 4]], 12, 0))
    assert not (state.running.any() or state.masked.any() or (state.response == 0).any())
    assert all(7 < steps <= 12 + 7 for steps in state.steps)


class SecondLook(sf.RevisingSampler):
    """Fills a block at once, and then writes all of it again."""

    predicts_written: ClassVar[bool] = True

    def select(self, memory, block, scores):
        return scores > -1, memory

    def revise(self, memory, block, scores, commit):
        return jnp.zeros_like(commit), block.taken == 0


def test_an_end_token_that_is_overwritten_does_not_stop_the_answer():
    def function(_, tokens, visible):
        """First all end tokens; then 3 at every position but the last."""
        last = jnp.arange(tokens.shape[1])[None] == 4
        return 9 * jax.nn.one_hot(jnp.where((tokens == 0) | last, 1, 3), 5)

    recipe = sf.Recipe.build(exactly(gen_length=4), SCRIPT).replace(sampler=SecondLook())
    state = sf.sample(sf.JaxModel(function), recipe, sf.lay_out([[2]], 4, 0))
    assert state.response.tolist() == [[3, 3, 3, 1]]
    assert (state.unmask_step.tolist(), state.steps.item()) == ([[1, 1, 1, 0]], 2)


def test_streams_and_stops_see_only_final_text():
    model = sf.TextModel(generator("llada-tiny"))
    config = REMDM | {"remask_rate": 0.5, "block_length": 8, "min_length": 22, "temperature": 20}
    config |= {"confidence": "random", "remask_schedule": "cap"}
    frames = list(model.stream("w1 w2", config))
    whole = frames[-1].result
    assert all(whole.text.startswith(frame.text) for frame in frames)
    assert len({frame.text for frame in frames}) == 4

    # A word that once stood first, and was taken back.
    firsts = {frame.token_ids[0] for frame in frames} - {None, *whole.token_ids}
    stop = f"{model.decode([firsts.pop()])} "
    assert model.generate(sf.Request("w1 w2", stop=stop), config) == whole
    cut = model.generate(sf.Request("w1 w2", stop=whole.text.split()[1]), config)
    assert (cut.finish_reason, cut.steps) == ("stop", 12) and whole.text.startswith(cut.text)


def test_settings_that_cannot_go_with_revising_are_refused():
    with pytest.raises(sf.InputError, match="speculate cannot go with sampler remdm"):
        resolved(sampler="remdm", speculate=2)
    with pytest.raises(sf.InputError, match="remask_rate would have no effect"):
        resolved(sampler="remdm", remask_schedule="conf", remask_rate=0.1)
    recipe = sf.Recipe.build(exactly(gen_length=4, speculate=2), SCRIPT)
    with pytest.raises(sf.InputError, match="speculate cannot go with SecondLook"):
        sf.init(recipe.replace(sampler=SecondLook()), sf.lay_out([[2]], 4, 0))
