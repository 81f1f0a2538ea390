"""The OpenAI API, through its official client."""

import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.responses import ResponseFailedEvent
from served import CHAT, QUESTION, SETTINGS, SLOWLY, user
from support import generator

import jax_slowfast as sf
from jax_slowfast.config.settings import OPTIONS
from jax_slowfast.demo.problems import unseen_chats
from jax_slowfast.engine.request import Customised
from jax_slowfast.serving.api.query import read_query
from jax_slowfast.serving.model import ServedModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for completions.

RAW = f"Question: {QUESTION}\nAnswer:"
TOKENIZER = generator("demo").checkpoint.tokenizer


def generated(requests, **settings):
    """Give at least two, so that every call runs the same program."""
    results = sf.TextModel(generator("demo")).generate_many(requests, **SETTINGS | settings)
    return sorted(results, key=lambda result: (result.index, result.sample))


def ask(server, messages=None, extra=None, **fields):
    create = server.client.chat.completions.create
    return create(model="demo", messages=messages or user(), extra_body=extra, **fields)


def text_of(server, **fields):
    return ask(server, **fields).choices[0].message.content


def test_answers_are_those_of_generate_whoever_shares_the_batch(server):
    chats = [messages for messages, _ in unseen_chats(6, shots=0)]
    lengths = [48, 48, 48, 48, 9, 1]
    expected = generated(
        Customised(messages=chat, changes={"gen_length": length})
        for chat, length in zip(chats, lengths, strict=True)
    )
    with ThreadPoolExecutor(6) as clients:
        replies = list(clients.map(lambda m, n: ask(server, m, max_tokens=n), chats, lengths))
    assert {result.finish_reason for result in expected} == {"eos", "length"}
    for reply, result, chat in zip(replies, expected, chats, strict=True):
        type(reply).model_validate(reply.to_dict())
        (choice,), prompt = reply.choices, len(sf.TextModel(generator("demo")).encode(chat))
        assert (choice.message.content, choice.steps) == (result.text, result.steps)
        assert choice.finish_reason == result.finish_reason.replace("eos", "stop")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, result.tokens)
        assert reply.usage.total_tokens == prompt + result.tokens
    assert len({reply.id for reply in replies}) == 6

    scored = ask(server, chats[0], logprobs=True, max_completion_tokens=48).choices[0].logprobs
    assert "".join(entry.token for entry in scored.content) == expected[0].text
    found = [math.exp(entry.logprob) for entry in scored.content]
    assert found == pytest.approx(expected[0].confidence[:-1], abs=1e-4)


def test_a_seed_gives_generates_draws_and_none_gives_new_ones(server):
    drawing = {"temperature": 3, "top_p": 0.99, "n": 3}
    expected = [result.text for result in generated([QUESTION], **drawing, seed=7)]
    reply = ask(server, **drawing, seed=7)
    assert [(c.index, c.message.content) for c in reply.choices] == [*enumerate(expected)]
    assert reply.usage.prompt_tokens == ask(server).usage.prompt_tokens
    for seed in (None, -1):
        assert (
            len({text_of(server, temperature=50, max_tokens=8, seed=seed) for _ in range(3)}) == 3
        )
    assert text_of(server, temperature=50, top_p=0) == text_of(server, temperature=0, top_p=0.5)


def test_completions_take_prompts_as_they_are_and_fill_in(server):
    begun = f"{RAW} Tom begins with 9. First take away:"
    create, whole = server.client.completions.create, text_of(server)
    for prompts in ([RAW, begun], [TOKENIZER.encode(RAW), TOKENIZER.encode(begun)]):
        reply = create(model="demo", prompt=prompts, n=2, echo=True)
        type(reply).model_validate(reply.to_dict())
        assert [choice.text for choice in reply.choices[:2]] == [RAW + whole] * 2
        assert all(c.text.startswith(f"{begun} 9 - 4 = 5.") for c in reply.choices[2:])

    suffixes = [f". Then add: {left} + 6 = {left + 6}." for left in (5, 2)]
    asked = [sf.Request(prompt_ids=TOKENIZER.encode(begun), suffix=text) for text in suffixes]
    expected = generated(Customised(**vars(r), changes={"gen_length": 5}) for r in asked)
    assert expected[0].confidence != pytest.approx(expected[1].confidence, abs=1e-2)
    for suffix, result in zip(suffixes, expected, strict=True):
        reply = create(model="demo", prompt=begun, suffix=suffix, max_tokens=5, logprobs=0)
        assert reply.choices[0].text == result.text == " 9 - 4 = 5"
        found = [*map(math.exp, reply.choices[0].logprobs.token_logprobs)]
        assert found == pytest.approx(result.confidence, abs=1e-4)


def test_a_stream_adds_up_to_the_whole_answer(server):
    whole = ask(server, extra=SLOWLY)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    with server.held():
        stream = ask(server, extra=SLOWLY, **options)
        for _ in range(24):
            server.step()
        chunks = [next(stream)]
    *chunks, last = [*chunks, *stream]
    choices = [chunk.choices[0] for chunk in chunks]
    assert [c.delta.role for c in choices] == ["assistant"] + [None] * (len(chunks) - 1)
    assert choices[0].delta.content and len(choices) > 1
    assert "".join(c.delta.content for c in choices) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(c.id, c.object) for c in chunks} == {(last.id, "chat.completion.chunk")}

    stop, create = "Then add: 5", server.client.completions.create
    before, found, _ = whole.choices[0].message.content.partition(stop)
    assert found and text_of(server, stop=stop, extra=SLOWLY) == before
    texts = ["", ""]
    for chunk in create(model="demo", prompt=RAW, n=2, stop=[stop], stream=True, extra_body=SLOWLY):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [before] * 2


def test_a_diffusing_stream_shows_the_canvas_after_each_step(server):
    whole, canvases = ask(server).choices[0], []
    with server.held():
        stream = ask(server, stream=True, extra={"diffusing": True})
        for _ in range(whole.steps):
            server.step()
            canvases.append(next(stream).choices[0])
    *canvases, last = canvases
    assert (last.delta.content, last.finish_reason) == (whole.message.content, "stop")
    masks = [shown.canvas.count(None) for shown in canvases]
    assert len(masks) > 1 and masks == sorted(set(masks), reverse=True)
    for shown in canvases:
        assert len(shown.canvas) == SETTINGS["gen_length"]
        assert shown.delta.content == "".join("░" if p is None else p for p in shown.canvas)
        assert whole.message.content.startswith(shown.settled)
    assert canvases[-1].settled


def test_a_streamed_response_that_fails_says_so_and_raises_in_the_client(server):
    ask = {"model": "demo", "input": QUESTION, "extra_body": {"regex": "a", "min_length": 9}}
    events = []
    with (
        pytest.raises(openai.APIError, match="regex contradicts min_length") as raised,
        server.client.responses.stream(**ask) as stream,
    ):
        events += stream
    failed = ResponseFailedEvent.model_validate(events[-1].to_dict())
    assert (failed.response.status, raised.value.code) == ("failed", "constraint_dead_end")
    assert [event.sequence_number for event in events] == [*range(len(events))]


def test_a_request_steers_only_its_own_answer(server):
    plain, (eleven,) = text_of(server), TOKENIZER.encode(" 11")
    steering = [{"logit_bias": {eleven: -100}}, {"extra": {"ban": ["11"]}}, {}]
    with ThreadPoolExecutor(3) as clients:
        biased, banned, other = clients.map(lambda fields: text_of(server, **fields), steering)
    assert plain.endswith("#### 11") and other == plain
    assert " 11" not in biased and " 11" not in banned
    assert ask(server, extra={"min_length": 48}).choices[0].finish_reason == "length"


def test_penalties_and_the_likeliest_tokens_are_those_of_generate(server):
    asked = {"frequency_penalty": 2, "presence_penalty": 1.5, "top_logprobs": 5}
    asked |= {"temperature": 3, "seed": 1}
    expected, _ = generated([QUESTION] * 2, **asked)
    plain = {"temperature": 3, "seed": 1, "logprobs": True}
    with ThreadPoolExecutor(2) as clients:
        reply, neighbour = clients.map(lambda a: ask(server, **a), [plain | asked, plain])
    (choice,), (other,) = type(reply).model_validate(reply.to_dict()).choices, neighbour.choices
    assert choice.message.content == expected.text
    assert other == ask(server, **plain).choices[0] and other.message.content != expected.text
    assert not any(token.top_logprobs for token in other.logprobs.content)
    first = choice.logprobs.content[0].top_logprobs
    assert [each.logprob for each in first] == pytest.approx(
        [p for _, p in expected.top_logprobs[0]], abs=1e-3
    )

    create = server.client.completions.create
    listed = (
        create(model="demo", prompt=RAW, logprobs=5, temperature=9, seed=1, max_tokens=9)
        .choices[0]
        .logprobs
    )
    for token, logprob, top in zip(
        listed.tokens, listed.token_logprobs, listed.top_logprobs, strict=True
    ):
        values = [*top.values()]
        assert len(top) in (5, 6) and values == sorted(values, reverse=True)
        assert top[token] == pytest.approx(logprob, abs=1e-4)
    assert listed.tokens != [next(iter(top)) for top in listed.top_logprobs]


def test_max_tokens_is_a_ceiling_and_min_tokens_a_floor(server):
    plain = ask(server)
    assert all(ask(server, max_tokens=most).choices == plain.choices for most in (2**40, -1))
    least = plain.usage.completion_tokens + 2
    assert ask(server, extra={"min_tokens": least}).usage.completion_tokens > least
    for most, extra in [(4096, {"ignore_eos": True}), (45, {"min_tokens": 4096})]:
        reply = ask(server, max_tokens=most, extra=extra)
        assert reply.usage.completion_tokens == min(most, 48)
        assert reply.choices[0].finish_reason == "length"


def test_every_setting_is_followed_or_refused_and_none_compiles(server):
    statuses = {}
    for name, option in OPTIONS.items():
        for value in (*option.values.words[:2], 0.5, 2, True, "none", [[]]):
            status, reply = server.call(CHAT, {"messages": user(), "max_tokens": 2, name: value})
            assert status == 200 or (status == 400 and name in str(reply)), (name, value, reply)
            statuses[name, str(value)] = status
    assert statuses["threshold", "0.5"] == statuses["temperature", "2"] == 200
    assert statuses["block_length", "2"] == statuses["cfg_scale", "2"] == 400


def test_models_and_metrics(server):
    model, *presets = server.client.models.list()
    assert [each.id for each in presets] == ["demo:mine", "demo:markup"]
    assert [model, *presets] == [
        server.client.models.retrieve(each.id) for each in [model, *presets]
    ]
    for name in ("demo:markup", "markup"):
        reply = server.client.chat.completions.create(model=name, messages=user())
        assert reply.model == name and reply.choices[0].message.content.startswith("<b>")
    assert model.presets == [
        {"name": name, "max_tokens": 48, "batch_size": 2} for name in ("mine", "markup")
    ]
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.models.retrieve("gpt-4")
    assert refusal.value.code == "model_not_found"

    def counts():
        tokens = [server.metric("tokens_total", kind=kind) for kind in ("prompt", "completion")]
        times = ("time_to_first_text", "request_duration")
        work = [server.metric(f"{name}_total", preset="mine") for name in ("steps", "passes")]
        return [*tokens, *work, *(server.metric(f"{name}_seconds_count") for name in times)]

    before, reply = counts(), ask(server, extra={"preset": "mine"})
    usage, steps = reply.usage, reply.choices[0].steps
    added = [now - then for now, then in zip(counts(), before, strict=True)]
    assert added == [usage.prompt_tokens, usage.completion_tokens, steps, steps, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 3])
def test_lm_evals_chat_client(server, monkeypatch, clients):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    monkeypatch.setenv("OPENAI_API_KEY", server.client.api_key)
    lm = get_model("local-chat-completions")(
        model="demo", base_url=server.url + CHAT, max_gen_toks=48, num_concurrent=clients
    )
    chats = [messages for messages, _ in unseen_chats(3, shots=0)]
    options = {"until": ["####"], "do_sample": False}
    asked = [Instance("generate_until", {}, (lm.apply_chat_template(c), options), 0) for c in chats]
    expected = generated(sf.Request(messages=chat, stop="####") for chat in chats)
    assert lm.generate_until(asked) == [result.text for result in expected]


def test_a_sampler_that_draws_without_a_temperature_draws_anew_too():
    demo = generator("demo")
    said = sf.Settings(sampler="fixed", confidence="random", steps=4, gen_length=16)
    model = ServedModel(demo, {"random": demo.resolve(said)}, {}, max_prompt_tokens=64)
    (engine,) = model.engines.values()

    def order(**fields):
        (sequence,) = model.sequences(read_query({"prompt": RAW, **fields}, chat=False), "random")
        engine.add(sequence)
        while not (outputs := engine.step()):
            pass
        return tuple(demo.detokenizer.result(outputs[0]).unmask_step)

    assert len({order(ignore_eos=True) for _ in range(3)}) == 3
    for repeatable in ({"seed": 5}, {"temperature": 0}):
        assert order(ignore_eos=True, **repeatable) == order(ignore_eos=True, **repeatable)
