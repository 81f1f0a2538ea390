"""The readers of rows, on generated files."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import resolved

from jax_slowfast.errors import InputError
from jax_slowfast.io.records import DELIMITERS, records
from jax_slowfast.jobs.inputs import InputFile

quickly = settings(derandomize=True, deadline=None, database=None, max_examples=40)

ENCODINGS, ENDINGS = st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from(["\n", "\r\n", "\r"])
TEXTS = st.text(st.sampled_from('a é世🙂,;"\\\t\n\x0b\x85\u2028[{'), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=4
)
FIELDS = st.sampled_from(
    ["prompt", "messages", "prompt_ids", "id", "stop", "suffix", "template", "ban", "top_k"]
)
PIECES = [b"prompt", b'{"prompt": ', b"\xef\xbb\xbf", *(bytes([c]) for c in b'{}[]",\t\r\n\0\xff1')]
BYTES = st.binary() | st.lists(st.sampled_from(PIECES)).map(b"".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


def read_back(path, text, encoding, ending):
    path.write_text(text, encoding, newline=ending)
    return [row for _, row in records(path, path.name, ["prompt"])]


@quickly
@given(st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), max_size=3), ENCODINGS, ENDINGS)
def test_rows_written_as_json_read_back_the_same(folder, rows, encoding, ending):
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert read_back(folder / "a.jsonl", lines, encoding, ending) == rows
    assert read_back(folder / "a.json", json.dumps(rows, indent=1), encoding, ending) == rows


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@quickly
@given(st.lists(st.tuples(TEXTS.filter(str.strip), TEXTS), max_size=3), ENCODINGS, ENDINGS)
def test_rows_written_as_a_table_read_back_the_same(folder, suffix, cells, encoding, ending):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=DELIMITERS[suffix][0], lineterminator="\n")
    writer.writerows([("prompt", "note"), *cells])
    try:
        rows = read_back(folder / f"a{suffix}", text.getvalue(), encoding, ending)
    except InputError:
        # A row whose every line has a tab could also be several rows with a stray quote.
        assert suffix == ".tsv" and any({"\t", "\n"} <= set(a + b) for a, b in cells)
    else:
        assert rows == [{"prompt": prompt, "note": note or None} for prompt, note in cells]


@quickly
@given(BYTES)
def test_any_bytes_give_rows_or_an_input_error(folder, content):
    for suffix in (".jsonl", ".json", ".txt", ".csv", ".tsv", ".parquet"):
        (path := folder / f"any{suffix}").write_bytes(content)
        with suppress(InputError):
            list(InputFile(path, path.name))


@quickly
@given(st.dictionaries(FIELDS, VALUES, max_size=2))
def test_any_fields_give_a_request_or_an_input_error(folder, fields):
    (path := folder / "fields.jsonl").write_text(json.dumps({"prompt": "a", **fields}))
    with suppress(InputError):
        (row,) = InputFile(path, path.name, stops=["."], settings=resolved())
        assert row.request.stops[-1] == "."
