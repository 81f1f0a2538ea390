"""Whole tool loops and streamed thoughts through real clients, on models that follow a script."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from scripted import BY_BYTE, CLOCK, OSLO, SETTINGS, TIME, WEATHER, Q
from served import CHAT, RESPONSES, serving, until, user

from scripts.check_serving import events

pytestmark = pytest.mark.external

ANSWER = "It is sunny in Oslo."
FLAT = {"type": "function", **WEATHER["function"]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def scripted_server(folder, name):
    (config := folder / "plain.json").write_text(json.dumps(SETTINGS))
    plugin = Path(__file__).parents[1] / "scripted.py"
    flags = f"--plugin={plugin}", f"--model=scripted-{name}", f"--config={config}", "--batch-size=1"
    return serving(folder, *flags)


@pytest.fixture(scope="module")
def dream(shared, tmp_path_factory, program_cache):
    with scripted_server(tmp_path_factory.mktemp("dream"), "dream") as server:
        yield server


@pytest.fixture(scope="module")
def gemma(shared, tmp_path_factory, program_cache):
    with scripted_server(tmp_path_factory.mktemp("gemma"), "gemma") as server:
        yield server


def whole(server, messages, **fields):
    reply = server.client.chat.completions.create(model="plain", messages=messages, **fields)
    return ChatCompletion.model_validate(reply.to_dict()).choices[0]


def streamed(server, messages, **fields):
    """As the client's own helper puts the chunks together."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state, create = ChatCompletionStreamState(), server.client.chat.completions.create
    for chunk in create(model="plain", messages=messages, stream=True, **fields):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot.choices[0]


def by_byte(server, messages, **fields):
    return streamed(server, messages, extra_body=BY_BYTE, **fields)


def calls_of(choice):
    functions = (call.function for call in choice.message.tool_calls or ())
    return [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions]


@pytest.mark.parametrize("ask", [whole, streamed, by_byte])
@pytest.mark.parametrize("name", ["dream", "gemma"])
def test_a_tool_loop_with_the_sdk(request, name, ask):
    server, messages, fields = request.getfixturevalue(name), user("forecast"), {"tools": [WEATHER]}
    fields |= {"reasoning_effort": "medium"} if name == "gemma" else {}
    first = ask(server, messages, **fields)
    assert (first.finish_reason, calls_of(first)) == ("tool_calls", [OSLO])
    assert not first.message.content
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "sunny"}
    second = ask(server, [*messages, first.message.to_dict(), result], **fields)
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)
    thoughts = [getattr(each.message, "reasoning_content", None) for each in (first, second)]
    assert thoughts == (["Look it up.", "Now I know."] if name == "gemma" else [None, None])


def test_the_sdk_hears_that_each_call_is_done_though_all_came_at_once(dream):
    fields = {"model": "plain", "messages": user("both"), "tools": [WEATHER, CLOCK]}
    with dream.client.chat.completions.stream(**fields) as stream:
        done = [each.name for each in stream if each.type == "tool_calls.function.arguments.done"]
    assert done == ["weather", "get-time"]


@pytest.fixture
def langchain(dream, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    from langchain_openai import ChatOpenAI

    return partial(ChatOpenAI, model="plain", base_url=f"{dream.url}/v1", api_key="-")


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"use_responses_api": True}])
def test_a_tool_loop_with_langchain(langchain, options):
    from langchain_core.tools import tool

    @tool
    def weather(city: str, days: int) -> str:
        """A forecast."""
        return "sunny" if (city, days) == ("Oslo", 2) else "unknown"

    bound, messages = langchain(**options).bind_tools([weather]), [("user", "forecast")]
    reply = bound.invoke(messages)
    messages += [reply, *map(weather.invoke, reply.tool_calls)]
    assert bound.invoke(messages).text == ANSWER


def test_langchain_parses_a_streamed_response(langchain):
    class Nothing(pydantic.BaseModel):
        pass

    chat = langchain(use_responses_api=True, streaming=True)
    assert chat.with_structured_output(Nothing).invoke("number") == Nothing()


def test_free_calls_do_not_wait_while_anothers_automaton_is_built(dream):
    marker = dream.gate.with_suffix(".regex")
    with ThreadPoolExecutor(1) as client:
        held = client.submit(dream.call, CHAT, {"messages": user("hello"), "regex": "held"})
        until(marker.exists)
        try:
            assert calls_of(whole(dream, user("forecast"), tools=[WEATHER])) == [OSLO]
        finally:
            marker.unlink()
        assert held.result()[0] == 200


@pytest.mark.parametrize("ask", [whole, by_byte])
def test_several_calls_and_those_that_are_cut_short_or_broken(dream, ask):
    tools = [WEATHER, CLOCK]
    both = ask(dream, user("both"), tools=tools)
    assert (both.message.content, calls_of(both)) == ("Let me see.", [OSLO, TIME])
    assert len({call.id for call in both.message.tool_calls}) == 2
    for choice in ("auto", "required"):
        cut = ask(dream, user("forecast"), tools=tools, tool_choice=choice, max_tokens=16)
        assert (cut.finish_reason, calls_of(cut)) == ("length", [])
        assert cut.message.content == '<tool_call>\n{"name": "weat'
    broken = ask(dream, user("broken"), tools=tools)
    assert (broken.finish_reason, calls_of(broken)) == ("stop", [])
    assert "weather}" in broken.message.content


def test_a_named_tool_keeps_to_its_schema(dream):
    named = {"type": "function", "function": {"name": "weather"}}
    (call,) = calls_of(whole(dream, user("month"), tools=[CLOCK, WEATHER], tool_choice=named))
    assert call["arguments"] == {"city": "Oslo", "days": 3}
    impossible = {"name": "weather", "parameters": {"required": "city"}}
    for field, fields in [
        ("tools", {"tools": [{"type": "function", "function": impossible}], "tool_choice": named}),
        ("tool_choice", {"tools": [CLOCK], "tool_choice": named}),
        ("reasoning_effort", {"reasoning_effort": "high"}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
    ]:
        status, reply = dream.call(CHAT, {"messages": user("hello"), **fields})
        assert (status, reply["error"]["param"]) == (400, field), reply


@pytest.mark.parametrize("name", ["dream", "gemma"])
def test_each_byte_of_an_emoji_is_a_token_of_its_own(request, name):
    server = request.getfixturevalue(name)
    for stop, text in [("\n", "Hello 🌍!"), ("!", "Hello 🌍")]:
        choice = whole(server, user("hello"), logprobs=True, stop=stop)
        assert (
            choice.message.content
            == by_byte(server, user("hello"), stop=stop).message.content
            == text
        )
        assert [token.bytes for token in choice.logprobs.content] == [[n] for n in text.encode()]
        assert choice.logprobs.content[6].token == r"bytes:\xf0"


def test_the_tokens_of_a_call_that_is_cut_short_add_up_to_its_text(gemma):
    choice = whole(gemma, user("month"), tools=[WEATHER], logprobs=True, max_tokens=21)
    assert choice.message.content == f"<|tool_call>call:weather{{city:{Q}O"
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content


def test_the_tokens_on_both_sides_of_a_call_add_up_to_the_text(dream):
    choice = whole(dream, user("around"), tools=[WEATHER, CLOCK], logprobs=True)
    assert (choice.message.content, calls_of(choice)) == (text := "Så, Oslo. Oslo!", [OSLO, TIME])
    assert [token.bytes for token in choice.logprobs.content] == [[n] for n in text.encode()]


def test_a_thought_on_the_canvas_is_no_part_of_what_is_settled(gemma):
    fields = {"messages": user("number"), "stream": True, "diffusing": True, **BY_BYTE}
    with gemma.held(), gemma.request(CHAT, fields) as response:
        chunks, shown = events(response), {"canvas": []}
        while "T" not in shown["canvas"]:
            gemma.step()
            (shown,) = next(chunks)["choices"]
            assert shown["settled"] == ""


def respond(server, **fields):
    return Response.model_validate(
        server.client.responses.create(model="plain", **fields).to_dict()
    )


def respond_in_a_stream(server, **fields):
    with server.client.responses.stream(model="plain", extra_body=BY_BYTE, **fields) as stream:
        events = list(stream)
    for event in events:
        EVENT.validate_python(event.to_dict(warnings=False))
    assert [event.sequence_number for event in events] == [*range(len(events))]
    response, said = events[-1].response, {}
    for event in events:
        if event.type.endswith(".delta"):
            said[event.item_id] = said.get(event.item_id, "") + event.delta
    assert said == {
        item.id: item.arguments if item.type == "function_call" else item.content[0].text
        for item in response.output
    }
    return response


@pytest.mark.parametrize("ask", [respond, respond_in_a_stream])
def test_a_tool_loop_with_responses(gemma, ask):
    fields = {"tools": [FLAT], "reasoning": {"effort": "low"}, "instructions": "Be brief."}
    first = ask(gemma, input="forecast", store=False, **fields)
    thought, call = first.output
    assert (thought.content[0].text, json.loads(call.arguments)) == (
        "Look it up.",
        OSLO["arguments"],
    )
    assert first.usage.output_tokens_details.reasoning_tokens == len("<thought\nLook it up.\n>")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    asked = user([{"type": "input_text", "text": "forecast"}])
    second = ask(gemma, input=[*asked, *first.output, result], **fields)
    assert (second.status, second.output_text) == ("completed", ANSWER)

    earlier = {"role": "assistant", "reasoning_content": "Look it up."}
    earlier["tool_calls"] = [{"id": "1", "function": OSLO}]
    messages = [{"role": "system", "content": "Be brief."}, *user("forecast"), earlier]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "sunny"})
    chat = {"messages": messages, "tools": [WEATHER], "reasoning_effort": "low"}
    assert gemma.call(CHAT, chat)[1]["usage"]["prompt_tokens"] == second.usage.input_tokens

    cut = ask(gemma, input="hello", max_output_tokens=14)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.type for item in cut.output] == ["message"] and cut.output_text == "Hell"


def test_responses_take_back_a_stream_that_has_text_around_its_calls(dream):
    fields = {"tools": [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]}
    counts = set()
    for ask, kinds in [(respond_in_a_stream, "mfm"), (respond, "mff")]:
        output = ask(dream, input="around", **fields).output
        assert "".join(item.type[0] for item in output[:3]) == kinds
        called = (item.call_id for item in output if item.type == "function_call")
        results = [{"type": "function_call_output", "call_id": c, "output": "x"} for c in called]
        again = respond(dream, input=[*user("around"), *output, *results], **fields)
        counts.add(again.usage.input_tokens)
    assert len(counts) == 1


def test_responses_follow_a_format_and_name_their_own_fields(dream):
    format = {"type": "json_schema", "name": "n", "strict": True, "schema": {"enum": [8]}}
    assert json.loads(respond(dream, input="number", text={"format": format}).output_text) == 8
    for field, fields in [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("input", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input", {"input": [{"type": "reasoning", "summary": 5}]}),
        ("input", {"input": "long " * 500}),
        ("max_output_tokens", {"max_output_tokens": 0}),
        ("max_tokens", {"max_tokens": 5}),
        ("reasoning", {"reasoning": {"effort": "high"}}),
        ("text", {"text": {"format": {"type": "xml"}}}),
        ("tools", {"tools": [{"type": "web_search"}]}),
    ]:
        status, reply = dream.call(RESPONSES, {"input": "hello", **fields})
        assert (status, reply["error"]["param"]) == (400, field), reply
    with pytest.raises(openai.NotFoundError):
        dream.client.responses.retrieve("resp_1")


def test_a_prompt_near_the_contexts_end_gets_what_fits(dream):
    (card,) = dream.client.models.list()
    messages = user("forecast")
    used = dream.call(CHAT, {"messages": messages})[1]["usage"]["prompt_tokens"]
    assert card.max_prompt_tokens == 2047
    for most, room in [(None, 9), (4096, 1), (4096, 0)]:
        fields = {"messages": user("forecast" + "." * (2048 - used - room)), "max_tokens": most}
        status, reply = dream.call(CHAT, fields)
        if room:
            assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
                "length",
                2048,
            )
        else:
            assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
