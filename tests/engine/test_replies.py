"""Thoughts and tool calls, from the published chat templates to a result and back."""

import json

import jsonschema
import pytest
from scripted import (
    CLOCK,
    GEMMA_OSLO,
    OSLO,
    PARAMETERS,
    SETTINGS,
    TIME,
    WEATHER,
    Q,
    chat_model,
    hermes,
)
from support import generator

import jax_slowfast as sf
from jax_slowfast import generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.generator import Generator

pytestmark = pytest.mark.usefixtures("default_promotion")
external = pytest.mark.external

TOOLS = [WEATHER, CLOCK]
NAMED = {"type": "function", "function": {"name": "weather"}}
NESTED = {
    "type": "object",
    "properties": {
        "max-age": {"type": "number"},
        "unit": {"enum": ["°C", "", None]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
        "notes": {"type": "object"},
    },
    "required": ["max-age"],
    "additionalProperties": False,
    "$defs": {"Stop": {"properties": {"name": {"type": "string", "maxLength": 30}}}},
}
ROUTE = {"type": "function", "function": {"name": "plan.route", "parameters": NESTED}}
VALID = [
    {"max-age": 1.5},
    {"max-age": -2, "unit": "°C", "stops": [{"name": 'a "b", c: {d}\n\\'}, {"name": ""}]},
    {"max-age": 0, "unit": "", "notes": {"to do": [True, None, "</tool_call>"], "x": {}}},
]
INVALID = [{}, {"max-age": "1"}, {"max-age": 1, "unit": "K"}, {"max-age": 1, "other": 1}]


def sequence_for(model, **fields):
    engine = Engine(model, sf.Settings(sampler="threshold", gen_length=8))
    return engine.encode(sf.Request("Hi", **fields))


def as_rendered(model, *calls):
    """The tokens that the chat template writes for these calls."""
    tokenizer, asked = model.checkpoint.tokenizer, [{"role": "user", "content": "Hi"}]
    said = {"role": "assistant", "content": "", "tool_calls": [{"function": c} for c in calls]}
    before = tokenizer.encode(tokenizer.render_chat(asked))
    ids = tokenizer.encode(tokenizer.render_chat([*asked, said]))[len(before) :]
    return ids[: next(n for n, token in enumerate(ids) if token in tokenizer.end_ids)]


def answer(name, script, tools=None, settings=(), **fields):
    return chat_model(name).generate(
        sf.Request(script, tools=tools, **fields), **SETTINGS | dict(settings)
    )


@external
@pytest.mark.parametrize("name", ["dream", "gemma", "Dream-v0-Instruct-7B"])
def test_what_a_template_writes_is_read_back_and_only_valid_calls_pass(shared, name):
    real = shared / "published" / name
    model = Generator(Checkpoint(str(real))) if real.exists() else chat_model(name)._generator
    sequence = sequence_for(model, tools=[*TOOLS, ROUTE], tool_choice="required")
    for arguments in [*VALID, *INVALID]:
        calls = [TIME, {"name": "plan.route", "arguments": arguments}]
        ids, matcher = as_rendered(model, *calls), sequence.constraint.matcher()
        assert (matcher.consume(ids) and matcher.is_accepting()) == (arguments in VALID), arguments
        if arguments in INVALID:
            continue
        read = model.detokenizer._message
        assert read(sequence, ids) == ("", "", calls)
        for end in range(len(ids)):  # Cut anywhere, it gives whole calls and no error.
            text, _, found = read(sequence, ids[:end], partial=True)
            assert not text and found == calls[: len(found)]
            assert read(sequence, ids[:end]).tool_calls == found


@external
def test_gemma_can_write_odd_keys_and_the_unnamed_ones_that_a_schema_asks_for(shared):
    arguments = {"filter[name]": 1, "xml:lang": "a\x01", "a\\b": None, "x-more": 2}
    parameters = {"properties": {name: {"maxLength": 9} for name in [*arguments][:3]}}
    parameters["patternProperties"] = {"^x-": {"type": "integer"}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    model, call = chat_model("gemma")._generator, {"name": "f", "arguments": arguments}
    sequence = sequence_for(model, tools=[tool], tool_choice="required")
    ids, matcher = as_rendered(model, call), sequence.constraint.matcher()
    assert matcher.consume(ids) and matcher.is_accepting()
    assert model.detokenizer._message(sequence, ids).tool_calls == [call]


@external
def test_gemmas_turn_goes_on_after_a_message_with_both_text_and_a_call(shared):
    model = chat_model("gemma")._generator
    said = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm."}
    call, result = {"id": "a", "function": OSLO}, {"tool_call_id": "a", "content": "dry"}
    messages = [{"role": "user", "content": "forecast"}, said | {"tool_calls": [call]}]
    request = sf.Request(messages=[*messages, {"role": "tool", **result}], tools=TOOLS)
    prompt = model.checkpoint.tokenizer.backend.decode(model.encoder.prompt(request))
    assert prompt.partition("<|turn>model\n")[2] == (
        f"<|channel>thought\nHm.\n<channel|>Let me see.{GEMMA_OSLO}"
        f"<|tool_response>response:weather{{value:{Q}dry{Q}}}<tool_response|>"
    )


@external
@pytest.mark.parametrize("family", ["dream", "gemma"])
def test_a_results_call_goes_back_into_a_history_as_it_is(shared, family):
    def tokens(call):
        turns = [
            {"role": "user", "content": "forecast"},
            {"role": "assistant", "tool_calls": [call]},
        ]
        return chat_model(family).encode(
            [*turns, {"role": "tool", "name": "weather", "content": "dry"}]
        )

    assert tokens(OSLO) == tokens({"type": "function", "function": OSLO}) != tokens(TIME)
    with pytest.raises(sf.InputError, match="a name and arguments"):
        tokens({"name": "weather", "args": OSLO["arguments"]})


@external
def test_a_call_that_cannot_be_read_stays_text(shared):
    tools = sequence_for(chat_model("dream")._generator, tools=TOOLS).tools
    for text in ["[1]", '{"name": 3}', '{"name": "a", "arguments": [NaN]}', "[" * 5000, ""]:
        text = f"Hm. <tool_call>{text}</tool_call>"
        assert tools.split(f"{text}\n{hermes(OSLO)}") == (text, [OSLO])
    assert tools.split(f"A <tool_call> tag.\n{hermes(OSLO)}") == ("A <tool_call> tag.", [OSLO])
    assert tools.split(hermes(OSLO).replace("2", '"2"')) == ("", [OSLO])

    gemma = chat_model("gemma")._generator
    quoted = f"<|tool_call>call:weather{{city:{Q}Oslo{Q}}}<tool_call|>"
    read = gemma.detokenizer._message(sequence_for(gemma, tools=TOOLS), [*quoted.encode()])
    assert read == (quoted, "", [])
    unquoted = "<|tool_call>call:weather{time:12:30}<tool_call|>"
    assert sequence_for(gemma, tools=TOOLS).tools.split(unquoted) == (unquoted, [])


@external
def test_odd_calls_are_the_requests_fault(shared):
    for arguments in ['{"city": "\\ud800"}', "[1]", '{"city":']:
        call = {"function": {"name": "weather", "arguments": arguments}}
        with pytest.raises(sf.InputError, match=r"surrogate|a tool call's arguments"):
            chat_model("dream").encode([{"role": "assistant", "tool_calls": [call]}])
    sequence = sequence_for(chat_model("dream")._generator, tools=TOOLS, tool_choice=NAMED)
    assert "calls 'get-time'" in str(sequence.constraint.fault_in("", [OSLO, TIME]))


@external
def test_calls_and_thoughts_are_parts_of_a_result(shared):
    both = answer("dream", "both", TOOLS)
    assert (both.text, both.tool_calls) == ("Let me see.", [OSLO, TIME])
    assert answer("dream", "both", TOOLS, parallel_tool_calls=False).tool_calls == [OSLO]
    for name in ("sdar", "gemma"):
        result = answer(name, "forecast", TOOLS, {"reasoning_effort": "high"})
        assert (result.text, result.reasoning_content) == ("", "Look it up.")
        assert (result.tool_calls, result.finish_reason) == ([OSLO], "eos")
    tags = answer("sdar", "tags", TOOLS)
    assert (tags.text, tags.reasoning_content) == ("Write <think> first.", None)


@external
def test_an_empty_thought_leaves_nothing_in_any_text(shared):
    model, expected = chat_model("gemma"), "Hello 🌍!\nBye."
    *frames, last = model.stream("hello", **SETTINGS | {"threshold": 1})
    assert (last.result.text, last.result.reasoning_content) == (expected, None)
    assert len(frames) > 9 and all(expected.startswith(frame.text) for frame in frames)
    assert not any(frame.reasoning_content for frame in frames)
    assert model.decode(last.result.token_ids) == expected
    assert "".join(model._generator.checkpoint.tokenizer.pieces(last.result.token_ids)) == expected
    assert answer("gemma", "hello", stop="\n").text == "Hello 🌍!"
    assert model.generate("<|turn>user\nhello<|turn>model\n", raw=True, **SETTINGS).text == expected


@external
@pytest.mark.parametrize("name", ["dream", "gemma"])
def test_a_model_that_strays_is_held_to_a_required_or_strict_tool(shared, name):
    strict = {**WEATHER, "function": WEATHER["function"] | {"strict": True}}
    assert answer(name, "month", TOOLS).tool_calls[0]["arguments"]["days"] == 30
    for script, tools, choice in [
        ("month", TOOLS, "required"),
        ("month", [strict, CLOCK], "auto"),
        ("hello", TOOLS, NAMED),
    ]:
        (call,) = answer(name, script, tools, tool_choice=choice).tool_calls
        assert call["name"] == "weather"
        jsonschema.validate(call["arguments"], PARAMETERS)
    assert answer(name, "hello", [strict]).text.startswith("Hello 🌍!")
    number = {"json_schema": {"type": "integer"}}
    assert answer(name, "number", TOOLS, number).text == "7"
    assert answer(name, "forecast", TOOLS, number).tool_calls == [OSLO]


@external
@pytest.mark.parametrize("name", ["sdar", "gemma"])
def test_a_schema_holds_for_the_answer_and_leaves_the_thought_free(shared, name):
    settings = {"json_schema": {"enum": [8]}, "reasoning_effort": "low"}
    result = answer(name, "number", TOOLS, settings)
    assert (result.reasoning_content, json.loads(result.text)) == ("Three and four.", 8)


@external
def test_the_line_breaks_after_a_thought_are_no_part_of_a_regex(shared):
    for regex in (r"\d", "(?s).", r"7|\s+x"):
        result = answer("sdar", "number", settings={"regex": regex})
        assert (result.text, result.finish_reason) == ("7", "eos")
    with pytest.raises(sf.InputError, match="no text starts with a line break"):
        answer("sdar", "number", settings={"regex": r"\n7"})


@external
def test_a_character_whose_bytes_are_partly_masked_is_drawn(shared):
    tokenizer = chat_model("gemma")._generator.checkpoint.tokenizer
    ids = [*tokenizer.encode("🌍🌍"), 256, *b"a"]
    for masked in range(8):
        pieces = tokenizer.pieces([None if n == masked else token for n, token in enumerate(ids)])
        assert pieces[masked] is None and "".join(filter(None, pieces)).endswith(" a")


@external
def test_an_argument_that_is_valid_as_it_stands_is_not_converted(shared):
    code = {"$ref": "#/$defs/Code"}
    named = {kind: {"anyOf": [code, {"type": kind}]} for kind in ("null", "integer")}
    named["days"] = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    parameters = {
        "properties": named | {"odd": {"anyOf": 3}},
        "$defs": {"Code": {"type": "string"}},
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    tools = sequence_for(chat_model("dream")._generator, tools=[tool]).tools
    call = {"name": "f", "arguments": {"null": "None", "integer": "00501", "odd": "1"}}
    assert tools.split(hermes(call)) == ("", [call])
    (converted,) = tools.split(hermes({"name": "f", "arguments": {"days": "2"}}))[1]
    assert converted["arguments"] == {"days": 2}


@external
def test_thinking_is_switched_in_the_prompt(shared):
    def prompt(name, **settings):
        model = chat_model(name)
        return model._generator.checkpoint.tokenizer.backend.decode(model.encode("Hi", **settings))

    on, off = ({"chat_template_kwargs": {"enable_thinking": flag}} for flag in (True, False))
    assert "<|think|>" in prompt("gemma", reasoning_effort="low") == prompt("gemma", **on)
    assert "<|think|>" not in prompt("gemma") == prompt("gemma", reasoning_effort="none")
    assert "</think>" in prompt("sdar", reasoning_effort="none") == prompt("sdar", **off)
    assert "</think>" not in prompt("sdar", reasoning_effort="high")
    for name in ("bos_token", "messages", "tools", "chat_template", "enable_thinkin"):
        with pytest.raises(sf.InputError, match=f"takes no '{name}'"):
            prompt("gemma", chat_template_kwargs={name: "x"})


@external
def test_generate_keeps_the_thought_out_of_the_answer(shared, tmp_path, capfd):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--model=scripted-gemma", "--prompt=number", f"--output={tmp_path / 'rows.jsonl'}"]
    assert generate.main([*flags, "--reasoning-effort=high"]) == 0
    printed, row = capfd.readouterr(), json.loads((tmp_path / "rows.jsonl").read_text())
    assert printed.out == "7\n" and "thought: Three and four." in printed.err
    assert (row["text"], row["reasoning_content"]) == ("7", "Three and four.")
    assert generate.main([*flags, "--overwrite", '--chat-template-kwargs={"thinks": true}']) == 2
    assert "takes no 'thinks'" in capfd.readouterr().err


def test_a_model_without_tools_or_thinking_says_so():
    demo = sf.TextModel(generator("demo"))
    called = [{"role": "assistant", "tool_calls": [{"function": OSLO}]}]
    for cause, prompt, settings in [
        ("demo cannot call tools: its chat template has no", sf.Request("Hi", tools=TOOLS), {}),
        ("demo cannot call tools", called, {}),
        ("demo has no switch for thinking", "Hi", {"reasoning_effort": "low"}),
        ("takes no 'enable_thinking'", "Hi", {"chat_template_kwargs": '{"enable_thinking": 1}'}),
    ]:
        with pytest.raises(sf.InputError, match=cause):
            demo.generate(prompt, **settings)
    off = {"reasoning_effort": "none", "chat_template_kwargs": {"thinking": False}}
    unused = sf.Request("Hi", tools=TOOLS, tool_choice="none")
    assert demo.encode(unused, **off) == demo.encode("Hi")


def test_bad_tools_are_named():
    def named(name, **more):
        return [{"type": "function", "function": {"name": name, **more}}]

    for cause, fields in [
        ("list of functions", {"tools": [{"type": "web_search"}]}),
        ("name must be", {"tools": named("a b")}),
        ("two tools", {"tools": named("a") * 2}),
        ("as an object", {"tools": named("a", parameters=[])}),
        ("valid text", {"tools": named("a", description="\ud800")}),
        ("no tools", {"tool_choice": "required"}),
        ("one of the tools", {"tools": [CLOCK], "tool_choice": NAMED}),
    ]:
        with pytest.raises(sf.InputError, match=cause):
            sf.Request("Hi", **fields)
