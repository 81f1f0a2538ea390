"""Measures how far `--quantize` moves a real model's predictions, beside llama.cpp's Q4_0.

It needs the `gguf` package, and downloads the models. The text is the values of a JSONL file's
rows. It fails if int4 is further from float32 than Q4_0 is, on the same matrices.

    python scripts/benchmarks/check_rounding.py gsm8k-test.jsonl
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Bool, Int

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.loaded_model import LoadedModel
from jax_slowfast.io.tables import Row, print_table
from jax_slowfast.models.modules import linears
from jax_slowfast.models.transformer import Transformer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"]
LENGTH, MASKED = 128, 0.3


def inputs(
    checkpoint: Checkpoint, path: Path, count: int
) -> tuple[Int[np.ndarray, "B S"], Bool[np.ndarray, "B S"]]:
    """Pieces of the text, and the positions to compare: a mask predictor's masked ones, or all."""
    rows = map(json.loads, path.read_text().splitlines())
    texts = ("\n".join(map(str, row.values())) + "\n\n" for row in rows)
    backend, about, ids = checkpoint.tokenizer.backend, checkpoint.description, list[int]()
    room = LENGTH - len(about.opening_ids) - len(about.closing_ids)
    for text in texts:
        if len(ids) < count * room:
            ids += backend.encode(text, add_special_tokens=False)
    pieces = np.reshape(ids[: min(count, len(ids) // room) * room], (-1, room))
    tokens = np.array([[*about.opening_ids, *piece, *about.closing_ids] for piece in pieces])
    if not checkpoint.family.has_mask:
        return tokens, np.ones(tokens.shape, bool)
    masked = np.random.default_rng(0).random(tokens.shape) < MASKED
    masked &= ~np.isin(tokens, backend.all_special_ids)
    return np.where(masked, checkpoint.tokenizer.mask_id, tokens), masked


def in_q4_0(exact: Transformer, like: Transformer) -> Transformer:
    """With the matrices that are narrow in `like` taken through Q4_0 and back."""
    from gguf import GGMLQuantizationType, quants

    model, kind = nnx.clone(exact), GGMLQuantizationType.Q4_0
    for linear, other in zip(linears(model).values(), linears(like).values(), strict=True):
        if other.format:
            blocks = quants.quantize(np.asarray(linear.weight[...]), kind)
            linear.weight.set_value(jnp.asarray(quants.dequantize(blocks, kind)))
    return model


def compare(name: str, path: Path, count: int) -> Iterator[Row]:
    def load(quantize: str | None) -> Transformer:
        return LoadedModel(
            Checkpoint(name, quantize=quantize), dtype="float32", mesh="data=1"
        ).model

    tokens, compared = inputs(Checkpoint(name), path, count)
    exact, rounded = load(None), {kind: load(kind) for kind in ("int8", "int4")}
    rounded["Q4_0"] = in_q4_0(exact, rounded["int4"])
    predict = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens[None])[0]))
    divergences, agreements = ({kind: list[Any]() for kind in rounded} for _ in range(2))
    for piece, places in zip(tokens, compared, strict=True):
        expected = np.asarray(predict(exact, piece))[places]
        for kind, model in rounded.items():
            found = np.asarray(predict(model, piece))[places]
            divergences[kind].append((np.exp(expected) * (expected - found)).sum(1).mean())
            agreements[kind].append((found.argmax(1) == expected.argmax(1)).mean())
    for kind, means in divergences.items():
        yield {
            "model": name,
            "weights": kind,
            "KL divergence": f"{np.mean(means):.4f}",
            "standard error": f"{np.std(means) / len(means) ** 0.5:.4f}",
            "same top token, %": 100 * float(np.mean(agreements[kind])),
            "check": "WORSE" if np.mean(means) > np.mean(divergences["Q4_0"]) else "ok",
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--pieces", type=int, default=16, help=f"of {LENGTH} tokens each")
    arguments = parser.parse_args()
    rows = [
        row for name in arguments.models for row in compare(name, arguments.text, arguments.pieces)
    ]
    print_table(rows)
    return int(any(row["check"] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
