"""Opens a checkpoint of any supported family, cheap parts first, so that errors come early."""

from __future__ import annotations

import hashlib
import json
import math
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jax_slowfast.checkpoint.published import PublishedTensors
from jax_slowfast.checkpoint.source import MANIFEST, Source
from jax_slowfast.checkpoint.tensors import Tensors, abstract_model, check_shapes, parameters, place
from jax_slowfast.checkpoint.tokenizer import TOKENIZER_FILES, Tokenizer
from jax_slowfast.errors import InputError
from jax_slowfast.models.config import Config
from jax_slowfast.models.dream import DREAM
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.llada import LLADA
from jax_slowfast.models.modernbert import MODERNBERT
from jax_slowfast.textfiles import read_json_object

if TYPE_CHECKING:
    from jax_slowfast.models.family import Family
    from jax_slowfast.models.transformer import Transformer

FAMILIES = {"llada": LLADA, "Dream": DREAM, "modernbert": MODERNBERT}
DTYPES = ("float32", "bfloat16")


class Checkpoint:
    """A hub id, a published folder, a converted checkpoint or `demo`. None of it is ever run."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.source = Source.find(name)
        if not (self.source.folder / "config.json").is_file():
            raise InputError(f"{name} is not a checkpoint: it has no config.json")
        self.config = Config(read_json_object(self.source.folder / "config.json"))
        self.family = _family(self.config)
        self.description = self.family.describe(self.config)
        self.placements = place(
            abstract_model(self.description.architecture), self.family.tensor_names
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self.source.fetch(TOKENIZER_FILES)
        return Tokenizer(self.source.folder, self.description, self.family.turn_ends)

    @cached_property
    def tensors(self) -> Tensors:
        """The stored tensors, checked to be just those that the config calls for."""
        tensors: Tensors
        if (self.source.folder / MANIFEST).exists():
            from jax_slowfast.checkpoint.converted import (
                ConvertedTensors,
            )  # Orbax is slow to import

            tensors = ConvertedTensors(self.source)
        else:
            tensors = PublishedTensors(self.source)
        check_shapes(tensors.shapes, self.placements)
        return tensors

    @property
    def conventions(self) -> Conventions:
        return Conventions(
            mask_id=self.tokenizer.mask_id,
            end_ids=self.tokenizer.end_ids,
            shifted=self.family.shifted,
            rules=self.family.rules,
            tempered_confidence=self.family.tempered_confidence,
        )

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.placements.values())

    def fingerprint(self) -> str:
        """The same for a checkpoint and its conversion, and different for other weights."""
        identity = json.dumps([self.config.entries, self.tensors.fingerprint()], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()

    def default_dtype(self) -> str:
        """bfloat16 on accelerators. A CPU is faster in float32, where that fits in its memory."""
        import psutil

        fits = 4 * self.parameter_count <= 0.7 * psutil.virtual_memory().total
        return "float32" if jax.default_backend() == "cpu" and fits else "bfloat16"

    def load_model(self, dtype: str | None = None) -> Transformer:
        """Puts the weights on the device, holding one tensor at a time on the host."""
        dtype = dtype or self.default_dtype()
        if dtype not in DTYPES:
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        tensors, model = self.tensors, abstract_model(self.description.architecture)
        by_name = parameters(model)
        placements = self.placements.items()
        for name, (_, paths) in tqdm(placements, "loading", disable=None, leave=False, delay=1):
            tensor = tensors.read(name).astype(jnp.dtype(dtype), copy=False)
            for path, part in zip(paths, np.split(tensor, len(paths)), strict=True):
                by_name[path].set_raw_value(jax.device_put(part).block_until_ready())
        return model


def _family(config: Config) -> Family:
    model_type = str(config.entries.get("model_type"))
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    classes = str(config.entries.get("architectures"))
    autoregressive = "CausalLM" in classes or "LMHead" in classes
    raise InputError(
        f"model_type {model_type!r} is {'autoregressive' if autoregressive else 'not supported'}: "
        f"the masked diffusion families are {', '.join(FAMILIES)}"
    )
