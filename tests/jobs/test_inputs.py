"""Files of prompts, as people save them."""

import csv
import json

import pyarrow.parquet
import pytest
from support import resolved

from jax_slowfast.errors import InputError
from jax_slowfast.io.records import MAX_LINE
from jax_slowfast.jobs.inputs import InputFile

PROMPTS = ["Grüße, 世界 🙂", "two\u2028lines\x0b"]
LINES = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]


def read(tmp_path, name, content, field=None, settings=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(InputFile(tmp_path / name, name, field, settings=settings))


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
        ("a.CSV", '\ufeff prompt ,\r\n\r\n"{}",\r\n,\r\n{},'.format(*PROMPTS)),
        ("a.tsv", "id\tprompt\n0.0\t{}\n\t{}\n".format(*PROMPTS)),
        ("spaced.csv", 'id, prompt\n0, "{}"\n1, {}'.format(*PROMPTS)),
        ("upper.csv", 'ID,PROMPT\n0,"{}"\n1,{}'.format(*PROMPTS)),
        ("semicolons.csv", "id;Prompt\n0;{}\n1;{}".format(*PROMPTS)),
        ("hinted.csv", "sep=;\nid;prompt\n0;{}\n1;{}".format(*PROMPTS)),
        ("title.csv", 'My prompts,\n,\nid,prompt\n0,"{}"\n1,{}'.format(*PROMPTS)),
        ("title.tsv", "Prompts, March\nid\tprompt\n0\t{}\n1\t{}".format(*PROMPTS)),
        ("excel.txt", 'id\tPrompt\r\n0\t"{}"\r\n1\t{}\r\n'.format(*PROMPTS)),
        ("title.txt", "Mine\t\nid\tprompt\n0\t{}\n1\t{}".format(*PROMPTS)),
        ("column.txt", 'prompt\r\n"{}"\r\n{}\r\n'.format(*PROMPTS)),
    ],
    ids=range(18),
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


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.csv"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_told_to_use_utf8(tmp_path, name, encoding):
    text = '{"prompt": "café"}' if encoding == "cp1252" else '{"prompt": "tea"}'
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(tmp_path, name, text.encode(encoding))


CHAT = [{"role": "user", "content": "Hi there"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("Hi ", "there")]}]
BATCH = {"custom_id": "a", "method": "POST", "body": {"messages": CHAT, "stop": ".", "model": "m"}}


@pytest.mark.parametrize(
    ("row", "field", "extras"),
    [
        ({"prompt": CHAT}, None, {}),
        ({"turns": CHAT}, "turns", {}),
        ({"messages": PARTS}, None, {}),
        ({"prompt": "Hi there", "messages": CHAT}, None, {"prompt": "Hi there"}),
        ({"a": [{"b": CHAT}]}, "a.0.b", {"a": [{"b": CHAT}]}),
        ({"a.b": CHAT, "a": {"b": "no"}}, "a.b", {"a": {"b": "no"}}),
        (BATCH, None, {"custom_id": "a", "model": "m"}),
        (BATCH, "messages", {"custom_id": "a", "model": "m"}),
        (BATCH, "body.messages", {"custom_id": "a", "model": "m"}),
    ],
    ids=range(9),
)
def test_a_chat_is_found_in_each_of_its_forms(tmp_path, row, field, extras):
    ((request, passed),) = read(tmp_path, "a.jsonl", json.dumps(row), field)
    assert (request.messages, passed) == (CHAT, extras)
    assert (request.id, request.stops) == (("a", (".",)) if row is BATCH else (0, ()))


def test_a_picture_in_a_chat_is_refused_by_name(tmp_path):
    row = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}
    with pytest.raises(InputError, match=r"line 1: .* type 'image_url'"):
        read(tmp_path, "a.jsonl", json.dumps(row))


def test_a_cell_keeps_its_line_breaks_and_an_id_its_zeros(tmp_path):
    (row,) = read(tmp_path, "a.csv", 'id,q,n\r\n007,"a\r\n\r\n""b""",1\r\n', "q")
    assert (row.request.id, row.request.prompt, row.extras) == ("007", 'a\n\n"b"', {"n": "1"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id;question\n1;a", "no prompt .* in a row that has id, question"),
        ("Prompt,PROMPT\na,b", "two columns for prompt: 'Prompt' and 'PROMPT'"),
        ("question\na\nprompt\nb", "line 2: no prompt"),
        ("prompt\na\nb, c", "line 3: 2 cells under a header of 1"),
        ('prompt\n"a\nb', "line 2: unexpected end of data"),
        ("prompt,prompt\na,b", "2 columns named 'prompt'"),
        ("What is 2?\nAnd 3?", "no prompt"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.csv", text)


def test_parquet(tmp_path):
    from datetime import date

    import pyarrow.parquet

    table = {"prompt": [CHAT], "day": [date(2026, 1, 2)], "x": [float("nan")]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a")
    (row,) = read(tmp_path, "a.parquet", whole := (tmp_path / "a").read_bytes())
    assert (row.request.messages, row.extras) == (CHAT, {"day": "2026-01-02", "x": None})
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read(tmp_path, "a.parquet", whole[:-9])


def test_a_rows_settings_are_read_alike_from_text_and_numbers(tmp_path):
    row = {"prompt": "a", "max_tokens": 8.0, "temperature": 0, "top_p": 1, "early_stop": False}
    table = "prompt,max_tokens,temperature,top_p,early_stop\na,8,0.0,1,FALSE"
    for name, text in (("a.jsonl", json.dumps(row)), ("a.csv", table)):
        ((request, _),) = read(tmp_path, name, text, settings=resolved())
        assert request.changes == {"gen_length": 8, "temperature": 0, "early_stop": False}
    for fields, cause in [
        ({"max_tokens": 0}, "line 1: max_tokens must be"),
        ({"max_tokens": 8, "gen_length": 9}, "another field says 8"),
        ({"threshold": 0.5}, "no effect"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(tmp_path, "a.jsonl", json.dumps({"prompt": "a", **fields}), settings=resolved())


def test_other_libraries_ways_to_turn_sampling_off(tmp_path):
    rows = [{"temperature": 0.7, "do_sample": False}, {"top_k": -1}, {"top_k": 0}]
    text = "\n".join(json.dumps({"prompt": "a", **row}) for row in rows)
    found = read(tmp_path, "a.jsonl", text, settings=resolved(temperature=1, top_k=5))
    assert [row.request.changes for row in found] == [{"temperature": 0}] + [{"top_k": None}] * 2


def test_cells_may_hold_lists_as_json(tmp_path):
    rows = [
        {"prompt": CHAT, "stop": ["a", "b"], "template": ["x", 2]},
        {"messages": CHAT, "stop": "[END]", "template": "t0"},
        {"prompt": "[1, 2]", "stop": "[1]", "template": ["x"]},
    ]
    with (tmp_path / "a").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "messages", "stop", "template"])
        writer.writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    table = read(tmp_path, "a.csv", (tmp_path / "a").read_bytes())
    lines = read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [row.request for row in table] == [row.request for row in lines]
    assert [row.request.template for row in lines] == [["x", 2], None, None]
    assert [row.extras.get("template") for row in lines] == [None, "t0", ["x"]]


def test_only_a_tables_template_matches_in_any_case(tmp_path):
    (cell,) = read(tmp_path, "a.csv", 'prompt,Template\na,"[""x"", 2]"')
    (line,) = read(tmp_path, "a.jsonl", '{"prompt": "a", "Template": ["x", 2]}')
    assert (cell.request.template, cell.extras) == (["x", 2], {})
    assert (line.request.template, line.extras) == (None, {"Template": ["x", 2]})


def test_a_stray_quote_does_not_swallow_rows(tmp_path):
    with pytest.raises(InputError, match=r'line 2: a " joins the 3 lines'):
        read(tmp_path, "a.tsv", 'id\tprompt\n1\t"Hello\n2\tb\n3\tBye"\n')
    (row,) = read(tmp_path, "a.tsv", 'id\tprompt\n1\t"Hello\nBye"\n')
    (first_column,) = read(tmp_path, "a.tsv", 'prompt\tid\n"Hello\nBye"\t1\n')
    assert row.request.prompt == first_column.request.prompt == "Hello\nBye"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ["a", "b"]}, "such as turns.0"),
        ({"messages": [{"from": "human", "value": "a"}]}, "rename from and value"),
        ({"prompt": "a", "template": ["a", -1]}, "hole must be a whole number from 1"),
        ({"prompt": "a", "template": ["a", 1.5]}, "not 1.5"),
        ({"prompt": "a", "template": [True, None]}, "not True"),
    ],
)
def test_advice_fits_the_row(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.jsonl", json.dumps(row))


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_tables_headers_match_in_any_case(tmp_path, name):
    row = {"ID": "x", "prompt": "a", "Stop": "b", "Max_Tokens": "8", "Note": "c", "Prompt": "d"}
    if name == "a.csv":
        (tmp_path / name).write_text(f"{','.join(row)}\n{','.join(row.values())}")
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / name)
    ((request, extras),) = InputFile(tmp_path / name, name, settings=resolved())
    assert (request.id, request.prompt, request.stops) == ("x", "a", ("b",))
    assert request.changes == {"gen_length": 8}
    assert extras == {"max_tokens": "8", "Note": "c", "Prompt": "d"}
    # Without --row-settings it passes through as it is spelt, so stored rows still resume.
    assert "Max_Tokens" in next(iter(InputFile(tmp_path / name, name))).extras


def test_lines_of_prose_are_not_taken_for_a_table_and_a_doubt_is_named(tmp_path):
    lines = ["Be prompt, prompt, prompt", "", "Translate:\tHello", "prompt"]
    rows = read(tmp_path, "a.txt", "\n".join(lines))
    assert [row.request.prompt for row in rows] == [*filter(None, lines)]
    table = "Question\tAnswer\nWhy?\tBecause"
    with pytest.raises(InputError, match="looks like a table with no header"):
        read(tmp_path, "a.txt", table)
    assert read(tmp_path, "a.txt", table, "question")[0].request.prompt == "Why?"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'id,"Expected\nanswer",prompt,notes\n1,4,Why?,\n', ["Why?"]),
        ("a.csv", "prompt,Messages\nWhy?,3", ["Why?"]),
        ("a.txt", "ID\tPrompt\tCorrect?\n1\tWhy?\tyes", ["Why?"]),
        ("a.txt", "Row ID;Prompt\n1;Why?", ["Why?"]),
        ("a.txt", "ID\tPrompt\tRef. no.\n1\tWhy?\t3", ["Why?"]),
        ("a.txt", "No.,Prompt,score (%)\n1,Why?,3", ["Why?"]),
        ("a.txt", "id, prompt\n1, Why?", ["Why?"]),
        ("a.txt", "Define quick, prompt\nWhy?", ["Define quick, prompt", "Why?"]),
        (
            "a.txt",
            "Be brief, prompt, kind.\nAdd 1, 2, 3.",
            ["Be brief, prompt, kind.", "Add 1, 2, 3."],
        ),
        ("a.csv", ",prompt,type\n0,Why?,prompt", ["Why?"]),
        ("a.csv", "ID,Prompt\n1,Why?\n\ufeffID,Prompt\n2,How?", "line 3 repeats the header"),
        ("a.txt", "Title\nPrompt\nWhy?", "looks like a table"),
        ("a.txt", "\tWhy?\n\tHow?", ["\tWhy?", "\tHow?"]),
        ("a.txt", "Say:\tone\nSay:\ttwo", ["Say:\tone", "Say:\ttwo"]),
        ("a.csv", "kind,text\r\r\nprompt,Why?\r\r\nprompt,How?", "no prompt"),
        ("a.csv", "Prompt,\nid,prompt\n1,Why?", "could be line 1 or line 2"),
        ("a.txt", "A joke\nA poem\nDefine:\tprompt\nDefine:\tcat", "looks like a table"),
        ("a.txt", 'Mine\t\nID\tQuestion (EN)\n1\t"Why\nso?"', "looks like a table"),
        ("a.txt", "Title\n\nprompt\nWhy?", "looks like a table"),
    ],
)
def test_no_line_is_taken_for_the_header_by_a_guess(tmp_path, name, text, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read(tmp_path, name, text)
    else:
        assert [row.request.prompt for row in read(tmp_path, name, text)] == expected
