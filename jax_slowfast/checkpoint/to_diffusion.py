"""An autoregressive checkpoint as a masked diffusion model to train, with a new mask token."""

import copy
import shutil
from collections.abc import Mapping
from itertools import chain, count
from pathlib import Path

import numpy as np

from jax_slowfast.checkpoint.export import write_json
from jax_slowfast.checkpoint.quantized.rounding import RoundedTensors
from jax_slowfast.checkpoint.reader import GENERATION_CONFIG, Checkpoint
from jax_slowfast.checkpoint.tensors import Shape, Tensors, fingerprint_of, sample_of
from jax_slowfast.errors import InputError
from jax_slowfast.models.families import FAMILIES, SHIFTED_KEY, VARIANT_KEY
from jax_slowfast.models.tiles import round_up

SHARDS = 8
"""The vocabulary grows to a multiple of this, so that a mesh can still share it."""


def to_diffusion(
    source: Checkpoint, scratch: Path, *, shifted: bool, quantize: str | None = None
) -> Checkpoint:
    """Its config and tokenizer are written to `scratch`, and its tensors read from `source`."""
    if (model_type := f"a2d-{source.config.entries.get('model_type')}") not in FAMILIES:
        raise InputError(f"{source.name} is no autoregressive Llama, Qwen2 or Qwen3 model")
    if source.quantize:
        raise InputError(
            f"{source.name} is rounded to {source.quantize}: start from the float weights"
        )

    tokenizer = copy.deepcopy(source.tokenizer.backend)
    spellings = chain(["<|mask|>"], (f"<|mask_{number}|>" for number in count(1)))
    taken = tokenizer.get_vocab()
    tokenizer.add_special_tokens({"mask_token": next(s for s in spellings if s not in taken)})
    tokenizer.save_pretrained(scratch)
    mask_id, size = tokenizer.mask_token_id, source.description.architecture.vocab_size

    # Qwen's embedding has spare rows already, which no token uses.
    entries = {
        k: v for k, v in source.config.entries.items() if k not in ("architectures", "auto_map")
    }
    entries |= {"model_type": model_type, "mask_token_id": mask_id, VARIANT_KEY: "mdlm"}
    entries |= {"vocab_size": size if mask_id < size else round_up(mask_id + 1, SHARDS)}
    write_json(scratch / "config.json", entries | ({SHIFTED_KEY: True} if shifted else {}))
    if source.generation_config:
        shutil.copyfile(source.generation_config, scratch / GENERATION_CONFIG)

    converted = Checkpoint(str(scratch), quantize=quantize)
    names = converted.family.embedding_name, converted.family.head_name
    grown = _Grown(source.tensors, dict.fromkeys(names, entries["vocab_size"]), mask_id)
    converted.stored = RoundedTensors(grown, converted.formats)
    return converted


class _Grown:
    """The mask's row and any new ones are the mean of the tokens' rows, so no new logit is high."""

    def __init__(self, source: Tensors, rows: Mapping[str, int], mask_id: int) -> None:
        self._source, self._rows, self._mask_id = source, rows, mask_id
        self.shapes: dict[str, Shape] = {
            name: (rows.get(name, shape[0]), *shape[1:]) for name, shape in source.shapes.items()
        }

    def read(self, name: str) -> np.ndarray:
        tensor = self._source.read(name)
        if name not in self._rows:
            return tensor
        mean = tensor[: self._mask_id].mean(0, dtype=np.float32).astype(tensor.dtype)
        grown = np.concatenate([tensor, np.tile(mean, (self._rows[name] - len(tensor), 1))])
        grown[self._mask_id] = mean
        return grown

    def fingerprint(self) -> str:
        return fingerprint_of(sample_of(self.read(name)) for name in sorted(self.shapes))
