"""From an autoregressive checkpoint to a diffusion model, and a LoRA on it as an adapter."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from evaluating import write_rows
from support import A2D_SIZES, REFERENCE, edit_json, publish, weights, with_lora

import jax_slowfast as sf
from jax_slowfast import convert

FINETUNE = Path(__file__).parents[2] / "examples" / "finetune.py"


@pytest.mark.parametrize(
    ("entries", "flags", "size"),
    [
        ({}, ["--shifted"], 208),
        ({"tie_word_embeddings": True}, ["--format", "safetensors"], 208),
        ({"vocab_size": 256}, [], 256),
    ],
    ids=["shifted", "tied", "spare rows"],
)
def test_it_gains_a_mask_and_loses_no_token_or_weight(tmp_path, entries, flags, size):
    source, out = publish(tmp_path / "ar", "qwen3", A2D_SIZES | entries), tmp_path / "out"
    assert convert.main([str(source), str(out), "--to-diffusion", *flags]) == 0
    model, before, after = sf.load(out), weights(source), weights(out)
    conventions = model.conventions
    assert (conventions.mask_id, conventions.vocab_size, conventions.causality) == (200, size, None)
    assert conventions.shifted == ("--shifted" in flags)
    assert model.encode("w5 <|mask|>") == sf.load(source).encode("w5 <|mask|>") == [5, 198]
    for name, weight in before.items():
        grows = name in ("embedding", "head.weight")
        np.testing.assert_array_equal(
            after[name][: 200 if grows else None], weight[: 200 if grows else None]
        )
        if grows:
            np.testing.assert_allclose(after[name][200], weight[:200].mean(0), atol=1e-6)


def test_what_cannot_be_converted_is_named(tmp_path, capsys):
    assert convert.main([str(REFERENCE / "llada-tiny"), str(tmp_path / "a"), "--to-diffusion"]) == 2
    assert convert.main(["demo", str(tmp_path / "a"), "--shifted"]) == 2
    errors = capsys.readouterr().err
    assert "is no autoregressive" in errors and "--shifted needs --to-diffusion" in errors
    assert not list(tmp_path.iterdir())


def test_a_saved_adapter_gives_the_trained_weights_and_loses_nothing(tmp_path):
    model = sf.load(REFERENCE / "llada-tiny", dtype="float32", mesh="data=1")
    adapted = with_lora(model.network, query=2, down=3)
    model.with_network(adapted).save_adapter(tmp_path / "lora")
    model.with_network(adapted).save(tmp_path / "merged")
    merged = weights(tmp_path / "merged")
    for name, weight in weights(tmp_path / "lora").items():
        np.testing.assert_allclose(weight, merged[name], atol=1e-6)
    with pytest.raises(sf.InputError, match="has no nnx"):
        model.save_adapter(tmp_path / "none")
    adapted.final_norm.weight[...] += 1
    with pytest.raises(sf.InputError, match=r"would lose the changes to .*ln_f"):
        model.with_network(adapted).save_adapter(tmp_path / "partial")


@pytest.mark.slow
def test_the_example_trains_on_chats_and_texts_and_resumes_to_the_same_adapter(tmp_path):
    source, base = publish(tmp_path / "ar", "qwen3", A2D_SIZES), tmp_path / "base"
    template = (
        "{% for m in messages %}w9 {{ m.content }} {% endfor %}{{ 'w9' * add_generation_prompt }}"
    )
    edit_json(source / "tokenizer_config.json", chat_template=template)
    assert convert.main([str(source), str(base), "--to-diffusion", "--shifted"]) == 0
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2 w3"}]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat}, {"text": "w4 w5 " * 6}] * 5)
    flags = f"--model {base} --data {data} --lora 4 --steps 40 --save-every 20 --learning-rate 0.02"
    flags += " --prompt-tokens 7 --answer-tokens 8"

    def start(name, **streams):
        command = [sys.executable, FINETUNE, tmp_path / name, *flags.split()]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **streams)

    whole = start("whole").communicate()[0].splitlines()
    first, last = (float(line.split()[-1]) for line in (whole[0], whole[-1]))
    assert last < 0.8 * first
    with start("resumed") as killed:
        assert any(line.startswith("step 20") for line in killed.stdout)
        killed.kill()
    shutil.rmtree(tmp_path / "resumed", ignore_errors=True)  # It may have ended meanwhile.
    assert not start("resumed").communicate()[0].startswith("step 0")
    files = [
        (tmp_path / name / "adapter_model.safetensors").read_bytes()
        for name in ("whole", "resumed")
    ]
    assert files[0] == files[1]
    assert json.loads((tmp_path / "whole" / "adapter_config.json").read_text())["r"] == 4
    assert sf.load(tmp_path / "whole").conventions.shifted

    for folder in (base, tmp_path / "resumed"):
        shutil.rmtree(folder)
    assert convert.main([str(source), str(base), "--to-diffusion"]) == 0
    unshifted = start("resumed", stderr=subprocess.STDOUT).communicate()[0]
    assert "other flags, data or weights" in unshifted and "WARNING" not in unshifted


def test_the_example_never_takes_a_users_turn_for_the_answer(tmp_path):
    turns = [{"role": role, "content": "w1"} for role in ("system", "user")]
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "w1", "messages": turns}])
    with pytest.raises(sf.InputError, match="messages that end with the assistant's"):
        [*runpy.run_path(str(FINETUNE))["rows_in"](Path(data))]
