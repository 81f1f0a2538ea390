"""Compares presets on real weights: ModernBERT fills a hole in the middle of real passages.

A small causal model then judges each passage. Its perplexity alone would reward repetition, so the
table also gives the repeats and the entropy of what was written. The judge needs PyTorch.
A config is a preset or a file, and may be followed by flags: "fast --entropy-bound 0.01".
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.config.presets import presets
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.evaluation.paired import Z_95
from jax_slowfast.evaluation.wording import has_repeat
from jax_slowfast.io.tables import Row, print_table
from jax_slowfast.io.text import read_json_lines
from jax_slowfast.jobs.tally import Tally
from scripts.demo.compare_presets import percent, settings_of, work

JUDGE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = range(24, 49)
"""How many tokens may lie around the hole: enough to go on, and few enough for a CPU."""
PLAIN = "baseline"
"""What the other configs' fills and perplexities are compared with."""


class Passage(NamedTuple):
    before: str
    hole: list[int]
    after: str


class Judged(NamedTuple):
    fills: list[list[int]]
    texts: list[str]
    surprisals: list[float]
    """Of each whole passage, in nats a token."""


class Judge:
    def __init__(self, tokenizer: Tokenizer, passages: Sequence[Passage]) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._passages, self._decode = passages, tokenizer.decode
        self._tokenizer = AutoTokenizer.from_pretrained(JUDGE)
        self._model = AutoModelForCausalLM.from_pretrained(JUDGE, dtype="float32")
        self._model.requires_grad_(False)

    def __call__(self, fills: list[list[int]]) -> Judged:
        pairs = zip(self._passages, fills, strict=True)
        texts = [passage.before + self._decode(fill) + passage.after for passage, fill in pairs]
        encoded = (self._tokenizer(text, return_tensors="pt").input_ids for text in texts)
        return Judged(fills, texts, [float(self._model(ids, labels=ids).loss) for ids in encoded])


def read_passages(path: Path, tokenizer: Tokenizer, hole: int) -> Iterator[Passage]:
    for row in read_json_lines(path):
        ids = tokenizer.encode(" ".join(row["question"].split()))
        if len(ids) - hole in CONTEXT:
            start = (len(ids) - hole) // 2
            before, after = (tokenizer.decode(part) for part in (ids[:start], ids[start + hole :]))
            yield Passage(before, ids[start : start + hole], after)


def entropy(tokens: Sequence[int]) -> float:
    """Of the tokens' counts, in nats. It falls when a text goes round in circles."""
    return sum(n / len(tokens) * math.log(len(tokens) / n) for n in Counter(tokens).values())


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Of two perplexities, from their surprisals on the same passages, with its 95% interval."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean, error = fmean(differences), Z_95 * stdev(differences) / math.sqrt(len(differences))
    return "{:.2f} ({:.2f}–{:.2f})".format(
        *(math.exp(mean + offset) for offset in (0, -error, error))
    )


def figures(ours: Judged, plain: Judged) -> Row:
    fills = list(zip(ours.fills, plain.fills, strict=True))
    same_tokens = (a == b for pair in fills for a, b in zip(*pair, strict=False))
    return {
        "same fills (%)": percent(a == b for a, b in fills),
        "same tokens (%)": percent(same_tokens),
        "repeats (%)": percent(map(has_repeat, ours.texts)),
        "entropy": fmean(map(entropy, ours.fills)),
        "perplexity": f"{math.exp(fmean(ours.surprisals)):.1f}",
        f"over `{PLAIN}`'s": paired_ratio(ours.surprisals, plain.surprisals),
    }


def compare(
    generator: Generator, passages: Sequence[Passage], configs: Sequence[str]
) -> Iterator[Row]:
    judge = Judge(generator.checkpoint.tokenizer, passages)
    requests = [Request(passage.before, suffix=passage.after) for passage in passages]

    def fill(config: str) -> tuple[Judged, Row]:
        settings = settings_of(config, gen_length=len(passages[0].hole))
        results = (tally := Tally(generator)).answer(requests, settings, raw=True)
        cost = {**work(results), "seconds": round(tally.seconds)}
        return judge([result.token_ids for result in results]), cost

    plain, plain_cost = fill(PLAIN)
    original = figures(judge([passage.hole for passage in passages]), plain)
    yield {"config": "the real passage", **original, **dict.fromkeys(plain_cost, "")}
    for config in dict.fromkeys([PLAIN, *configs]):
        judged, cost = (plain, plain_cost) if config == PLAIN else fill(config)
        yield {"config": f"`{config}`", **figures(judged, plain), **cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, help="JSON Lines with a `question`, such as GSM8K's test.jsonl")
    add("configs", nargs="*", default=list(presets()))
    add("--model", default="answerdotai/ModernBERT-base")
    add("--passages", type=int, default=100)
    add("--skip", type=int, default=0, help="passages; the presets were chosen on 100 to 199")
    add("--hole", type=int, default=16, help="in tokens")
    arguments = parser.parse_args()
    prepare_jax()
    generator = Generator(Checkpoint(arguments.model), dtype="float32", batch_size=8)
    found = read_passages(arguments.file, generator.checkpoint.tokenizer, arguments.hole)
    passages = list(islice(found, arguments.skip, arguments.skip + arguments.passages))
    if len(passages) < max(2, arguments.passages):
        parser.error(f"{arguments.file} has too few passages of the right length")
    print_table(compare(generator, passages, arguments.configs))


if __name__ == "__main__":
    main()
