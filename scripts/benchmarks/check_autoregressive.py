"""Holds the autoregressive baseline to transformers' own `generate`: its tokens, and its speed.

It needs PyTorch, and downloads the model.

    python scripts/benchmarks/check_autoregressive.py
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax_slowfast as sf
from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.io.tables import Row, print_table, ratios, with_spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["rainbows", "binary search", "the Roman Empire", "sourdough bread", "black holes"]
ASKS = ["Explain {} to a child.", "Write a poem about {}.", "List three facts about {}.", "{}?"]
PROMPTS = [ask.format(topic) for topic in TOPICS for ask in ASKS]


def their_tokens(model: Any, prompts: Sequence[list[int]], length: int) -> list[list[int]]:
    """One batch, padded on the left. Each answer is cut after its end token."""
    import torch

    width, end = max(map(len, prompts)), model.generation_config.eos_token_id
    ids = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    options = {"max_new_tokens": length, "do_sample": False, "pad_token_id": end}
    answers = model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()
    return [answer[: [*answer, end].index(end) + 1] for answer in answers]


def compare(name: str, length: int, batches: Sequence[int], rounds: int) -> Iterator[Row]:
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for batch in batches:
        ours = sf.load(name, dtype="float32", mesh="data=1", batch_size=batch)
        found: dict[str, list[list[int]]] = {}

        def run(
            side: str,
            _round: int,
            count: int = len(PROMPTS),
            ours: Any = ours,
            found: Any = found,
            batch: int = batch,
        ) -> None:
            if side == "ours":
                results = ours.generate_many(PROMPTS[:count], gen_length=length)
                found[side] = [
                    result.token_ids for result in sorted(results, key=lambda r: r.index)
                ]
            else:
                parts = (prompts[start : start + batch] for start in range(0, count, batch))
                found[side] = [a for part in parts for a in their_tokens(theirs, part, length)]

        runs = {side: partial(run, side) for side in ("ours", "theirs")}
        for warm_up in runs.values() if rounds > 1 else ():
            warm_up(0, batch)
        seconds, tokens = interleaved(runs, rounds), sum(map(len, found["ours"]))
        yield {
            "batch": batch,
            "same answers": sum(map(list.__eq__, found["ours"], found["theirs"])),
            "of": len(PROMPTS),
            "tokens/s": with_spread([tokens / taken for taken in seconds["ours"]]),
            "over transformers": ratios(seconds["theirs"], seconds["ours"]),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--gen-length", type=int, default=32)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = list(compare(arguments.model, arguments.gen_length, arguments.batches, arguments.rounds))
    print_table(rows)
    return int(any(row["same answers"] != row["of"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
