"""Which texts a regex or a schema lets through, with no model. jsonschema is the judge."""

import json
import random
import re
from decimal import Decimal
from functools import cache
from itertools import permutations, product

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from support import resolved

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.constraints.constraint import Constraint, vocabulary

INTEGER, NUMBER, STRING, OBJECT = ({"type": k} for k in ("integer", "number", "string", "object"))
CLOSED = OBJECT | {"additionalProperties": False}
PERSON = OBJECT | {"properties": {"age": INTEGER, "city": STRING}}
PETS = {
    "cat": CLOSED | {"properties": {"kind": {"const": "cat"}, "lives": INTEGER}},
    "dog": CLOSED | {"properties": {"kind": {"const": "dog"}, "tricks": INTEGER}},
}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@cache
def demo_tokenizer():
    return Checkpoint("demo").tokenizer


def constraint_of(tokenizer=None, **setting):
    return Constraint.of(resolved(**setting), tokenizer or demo_tokenizer())


def lets_through(constraint, text):
    ids, matcher = vocabulary(constraint.tokenizer).tokenize_str(text), constraint.matcher()
    return matcher.consume(ids) and matcher.is_accepting()


def allowed_by(matcher):
    bits = np.unpackbits(matcher.bitmask().view(np.uint8), bitorder="little")
    assert not matcher.error()
    return np.flatnonzero(bits).tolist()


CASES = [
    (
        NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 0.5},
        "0.25 0.050 1e-05",
        "0 0.0 0.5 -0.1",
    ),
    (NUMBER | {"exclusiveMinimum": 0}, "0.50 10 1.5E+30", "0 0.000 -1"),
    (NUMBER | {"maximum": 0.75}, "0.7 0.750 0 -30.5 7.5e-1", "0.76 1 7.6e-1"),
    (NUMBER | {"maximum": 99.99}, "99.9 99.99 9", "100 99.991"),
    (NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 1e308}, "0 -3.5 1e300", "1.1e308"),
    (NUMBER | {"minimum": 1e-300, "multipleOf": 0.25}, "0.5 1.750 3", "0.3 0"),
    (NUMBER | {"multipleOf": 0.001}, "0.125 1.5000", "0.1255"),
    (NUMBER | {"enum": [0.5, 1.0, 1.5, -2]}, "1 1.0 1.50 -2.0", "1.2 2"),
    (NUMBER | {"minimum": -1, "maximum": 1}, "-0.0 -0 -0.5", "-1.1"),
    (NUMBER | {"minimum": -1, "exclusiveMaximum": 0}, "-0.01", "-0.0 0"),
    (INTEGER | {"multipleOf": 7, "maximum": 100}, "0 -14 98", "15 105"),
    (INTEGER | {"exclusiveMinimum": 2**60}, str(2**60 + 1), str(2**60)),
    ({"enum": [12345678901234567, 0.5, None]}, "12345678901234567 0.50 null", "12345678901234568"),
    (DRAFT_4 | NUMBER | {"minimum": 1, "exclusiveMinimum": True}, "1.5", "1"),
    (
        STRING | {"format": "date"},
        '"2024-02-29" "2000-02-29" "2023-02-28"',
        '"2023-02-29" "1900-02-29"',
    ),
    (STRING | {"format": "date-time"}, '"2024-02-29T10:00:00Z"', '"2023-02-29T10:00:00Z"'),
    (STRING | {"format": "ipv6"}, '"::1" "::ffff:192.168.0.1"', '"::ffff:192.168.0.256"'),
    (STRING | {"maxLength": 2**63 - 1}, '"a"', "1"),
    ({"type": "array", "maxItems": 2**63 - 1}, f"[{2**256},15e3,-0.0,1e308]", "[1e]"),
    (STRING | {"format": "email", "pattern": "@b[.]c$"}, '"a@b.c"', '"a,@b.c" "a@b.d"'),
    (STRING | {"pattern": r"(?i)^a\pL$"}, '"Aé" "ab"', '"xb" "a1"'),
    (
        DRAFT_4
        | OBJECT
        | {
            "properties": {
                "k": {"const": 1},
                "n": NUMBER | {"minimum": 0, "exclusiveMinimum": True},
            }
        },
        '{"k":1,"n":1}',
        '{"k":2} {"n":0}',
    ),
    (
        DRAFT_4
        | {
            "definitions": {"a": {"id": "#a", "type": "null"}},
            "type": "array",
            "items": {"$ref": "#a"},
        },
        "[null]",
        "[1]",
    ),
    (
        OBJECT
        | {"properties": {"a": STRING | {"required": True, "title": None}}, "required": ["a", "a"]},
        '{"a":""}',
        "{}",
    ),
    (STRING | {"format": "colour"}, '"red"', "1"),
    (STRING, r'"caf\u00e9" "\/\u00E9" "\ud83d\ude00" "😀" ""', r'"\x" "\ud83d"'),
    (STRING | {"minLength": 2, "maxLength": 2}, r'"\u00e9\n" "\ud83d\ude00a"', r'"\u00e9" "abc"'),
    (STRING | {"pattern": "^[a-zà-ÿ]+$"}, r'"caf\u00e9" "café"', r'"caf\u0119" "a1" ""'),
    (STRING | {"pattern": r"\d{2}|^x$"}, '"a12b" "x" "12"', '"ax" "1a2" "٣٤"'),
    (STRING | {"pattern": '^(^a"$|^b.$)$'}, r'"a\"" "b\\"', r'"a" "b\n"'),
    (STRING | {"pattern": r"^\d+(\.\d+)?(k|m)??$"}, '"1" "1.5" "1k" "1.5m"', '"1." "k"'),
    (
        {"enum": [{"type": "text", "required": True, "$schema": "x"}]},
        '{"type":"text","required":true,"$schema":"x"}',
        '{"type":"text"} {"type":"text","required":true}',
    ),
    (
        {"properties": {"required": False, "enum": {"items": [INTEGER], "required": True}}},
        '{"enum":[1,"a"]}',
        '{"enum":["a"]} {"required":1}',
    ),
    (STRING | {"pattern": r"^[\w-\.]+@[\w-]{,3}\Z"}, '"a-b.c@d-e" "a@"', '"a,@d" "a@defg"'),
    (STRING | {"pattern": r"(?s)^\${[^]].}$"}, r'"${a\n}"', '"${]a}" "$aa"'),
    (STRING | {"pattern": r"^[\d\s]+\p{Regional_Indicator}?$"}, r'"1\u202f0" "1🇳"', '"٣"'),
    (
        {
            "$defs": {"List<é>": {"$id": "#/$defs/List", "enum": ["r", "g"]}},
            "type": "object",
            "propertyNames": {"$ref": "#/$defs/List<é>"},
        },
        '{"r":1,"g":2}',
        '{"x":1}',
    ),
    ({"const": "é\n"}, r'"\u00e9\u000A" "é\n"', '"é"'),
    ({"const": {"a": [1], "b": True}}, '{"b":true,"a":[1]}', '{"a":[1]} {"a":[],"b":true}'),
    (PERSON, '{"city":"x","age":3} {"z":[],"\\u0061ge":3} {}', '{"\\u0061ge":"x"} {"age":1,}'),
    (
        PERSON | {"required": ["age"], "maxProperties": 2},
        '{"z":1,"age":3}',
        '{"z":1} {"y":1,"z":1,"age":3}',
    ),
    (CLOSED | {"properties": {"a": INTEGER}}, '{"a":1} {}', '{"b":1}'),
    (CLOSED | {"properties": {"a": INTEGER}, "required": ["a"]}, '{"a":1}', '{} {"a":1,"b":1}'),
    (OBJECT | {"minProperties": 2}, '{"a":1,"b":2}', '{"a":1}'),
    (OBJECT | {"properties": {"a": False}}, '{"b":1}', '{"a":1}'),
    (CLOSED | {"patternProperties": {"^x": INTEGER}}, '{"x1":1,"x2":2}', '{"y":1} {"x":null}'),
    (OBJECT | {"patternProperties": {"^x": INTEGER}}, '{"x1":1,"y":null}', '{"x":null}'),
    (OBJECT | {"propertyNames": {"maxLength": 1}}, '{"a":1}', '{"ab":1}'),
    (OBJECT | {"dependentRequired": {"a": ["b"]}}, '{"a":1,"b":1} {}', '{"a":1}'),
    (OBJECT | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, '{"b":1}', '{"a":1}'),
    ({"not": STRING}, "1 []", '"a"'),
    ({"not": {"const": "a"}, "type": "string"}, '"b"', '"a"'),
    (
        {
            "$defs": PETS,
            "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
            "required": ["kind"],
        },
        '{"lives":9,"kind":"cat"} {"kind":"dog"}',
        '{"lives":9} {"lives":9,"kind":"dog"}',
    ),
    (
        CLOSED
        | {"properties": {"a": INTEGER, "next": {"allOf": [{"$ref": "#"}, {"required": ["a"]}]}}},
        '{"next":{"next":{"a":1},"a":2}}',
        '{"next":{}} {"next":{"a":1,"b":1}}',
    ),
    ({"type": "array", "maxItems": 2.0, "uniqueItems": False}, "[] [1,1]", "[1,2,3] [1,]"),
    (DRAFT_4 | {"type": "array", "minItems": 3.0}, "[1,2,3] [1,2,3,4]", "[1,2]"),
    (
        {"type": "array", "items": [INTEGER, STRING], "additionalItems": False},
        '[1] [1,"a"]',
        '[1,1] [1,"a",1]',
    ),
    (
        {"type": "array", "prefixItems": [STRING], "items": INTEGER, "minItems": 1},
        '["a",1,2]',
        '[] ["a","b"]',
    ),
    (
        {
            "type": "array",
            "items": {
                "anyOf": [
                    STRING | {"format": "uuid"},
                    INTEGER | {"multipleOf": 2},
                    {"const": "a"},
                    {"const": 3},
                ]
            },
        },
        '[2,"a",3,"123e4567-e89b-12d3-a456-426614174000",32]',
        '["ab"] [5]',
    ),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES)
def test_valid_answers_stand_and_invalid_ones_cannot_be_written(schema, valid, invalid):
    constraint = constraint_of(json_schema=schema)
    assert [text for text in valid.split() if not lets_through(constraint, text)] == []
    assert [*filter(None, map(constraint.fault_in, valid.split()))] == []
    assert [text for text in invalid.split() if lets_through(constraint, text)] == []
    assert all(map(constraint.fault_in, invalid.split()))
    assert LLMatcher(vocabulary(demo_tokenizer()), constraint.language.steering).get_error() == ""


def test_whatever_tokens_are_taken_the_grammar_has_a_way_on_and_ends_in_a_valid_answer():
    rng, tokenizer, ended = random.Random(0), demo_tokenizer(), 0
    closers = {n for text in '"]},@' for n in tokenizer.encode(text)} | {*tokenizer.end_ids}
    for schema, _, _ in CASES * 3:
        constraint = constraint_of(json_schema=schema)
        matcher, ids = constraint.matcher(), []
        while len(ids) < 200:
            allowed = allowed_by(matcher)
            token = rng.choice((rng.random() < 0.3 and [*closers & {*allowed}]) or allowed)
            if token in tokenizer.end_ids:
                # A float holds 17 digits, so a longer multiple is read as another number.
                fault = constraint.fault_in(text := tokenizer.decode(ids))
                assert fault is None or re.search(r"[\d.]{16}", text), (schema, text)
                ended += 1
                break
            assert matcher.consume([token])
            ids.append(token)
    assert ended > 2.5 * len(CASES)


def test_a_number_is_let_through_just_where_it_lies_in_the_range():
    rng = random.Random(0)

    def number():
        return Decimal(rng.choice([0, 1, 5, 9, 10, 75, 99, 101, -1, -25, -100])).scaleb(
            -rng.randrange(4)
        )

    for _ in range(60):
        low, high = sorted(float(number()) for _ in range(2))
        names = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = NUMBER | dict(zip(names, (low, high + 0.25), strict=True))
        constraint, judge = (
            constraint_of(json_schema=schema),
            jsonschema.Draft202012Validator(schema),
        )
        for value in [Decimal(str(low)), Decimal(str(high + 0.25)), *(number() for _ in range(8))]:
            for text in (f"{value:f}", f"{value:.20f}", f"{value:e}" if value else "0"):
                assert lets_through(constraint, text) == judge.is_valid(json.loads(text)), (
                    schema,
                    text,
                )


def test_a_string_is_let_through_wherever_its_pattern_is_found():
    rng, exact = random.Random(0), 0
    texts = ["".join(letters) for count in range(4) for letters in product("ab1", repeat=count)]

    def pattern(depth):
        def piece():
            atoms = ["a", "b", ".", r"\d", "[^a]", "[a1]"]
            if depth and rng.random() < 0.4:
                atoms = [f"{opening}{pattern(depth - 1)})" for opening in ("(", "(?:")]
            return rng.choice(atoms) + rng.choice(["", "", "", "?", "*", "+?", "{2}", "{0,2}"])

        def way():
            pieces = "".join(piece() for _ in range(rng.randint(1, 2)))
            return "^" * (rng.random() < 0.1 + 0.3 * depth) + pieces + "$" * (rng.random() < 0.4)

        return "|".join(way() for _ in range(rng.choice([1, 1, 2])))

    for _ in range(80):
        drawn = pattern(2)
        if not (valid := {text for text in texts if re.search(drawn, text)}):
            continue
        constraint = constraint_of(json_schema=STRING | {"pattern": drawn})
        let = {text for text in texts if lets_through(constraint, f'"{text}"')}
        assert valid <= let, drawn
        exact += valid == let
    assert exact > 40


def test_properties_come_in_any_order_once_each_and_in_any_layout():
    names = ["a", "b", "c", "d"]
    schema = CLOSED | {"properties": dict.fromkeys(names, INTEGER), "required": ["b", "d"]}
    constraint = constraint_of(json_schema=schema)
    for order in (order for count in range(5) for order in permutations(names, count)):
        text = json.dumps(dict.fromkeys(order, 1), indent=4).replace("\n", "\r\n")
        assert lets_through(constraint, text) == ({"b", "d"} <= {*order})
    assert not lets_through(constraint, '{"b": 1, "d": 1, "b": 1}')


@pytest.mark.parametrize(
    ("begun", "forced"),
    [
        ('{"name":"A","year":"\\u00e9\\"","', 'age":'),
        ('{"n\\u0061me":"A","age":1,"z":{"y":[]},"f', 'ield":"po/ésie"'),
        ('{"age":1,"field":"po\\/', 'ésie"'),
        ('{"z":1 , "name":"","age":1,"field":"po/ésie"', "}"),
    ],
)
def test_a_forced_position_is_steered_to_what_is_required_in_plain_spelling(begun, forced):
    named = {"name": STRING, "age": INTEGER, "field": {"const": "po/ésie"}}
    required = ["age", "field"] if "age" in begun else ["age"]
    properties = {name: named[name] for name in ["name", *required]}
    constraint = constraint_of(
        json_schema=OBJECT | {"properties": properties, "required": required}
    )
    matcher, words, ids = constraint.matcher(), vocabulary(constraint.tokenizer), []
    assert matcher.consume(words.tokenize_str(begun))
    while len(words.decode_bytes(ids)) < len(forced.encode()):
        ways = [n for n in allowed_by(matcher) if words.decode_bytes([n]).strip()]
        # A backslash whenever that is allowed, and else the last token.
        ids.append(max(ways, key=lambda n: (words.decode_bytes([n]) == b"\\", n)))
        assert matcher.consume(ids[-1:])
    assert words.decode_str(ids).startswith(forced)


def test_an_object_may_have_more_properties_than_the_grammar_has_bits():
    answer = {f"p{n}": n for n in reversed(range(300))}
    schema = CLOSED | {
        "properties": dict.fromkeys(answer, INTEGER),
        "required": sorted(answer)[:70],
    }
    assert lets_through(constraint_of(json_schema=schema), json.dumps(answer))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "[1,2]", "[1,1]", "non-unique"),
        (INTEGER | {"multipleOf": 123456789}, "246913578", "1", "multiple"),
        ({"oneOf": [NUMBER, INTEGER]}, "1.5", "1", "oneOf"),
        ({"type": "array", "contains": STRING}, '[1,"a"]', "[1]", "None of"),
        ({"properties": {"a": {"pattern": r"^(?=.*\d)"}}}, '{"a":"b1"}', '{"a":"b"}', "at /a, "),
        (STRING | {"pattern": "^([a-z]+(,|$))+$"}, '"red,blue"', '"red,1"', "does not match"),
        (STRING | {"format": "json-pointer"}, '"/a"', '"a"', "json-pointer"),
        (
            PERSON
            | {
                "allOf": [
                    {"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(20)
                ]
            },
            json.dumps({f"a{n}": n for n in range(20)}),
            "{}",
            "anyOf",
        ),
    ],
)
def test_what_no_grammar_can_express_is_left_to_the_validator(schema, valid, invalid, cause):
    constraint = constraint_of(json_schema=schema)
    assert lets_through(constraint, valid) and constraint.fault_in(valid) is None
    assert cause in str(constraint.fault_in(invalid))


def test_the_deepest_schemas_are_followed_or_refused():
    nested = {f"{n:x}": {"type": "array", "items": {"$ref": f"#/{n + 1:x}"}} for n in range(495)}
    chained = {f"{n:x}": {"$ref": f"#/{n + 1:x}"} for n in range(990)}
    for links in (nested, chained):
        schema = {"$ref": "#/0", **links, f"{len(links):x}": {"type": "array"}}
        assert lets_through(constraint_of(json_schema=schema), "[[[]]]")
    wide = {"type": "array", "prefixItems": [True] * 5000}
    assert lets_through(constraint_of(json_schema=wide), "[1, 2]")


def test_answers_share_no_limit_and_a_long_one_has_room():
    constraint = constraint_of(regex=r"(?s)(.{1,200}\s){1,20}\d+")
    ids = constraint.tokenizer.encode(" Tom has 9 coins." * 50)
    for _ in range(20):
        matcher = constraint.matcher()
        assert matcher.consume(ids)
    assert allowed_by(matcher)


@pytest.mark.parametrize("pattern", ["[a-c]+", "(?x) [a-c]+  # letters", r"^\p{Ll}{3}$"])
def test_a_regex_has_a_validator_too(pattern):
    constraint = constraint_of(regex=pattern)
    assert constraint.fault_in("abc") is None and constraint.fault_in("abc\n")


@pytest.mark.external
@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ({"regex": "<tool_call>a"}, "<tool_call>a"),
        ({"regex": "(?s).*"}, "<tool_call>a"),
        ({"regex": "a\u0308"}, "a\u0308"),
        ({"regex": r"<\|im_end\|>"}, "<|im_end|>"),
        ({"json_schema": {"const": "a\u0308"}}, '"a\u0308"'),
    ],
)
def test_dreams_tokenizer_can_write_any_text(dreams_tokenizer, setting, text):
    constraint = constraint_of(dreams_tokenizer, **setting)
    matcher, ids = constraint.matcher(), vocabulary(dreams_tokenizer).tokenize_str(text)
    assert dreams_tokenizer.decode(ids) == text and ("tool" not in text or len(ids) == 2)
    for token in ids:
        assert token in allowed_by(matcher) and matcher.consume([token])
    assert set(dreams_tokenizer.end_ids) <= set(allowed_by(matcher))
    assert dreams_tokenizer.mask_id not in allowed_by(constraint.matcher())


@pytest.fixture(scope="module")
def dreams_tokenizer(shared):
    return Checkpoint(str(shared / "published/Dream-v0-Instruct-7B")).tokenizer
