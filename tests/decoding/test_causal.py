"""Block-causal and autoregressive decoding: the recorded runs, and the exactness of the cache."""

import itertools
from collections import defaultdict
from dataclasses import replace

import jax
import numpy as np
import pytest
from support import (
    BLOCK_TRACES,
    REFERENCE,
    STACKED,
    exactly,
    finish,
    generator,
    on_devices,
    resolved,
    sample,
    thinned,
    tiny,
)

import jax_slowfast as sf
from jax_slowfast.engine.batch.scheduler import Scheduler
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.request import Continuation
from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.engine.text.detokenizer import Detokenizer
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.hardware import GPU, Hardware

PROMPT = BLOCK_TRACES[8]["prompt_ids"]
CASES = defaultdict(list)
"""The runs that share a compiled program."""
for trace in BLOCK_TRACES:
    family, options = trace["id"][:-3], trace["options"]
    if rounds := trace.get("speculation"):
        CASES["autoregressive"].append((trace, options | {"sampler": "autoregressive"}))
        family = "self-speculative"
        options = options | {"sampler": family, "block_length": rounds["block_length"]}
    CASES[f"{family}-{options['block_length']}"].append((trace, options))
FIRST = ["llada2.1-16", "sdar-4", "nemotron-8", "self-speculative-16"]


def replay(case, mesh):
    name = CASES[case][0][0]["model"]
    checkpoint = generator(name).checkpoint
    runs = [(trace, resolved(checkpoint.conventions, **options)) for trace, options in CASES[case]]
    replicas, longest = Replicas(*on_devices(name, mesh)), runs[0][1].override({"gen_length": 64})
    with Scheduler(replicas, longest, context_width=64, slots=3) as scheduler:
        # Together, beside a neighbour of another length, and then each alone.
        for batch in [runs, *([run] for run in runs)]:
            sequences = [Sequence(0, trace["prompt_ids"], settings) for trace, settings in batch]
            neighbours = [Sequence(0, [5] * 50, longest)] * (batch is runs)
            states = finish(scheduler, sequences + neighbours)
            for (trace, _), sequence, state in zip(batch, sequences, states, strict=False):
                yield trace, Detokenizer(checkpoint.tokenizer).result(Output(sequence, state, 0))


def check(case, mesh):
    for trace, result in replay(case, mesh):
        assert result.token_ids == trace["token_ids"]
        np.testing.assert_allclose(result.confidence, trace["confidence"], atol=1e-3)
        if case == "autoregressive":
            assert result.steps == result.passes == len(result.token_ids)
        elif "speculation" in trace:
            assert result.steps == trace["speculation"]["rounds"]
            assert result.passes == 2 * result.steps + 1
        else:
            assert (result.unmask_step, result.steps) == (trace["unmask_step"], trace["steps"])
            # Only Nemotron needs a pass of its own to cache a block, as that starts the next.
            blocks = -(-len(result.token_ids) // trace["options"]["block_length"])
            assert result.passes == result.steps + blocks * case.startswith("nemotron")


def test_every_trace_is_here():
    assert (len(BLOCK_TRACES), sum(map(len, CASES.values()))) == (58, 58 + 6)
    assert set(FIRST) < CASES.keys()


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case not in FIRST)) for case in CASES]
)
def test_traces_match_batched_and_alone(case):
    check(case, "data=1")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_traces_match_on_a_mesh(case):
    check(case, "model=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "hardware"),
    [
        ("llada2.0-8", replace(GPU, kernel="portable", ridge=320)),
        ("nemotron-8", STACKED),
        ("autoregressive", Hardware(token_tiles=(32,))),
    ],
)
def test_traces_match_in_other_devices_pass_shapes(case, hardware, monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda *_: hardware)
    check(case, "data=1")


@jax.jit
def probabilities(model, tokens, limits):
    positions = np.arange(len(tokens))[None]
    features = model.features(tokens[None], positions, positions >= 0, limits=limits[None])
    return jax.nn.softmax(model.logits(features[0]))


def uncached(name, prompt, response, block, two_way_from=None):
    """Each position's probabilities, by one pass with no cache, under the spec's mask."""
    model, conventions = tiny(name)
    tokens, position = np.array([*prompt, *response, *[198] * 96][:96]), np.arange(96)
    pad = -len(prompt) % block * (name == "bd3lm")
    limits = ((position + pad) // block + 1) * block - pad
    if conventions.causality is Causality.TOKENS:
        start = 96 if two_way_from is None else len(prompt) + two_way_from
        limits = np.where(position < start, position + 1, start + block)
    if name == "bd3lm":
        limits = np.minimum(limits, len(prompt) + len(response))
    return np.asarray(probabilities(model, tokens, limits))


def assert_exact(name, prompt, state, block):
    """Every token is what a pass with no cache gives on the canvas of its step."""
    assert not state.masked.any()
    for position, step in enumerate(state.unmask_step):
        before, first = state.unmask_step < step, position - position % block
        opens = name == "nemotron-tiny" and position == first
        before[first] |= name == "nemotron-tiny"
        canvas = np.where(before, state.response, 198)
        found = uncached(name, prompt, canvas, block, None if opens else first)
        found = found[len(prompt) + position - opens]
        assert np.where(np.arange(200) == 198, 0, found).argmax() == state.response[position]
        assert found[state.response[position]] == pytest.approx(
            state.confidence[position], abs=1e-4
        )


@pytest.mark.parametrize(
    ("name", "options"),
    thinned(
        [
            ("bd3lm", {"sampler": "fixed", "steps": 9}),
            ("nemotron-tiny", {"sampler": "slowfast", "speculate": 2}),
            ("sdar-tiny", {"sampler": "entropy", "defer_repeats": True}),
            ("sdar-tiny", {"sampler": "slowfast", "speculate": 2}),
        ],
        3,
    ),
)
@pytest.mark.slow
def test_other_samplers_work_inside_a_block_and_the_cache_is_exact(name, options):
    # The answer ends with a block, so that no token beyond it takes part.
    prompt = PROMPT[: 16 if name == "sdar-tiny" and "speculate" not in options else 13]
    length = 19 if (name, len(prompt)) == ("sdar-tiny", 13) else 16 if name != "bd3lm" else 21
    (state,) = sample(*tiny(name), [prompt], block_length=8, gen_length=length, **options)
    assert_exact(name, prompt, state, 8)
    if "steps" in options:  # 3 steps for each block of 8, which the last 5 need 2 of.
        assert state.steps == 8
    if options.get("speculate") and name == "sdar-tiny":
        assert (state.passes[: state.steps] == 0).any()


@pytest.mark.slow
def test_a_sampler_that_masks_again_ends_each_block_before_the_next():
    options = {"sampler": "remdm", "remask_rate": 0.3, "steps": 40, "gen_length": 20}
    (state,) = sample(*tiny("nemotron-tiny"), [PROMPT[:5]], **options)
    assert not state.masked.any() and 198 not in state.response
    assert np.unique(state.final_step).tolist() == [15, 31, 47]


def test_a_step_computes_its_block_and_at_most_the_one_before_whatever_gen_length_is():
    prompt, options = PROMPT[:8], {"sampler": "threshold", "gen_length": 64}
    (state,) = sample(*tiny("sdar-tiny"), [prompt], slots=3, **options)
    starts = np.isin(range(state.steps), state.unmask_step.reshape(-1, 4).min(1))
    assert state.recomputed[0] == 8 + 4
    assert state.recomputed[1 : state.steps].tolist() == (4 + 4 * starts[1:]).tolist()


def test_a_threshold_of_1_is_never_passed_where_the_authors_compare_strictly():
    settings = sf.Settings(sampler="threshold", threshold=1)
    strict, usual = (sf.Recipe.build(settings, tiny(n)[1]) for n in ("sdar-tiny", "nemotron-tiny"))
    assert np.float32(strict.sampler.threshold) > 1 == usual.sampler.threshold


@pytest.mark.parametrize("case", thinned(["llada2.1-11", "nemotron-02"], 2))
def test_a_stream_has_a_frame_for_each_step_and_shows_only_final_text(case):
    (trace,) = (each for each in BLOCK_TRACES if each["id"] == case)
    model = sf.TextModel(generator(trace["model"]))
    frames = list(model.stream(trace["prompt_ids"], **trace["options"]))
    assert [frame.step for frame in frames] == list(range(trace["steps"]))
    assert all(frames[-1].text.startswith(frame.text) for frame in frames)
    edits = [
        [frame.step, position, before.token_ids[position], frame.token_ids[position]]
        for before, frame in itertools.pairwise(frames)
        for position in frame.committed
        if before.token_ids[position] is not None
    ]
    assert edits == sorted(trace.get("edits", []))
    assert max(max(frame.predictions, default=0) for frame in frames) < len(frames[0].token_ids)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["autoregressive", "self-speculative"])
def test_a_template_is_written_around_from_the_left(sampler):
    request = sf.Request(prompt_ids=PROMPT[:5], template=[2, "w7 w8", 3])
    found = sf.TextModel(generator("nemotron-tiny")).generate(
        request, sampler=sampler, gen_length=8
    )
    assert found.token_ids[2:4] == [7, 8]
    best = uncached("nemotron-tiny", PROMPT[:5], found.token_ids, 1)[4:11, :196].argmax(1)
    assert np.delete(best, [2, 3]).tolist() == np.delete(found.token_ids, [2, 3]).tolist()


@pytest.mark.slow
def test_the_array_level_sampler_fills_the_last_block_and_cuts_it():
    trace, (model, conventions) = BLOCK_TRACES[25], tiny("sdar-tiny")
    recipe = sf.Recipe.build(exactly(**trace["options"]), conventions)
    state = sf.sample(model, recipe, sf.lay_out([trace["prompt_ids"]], 27, 198))
    assert (state.response[0].tolist(), state.steps[0]) == (trace["token_ids"], trace["steps"])
    with pytest.raises(sf.InputError, match="suffix is refused"):
        sf.init(recipe, sf.lay_out([[1]], 27, 198, suffixes=[[2]]))


def likelihood(name, prompt, text, draws=1):
    words = ("".join(f" w{token}" for token in part) for part in (prompt, text))
    request = Continuation(next(words), text=next(words), draws=draws)
    return next(generator(name).score_many([request], sf.Settings()))


def test_a_model_that_is_causal_by_token_gives_the_exact_likelihood():
    trace = BLOCK_TRACES[-6]
    prompt, text = trace["prompt_ids"], trace["token_ids"][:9]
    found = likelihood("nemotron-tiny", prompt, text)
    assert found.log_likelihood == pytest.approx(np.log(trace["confidence"][:9]).sum(), abs=1e-3)
    assert (found.passes, found.is_greedy) == (1, True)
    assert not likelihood("nemotron-tiny", prompt, text[::-1]).is_greedy
    first = uncached("nemotron-tiny", [196], [], 1)[0, 7]
    assert likelihood("nemotron-tiny", [], [7]).log_likelihood == pytest.approx(np.log(first), 1e-4)


def test_a_block_causal_likelihood_adds_up_each_blocks_bound_given_the_clean_ones_before():
    prompt, (a, b, c) = PROMPT[:7], PROMPT[7:10]

    def log_p(response, position, token):
        return np.log(uncached("sdar-tiny", prompt, response, 4)[7 + position, token])

    # a ends the prompt's block. b and c start the next, in either order, with masks after them.
    b_first = log_p([a], 1, b) + log_p([a, b], 2, c)
    c_first = log_p([a], 2, c) + log_p([a, 198, c], 1, b)
    found = likelihood("sdar-tiny", prompt, [a, b, c], draws=4000).log_likelihood
    assert found == pytest.approx(log_p([], 0, a) + (b_first + c_first) / 2, rel=0.02)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sdar-tiny", {"cache": "dual"}, "cache dual is refused"),
        ("sdar-tiny", {"block_length": 4, "suffix_window": 4}, "suffix_window is refused"),
        ("sdar-tiny", {"cfg_scale": 1}, "cfg_scale is refused"),
        ("sdar-tiny", {"sampler": "autoregressive"}, "needs a model that is causal by token"),
        ("sdar-tiny", {"max_edit_steps": 2}, "needs an edit_threshold"),
        ("sdar-tiny", {"block_length": 2**20}, "at most 4096"),
        ("llada2-tiny", {"edit_threshold": 0.5, "speculate": 2}, "speculate cannot go with"),
        ("llada-tiny", {"cache": "exact"}, "cache exact is refused"),
        ("llada-tiny", {"sampler": "self-speculative"}, "sampler self-speculative is refused"),
        ("nemotron-tiny", {"sampler": "autoregressive", "block_length": 4}, "one token at a time"),
        ("nemotron-tiny", {"sampler": "autoregressive", "speculate": 2}, "speculate is refused"),
        ("nemotron-tiny", {"sampler": "self-speculative", "temperature": 1}, "temperature is"),
        ("nemotron-tiny", {"sampler": "self-speculative", "block_length": 1}, "nothing to draft"),
    ],
)
def test_settings_that_make_no_sense_are_refused_by_name(name, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.load(REFERENCE / name).generate("w1", **options)


def test_what_a_causal_model_cannot_see_or_learn_here_is_refused():
    model = sf.TextModel(generator("nemotron-tiny"))
    with pytest.raises(sf.InputError, match="suffix is refused"):
        model.generate(sf.Request("w1", suffix="w2"))
    with pytest.raises(sf.InputError, match="prompt is empty"):
        model.generate("")
    with pytest.raises(sf.InputError, match="for bidirectional models"):
        sf.token_log_probs(model.network, model.conventions, sf.lay_out([[1]], 1, 198), [[2]])
