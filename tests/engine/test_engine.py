"""Text in and out: chat, stop strings, errors by row, and the slots."""

import dataclasses
import itertools
import json
from types import SimpleNamespace

import pytest
from support import REFERENCE, TRACES, edit_json, exactly, generator

from jax_slowfast import TextModel, generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine import generator as generating
from jax_slowfast.engine.batch import scheduler
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.usage import Usage
from jax_slowfast.errors import InputError
from jax_slowfast.io.progress import progress

SETTINGS = exactly(gen_length=64)
CASES = [trace for trace in TRACES if trace["id"].startswith("llada-00")]


def answers(requests, settings=SETTINGS, name="llada-tiny", **options):
    return sorted(
        generator(name).generate_many(requests, settings, **options), key=lambda r: r.index
    )


def words(ids):
    return " ".join(f"w{token}" for token in ids if token < 196)


def test_early_stop_is_the_full_run_cut_at_the_end_token():
    requests = [Request(prompt_ids=trace["prompt_ids"]) for trace in TRACES[:18]]
    full = answers(requests, SETTINGS.override({"early_stop": False}))
    assert "eos" in {result.finish_reason for result in full}
    for short, whole in zip(answers(requests), full, strict=True):
        ended = 197 in whole.token_ids
        length = whole.token_ids.index(197) + 1 if ended else 64
        assert len(whole.token_ids) == 64
        assert short.token_ids == whole.token_ids[:length]
        assert short.text == whole.text == words(short.token_ids)
        assert short.steps == max(whole.unmask_step[:length]) + 1
        assert short.finish_reason == whole.finish_reason == ("eos" if ended else "length")
        assert short.tokens == whole.tokens == length


@pytest.mark.parametrize("watch_steps", [1, 4, 64])
def test_a_stop_string_ends_its_own_request_however_late_it_is_seen(monkeypatch, watch_steps):
    monkeypatch.setattr(scheduler, "STOP_CHECK_STEPS", watch_steps)
    trace = CASES[2]
    ids, text = trace["token_ids"], words(trace["token_ids"])
    stop = words(ids[3:5])
    requests = [
        Request(prompt_ids=trace["prompt_ids"], stop=stops) for stops in (["", "no", stop], [""])
    ]
    stopped, free = answers(requests)
    assert (stopped.finish_reason, stopped.text) == ("stop", text[: text.index(stop)])
    assert stopped.token_ids == ids[:5]
    assert stopped.steps == max(trace["unmask_step"][:5]) + 1 < free.steps
    assert 0 < stopped.rows_computed < free.rows_computed
    assert free.text.startswith(stopped.text + stop)


def test_a_stop_string_saves_the_steps():
    trace, usage = CASES[2], generator("llada-tiny").usage
    before = usage.live_steps
    (result,) = answers(
        [Request(prompt_ids=trace["prompt_ids"], stop=words(trace["token_ids"][:1]))]
    )
    assert (
        usage.live_steps - before < result.steps + 2 * scheduler.STOP_CHECK_STEPS < trace["steps"]
    )


def test_a_bad_request_fails_its_own_request_only():
    good = Request(prompt_ids=CASES[0]["prompt_ids"])
    chat = Request(messages=[{"role": "user", "content": "w1"}])
    bad = [Request("w1 " * 449), Request(prompt_ids=[200]), Request(prompt_ids=[-1]), chat]
    *failed, fine = answers([*bad, good])
    assert [result.finish_reason for result in failed] == ["error"] * 4
    for result, cause in zip(
        failed, ["449 tokens", "token 200", "token -1", "no chat template"], strict=True
    ):
        assert cause in result.error
    assert fine.token_ids == CASES[0]["token_ids"][: fine.tokens]


def test_dream_refuses_an_empty_prompt():
    with pytest.raises(InputError, match="prompt is empty"):
        TextModel(generator("dream-tiny")).generate("", gen_length=8)


def test_sampled_answers_depend_on_seed_and_id_alone():
    def draw(ids, seed=0):
        requests = [Request("w1 w2", id=each) for each in ids]
        settings = SETTINGS.override({"temperature": 1.5, "seed": seed})
        return {
            result.id: dataclasses.replace(result, index=0)
            for result in answers(requests, settings)
        }

    first = draw(["a", 1, "1"])
    assert first == draw(["1", "a", 1])
    assert len({result.text for result in first.values()}) == 3
    assert first["a"].text != draw(["a", 1], seed=1)["a"].text


def test_results_come_as_they_are_ready_from_an_endless_input():
    slow, quick = (Request(prompt_ids=CASES[index]["prompt_ids"]) for index in (2, 1))
    results = generator("llada-tiny").generate_many(
        itertools.chain([slow], itertools.repeat(quick)), SETTINGS
    )
    assert [result.index for result in itertools.islice(results, 2)] == [1, 2]


@pytest.fixture
def compiled(monkeypatch):
    """The titles of the programs that were asked for."""
    titles, compile = [], Replicas.compile

    def counting(self, title, traces):
        titles.append(title)
        return compile(self, title, traces)

    monkeypatch.setattr(Replicas, "compile", counting)
    return titles


def test_one_program_serves_a_whole_file_of_mixed_lengths(monkeypatch, tmp_path, compiled):
    monkeypatch.setattr(generating, "READ_AHEAD", 1)
    (tmp_path / "in.txt").write_text("".join("w1 " * n + "\n" for n in (3, 9, 70, 5, 300, 1)))
    flags = f"--gen-length 64 --batch-size 2 --mesh data=1 --input {tmp_path / 'in.txt'}"
    assert generate.main(["--model", str(REFERENCE / "llada-tiny"), *flags.split()]) == 0
    assert compiled == ["the sampling loop for 2 × 576 positions"]


@pytest.mark.slow
def test_a_longer_prompt_late_in_an_iterator_gets_a_wider_program(monkeypatch, compiled):
    monkeypatch.setattr(generating, "READ_AHEAD", 1)
    short = Request(prompt_ids=CASES[0]["prompt_ids"])
    results = answers([short, short, Request("w1 " * 300), short, short])
    assert len(compiled) == 2 and not results[2].error
    for result in results[:2] + results[3:]:
        assert result.token_ids == CASES[0]["token_ids"][: result.tokens]


def test_an_engine_takes_requests_at_any_time_and_grows_for_them():
    trace, found = CASES[2], {}
    ids, short = trace["token_ids"], Request(prompt_ids=trace["prompt_ids"])
    with Engine(generator("llada-tiny"), SETTINGS) as engine:
        kept, dropped = engine.add_request(short), engine.add_request(short)
        assert engine.step(max_steps=1) == [] and engine.running == 2
        engine.abort(dropped)
        longer = engine.add_request(Request("w1 " * 300))
        stopped = engine.add_request(dataclasses.replace(short, stop=words(ids[3:5])))
        with pytest.raises(InputError, match="449 tokens"):
            engine.add_request(Request("w1 " * 449))
        while engine.has_work:
            found |= {o.sequence: engine.model.detokenizer.result(o) for o in engine.step()}
    assert found.keys() == {kept, longer, stopped} and not found[longer].error
    assert found[kept].token_ids == ids[: found[kept].tokens]
    assert (found[stopped].finish_reason, found[stopped].token_ids) == ("stop", ids[:5])


def test_a_slow_compile_gets_a_notice(monkeypatch, capsys):
    monkeypatch.setattr("jax_slowfast.engine.devices.replicas.QUIET_SECONDS", 0)
    flags = ["--prompt", "w1", "--gen-length", "7", "--sampler", "entropy"]
    assert generate.main(["--model", str(REFERENCE / "llada-tiny"), *flags]) == 0
    assert "note: compiling the sampling loop for 1 × 71 positions" in capsys.readouterr().err


def test_the_time_left_leaves_compiling_out(monkeypatch):
    now, usage = [0.0], Usage()
    monkeypatch.setattr(
        "jax_slowfast.engine.usage.time", SimpleNamespace(perf_counter=lambda: now[0])
    )
    with progress(title="rows", total=100, initial=10, clock=usage.clock) as bar:
        with usage.compiling():
            now[0] += 600
        now[0] += 10
        bar.update(30)
        assert "00:20" in str(bar)


RELEASED = json.loads((REFERENCE / "draws-v1.json").read_text())


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case["model"])
def test_a_seed_and_an_id_give_the_released_draws(case):
    requests = [
        Request(prompt_ids=CASES[n]["prompt_ids"], id=id) for n, id in enumerate([7, "a", None])
    ]
    results = answers(requests, exactly(**case["settings"]), case["model"])
    assert [result.token_ids for result in results] == case["token_ids"]


def test_text_that_spells_the_mask_stays_text():
    tokenizer = generator("demo").checkpoint.tokenizer
    text = "a <|mdm_mask|> b 你好 🙂"
    assert tokenizer.mask_id not in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_prompts_go_through_the_template_unless_raw():
    demo = generator("demo")
    decode = demo.checkpoint.tokenizer.decode
    assert decode(demo.encoder.prompt(Request("Hi"))) == "Question: Hi\nAnswer:"
    assert decode(demo.encoder.prompt(Request("Hi"), raw=True)) == "Hi"
    assert demo.encoder.prompt(Request(prompt_ids=[5, 6])) == [5, 6]


def test_a_template_whose_markers_are_not_tokens_is_not_used(llada_copy):
    edit_json(
        llada_copy / "tokenizer_config.json",
        chat_template="w7 {{ messages[0].content }} <|eot_id|>",
    )
    assert Generator(Checkpoint(str(llada_copy))).encoder.prompt(Request("w1")) == [1]
    edit_json(llada_copy / "tokenizer_config.json", chat_template="w7 {{ messages[0].content }}")
    chat = Generator(Checkpoint(str(llada_copy)))
    assert chat.encoder.prompt(Request("w1")) == [7, 1]
    assert chat.checkpoint.tokenizer.end_texts == ()
