"""Files of prompts, as people save them."""

import json

import pytest

from jax_slowfast.errors import InputError
from jax_slowfast.jobs.inputs import MAX_LINE, InputFile

PROMPTS = ["Grüße, 世界 🙂", "two\u2028lines\x0b"]
LINES = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]


def read(tmp_path, name, content, field=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(InputFile(tmp_path / name, name, field))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n".join(LINES) + "\n"),
        ("a.JSONL", "\ufeff\r\n" + "\r\n \r\n".join(LINES)),
        ("joined.jsonl", "".join(f"\ufeff{line}\n" for line in LINES)),
        ("a.Json", "\ufeff[\r\n" + ",\r\n".join(LINES) + "]"),
        ("a.json", json.dumps(PROMPTS)),
        ("a.TXT", "\ufeff" + "\r\n\r\n".join(PROMPTS)),
        ("nulls.jsonl", "\n".join(line[:-1] + ', "id": null, "messages": null}' for line in LINES)),
    ],
    ids=range(7),
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, text):
    rows = read(tmp_path, name, text)
    assert [(row.request.id, row.request.prompt, row.extras) for row in rows] == [
        (index, prompt, {}) for index, prompt in enumerate(PROMPTS)
    ]


def test_another_field_can_hold_the_prompt(tmp_path):
    (row,) = read(tmp_path, "a.jsonl", '{"question": "q", "prompt": "p", "answer": 4}', "question")
    assert (row.request.prompt, row.extras) == ("q", {"prompt": "p", "answer": 4})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"prompt": "b"', "line 2, column 15: not valid JSON"),
        ('{"question": "b", "answer": 1}', "line 2: no prompt.* has question, answer"),
        ('{"prompt": "b", "id": 0}', "line 2: duplicate id 0, as on line 1"),
        ('{"prompt": "b", "prompt_ids": [1]}', "line 2: give one of"),
        ('{"prompt": 7}', "line 2: prompt must be text"),
        ('{"prompt": "\\ud83d"}', "line 2: prompt must be text"),
        ('{"prompt_ids": [1.5]}', "line 2: prompt_ids must be"),
        ('{"messages": [{"role": "user"}]}', "line 2: messages must be"),
        ('{"prompt": "b", "stop": [1]}', "line 2: stop must be"),
        ('{"prompt": "b", "id": [1]}', "line 2: id must be"),
        ('{"prompt": "b", "x": NaN}', "line 2: NaN is not a finite"),
        ('{"prompt": "b", "x": 1e999}', "line 2: 1e999 is not"),
        ('"b"', "line 2: a row must be a JSON object"),
        ("[" * 65 + "]" * 65, "line 2: nested more than 64"),
        ("[" * 100_000, "line 2: nested more than 64"),
        ("x" * (MAX_LINE + 1), "line 2: over the limit"),
    ],
    ids=range(16),
)
def test_a_bad_row_is_named_with_its_line(tmp_path, second, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.jsonl", '{"prompt": "a"}\n' + second)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_told_to_use_utf8(tmp_path, name, encoding):
    text = '{"prompt": "café"}' if encoding == "cp1252" else '{"prompt": "tea"}'
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(tmp_path, name, text.encode(encoding))
