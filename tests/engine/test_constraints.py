"""Answers that keep to a regex or a JSON Schema, judged by `re` and by jsonschema."""

import json
import random
import re
import shutil
import string
from dataclasses import replace
from functools import cache

import jax
import jsonschema
import numpy as np
import pytest
import tokenizers
from evaluating import read_rows, write_rows
from support import A2D_SIZES, REFERENCE, exactly, generator, publish, thinned

import jax_slowfast as sf
from jax_slowfast import generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.demo.problems import unseen_chats
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Customised

QUESTION = "Tom has 9 coins. He loses 4. He finds 6 coins. How many does he have?"
ANSWER = {
    "type": "object",
    "properties": {"name": {"enum": ["Tom", "Mia"]}, "coins": {"type": "integer", "maximum": 20}},
    "required": ["name", "coins"],
    "additionalProperties": False,
}


def random_pattern(rng, depth=2):
    if not depth:
        return rng.choice(["[a-f]", "[0-9]{1,2}", "the", "é", r"\.", "[^a-z]", " ", r"\w", r"\d"])
    a, b = (random_pattern(rng, depth - 1) for _ in range(2))
    return rng.choice([f"{a}{b}", f"({a}|{b})", f"({a})?{b}", f"({a}){{1,2}}{b}", f"{a}({b})*"])


def random_schema(rng, depth=2):
    if not depth:
        return rng.choice(
            [
                {"type": "integer", "minimum": -3, "maximum": rng.randrange(500)},
                {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5},
                {"type": "string", "minLength": 1, "maxLength": 3},
                {"type": "string", "pattern": "^[a-c]{2}$"},
                {"type": ["boolean", "null"]},
                {"enum": ["a", "é", 7, None]},
                {"const": [1]},
            ]
        )
    a, b = (random_schema(rng, rng.randrange(depth)) for _ in range(2))
    closed = {"type": "object", "additionalProperties": False}
    return rng.choice(
        [
            closed | {"properties": {"a": a, "b": b}, "required": ["b"]},
            closed | {"properties": {"x y": a}, "required": ["x y"]},
            {"type": "array", "items": a, "minItems": 1, "maxItems": 2},
            {"type": "array", "prefixItems": [a, b], "items": False, "minItems": 2},
            {"anyOf": [a, b]},
        ]
    )


def in_order(results):
    return sorted(results, key=lambda result: result.index)


def is_valid(text, constraint):
    if "regex" in constraint:
        return bool(re.fullmatch(constraint["regex"], text))
    return jsonschema.Draft202012Validator(constraint["json_schema"]).is_valid(json.loads(text))


def assert_keeps_to_random_constraints(generator, prompt, count, **options):
    """In one batch, beside an answer that has none."""
    rng, settings = random.Random(json.dumps(options)), exactly(gen_length=32, **options)
    constraints = [{"regex": random_pattern(rng)} for _ in range(count // 2)]
    constraints += [{"json_schema": random_schema(rng)} for _ in range(count // 2)]
    rng.shuffle(constraints)
    requests = [Customised(prompt, id=0, changes=each) for each in [{}, *constraints, {}]]
    first, *results, last = in_order(generator.generate_many(requests, settings))
    assert first.token_ids == last.token_ids
    assert [each.error for each in results] == [None] * count
    pairs = zip(results, constraints, strict=True)
    ended = [(result.text, each) for result, each in pairs if result.finish_reason == "eos"]
    assert len(ended) >= count / 2
    assert [pair for pair in ended if not is_valid(*pair)] == []


@pytest.fixture(scope="module")
def in_bytes(tmp_path_factory):
    """A tiny model with a byte-level tokenizer, in which é is one token or two."""
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [*string.printable[:97], "é", "th", "e ", '":', '",', '{"', '"}', "],", "  ", ".0"]
    words = [level.pre_tokenize_str(word)[0][0] for word in words + list(map(str, range(10, 97)))]
    merges = [tuple(word) for word in words if len(word) == 2]
    specials = ["<|bos|>", "<|endoftext|>", "<|mask|>", "<|unk|>"]
    vocabulary = {word: n for n, word in enumerate([*words, *words[97], *specials])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = level, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)

    @cache
    def load(name):
        folder = shutil.copytree(REFERENCE / name, tmp_path_factory.mktemp("bytes") / name)
        tokenizer.save(str(folder / "tokenizer.json"))
        return Generator(Checkpoint(str(folder)), batch_size=4, mesh="data=1")

    return load


@pytest.mark.parametrize(
    ("name", "options"),
    thinned(
        [
            ("llada-tiny", {"sampler": "slowfast", "cache": "dllm", "temperature": 1}),
            ("dream-tiny", {"sampler": "threshold", "cache": "rolling", "block_length": 8}),
            ("llada-tiny", {"sampler": "fixed", "steps": 8, "cfg_scale": 1, "defer_repeats": True}),
            ("llada-tiny", {"sampler": "remdm", "steps": 16, "block_length": 16, "cache": "dual"}),
            ("llada2-tiny", {"sampler": "threshold", "block_length": 8, "edit_threshold": 0.3}),
            ("sdar-tiny", {"sampler": "entropy", "temperature": 0.7, "top_k": 5}),
            ("nemotron-tiny", {"sampler": "threshold", "block_length": 4, "threshold": 0.3}),
            ("nemotron-tiny", {"sampler": "autoregressive"}),
        ],
        8,
    ),
)
@pytest.mark.slow
def test_every_answer_that_ends_by_itself_is_valid(in_bytes, name, options):
    """These models are random, so nearly every token that they want is refused."""
    assert_keeps_to_random_constraints(in_bytes(name), "the 12 of them", 40, **options)


@pytest.mark.external
def test_every_answer_is_valid_with_dreams_own_tokenizer(shared, tmp_path):
    sizes = A2D_SIZES | {"vocab_size": 152_064, "mask_token_id": 151_666, "eos_token_id": 151_643}
    folder = publish(tmp_path / "mdlm", "a2d-qwen2", sizes)
    (folder / "tokenizer.json").unlink()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "added_tokens.json"):
        shutil.copyfile(shared / "published/Dream-v0-Instruct-7B" / name, folder / name)
    model = Generator(Checkpoint(str(folder)), batch_size=4, mesh="data=1")
    assert_keeps_to_random_constraints(model, "Hi", 20, sampler="fixed", steps=16, block_length=4)


@pytest.fixture
def demo():
    return sf.TextModel(generator("demo"))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["balanced", "slowfast", "fast-dllm"])
def test_an_answer_that_matches_anyway_is_the_same_and_takes_no_more_steps(demo, preset):
    chats = [sf.Request(messages=chat) for chat, _ in unseen_chats(8, shots=0)]
    pattern = r"[^#]+#### [0-9]{1,2}"
    free, kept = (
        in_order(demo.generate_many(chats, preset, gen_length=64, regex=regex))
        for regex in (None, pattern)
    )
    pairs = [pair for pair in zip(free, kept, strict=True) if re.fullmatch(pattern, pair[0].text)]
    assert len(pairs) >= 6
    for one, other in pairs:
        assert replace(one, confidence=pytest.approx(one.confidence, abs=1e-5)) == other


def test_the_model_still_chooses_within_the_pattern_and_streams_no_refused_text(demo):
    pattern = r" Bob begins with \d+\. [^#]+#### \d+"
    frames = list(demo.stream(QUESTION, "balanced", gen_length=64, regex=pattern))
    assert frames[-1].text.startswith(" Bob begins with 9. First take away: 9 - 4 = 5. ")
    assert all(frames[-1].text.startswith(frame.text) for frame in frames)
    assert [frame.step for frame in frames] == list(range(frames[-1].result.steps))
    assert frames[-1].result == demo.generate(QUESTION, "balanced", gen_length=64, regex=pattern)


def test_a_stop_string_need_not_match(demo):
    request = sf.Request(QUESTION, stop=".")
    found = demo.generate(request, "balanced", gen_length=64, regex="[^.]+")
    assert (found.text, found.steps, found.finish_reason) == (" Tom begins with 9", 1, "stop")
    found = demo.generate(request, "balanced", gen_length=64, regex=" Tom begins with 9!")
    assert found.text == " Tom begins with 9!"


@pytest.mark.slow
def test_an_answer_with_no_way_on_fails_alone_and_one_without_room_says_so(demo):
    changes = [{"regex": "ab", "min_length": 9}, {"regex": "(ab){90}"}, {"regex": "^(yes|no)$"}]
    requests = [Customised(QUESTION, changes=each) for each in changes]
    settings = exactly(gen_length=64, min_length=1)
    results = in_order(generator("demo").generate_many(requests, settings))
    assert [each.finish_reason for each in results] == ["error", "length", "eos"]
    assert results[0].error.startswith("regex contradicts min_length: after ")
    assert results[0].error_code == "constraint_dead_end"
    assert ("ab" * 90).startswith(results[1].text) and results[2].text in ("yes", "no")


def test_a_valid_answer_stands_and_an_invalid_one_never_ends_as_eos(demo):
    tokenizer = generator("demo").checkpoint.tokenizer

    def written(text, **constraint):
        script = np.array([*tokenizer.encode(text), *tokenizer.end_ids * 48][:48])
        insists = jax.tree_util.Partial(insist, script)
        return demo.generate(QUESTION, "baseline", gen_length=48, processor=insists, **constraint)

    def insist(script, logits, position, canvas):
        return logits.at[script[position]].add(100)

    schema = {"properties": {"age": {"maximum": 0.75}, "city": {"type": "string"}}}
    result = written(text := r'{"city": "caf\u00e9", "age": 0.70}', json_schema=schema)
    assert (result.text, result.finish_reason) == (text, "eos")
    result = written('"2023-02-29"', json_schema={"format": "date"})
    assert re.fullmatch('"2023-02-2[0-8]"', result.text) and result.finish_reason == "eos"
    with pytest.raises(sf.InputError, match=r"not satisfy json_schema: .*non-unique") as error:
        written("[1, 1]", json_schema={"uniqueItems": True})
    assert error.value.code == "invalid_answer"


@pytest.mark.slow
def test_the_command_takes_a_schema_as_a_file_as_json_or_in_a_row(tmp_path, capsys):
    schema, flags = tmp_path / "schema.json", ["--gen-length", "64", "--config", "balanced"]
    schema.write_text(json.dumps(ANSWER, indent=2), encoding="utf-8-sig", newline="\r\n")
    texts = []
    for given in (str(schema), json.dumps(ANSWER)):
        assert generate.main([*flags, "--prompt", QUESTION, "--json-schema", given]) == 0
        texts.append(capsys.readouterr().out.removesuffix("\n"))
    rows = [{"regex": "(a"}, {"json_schema": ANSWER}, {}, {"regex": "[0-9]+"}]
    write_rows(tmp_path / "in.jsonl", [{"prompt": QUESTION} | row for row in rows])
    flags += ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    assert generate.main([*flags, "--row-settings"]) == 1
    bad, kept, free, number = read_rows(tmp_path / "out.jsonl")
    assert texts == [kept["text"]] * 2 and is_valid(kept["text"], {"json_schema": ANSWER})
    assert free["text"].endswith("#### 11") and number["text"].isdigit()
    assert "unclosed group" in bad["error"]
    with pytest.raises(sf.InputError, match="not valid JSON"):  # Only a flag may name a file.
        exactly(json_schema=str(schema))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json_schema": {"properties": {"a": {"type": "text"}}}}, "at /properties/a/type, "),
        ({"json_schema": {"pattern": "(a"}}, "at /pattern, "),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "no value satisfies it"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "no value satisfies it"),
        ({"json_schema": [1]}, "must be an object"),
        ({"json_schema": {"const": "a" * 70_000}}, "over the limit of 65,536"),
        ({"json_schema": {f"{n:x}": {"$ref": f"#/{n + 1:x}"} for n in range(2600)}}, "objects"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": r"a\b"}, "regex is refused"),
        ({"regex": "(a"}, "unclosed group$"),
        ({"regex": r"[^\s\S]"}, "regex is refused: no text matches it$"),
        ({"regex": ""}, "not empty"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "speculate": 2}, "speculate cannot go with regex"),
    ],
)
def test_what_cannot_be_kept_to_is_refused_by_name(demo, options, cause):
    with pytest.raises(sf.InputError, match=cause):
        demo.generate(QUESTION, **options)


def test_where_no_automaton_can_follow_the_answer_a_constraint_is_refused(demo, in_bytes):
    with pytest.raises(sf.InputError, match="a template cannot go with regex"):
        demo.generate(sf.Request(QUESTION, template=["a", 1]), regex="a.")
    with pytest.raises(sf.InputError, match="a recipe cannot hold it"):
        sf.Recipe.build(exactly(regex="a"), demo.conventions)
    with pytest.raises(sf.InputError, match="need a byte-level tokenizer"):
        sf.TextModel(generator("llada-tiny")).generate("w1", regex="w1")
    with pytest.raises(sf.InputError, match="regex is refused: sampler self-speculative"):
        in_bytes("nemotron-tiny").resolve(sf.Settings(sampler="self-speculative", regex="a"))
