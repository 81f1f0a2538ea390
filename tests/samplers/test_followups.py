"""LocalLeap and KLASS, and the histories and predictions that any sampler may read."""

import ast
import json
from itertools import cycle, groupby
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from scipy.special import softmax
from support import REFERENCE, SCRIPT, exactly, on_devices, random_script, sample, thinned, tiny

import jax_slowfast as sf
from jax_slowfast.engine.devices.memory import total_bytes
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.samplers import klass, local_leap
from jax_slowfast.tuning.space import Space
from scripts.absent_devices.targets import TARGETS
from scripts.benchmarks.shapes import SHAPES

ROWS = [*map(json.loads, (REFERENCE / "followup-traces.jsonl").read_text().splitlines())]
CASES = {name: list(rows) for name, rows in groupby(ROWS, lambda row: row["id"][:-2])}


def replay(case, mesh):
    traces = CASES[case]
    replicas, prompts = Replicas(*on_devices("llada-tiny", mesh)), [t["prompt_ids"] for t in traces]
    # With two slots, the last ones start where another has left its history.
    options, conventions = traces[0]["options"], tiny("llada-tiny")[1]
    states = sample(replicas, conventions, [[5] * 40, [7], *prompts, *prompts], **options)[2:]
    states += [sample(replicas, conventions, [prompt], **options)[0] for prompt in prompts]
    for state, trace in zip(states, cycle(traces)):
        assert state.response.tolist() == trace["token_ids"]
        assert (state.unmask_step.tolist(), state.steps) == (trace["unmask_step"], trace["steps"])
        np.testing.assert_allclose(state.confidence, trace["confidence"], atol=1e-3)


@pytest.mark.parametrize("case", thinned(CASES, 3))
def test_traces_match_in_refilled_slots_and_alone(case):
    assert len(ROWS) == 18
    replay(case, "data=1")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_traces_match_on_a_mesh(case):
    replay(case, "model=2")


@pytest.mark.parametrize("module", [klass, local_leap])
def test_they_use_only_public_names(module):
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and "slowfast" in n.module]
    assert [node.module for node in ours] == ["jax_slowfast"]
    assert {name.name for name in ours[0].names} <= set(sf.__all__)


def plain_klass(logits_of, mask, length, block, kl_threshold, history, steps, threshold=0.5):
    """`logits_of(response, block's start)` gives NaN for a position that the pass does not see."""
    response, when, q, step = np.full(length, mask), np.full(length, -1), np.nan, 0
    for lo in range(0, length, block):
        size, still, taken = min(block, length - lo), np.zeros(length), 0
        while candidates := [i for i in range(lo, lo + size) if when[i] < 0]:
            p = softmax(logits_of(response, lo).astype(float), 1)
            d = (p * (np.log(p + 1e-12) - np.log(q + 1e-12))).sum(1)
            q, still = p, np.where(d < kl_threshold, still + 1, 0)
            tokens = np.where(np.arange(p.shape[1]) == mask, 0, p).argmax(1)
            sure = p[np.arange(length), tokens]
            share = max(1, steps * size // length)
            surest = sorted(candidates, key=lambda i: -sure[i])[
                : size // share + (taken < size % share)
            ]
            chosen = [
                i for i in candidates if still[i] >= history and sure[i] > threshold
            ] or surest
            response[chosen], when[chosen], step, taken = tokens[chosen], step, step + 1, taken + 1
    return response.tolist(), when.tolist()


@pytest.mark.parametrize(
    ("name", "cache"),
    thinned([("dream-tiny", "dual"), ("dream-tiny", "none"), ("llada-tiny", "prefix")], 3),
)
def test_klass_follows_a_plain_reading_with_a_shift_a_cache_and_a_short_last_block(name, cache):
    (model, conventions), prompt, length, block = tiny(name), [178, 140, 113, 84], 21, 8
    for history, steps in [(1, 21), (2, 9)]:
        network, seen = plain.Network(model), []

        def logits_of(response, lo, network=network, seen=seen):
            tokens = np.array([*prompt, *response])
            places = np.arange(len(tokens)) - len(prompt)
            fresh = places >= (-99 if lo not in seen or cache == "none" else lo)
            fresh &= places < (lo + block if lo in seen and cache == "dual" else 99)
            seen.append(lo)
            logits = network(tokens, tokens >= 0, fresh, [], 0)
            return logits[len(prompt) - conventions.shifted :][:length]

        options = {"kl_threshold": 0.05, "history": history, "steps": steps, "threshold": 0.5}
        expected = plain_klass(logits_of, conventions.mask_id, length, block, **options)
        options |= {"sampler": "klass", "cache": cache, "gen_length": length, "block_length": block}
        (state,) = sample(model, conventions, [prompt], **options)
        assert (state.response.tolist(), state.unmask_step.tolist()) == expected


def test_a_block_causal_model_compares_nothing_across_blocks():
    options = {"sampler": "klass", "gen_length": 8, "block_length": 4, "threshold": 0}
    (state,) = sample(*tiny("sdar-tiny"), [[1, 2, 3, 4]], **options, kl_threshold=99, history=1)
    assert np.bincount(state.unmask_step).tolist() == [1, 3, 1, 3]


@pytest.mark.slow
def test_with_no_divergence_allowed_klass_is_fixed_where_a_prompt_shares_a_block():
    options = {"gen_length": 8, "block_length": 4, "steps": 8}
    ours, fixed = (
        sample(*tiny("sdar-tiny"), [[1, 2, 3, 4, 5]], **options, **own)[0].unmask_step.tolist()
        for own in ({"sampler": "klass", "kl_threshold": 0}, {"sampler": "fixed"})
    )
    assert ours == fixed


def chosen(sampler, scores, **fields):
    size = len(scores)
    block = sf.Block(0, size, jnp.ones(size, bool), 0, size, taken=0, gen_length=size, **fields)
    return np.flatnonzero(
        sampler.select(sampler.begin(block), block, jnp.array(scores))[0]
    ).tolist()


def test_what_the_traces_leave_open_worked_by_hand():
    leap = local_leap.LocalLeap(0.875, 0.75, 2)
    assert chosen(leap, [0.75, -np.inf, 0.875, 0.5, 0.8, 0.8]) == [0, 2, 4]
    assert chosen(leap, [0.5, 0.8, 0.8]) == [1]
    still = klass.Seen(None, None, jnp.array([0, 0, 0.25, 0]))
    assert chosen(klass.Klass(0.5, 0.25, 1), [0.5, 0.6, 0.9, 0.7], history=still) == [1, 3]
    assert chosen(klass.Klass(0.5, 0, 1), [0.5, 0.9, 0.9, 0.7], history=still) == [1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampler": "local-leap", "threshold": 0.7}, "relaxed_threshold 0.75 is above threshold"),
        ({"sampler": "klass", "speculate": 2}, "observes each step in turn"),
    ],
)
def test_what_cannot_go_together_is_refused(options, cause):
    with pytest.raises(sf.InputError, match=cause):
        sf.Recipe.build(exactly(**options), SCRIPT)


@pytest.mark.parametrize("name", ["klass", "local-leap"])
def test_tune_searches_their_own_settings(name):
    space = Space({"sampler": name}, SCRIPT)
    assert "threshold" in space.ranges and {"kl_threshold", "radius"} & space.ranges.keys()
    assert all(sf.Recipe.build(space.settings(start), SCRIPT) for start in space.starts)


@pytest.mark.parametrize(
    ("held", "start"),
    [({"threshold": 0.7}, (0.7, 0.6)), ({"relaxed_threshold": 0.93}, (0.95, 0.93))],
)
def test_tune_starts_from_a_value_that_goes_with_the_held_one(held, start):
    space = Space({"sampler": "local-leap", **held}, SCRIPT)
    samplers = [sf.Recipe.build(space.settings(point), SCRIPT).sampler for point in space.starts]
    assert {(one.threshold, one.relaxed_threshold) for one in samplers} == {start}


def test_tune_refuses_a_held_value_that_no_searched_one_goes_with():
    with pytest.raises(sf.InputError, match=r"is above threshold 0\.5"):
        Space({"sampler": "local-leap", "threshold": 0.5}, SCRIPT)


class Repeats(sf.Sampler):
    """Commits what was predicted twice running."""

    def initial_history(self, vocab_size):
        return {"token": -1, "times": 0}

    def observe(self, history, distribution):
        same = history["token"] == distribution.token
        return {"token": distribution.token, "times": jnp.where(same, history["times"] + 1, 1)}

    def score(self, distribution, key):
        return distribution.history["times"].astype(jnp.float32)

    def select(self, memory, block, scores):
        return (scores >= 2) & (block.predicted == block.history["token"]), memory


def test_a_history_reaches_score_and_select_and_other_samplers_keep_none():
    model, canvas = random_script(0, states=1), sf.lay_out([[2]], 6, SCRIPT.mask_id)
    recipe = sf.Recipe.build(exactly(sampler="threshold", gen_length=6, block_length=3), SCRIPT)
    assert sf.init_store(model, recipe, canvas) is None and sf.init(recipe, canvas).observed is None
    state = sf.sample(model, recipe.replace(sampler=Repeats(), early_stop=False), canvas)
    assert state.unmask_step.tolist() == [[0, 1, 1, 2, 3, 3]]


@pytest.mark.parametrize(
    ("method", "wrong", "cause"),
    [
        ("observe", lambda self, history, d: {"token": d.logits, "times": 0}, "the shapes"),
        ("observe", lambda self, history, d: {"token": d.confidence, "times": 0}, "int32, as"),
        ("score", lambda self, d, key: d.probabilities, r"one number, not the shape \(6,\)"),
        ("select", lambda self, memory, block, scores: (scores > 0, scores), "a memory of begin's"),
        ("select", lambda self, memory, block, scores: (scores[:2] > 0, ()), "a pair"),
    ],
)
def test_a_wrong_shape_is_reported_with_the_users_line(method, wrong, cause):
    sampler = type("Wrong", (Repeats,), {method: wrong})()
    recipe = sf.Recipe.build(exactly(sampler=sampler, gen_length=6), SCRIPT)
    place = rf"\(test_followups.py, line {wrong.__code__.co_firstlineno}\)"
    with pytest.raises(sf.InputError, match=f"{place} must give {cause}"):
        jax.eval_shape(sf.sample, random_script(0), recipe, sf.lay_out([[2]], 6, SCRIPT.mask_id))


@pytest.mark.parametrize("block_length", [None, 64])
def test_the_plan_counts_the_history_and_klass_fits_a_4090(block_length):
    plan = TARGETS["4090"].plan(SHAPES["llada-8b"], compiles=False)
    names = "klass", "threshold"
    ours, plain_one = (
        sf.Recipe.build(exactly(sampler=n, block_length=block_length), SCRIPT) for n in names
    )
    store = jax.eval_shape(sf.init_store, plan.models[0], ours, sf.lay_out([[2]] * 8, 256, 0))
    assert total_bytes(store) // (4 * 126_464) == 8 * (128 if block_length else 256)
    extra = plan.bytes_needed(ours, 1536, 8) - plan.bytes_needed(plain_one, 1536, 8)
    assert extra >= total_bytes(store) and plan.largest_batch(ours, 1536) >= 8
