"""The samplers on scripted models: their contract, and the rules that no trace pins."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from support import (
    SCRIPT,
    SCRIPT_END,
    SCRIPT_MASK,
    Scripted,
    assert_matches,
    exactly,
    random_script,
    sample,
)

from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Status
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.samplers.base import Block, Sampler
from jax_slowfast.samplers.fixed import step_counts

G = 24
PROMPTS = [[2, 3], [SCRIPT_MASK, 4, SCRIPT_END, 5, 2], [3] * 9, []]
SUFFIXES = [[], [4], [SCRIPT_MASK, 2, 2], []]


def random_options(sampler, rng):
    """Draws only traced values, so that the seeds share their compiled programs."""
    if sampler == "threshold":
        return {"threshold": rng.choice([0, 0.45, 0.9, 1])}
    if sampler == "entropy":
        return {"entropy_bound": rng.choice([0.01, 0.3, 2])}
    if sampler == "fixed":
        return {"steps": rng.randint(1, 40), "schedule": rng.choice(["even", "dream"])}
    return {
        "rules": rng.choice(["paper", "llada", "dream"]),
        "min_confidence": rng.uniform(0.3, 1),
        "high_confidence": rng.uniform(0.7, 1),
        "slow_threshold": rng.choice(["none", 0.99]),
        "slow_steps": rng.randint(1, 5),
        "slow_tokens": rng.choice([1, 1, 2]),
        "fast_tokens": rng.choice([1, 1, 3]),
        "max_variance": rng.choice([0, 0.9, 5, 30.1]),
    }


@pytest.mark.parametrize(
    "shape",
    [
        {"sampler": "slowfast"},
        {"sampler": "slowfast", "block_length": 10, "window": 3, "cfg_scale": 0.7},
        {"sampler": "threshold", "block_length": 10},
        {"sampler": "fixed", "block_length": 10, "confidence": "margin"},
        {"sampler": "fixed", "block_length": 1, "confidence": "entropy"},
        {"sampler": "slowfast", "confidence": "margin", "defer_repeats": True},
        {"sampler": "threshold", "block_length": 10, "confidence": "entropy"},
        {"sampler": "threshold", "block_length": 10, "defer_repeats": True},
        {"sampler": "entropy", "confidence": "probability", "defer_repeats": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_random_scripts_follow_the_plain_rules(shape):
    for seed in range(25):
        model = random_script(seed)
        options = {
            "gen_length": G,
            **shape,
            **random_options(shape["sampler"], random.Random(seed)),
        }
        rows = sample(model, SCRIPT, PROMPTS, suffixes=SUFFIXES, **options)
        for row, prompt, suffix in zip(rows, PROMPTS, SUFFIXES, strict=True):
            network = plain.script_network(model)
            expected = plain.generate(
                lambda n=network: n, SCRIPT, prompt, exactly(**options), suffix
            )
            assert_matches(row, expected)


@pytest.mark.parametrize(("token", "steps"), [(3, [0, 1, 0, 0]), (SCRIPT_END, [0, 0, 0, 0])])
def test_the_less_sure_of_two_equal_neighbours_waits_unless_they_are_end_tokens(token, steps):
    logits = np.zeros((1, 48, 6), np.float32)
    logits[0, range(4), [2, token, token, 4]] = [9, 8, 9, 9]
    options = {"sampler": "threshold", "gen_length": 4, "early_stop": False, "defer_repeats": True}
    (row,) = sample(Scripted(jnp.asarray(logits)), SCRIPT, [[]], **options)
    assert (row.response.tolist(), row.unmask_step.tolist()) == ([2, token, token, 4], steps)


class Unruly(Sampler):
    """Asks to rewrite everything on odd steps, and for nothing on even ones."""

    def select(self, memory, block, scores):
        return (block.step % 2 == 1) & ~block.masked, memory


@pytest.mark.parametrize("sampler", ["slowfast", "threshold", "fixed", "unruly"])
def test_contract(sampler):
    step = jax.jit(loop.step)
    canvas = lay_out(PROMPTS, G, SCRIPT_MASK, suffixes=SUFFIXES)
    for seed in range(15):
        name = "threshold" if sampler == "unruly" else sampler
        options = random_options(name, random.Random(seed))
        settings = exactly(
            sampler=name,
            gen_length=G,
            block_length=10,
            temperature=1.5,
            early_stop=False,
            defer_repeats=seed % 3 == 0,
            **options,
        )
        recipe = Recipe.build(settings, SCRIPT)
        recipe = recipe.replace(sampler=Unruly()) if sampler == "unruly" else recipe
        table = random_script(seed).table
        model = Scripted(table.at[..., SCRIPT_MASK].add(8 * (seed % 2)))
        first = state = loop.init(recipe, canvas, jax.random.key(seed))
        for _ in range(G):
            before, (state, _) = jax.device_get(state), jax.device_get(step(model, recipe, state))
            kept = before.unmask_step >= 0
            assert (state.canvas.tokens[:, :-G] == canvas.tokens[:, :-G]).all()
            assert (state.canvas.response[kept] == before.canvas.response[kept]).all()
            assert (((state.unmask_step >= 0).sum(1) > kept.sum(1)) == before.running).all()
        assert (state.status == Status.DONE).all()
        assert SCRIPT_MASK not in state.canvas.response
        compiled, _ = loop.run(model, recipe, first)
        assert (compiled.canvas.tokens == state.canvas.tokens).all()
        assert (compiled.unmask_step == state.unmask_step).all()


def test_the_whole_generation_is_one_loop_without_the_host():
    recipe = Recipe.build(exactly(gen_length=G), SCRIPT)
    state = loop.init(recipe, lay_out(PROMPTS, G, SCRIPT_MASK))
    jaxpr = loop.run.trace(random_script(0), recipe, state).jaxpr
    assert [equation.primitive.name for equation in jaxpr.eqns] == ["while"]
    assert not jaxpr.effects


def test_a_sweep_compiles_once():
    traced = []

    class Counting(Scripted):
        def logits(self, features):
            traced.append(features.shape)
            return features

    model, steps = Counting(random_script(0).table), set()
    for seed in range(6):
        options = random_options("slowfast", random.Random(seed))
        prompt = [2] * (3 + seed)
        (row,) = sample(
            model, SCRIPT, [prompt], gen_length=G, temperature=1 + seed, top_k=2 + seed, **options
        )
        steps.add(int(row.steps))
    assert len(steps) > 1
    assert traced == [(Hardware().head_tile, 6)]


def spans(horizons, **options):
    """The (end, stable) after each slow step, where the model is fairly sure up to each horizon."""
    settings = exactly(gen_length=G, slow_threshold="none", slow_steps=9, **options)
    sampler = Recipe.build(settings, SCRIPT).sampler
    block = Block(jnp.int32(0), jnp.int32(G), jnp.ones(G, bool), jnp.int32(0), G)
    cycle, seen = sampler.begin(block), []
    for horizon in horizons:
        _, cycle = sampler.select(cycle, block, jnp.where(jnp.arange(G) < horizon, 0.5, 0.01))
        seen.append((int(cycle.end), bool(cycle.stable)))
    return seen


def test_the_variance_is_the_populations_and_the_bound_is_strict():
    assert spans([10, 12], rules="llada") == [(10, False), (11, False)]
    # The sample variance of 10 and 12 would be 2.
    assert spans([10, 12, 20], rules="llada", max_variance=1.01) == [
        (10, False),
        (12, True),
        (12, True),
    ]


def test_each_rule_set_ends_the_span_its_own_way():
    assert spans([3, 8, 9], rules="paper") == [(3, False), (5, False), (8, True)]
    assert spans([3, 8, 9], rules="llada") == [(3, False), (5, False), (9, True)]
    assert spans([3, 8, 5], rules="dream") == [(3, False), (6, False), (6, False)]


def test_a_first_horizon_of_one_is_not_stable():
    assert spans([0], rules="dream") == [(1, False)]


def test_counts_with_a_short_last_block():
    assert step_counts(10, 4, 8, "even").tolist() == [2, 1, 1, 2, 1, 1, 2, 0, 0, 0]


def flat_script(probabilities):
    return Scripted(jnp.log(jnp.broadcast_to(jnp.array(probabilities), (7, 48, 6))))


def test_ties_go_to_the_lowest_position_and_the_mask_stays_in_the_denominator():
    (row,) = sample(flat_script([0.6, 0, 0.3, 0.1, 0, 0]), SCRIPT, [[2]], gen_length=G)
    assert row.unmask_step.tolist() == list(range(G))
    assert set(row.canvas.response.tolist()) == {2}
    np.testing.assert_allclose(row.confidence, 0.3, rtol=1e-5)


def test_random_order_is_uniform_and_reports_the_probability():
    model = flat_script([0, 0, 0.7, 0.3, 0, 0])
    rows = sample(
        model, SCRIPT, [[2]] * 400, slots=16, sampler="fixed", confidence="random", gen_length=4
    )
    firsts = np.bincount([row.unmask_step.argmin() for row in rows])
    np.testing.assert_allclose(firsts / 400, 0.25, atol=0.07)
    np.testing.assert_allclose(rows[0].confidence, 0.7, rtol=1e-5)


def test_early_stop_waits_for_all_before_the_end_token():
    table = flat_script([0, 0, 0.5, 0.3, 0.2, 0]).table.at[:, 1 + 5, SCRIPT_END].set(9.0)
    (row,) = sample(Scripted(table), SCRIPT, [[2]], gen_length=G, early_stop=True)
    assert row.unmask_step.tolist() == [1, 2, 3, 4, 5, 0] + [-1] * (G - 6)
    assert (row.steps, row.status) == (6, Status.DONE)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("token", [SCRIPT_MASK, 3])
def test_non_finite_logits_end_their_own_request_only(poison, token):
    model = random_script(1)
    prompts = [[2] * 20, [3, 4], [5]]
    clean = sample(model, SCRIPT, prompts, gen_length=G)
    rows = sample(Scripted(model.table.at[:, 40, token].set(poison)), SCRIPT, prompts, gen_length=G)
    assert [row.status for row in rows] == [Status.NON_FINITE, Status.DONE, Status.DONE]
    for row, expected in zip(rows[1:], clean[1:], strict=True):
        assert (row.canvas.tokens == expected.canvas.tokens).all()


def test_draws_depend_on_the_rows_key_alone():
    def draw(order, slots):
        prompts = [PROMPTS[index] for index in order]
        rows = sample(
            random_script(2),
            SCRIPT,
            prompts,
            ids=order,
            slots=slots,
            gen_length=G,
            temperature=1.0,
        )
        return {index: row.canvas.response.tolist() for index, row in zip(order, rows, strict=True)}

    assert draw([0, 1, 2, 3], 1) == draw([3, 1, 0, 2], 3)
    twins = sample(random_script(2), SCRIPT, [[2]] * 2, slots=3, gen_length=G, temperature=1.0)
    assert twins[0].canvas.response.tolist() != twins[1].canvas.response.tolist()
