"""Text in and out: chat, stop strings, errors by row, and the slots."""

import dataclasses
import itertools

import pytest
from support import SCRIPT, TRACES, edit_json, generator, random_script

from jax_slowfast import TextModel
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.engine import scheduler, slots
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.errors import InputError
from jax_slowfast.settings import Settings

SETTINGS = Settings(gen_length=64)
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
def test_a_stop_string_ends_its_own_row_however_late_it_is_seen(monkeypatch, watch_steps):
    monkeypatch.setattr(slots, "WATCH_STEPS", watch_steps)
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
    trace, usage = CASES[2], generator("llada-tiny").engine.usage
    before = usage.live_steps
    (result,) = answers(
        [Request(prompt_ids=trace["prompt_ids"], stop=words(trace["token_ids"][:1]))]
    )
    assert usage.live_steps - before < result.steps + slots.WATCH_STEPS < trace["steps"]


def test_a_bad_request_fails_its_own_row_only():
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


def test_sampled_rows_depend_on_seed_and_id_alone():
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


def test_the_loop_returns_only_when_a_row_ends_and_slots_stay_busy():
    engine = scheduler.Engine(random_script(0))
    jobs = [slots.Job(index, [2 + index % 4] * (1 + index % 9)) for index in range(64)]
    rows = [row for _, row in engine.run(jobs, Recipe.build(Settings(gen_length=24), SCRIPT), 4)]
    assert engine.usage.calls <= len(rows) == 64
    assert (
        engine.usage.live_steps == sum(row.steps for row in rows) > 0.85 * engine.usage.slot_steps
    )


def test_prompts_up_to_2000_tokens_fall_into_six_buckets():
    assert len({scheduler.bucket_for(length) for length in range(10, 2001)}) == 6
    assert all(length <= scheduler.bucket_for(length) for length in range(9000))


def test_text_that_spells_the_mask_stays_text():
    tokenizer = generator("demo").checkpoint.tokenizer
    text = "a <|mdm_mask|> b 你好 🙂"
    assert tokenizer.mask_id not in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_prompts_go_through_the_template_unless_raw():
    demo = generator("demo")
    decode = demo.checkpoint.tokenizer.decode
    assert decode(demo.encode(Request("Hi"))) == "Question: Hi\nAnswer:"
    assert decode(demo.encode(Request("Hi"), raw=True)) == "Hi"
    assert demo.encode(Request(prompt_ids=[5, 6])) == [5, 6]


def test_a_template_whose_markers_are_not_tokens_is_not_used(llada_copy):
    edit_json(
        llada_copy / "tokenizer_config.json",
        chat_template="w7 {{ messages[0].content }} <|eot_id|>",
    )
    assert Generator(Checkpoint(str(llada_copy))).encode(Request("w1")) == [1]
    edit_json(llada_copy / "tokenizer_config.json", chat_template="w7 {{ messages[0].content }}")
    chat = Generator(Checkpoint(str(llada_copy)))
    assert chat.encode(Request("w1")) == [7, 1]
    assert chat.checkpoint.tokenizer.end_texts == ()
