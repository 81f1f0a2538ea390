"""A run as one page that needs nothing else."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import pairwise
from string import Template
from typing import Any

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.engine.request import Frame
from jax_slowfast.viz.principles import given, principles


def render(
    frames: Sequence[Frame],
    prompt: Sequence[int],
    suffix: str,
    checkpoint: Checkpoint,
    settings: Mapping[str, Any],
) -> str:
    tokenizer, last = checkpoint.tokenizer, frames[-1]
    assert last.result is not None
    run = {
        "model": checkpoint.title,
        "settings": {name: str(value) for name, value in settings.items() if value is not None},
        "prompt": tokenizer.decode(prompt),
        "suffix": suffix,
        "pieces": tokenizer.pieces(last.token_ids),
        "ends": [at for at, token in enumerate(last.token_ids) if token in tokenizer.end_ids],
        "length": last.result.tokens,
        "given": sorted(given(frames)),
        "revised": list(_revised(frames, tokenizer)),
        "steps": [_step(frame) for frame in frames],
        "principles": [found._asdict() for found in principles(frames, last.result.tokens)],
    }
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(page).substitute(
        style=style,
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without <, no text can end the element that holds it.
        run=json.dumps(run, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _revised(frames: Sequence[Frame], tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """Each token that a step masked again or overwrote."""
    for before, frame in pairwise(frames):
        pairs = enumerate(zip(before.token_ids, frame.token_ids, strict=True))
        if places := [at for at, (old, new) in pairs if old not in (None, new)]:
            pieces = tokenizer.pieces(before.token_ids)
            for at in places:
                piece = "∎" if before.token_ids[at] in tokenizer.end_ids else pieces[at]
                yield {"place": at, "step": frame.step, "piece": piece}


def _step(frame: Frame) -> dict[str, Any]:
    percents = {at: round(100 * p) for at, (_, p) in frame.predictions.items()}
    return {
        "fast": frame.fast,
        "span": frame.span,
        "horizon": frame.horizon,
        "view": frame.view,
        "computed": frame.rows_computed,
        "committed": frame.committed,
        "percents": [percents.get(at, -1) for at in range(max(percents, default=-1) + 1)],
    }
