"""Bans, biases, a least length, the user's processor, and templates."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evaluating import read_rows, write_rows
from support import REFERENCE, SCRIPT, Scripted, exactly, generator, thinned, tiny

import jax_slowfast as sf
from jax_slowfast import generate

QUESTION = "Tom has 9 coins. He loses 4. He finds 6 coins. How many does he have?"
TEMPLATE = [" Tom begins with", 1, ". First take away:", 5, ". Then add:", 5, "."]


@pytest.fixture
def demo():
    return sf.TextModel(generator("demo"))


def test_biases_and_a_least_length_change_the_choice_and_its_confidence():
    model = Scripted(jnp.log(jnp.tile(jnp.array([0, 0.5, 0.3, 0.2]), (1, 8, 1))))
    settings = exactly(gen_length=4, early_stop=False, min_length=2, logit_bias={3: math.log(2)})
    state = sf.sample(model, sf.Recipe.build(settings, SCRIPT), sf.lay_out([[2]], 4, 0))
    assert state.response.tolist() == [[3, 3, 1, 1]]
    np.testing.assert_allclose(state.confidence, [[4 / 7] * 2 + [5 / 12] * 2], rtol=1e-5)


def test_penalties_count_the_answers_own_tokens_but_not_its_end():
    model = Scripted(jnp.tile(jnp.array([-99, 0.45, 3, 2]), (1, 16, 1)))
    settings = exactly(
        gen_length=7,
        early_stop=False,
        sampler="fixed",
        block_length=1,
        frequency_penalty=0.7,
        presence_penalty=0.5,
        top_logprobs=2,
    )
    state = sf.sample(model, sf.Recipe.build(settings, SCRIPT), sf.lay_out([[2, 2]], 7, 0))
    assert state.response.tolist() == [[2, 3, 2, 2, 3, 1, 1]]
    third = jax.nn.softmax(jnp.array([3 - 1.2, 2 - 1.2, 0.45]))
    assert state.top.tokens[0, 2, :3].tolist() == [2, 3, 1]
    np.testing.assert_allclose(state.top.probabilities[0, 2, :4], [*third, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    thinned(
        [
            ("llada-tiny", {"sampler": "threshold", "threshold": 0.5, "speculate": 2}),
            ("dream-tiny", {"sampler": "fixed", "temperature": 0.7, "top_k": 2}),
            ("nemotron-tiny", {"sampler": "self-speculative"}),
            ("gemma-tiny", {}),
        ],
        4,
    ),
)
def test_the_likeliest_tokens_are_of_the_step_that_committed(name, settings):
    result = sf.TextModel(generator(name)).generate(
        "w5 w9 w21 w30 w33", gen_length=12, early_stop=False, top_logprobs=3, **settings
    )
    assert {len(top) for top in result.top_logprobs} == {settings.get("top_k", 3)}
    listed = zip(result.token_ids, result.top_logprobs, strict=True)
    found = [math.exp(dict(top)[token]) for token, top in listed]
    np.testing.assert_allclose(found, result.confidence, rtol=1e-4)


def test_a_processor_sees_the_position_and_its_own_canvas():
    def count_on(logits, position, canvas):
        left = canvas.tokens[canvas.context_width + position - 1]
        return logits + jnp.where(left > 0, 9, 0) * jax.nn.one_hot(left + position, len(logits))

    recipe = sf.Recipe.build(exactly(gen_length=4), sf.Conventions(mask_id=0))
    recipe = recipe.replace(processor=jax.tree_util.Partial(count_on))
    state = sf.sample(Scripted(jnp.zeros((1, 8, 16))), recipe, sf.lay_out([[2], [9, 5]], 4, 0))
    assert state.response.tolist() == [[2, 3, 5, 8], [5, 6, 8, 11]]


def test_a_ban_holds_against_a_bias_and_a_processor(demo):
    (eleven,) = demo.encode(" 11", raw=True)
    pushed = {"logit_bias": {eleven: 50}, "processor": lambda x, *_: x.at[eleven].add(50)}
    assert set(demo.generate(QUESTION, gen_length=48, **pushed).token_ids) == {eleven}
    banned = demo.generate(QUESTION, gen_length=48, ban="11", **pushed)
    assert eleven not in banned.token_ids and banned.text.startswith(" Tom begins with 9.")


def test_steering_that_is_off_is_not_in_the_program():
    settings = exactly(gen_length=4, ban=[], logit_bias={}, min_length=0, presence_penalty=0)
    assert (settings.ban, settings.logit_bias, settings.min_length) == (None, None, None)
    model, canvas = Scripted(jnp.zeros((1, 8, 4))), sf.lay_out([[2]], 4, 0)

    def steers(settings):
        lowered = sf.sample.lower(model, sf.Recipe.build(settings, SCRIPT), canvas)
        return "/steer/" in lowered.as_text(debug_info=True)

    assert not steers(settings) and steers(settings.override({"min_length": 1}))


@pytest.mark.slow
def test_a_template_gives_each_holes_text_and_probability(demo):
    requests = [sf.Request(QUESTION, template=TEMPLATE, stop="."), QUESTION]
    requests.append(sf.Request(QUESTION, template=[" Tom begins with 9.", 30, 2], stop=" Then"))
    requests.append(sf.Request(QUESTION, template=[" Tom", 99]))
    filled, plain, stopped, long = sorted(
        demo.generate_many(requests, gen_length=48), key=lambda each: each.index
    )
    assert filled.text == " Tom begins with 9. First take away: 9 - 4 = 5. Then add: 5 + 6 = 11."
    assert [hole["text"] for hole in filled.holes] == [" 9", " 9 - 4 = 5", " 5 + 6 = 11"]
    assert filled.finish_reason == "stop" and filled.unmask_step[:3] == [-1] * 3
    assert math.prod(each["probability"] for each in filled.holes) == pytest.approx(
        math.prod(filled.confidence)
    )
    assert filled.holes[0]["probability"] == filled.confidence[3] < 1
    assert plain.holes is None and plain.text.endswith("#### 11")
    assert stopped.holes[0]["text"] == " First take away: 9 - 4 = 5."
    assert stopped.holes[1] == {"text": "", "probability": None}
    assert "template has 100 tokens, and gen_length is 48" in long.error

    frames = list(demo.stream(requests[0], gen_length=48))
    assert frames[-1].result.token_ids == filled.token_ids
    assert frames[0].token_ids[-1] == filled.token_ids[-1]


CASES = [
    ("dream-tiny", {"cache": "rolling", "block_length": 4, "suffix_window": 1}),
    ("llada-tiny", {"sampler": "remdm", "remask_rate": 0.2, "block_length": 8, "cache": "dllm"}),
    ("llada-tiny", {"sampler": "fixed", "steps": 4, "cfg_scale": 1.0}),
    ("dream-tiny", {"sampler": "threshold", "cache": "dual", "block_length": 4, "speculate": 2}),
]


@pytest.mark.parametrize(("name", "options"), thinned(CASES, 4), ids=str)
def test_kept_tokens_stay_and_are_always_in_view(name, options):
    model, conventions = tiny(name)
    where = np.zeros((3, 24), bool)
    where[0, [0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 17]], where[1] = True, True
    tokens = np.arange(24) + 20
    canvas = sf.lay_out([[5, 6], [7], [8]], 24, conventions.mask_id).keep(tokens, where)
    settings = exactly(gen_length=24, early_stop=False, **options)
    state = sf.sample(model, sf.Recipe.build(settings, conventions), canvas)
    assert (state.response == tokens[None])[where].all() and (state.unmask_step[where] == -1).all()
    assert (state.unmask_step[~where] >= 0).all() and state.steps[1] == 0
    assert state.views[0, : state.steps[0]].min() > 17


def test_a_cache_refreshes_the_block_before_a_given_one():
    """With one mask to a block, every step is a block's first, and so `rolling` must see each."""
    model, conventions = tiny("llada-tiny")
    canvas = sf.lay_out([[5]], 12, conventions.mask_id).keep(9, np.arange(12) % 10 > 0)
    settings = exactly(gen_length=12, block_length=2, cache="rolling", early_stop=False)
    state = sf.sample(model, sf.Recipe.build(settings, conventions), canvas)
    assert state.recomputed[0, :3].tolist() == [13, 12, 0]


def test_no_end_token_comes_before_the_last_given_text():
    model = Scripted(jnp.tile(jnp.array([0, 9.0, 1, 0]), (1, 8, 1)))
    canvas = sf.lay_out([[2]], 6, 0).keep([0, 0, 3, 0, 0, 1])
    recipe = sf.Recipe.build(exactly(gen_length=6, early_stop=False), SCRIPT)
    assert sf.sample(model, recipe, canvas).response.tolist() == [[2, 2, 3, 1, 1, 1]]


@pytest.mark.slow
def test_the_command_steers_and_fills_on_a_mesh(tmp_path):
    rows = [{"prompt": "w1", "template": ["w5", 3, "w6", 2]}, {"prompt": "w2 w3"}] * 2
    flags = ["--model", str(REFERENCE / "llada-tiny"), "--input", write_rows(tmp_path / "in", rows)]
    flags += ["--gen-length", "16", "--cache", "dual", "--block-length", "4", "--min-length", "16"]
    flags += ["--ban", "w9", "--ban", "w8", "--logit-bias", "9=40", "--logit-bias", "7=3"]
    found = []
    for mesh in ("data=1", "data=2,model=2"):
        more = [
            "--mesh",
            mesh,
            "--output",
            str(tmp_path / mesh),
            "--stats",
            str(tmp_path / "stats"),
        ]
        assert generate.main(flags + more) == 0
        found.append([(r["text"], "holes" in r) for r in read_rows(tmp_path / mesh)])
    assert found[0] == found[1] and [holes for _, holes in found[0]] == [True, False] * 2
    assert not {"w8", "w9"} & {word for text, _ in found[0] for word in text.split()}
    stored = exactly(**json.loads((tmp_path / "stats").read_text())["settings"])
    assert (stored.ban, stored.logit_bias) == (("w8", "w9"), ((7, 3), (9, 40)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--logit-bias", "640=1"], "token 640, outside the model's vocabulary of 640"),
        (["--logit-bias=-1=1"], "a token's id in logit_bias must be"),
        (["--logit-bias", "7"], "as 17=-2"),
        (["--logit-bias", "7=nan"], "logit_bias of token 7 must be"),
        (["--logit-bias", "7=1", "--logit-bias", "7=2"], "two numbers"),
        (["--ban", "apples and pears"], "not one token"),
        (["--ban", ""], "not empty"),
        (["--min-length", "300"], "above gen_length 256"),
        (["--processor", "mine"], "a name that --plugin registers"),
        (["--n", "0"], "n must be"),
    ],
)
def test_bad_steering_is_refused_before_the_weights_load(flags, cause, capsys, monkeypatch):
    monkeypatch.delattr("jax_slowfast.checkpoint.reader.Checkpoint.load")
    assert generate.main(flags) == 2
    assert cause in capsys.readouterr().err
