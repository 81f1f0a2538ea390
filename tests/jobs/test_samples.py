"""Several answers to a prompt, and what `evaluate` makes of them."""

import json

import pytest
from evaluating import TINY, answer_with, read_rows, results, write_rows
from support import generator

import jax_slowfast as sf
from jax_slowfast import evaluate, generate
from jax_slowfast.engine.text.encoder import GREEDY, Encoder

DRAWN = [*TINY, "--gen-length", "16", "--temperature", "3", "--batch-size", "2"]


def test_samples_differ_and_the_first_is_the_answer_without_n(tmp_path, capsys):
    source = write_rows(tmp_path / "in", [{"prompt": "w1", "sample": "mine"}, {"prompt": "w2"}])

    def run(*flags):
        assert generate.main([*DRAWN, "--input", source, *flags]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    alone, three = run(), run("--n", "3")
    assert [(row["id"], row["sample"]) for row in three] == [
        (i, s) for i in (0, 1) for s in range(3)
    ]
    assert [row["token_ids"] for row in three[::3]] == [row["token_ids"] for row in alone]
    assert len({row["text"] for row in three}) == 6
    assert (alone[0]["sample"], three[0]["input_sample"]) == ("mine", "mine")

    output = ["--output", str(tmp_path / "out"), "--resume", "--stats", str(tmp_path / "stats")]
    run("--n", "2", *output), run("--n", "3", *output)
    assert [row["text"] for row in read_rows(tmp_path / "out")] == [row["text"] for row in three]
    assert json.loads((tmp_path / "stats").read_text())["resumed_rows"] == 4
    assert generate.main([*DRAWN, "--input", source, "--n", "2", *output]) == 2
    assert "id 0 and sample 2" in capsys.readouterr().err

    write_rows(source, [{"prompt": "w1", "n": 2}, {"prompt": "w2"}])
    by_row = run("--row-settings")
    assert [row["text"] for row in by_row] == [three[n]["text"] for n in (0, 1, 3)]

    assert generate.main([*DRAWN, "--prompt", "w1", "--n", "2", "--temperature", "0"]) == 0
    printed = capsys.readouterr()
    assert len({json.loads(line)["text"] for line in printed.out.splitlines()}) == 1
    assert "answers may all be the same" in printed.err


@pytest.mark.parametrize(("name", "draws"), [("llada-tiny", False), ("gemma-tiny", True)])
def test_only_a_model_that_draws_nothing_is_said_to_repeat_its_answer(name, draws, caplog):
    model = generator(name)
    encoder = Encoder(model.checkpoint, model.context_length)
    settings = model.resolve(sf.Settings(temperature=0, gen_length=8))
    encoder.sequence(sf.Request(prompt_ids=[9], sample=1), 0, settings, raw=True)
    assert (GREEDY in caplog.text) is not draws


def test_the_library_numbers_prompts_and_samples():
    model, config = sf.TextModel(generator("llada-tiny")), {"gen_length": 16, "temperature": 3}
    found = sorted(
        model.generate_many(["w1", None, sf.Request("w1", id=0, sample=1)], config, n=2),
        key=lambda result: (result.index, result.sample),
    )
    assert [(result.index, result.id, result.sample, bool(result.error)) for result in found] == [
        *[(0, 0, 0, False), (0, 0, 1, False), (1, 1, 0, True), (1, 1, 1, True)],
        *[(2, 0, 1, False), (2, 0, 2, False)],
    ]
    assert found[0].text != found[1].text == found[4].text != found[5].text


@pytest.mark.parametrize(
    ("task", "gold", "spell"),
    [
        ("demo", "#### 1000", lambda n, way: f"{'So ' * way}#### {n}"),
        ("gsm8k", "1000.0", lambda n, way: f"It is {n:,}." if way % 2 else f"It is {n}"),
    ],
)
def test_pass_at_k_and_the_majority(tmp_path, monkeypatch, task, gold, spell):
    numbers = [
        [2000, 1000, 1000, 3000],
        [2000, 2000, 1000, 3000],
        [None, None, None, 1000],
        [5] * 4,
    ]
    texts = [spell(n, way) if n else "No idea" for row in numbers for way, n in enumerate(row)]
    answer_with(monkeypatch, texts)
    data = write_rows(
        tmp_path / "d.jsonl", [{"question": f"w{n}", "answer": gold} for n in range(4)]
    )
    flags = [*DRAWN, "--tasks", task, "--data", f"{task}={data}", "--shots", 0, "--n", 4]
    figures = results(tmp_path / "out", *flags)["tasks"][task]
    assert (figures["rows"], figures["score"], figures["majority_vote"]) == (4, 0.25, 0.5)
    assert figures["pass_at_k"] == pytest.approx({"1": 0.25, "2": (5 / 6 + 1) / 4, "4": 0.75})
    samples = read_rows(tmp_path / "out" / f"{task}.default.samples.jsonl")
    assert [(row["sample"], *row["responses"]) for row in samples] == [
        (n % 4, text) for n, text in enumerate(texts)
    ]
    assert "| 75.0 " in (tmp_path / "out" / "results.md").read_text()


def test_configs_must_agree_on_n(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"n": 2}')
    flags = ["--tasks", "demo", "--config", "fast", "--config", str(tmp_path / "a.json")]
    assert evaluate.main([*flags, "--output", str(tmp_path / "out")]) == 2
    assert "differ in n" in capsys.readouterr().err
