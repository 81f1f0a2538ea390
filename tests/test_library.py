"""The public names, and the manual's examples as they stand there."""

import contextlib
import dataclasses
import inspect
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, TRACES, exactly, generator

import jax_slowfast as sf

ROOT = Path(__file__).parents[1]
PROMPTING = "config=None, *, raw=False, **settings)"
SCORING = "network, conventions, canvas, response, key"
SIGNATURES = {
    "load": "(name, *, adapter=None, dtype=None, quantize=None, mesh=None, batch_size=None, "
    "context_length=None, chat=False, variant=None)",
    "load_settings": "(name)",
    "TextModel.generate": f"(self, prompt, {PROMPTING}",
    "TextModel.generate_many": f"(self, prompts, {PROMPTING}",
    "TextModel.stream": f"(self, prompt, {PROMPTING}",
    "TextModel.encode": "(self, prompt, *, raw=False, continue_final_message=False, "
    "reasoning_effort=None, chat_template_kwargs=None)",
    "TextModel.decode": "(self, token_ids)",
    "Request": "(prompt=None, messages=None, prompt_ids=None, id=None, stop=(), suffix='', *, "
    "template=None, sample=None, tools=None, tool_choice=None, parallel_tool_calls=None)",
    "TextModel.with_network": "(self, network)",
    "TextModel.save": "(self, folder, *, dtype=None)",
    "Canvas.keep": "(self, tokens, where=True)",
    "register": "(name)",
    "setting": "(default, values, help, *, static=False, **more)",
    "Values": "(kind=None, least=0, most=inf, words=())",
    "Sampler.score": "(self, distribution, key)",
    "RevisingSampler.revise": "(self, memory, block, scores, commit)",
    "LogitsProcessor.__call__": "(self, logits, position, canvas)",
    "diffusion_loss": f"({SCORING}=None, *, weights=None, lengths=None, remat=False)",
    "elbo": f"({SCORING}, *, draws=8, lengths=None, remat=False)",
    "token_log_probs": f"({SCORING}=None, *, prompt_mask_rate=0.15, lengths=None, remat=False)",
    "Settings.override": "(self, changes)",
    "Conventions": "(*, mask_id, end_ids=(), shifted=False, rules='llada', "
    "tempered_confidence=False, causality=None, strict_threshold=False, defaults=<factory>, "
    "vocab_size=None, tokens_for=None, preset=<factory>, signal_width=0, has_layers=True)",
    "intermediates": "(network, canvas, layers=None)",
    "register_model": "(name)",
    "text_model": "(network, tokenizer, *, context_length, mask_id=None, end_ids=(), "
    "shifted=False, mesh=None, batch_size=None)",
    "Sampler.initial_history": "(self, vocab_size)",
    "Sampler.observe": "(self, history, distribution)",
    "lay_out": "(prompts, gen_length, mask_id, *, suffixes=None, context_width=None)",
    "Recipe.build": "(settings, conventions)",
    "sample": "(model, recipe, canvas, key=None)",
    "init": "(recipe, canvas, key=None)",
    "init_store": "(model, recipe, canvas)",
    "step": "(model, recipe, state, store=None)",
    "run": "(model, recipe, state, store=None, *, max_steps=None, min_running=1)",
    "Sampler.begin": "(self, block)",
    "Sampler.select": "(self, memory, block, scores)",
    "surest": "(scores, count)",
    "confident": "(scores, threshold, at_least=1)",
    "JaxModel": "(apply, params=None)",
    "HostModel": "(function, vocab_size)",
}
ATTRIBUTES = {
    "TextModel": "network conventions",
    "Result": "index id text finish_reason error token_ids unmask_step confidence tokens steps "
    "passes rows_computed sample holes reasoning_content tool_calls",
    "Frame": "step text token_ids committed predictions fast span horizon view rows_computed "
    "seconds result reasoning_content",
    "Canvas": "tokens positions real gen_length",
    "State": "response unmask_step confidence steps running",
    "Block": "lo hi masked step length apply taken written tokens confidence key "
    "gen_length predicted history",
    "Distribution": "token confidence probabilities entropy position current logits history",
    "Settings": "sampler gen_length block_length cache cfg_scale temperature top_k top_p seed "
    "early_stop rules min_confidence high_confidence slow_steps slow_threshold slow_tokens "
    "fast_tokens window max_variance threshold steps schedule confidence prompt_interval "
    "response_interval refresh_ratio suffix_window speculate entropy_bound defer_repeats "
    "continue_final_message n ban logit_bias min_length processor remask_schedule remask_rate "
    "edit_threshold max_edit_steps regex json_schema reasoning_effort chat_template_kwargs",
    "InputError": "",
}


def test_the_public_names_and_signatures():
    assert set(sf.__all__) == {name.partition(".")[0] for name in [*SIGNATURES, *ATTRIBUTES]}
    assert set(sf.__all__) <= set(dir(sf))
    for path, expected in SIGNATURES.items():
        thing = sf
        for name in path.split("."):
            thing = getattr(thing, name)
        parameters = inspect.signature(thing).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]
        assert str(inspect.Signature(bare)) == expected
    for name, attributes in ATTRIBUTES.items():
        owner = getattr(sf, name)
        known = {*dir(owner), *getattr(owner, "__annotations__", ())}
        assert all(each in known or hasattr(owner(), each) for each in attributes.split())
    assert not hasattr(sf, "Engine")


def test_a_bad_prompt_costs_only_its_own_result(model):
    numpy = sf.Request(prompt_ids=np.array([1]), id=np.int64(9), stop=None, suffix=None)
    prompts = ["w1", None, [{"role": "user"}], numpy, np.array([1])]
    found = sorted(model.generate_many(prompts, gen_length=16, stop=None), key=lambda r: r.index)
    assert [(each.id, bool(each.error)) for each in found] == [
        *[(0, False), (1, True), (2, True), (9, False), (4, False)]
    ]
    assert found[3].token_ids == found[4].token_ids and type(found[3].id) is int


def test_a_chat_that_ends_with_the_assistant_can_be_continued(monkeypatch):
    notes, demo = [], sf.load("demo", mesh="data=1")
    monkeypatch.setattr("jax_slowfast.engine.text.encoder.log.warning", notes.append)
    question = "Tom has 9 coins. He loses 4. He finds 6 coins. How many does he have?"
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": "Tom begins"}]
    text = demo.generate(chat, gen_length=48, continue_final_message=True).text
    assert text.startswith(" with 9.") and not notes
    assert demo.encode(chat[:1], continue_final_message=True) == demo.encode(question)
    assert demo.decode(demo.encode(chat)) == demo.decode(demo.encode(chat)).rstrip() + "\n\n"
    assert len(notes) == 1 and "--continue-final-message" in notes[0]


def test_importing_touches_nothing():
    code = """
import sys, jax
before = dict(jax.config.values)
from jax_slowfast import *
assert {name: jax.config.values[name] for name in before} == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"transformers", "lm_eval", "torch", "orbax", "starlette"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
def test_the_manuals_examples(monkeypatch):
    names, printed = {}, {}
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])  # One replica will do.
    manual = (ROOT / "docs" / "library.md").read_text()
    for section in re.split(r"\n#+ ", manual):
        compiled = sf.sample._cache_size()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
                exec(code, names)
        printed[title := section.partition("\n")[0]] = output.getvalue()
        if title == "A sweep that compiles once":
            assert sf.sample._cache_size() == compiled
            assert len({line.partition(" ")[2] for line in printed[title].splitlines()}) == 3

    assert re.findall(r"#### (\d+)", printed["Text"]) in (["11", "7", "12"], ["11", "12", "7"])
    assert printed["Streaming"] == names["frame"].result.text
    assert printed["Streaming"].endswith("#### 7")
    assert printed["Infilling"] == " 4 - 2 = 2\n"
    assert len(set(printed["Fresh draws"].splitlines())) == 2
    assert printed["Arrays"].endswith("#### 7\n")
    assert printed["Stepping by hand"].endswith("[0 0] masks left\n")
    np.testing.assert_array_equal(names["spread"].response, names["state"].response)
    assert len(names["spread"].response.devices()) == 2
    assert re.fullmatch(r"\(2, \d+, (\d+), \1\)\n", printed["Looking inside"])
    assert printed["A model of your own"].startswith("[[ 5  6  7  8]\n [ 8  9 10 11]]")


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("page", ["constraints", "settings", "extending", "steering", "training"])
def test_the_examples_on_the_other_pages(page, registries, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs" / f"{page}.md").read_text()
    Path("page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)))
    names, printed = runpy.run_path("page.py"), capsys.readouterr().out
    if page == "constraints":
        assert 0 <= int(printed) <= 20
    elif page == "settings":
        first, *others = names["results"]
        assert others == [first] * 2 and first.text.endswith("#### 11")
    elif page == "extending":
        assert names["revised"].steps < 24
        assert names["by_name"] == names["by_object"]
        assert names["steady"].text.endswith("#### 11") and names["steady"].steps > 2
        assert all(names[each].text.endswith("#### 11") for each in ("by_name", "revised"))
    elif page == "steering":
        assert printed.startswith("[' 9', ' 9 - 4 = 5', ' 5 + 6 = 11']\n Bob begins with 9.")
        assert names["result"].text.endswith("#### 11")
    else:
        assert "#### 11" in printed and names["train_step"]._cache_size() == 1
        assert not jnp.array_equal(
            *(m.network.embedding[...] for m in (sf.load("trained"), names["model"]))
        )
        assert any(abs(each).max() > 0 for each in jax.tree.leaves(names["gradients"]))


@pytest.fixture
def model():
    return sf.TextModel(generator("llada-tiny"))


def test_a_stream_is_the_run_step_by_step(model):
    trace = next(trace for trace in TRACES if min(trace["view"]) < max(trace["view"]))
    request = sf.Request(prompt_ids=trace["prompt_ids"])
    frames = list(model.stream(request, **trace["options"], early_stop=False))
    assert [frame.result is None for frame in frames] == [True] * (trace["steps"] - 1) + [False]
    assert frames[-1].token_ids == trace["token_ids"]
    assert frames[-1].result.unmask_step == trace["unmask_step"]
    assert [frame.view for frame in frames] == trace["view"]
    for step, frame in enumerate(frames):
        assert frame.committed == [n for n, s in enumerate(trace["unmask_step"]) if s == step]
        assert frames[-1].text.startswith(frame.text)
        assert all(frame.span[0] <= place < frame.span[1] for place in frame.predictions)
        for place in frame.committed:
            expected = trace["token_ids"][place], trace["confidence"][place]
            assert frame.predictions[place] == pytest.approx(expected, abs=1e-3)
        if frame.view < 64:
            assert frame.fast and frame.view == frame.span[1] and frame.horizon is None
    sure = [place for place, (_, confidence) in frames[0].predictions.items() if confidence >= 0.3]
    assert frames[0].horizon == max(sure) + 1


def test_a_stream_never_shows_the_start_of_a_stop_string(model):
    request = sf.Request(prompt_ids=TRACES[2]["prompt_ids"])
    whole = model.generate(request, gen_length=64).text
    stop = " ".join(whole.split()[1:24])
    frames = list(model.stream(dataclasses.replace(request, stop=stop), gen_length=64))
    assert frames[-1].result.finish_reason == "stop"
    assert {frame.text.strip() for frame in frames} <= {"", whole.split()[0]}


@pytest.mark.parametrize("name", ["llada-tiny", "dream-tiny"])
@pytest.mark.parametrize("kind", ["jax", "host"])
def test_a_plain_function_gives_the_traces(name, kind):
    own = sf.TextModel(generator(name))
    first = next(t for t in TRACES if t["model"] == name and min(t["view"]) < max(t["view"]))
    traces = [trace for trace in TRACES if trace["id"][:-2] == first["id"][:-2]]
    if kind == "jax":
        network = sf.JaxModel(lambda net, tokens, seen: net(tokens, visible=seen), own.network)
    else:
        call = jax.jit(lambda tokens, seen: own.network(tokens[None], visible=seen[None])[0])

        def logits(row):
            padded = np.pad(row, (0, 160 - len(row)))
            return np.asarray(call(padded, np.arange(160) < len(row)))[: len(row)]

        network = sf.HostModel(logits, 200)
    settings = exactly(**first["options"], early_stop=False)
    prompts = [trace["prompt_ids"] for trace in traces]
    canvas = sf.lay_out(prompts, settings.gen_length, own.conventions.mask_id)
    state = sf.sample(network, sf.Recipe.build(settings, own.conventions), canvas)
    assert state.response.tolist() == [trace["token_ids"] for trace in traces]
    assert state.unmask_step.tolist() == [trace["unmask_step"] for trace in traces]


def test_a_host_function_sees_a_suffix_after_the_response():
    seen = []
    network = sf.HostModel(lambda row: seen.append(row.tolist()) or np.eye(9)[row * 0 + 8], 9)
    recipe = sf.Recipe.build(sf.Settings(sampler="fixed", gen_length=2), sf.Conventions(mask_id=0))
    sf.sample(
        network, recipe, sf.lay_out([[1, 2]], 2, 0, suffixes=[[3]], context_width=7)
    ).steps.item()
    assert seen == [[1, 2, 0, 0, 3], [1, 2, 8, 0, 3]]


def test_arrays_and_dicts_serve_as_numbers_and_settings(model):
    expected = model.generate(sf.Request(prompt_ids=[1, 2]), gen_length=64, high_confidence=0.5)
    for ids in (np.array([1, 2]), [np.int32(1), 2], jnp.array([1, 2])):
        config = {"gen_length": np.int64(64), "high_confidence": jnp.float32(0.5)}
        assert model.generate(sf.Request(prompt_ids=ids), config) == expected
    canvas = sf.lay_out(np.array([[1], [2]]), 1, 0, suffixes=np.array([[3], [4]]))
    assert canvas.tokens.tolist() == [[3, 1, 0], [4, 2, 0]]


def test_the_weights_can_first_be_used_inside_a_jit():
    model, tokens = sf.load(REFERENCE / "llada-tiny", mesh="data=1"), jnp.ones((1, 4), int)
    logits = jax.jit(lambda tokens: model.network(tokens))(tokens)
    np.testing.assert_allclose(logits, model.network(tokens), atol=1e-4)


def test_seeds_masks_and_unknown_tokens_at_the_array_level(model):
    def drawn(seed, mask_id=198):
        recipe = sf.Recipe.build(
            sf.Settings(gen_length=8, temperature=2, seed=seed), model.conventions
        )
        return sf.sample(model.network, recipe, sf.lay_out([[1], [200]], 8, mask_id))

    first = drawn(1)
    assert first.response.tolist() == drawn(1, mask_id=5).response.tolist()
    assert first.response.tolist() != drawn(2).response.tolist()
    assert (first.unmask_step[1] == -1).all()


def test_mistakes_are_named(model):
    import pandas

    recipe = sf.Recipe.build(sf.Settings(gen_length=4, cache="dual"), model.conventions)
    canvas, function = (
        sf.lay_out([[1]], 4, 0),
        sf.JaxModel(lambda _, tokens, seen: tokens[..., None]),
    )
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    pair, by_row = sf.lay_out([[1], [2]], 4, 0), jax.NamedSharding(mesh, jax.P("rows"))
    for mistake, cause in [
        (lambda: model.generate("w1", gen_lenght=8), "did you mean gen_length"),
        (lambda: model.generate("w1", "slowfst"), "did you mean slowfast"),
        (lambda: model.generate(["w1", "w2"]), "use generate_many"),
        (lambda: model.generate("w1", stop="w2"), "give Request"),
        (lambda: sf.load("demo", mesh=mesh), "mesh must look like"),
        (lambda: sf.init(recipe, jax.device_put(pair, by_row)), "AxisType.Auto"),
        (lambda: sf.lay_out([], 4, 0), "at least one prompt"),
        (lambda: model.generate("w1", max_new_tokens=5), "did you mean gen_length"),
        (lambda: model.generate("w1", do_sample=True), "did you mean temperature"),
        (lambda: model.generate_many({"prompt": "w1"}), "a list of prompts"),
        (lambda: model.generate({"prompt": "w1"}), "a dict is no prompt"),
        (lambda: model.generate_many(pandas.DataFrame({"prompt": ["w1"]})), "give its column"),
        (lambda: model.generate("w1", n=2), "generate_many"),
        (lambda: sf.Recipe.build(sf.Settings(n=2), model.conventions), "generate_many"),
        (lambda: canvas.keep([-1]), "token -1 is outside"),
        (lambda: canvas.keep([1] * 5), "of one shape"),
        (lambda: model.generate(7), "prompt must be text"),
        (lambda: model.generate_many("w1"), "use generate"),
        (lambda: model.generate("w1", sampler=sf.Sampler(), threshold=0.5), "no effect"),
        (lambda: next(model.stream("w1 " * 500, gen_length=64)), "too long"),
        (lambda: sf.load(REFERENCE / "absent"), "neither a folder"),
        (lambda: sf.init(recipe, sf.lay_out([[1]], 5, 0)), "gen_length 5"),
        (lambda: sf.sample(function, recipe, canvas), "a cache needs"),
    ]:
        with pytest.raises(sf.InputError, match=cause):
            mistake()


def test_init_runs_under_a_jit_that_closes_over_a_canvas_on_a_device():
    conventions = sf.Conventions(mask_id=0)
    recipe = sf.Recipe.build(sf.Settings(sampler="threshold", gen_length=4), conventions)
    canvas = jax.device_put(sf.lay_out([[2, 3]], 4, conventions.mask_id))
    state = jax.jit(lambda key: sf.init(recipe, canvas, key))(jax.random.key(0))
    assert state.running.tolist() == [True]
