"""Answers that keep to `response_format` or a regex, judged by jsonschema and by `re`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest
from served import CHAT, MARKED_UP, until, user
from support import generator

import jax_slowfast as sf
from jax_slowfast.serving.api.query import read_query
from jax_slowfast.serving.model import ServedModel


class Answer(pydantic.BaseModel):
    name: Literal["Tom", "Mia"]
    coins: int = pydantic.Field(ge=0, le=20)


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def answered(server, **fields):
    status, reply = server.call(CHAT, {"messages": user(), **fields})
    assert status == 200 and reply["choices"][0]["finish_reason"] == "stop", reply
    return reply["choices"][0]["message"]["content"]


def test_each_answer_of_a_batch_keeps_to_its_own_format(server):
    schema, pattern = {"type": "array", "items": {"enum": [3, 4]}, "maxItems": 2}, r" Left: \d+"
    # The demo has never seen JSON, and would not close an object by itself.
    (brace,) = generator("demo").checkpoint.tokenizer.encode("}")
    any_object = {"response_format": {"type": "json_object"}, "logit_bias": {brace: 100}}
    asked = [{}, as_format(schema), {"regex": pattern}, any_object, {"preset": "markup"}]
    with ThreadPoolExecutor(len(asked)) as clients:
        free, array, matched, braced, preset = clients.map(lambda a: answered(server, **a), asked)
    assert free.endswith("#### 11")
    jsonschema.validate(json.loads(array), schema)
    assert re.fullmatch(pattern, matched) and re.fullmatch(MARKED_UP, preset)
    assert isinstance(json.loads(braced), dict)
    jsonschema.validate(json.loads(answered(server, preset="markup", json_schema=schema)), schema)


def test_a_schema_is_followed_wherever_a_client_puts_it(server):
    schema = {"enum": [[3, 4]]}
    wrapped = {"name": "coins", "schema": schema, "strict": True}
    for fields in [
        {"response_format": {"type": "json_object", "schema": schema}},
        {"response_format": {"type": "json_object", "json_schema": wrapped}},
        {"response_format": {"type": "json_schema", **wrapped}},
        {"json_schema": wrapped},
        {"json_schema": wrapped | {"title": "Coins"}},
        {"json_schema": wrapped | {"schema": json.dumps(schema)}},
    ]:
        assert json.loads(answered(server, **fields)) == [3, 4]
    for unread in [{"type": "text", "schema": schema}, {"type": "json_object", "value": schema}]:
        assert server.call(CHAT, {"messages": user(), "response_format": unread})[0] == 400


def test_the_clients_own_parser_takes_the_answer_whole_or_streamed(server):
    chat, fields = server.client.chat.completions, {"model": "demo", "messages": user()}
    whole = chat.parse(**fields, response_format=Answer).choices[0].message
    with chat.stream(**fields, response_format=Answer) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert isinstance(whole.parsed, Answer) and streamed.content == whole.content


def test_what_cannot_be_followed_is_refused_by_name(server, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "integer"}')
    for param, message, fields in [
        ("response_format", "at /minItems", as_format({"type": "array", "minItems": "two"})),
        ("response_format", "is refused", as_format({"$ref": path.as_uri()})),
        ("json_schema", "not valid JSON", {"json_schema": str(path)}),
        ("regex", "look-around", {"regex": "(?=a)a"}),
        ("regex", "must be text", {"regex": 7}),
        ("regex", "only one of", {"regex": "a", "response_format": {"type": "json_object"}}),
        ("regex", "limit of 16,384", {"regex": "a" * 16_385}),
        ("response_format", "limit of 16,384", as_format({"const": "a" * 16_384})),
        ("response_format", "1,001 objects", as_format({"anyOf": [{}] * 1000})),
    ]:
        status, reply = server.call(CHAT, {"messages": user(), **fields})
        assert (status, reply["error"]["param"]) == (400, param), reply
        assert message in reply["error"]["message"]


def test_an_answer_that_cannot_keep_to_its_pattern_is_the_requests_fault(server):
    for fields, code, cause in [
        ({"regex": "7", "ban": ["7"]}, "constraint_dead_end", "regex contradicts ban"),
        ({"regex": "7", "min_length": 5}, "constraint_dead_end", "regex contradicts min_length"),
        (
            as_format({"type": "string", "maxLength": 6, "pattern": "^(?=zq)"}),
            "invalid_answer",
            "(?=zq)",
        ),
    ]:
        status, reply = server.call(CHAT, {"messages": user(), **fields})
        assert (status, reply["error"]["code"]) == (400, code), reply
        assert cause in reply["error"]["message"]


def test_others_are_answered_while_an_automaton_is_built(server):
    marker = server.gate.with_suffix(".regex")
    with ThreadPoolExecutor(1) as client:
        held = client.submit(server.call, CHAT, {"messages": user(), "regex": "held"})
        until(marker.exists)
        try:
            assert answered(server).endswith("#### 11") and not held.done()
        finally:
            marker.unlink()
        assert held.result()[1]["choices"][0]["message"]["content"] == "held"


@pytest.mark.slow
def test_a_preset_that_speculates_is_served_and_refuses_a_regex():
    settings = generator("demo").resolve(
        sf.Settings(sampler="threshold", speculate=1, gen_length=8)
    )
    model = ServedModel(generator("demo"), {"drafts": settings}, {}, max_prompt_tokens=64)
    assert not model.engines["drafts"]._scheduler.constraints
    for message, fields in [
        ("speculate cannot go with regex", {"regex": "a"}),
        ("speculate cannot go with json_schema", as_format({"type": "null"})),
        ("cannot go with a temperature", {"temperature": 1}),
    ]:
        query = read_query({"messages": user(), **fields}, chat=True)
        with pytest.raises(sf.InputError, match=message) as raised:
            model.sequences(query, "drafts")
        assert [raised.value.field] == [*fields]
