"""DiffusionGemma's own network behind the server. Its tools and thinking are in test_agents.py."""

import json
from functools import partial

import pytest
from served import serving
from support import REFERENCE

ROW = json.loads((REFERENCE / "gemma-answers.jsonl").read_text().splitlines()[0])
ANSWER = " ".join(f"w{token}" for token in ROW["token_ids"][:-1])
HOT = {"first_temperature": 50, "last_temperature": 50}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for completions.
def test_it_answers_by_its_published_settings_and_draws_anew(tmp_path):
    flags = f"--model={REFERENCE / 'gemma-tiny'}", "--batch-size=2", "--max-prompt-tokens=64"
    with serving(tmp_path, *flags) as server:
        ask = partial(
            server.client.completions.create, model="gemma-tiny", prompt=ROW["prompt_ids"]
        )
        assert ask(seed=0, top_p=0.9, max_tokens=4096).choices[0].text.strip() == ANSWER
        assert (
            "".join(chunk.choices[0].text for chunk in ask(seed=0, stream=True)).strip() == ANSWER
        )

        def drawn(seed):
            return ask(seed=seed, extra_body=HOT).choices[0].text

        # It ends with its likeliest tokens, so about three draws in four give one answer.
        seeded = [*map(drawn, range(8))]
        assert seeded == [*map(drawn, range(8))] and len(set(seeded)) > 1
        cold = {ask(temperature=0, extra_body=HOT).choices[0].text for _ in range(8)}
        assert cold == {seeded[0]}
        first = drawn(None)
        assert any(drawn(None) != first for _ in range(100))
