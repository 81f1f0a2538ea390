"""What the server refuses, and how it says so."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from served import CHAT, COMPLETIONS, KEY, user
from starlette.requests import Request
from support import generator

from jax_slowfast import serve
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.transport import LARGEST_BODY, read_body

IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}
REFUSED = [
    # The field that is blamed, what the message says, and the request's fields.
    (
        "tools",
        "demo cannot call tools",
        {"tools": [{"type": "function", "function": {"name": "a"}}]},
    ),
    ("tools", "list of functions", {"tools": [{"type": "function"}]}),
    ("tool_choice", "there are no tools", {"tool_choice": "required"}),
    ("presence_penalty", "from -2 to 2", {"presence_penalty": 3}),
    ("min_p", "not supported", {"min_p": 0.1}),
    ("top_logprobs", "needs logprobs", {"top_logprobs": 2}),
    ("top_logprobs", "from 0 to 20", {"logprobs": True, "top_logprobs": 21}),
    ("preset", "the model's name says markup", {"model": "demo:markup", "preset": "mine"}),
    ("temprature", "did you mean temperature", {"temprature": 1}),
    ("temperature", "from 0 up", {"temperature": -1}),
    *((name, "not supported", {name: "x.py"}) for name in ("config", "plugin", "adapter")),
    *((name, "not supported", {name: "{{ 1 }}"}) for name in ("chat_template", "template")),
    ("processor", "start the server with it", {"processor": "mine"}),
    ("preset", "one of mine", {"preset": "configs/fast.json"}),
    ("cache", "further --config", {"cache": "prefix", "temperature": 1}),
    ("n", "from 1 to 128", {"n": 129}),
    ("n", "--max-queue 8", {"n": 9}),
    ("max_tokens", "from 1", {"max_tokens": 0}),
    ("max_completion_tokens", "differ", {"max_tokens": 4, "max_completion_tokens": 5}),
    ("stop", "up to 32 texts", {"stop": ["a"] * 33}),
    ("stop", "256 characters", {"stop": "a" * 257}),
    ("stream", "true or false, not 1", {"stream": 1}),
    ("stream_options", "include_usage must be", {"stream_options": {"include_usage": "yes"}}),
    ("logprobs", "true or false", {"logprobs": 1}),
    ("seed", "whole number", {"seed": 2**64}),
    ("echo", "not supported", {"echo": True}),
    ("diffusing", "needs stream", {"diffusing": True}),
    ("response_format", "must have the type", {"response_format": {"type": "xml"}}),
    ("logit_bias", "outside the model's vocabulary", {"logit_bias": {"640": 1}}),
    ("logit_bias", "over 512 tokens", {"logit_bias": dict.fromkeys(range(513), 1)}),
    ("min_length", "above gen_length", {"temperature": 1, "min_length": 49}),
    ("refresh_ratio", "no effect", {"cache": "none", "refresh_ratio": 0.5}),
    ("ban", "not one token", {"ban": ["two words"]}),
    ("messages", "is missing", {"messages": []}),
    ("messages", "list of objects", {"messages": "text"}),
    ("messages", "role must be", {"messages": [{"role": "function", "content": "4"}]}),
    ("messages", "must follow one with", {"messages": [{"role": "tool", "content": "4"}]}),
    ("messages", "only text", {"messages": user([IMAGE])}),
    ("messages", "have text", {"messages": user("\ud800")}),
    ("messages", "tokens, and --max-prompt-tokens", {"messages": user("secret " * 64)}),
    ("messages", "characters, and --max-prompt-tokens", {"messages": user("secret " * 50_000)}),
]
REFUSED_COMPLETIONS = [
    ("prompt", "must be text", {"prompt": 7}),
    ("prompt", "outside the model's vocabulary", {"prompt": [640]}),
    ("prompt", "too long", {"prompt": "a", "suffix": " secret" * 64}),
    ("suffix", "must be text", {"prompt": "a", "suffix": 1}),
    ("messages", "not supported", {"prompt": "a", "messages": user()}),
    ("n", "over the limit of 128", {"prompt": ["a", "b"], "n": 65}),
    ("prompt", "over the limit of 128", {"prompt": ["a"] * 129}),
    ("logprobs", "causal by token", {"prompt": "a", "echo": True, "logprobs": 1}),
]


def test_a_bad_field_is_named(server):
    for path, base, cases in [
        (CHAT, {"messages": user()}, REFUSED),
        (COMPLETIONS, {}, REFUSED_COMPLETIONS),
    ]:
        for param, message, fields in cases:
            status, reply = server.call(path, base | fields)
            assert (status, reply["error"]["param"]) == (400, param), reply
            assert message in reply["error"]["message"]
    for code, fields in [
        ("unsupported_parameter", {"min_p": 0.1}),
        ("unknown_parameter", {"temprature": 1}),
        ("context_length_exceeded", {"messages": user("secret " * 64)}),
    ]:
        assert server.call(CHAT, {"messages": user(), **fields})[1]["error"]["code"] == code
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.chat.completions.create(model="demo", messages=user(), **REFUSED[0][2])
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", "tools")
    assert server.call(CHAT, {"messages": user(), "model": "tests/reference/llada-tiny"})[0] == 404

    harmless = {"tools": [], "presence_penalty": 0, "user": "u", "stop": None, "seed": -1}
    parts = [{"type": "text", "text": "Hi"}]
    messages = [{"role": "developer", "content": "Add."}, {**user(parts)[0], "name": "Ana"}]
    assert server.call(CHAT, {"messages": messages, "max_tokens": 1, **harmless})[0] == 200


def test_a_bad_body_or_path_gets_an_error_in_openais_shape(server):
    for expected, message, path, body, headers in [
        (400, "not valid JSON", CHAT, b'{"messages": [', {}),
        (400, "JSON object", CHAT, b"[]", {}),
        (400, "not UTF-8", CHAT, b'{"user": "\xff"}', {}),
        (400, "nested", CHAT, b"[" * 100_000, {}),
        (400, "finite", CHAT, b'{"temperature": NaN}', {}),
        (413, "over the limit", CHAT, b"", {"Content-Length": str(LARGEST_BODY + 1)}),
        (413, "over the limit", CHAT, iter([b" " * LARGEST_BODY, b"{}"]), {}),
        (415, "application/json", CHAT, b"{}", {"Content-Type": "text/plain"}),
        (405, "GET", CHAT, None, {}),
        (404, "/v1/embeddings", "/v1/embeddings?prompt=secret", b"{}", {}),
    ]:
        status, reply = server.call(path, body, **headers)
        assert status == expected and message in reply["error"]["message"]


def test_a_body_that_stalls_is_given_up(monkeypatch):
    monkeypatch.setattr("jax_slowfast.serving.transport.BODY_SECONDS", 0)
    scope = {"type": "http", "headers": [(b"content-type", b"application/json")]}
    with pytest.raises(ApiError) as refusal:
        asyncio.run(read_body(Request(scope, lambda: asyncio.sleep(60))))
    assert refusal.value.status == 408


def test_the_key_guards_all_but_health_and_the_page(server):
    for wrong in ("", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
        for path in ("/v1/models", "/metrics", CHAT, COMPLETIONS, "/health/", "/elsewhere"):
            status, reply = server.call(path, Authorization=wrong)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
    for path in ("/", "/health"):
        with server.request(path, Authorization="") as response:
            assert response.status == 200 and KEY.encode() not in response.read()


def test_a_text_that_spells_the_mask_changes_no_other_threads_tokens():
    tokenizer = generator("demo").checkpoint.tokenizer
    mask, end = (tokenizer.specials[token] for token in (tokenizer.mask_id, *tokenizer.end_ids))
    texts = [mask * 3, f"a{end}"] * 1000
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(tokenizer.encode, texts))
    assert found == [*map(tokenizer.encode, texts[:2])] * 1000


def test_mistakes_in_the_flags_are_named(capsys, monkeypatch):
    monkeypatch.delenv("SLOWFAST_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            ([f"--port={taken.getsockname()[1]}"], "cannot listen on --host 127.0.0.1"),
            (["--port=65536"], "--port must be"),
            (["--api-key="], "not empty"),
            (["--allow-origin=example.com"], "--allow-origin must be"),
            (["--max-queue=0"], "--max-queue must be"),
            (["--max-prompt-tokens=4096", "--config=baseline"], "leaves no room"),
            (["--config=fast", "--config=fast"], "two configs are named fast"),
            (["--n=2"], "n is for"),
        ]:
            assert serve.main(["--port=0", *flags]) == 2
            assert cause in capsys.readouterr().err


def test_listening_elsewhere_without_a_key_gets_a_warning(capsys, monkeypatch):
    def warns(*flags):
        assert serve.main(["--port=0", "--config=absent", *flags]) == 2
        return "anyone who can reach" in capsys.readouterr().err

    monkeypatch.delenv("SLOWFAST_API_KEY", raising=False)
    assert not warns()
    elsewhere = SimpleNamespace(ip_address=lambda _: SimpleNamespace(is_loopback=False))
    monkeypatch.setattr("jax_slowfast.serving.server.ipaddress", elsewhere)
    assert warns() and not warns(f"--api-key={KEY}")
