"""Opens a checkpoint of any supported family, cheap parts first, so that errors come early."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from jax_slowfast.checkpoint.manifest import Manifest
from jax_slowfast.checkpoint.published import PublishedTensors
from jax_slowfast.checkpoint.quantized import QuantizedTensors
from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import Tensors, check_shapes, load, place
from jax_slowfast.checkpoint.tokenizer import TOKENIZER_FILES, Tokenizer
from jax_slowfast.devices.plan import Plan
from jax_slowfast.errors import InputError
from jax_slowfast.models.config import Config
from jax_slowfast.models.families import family_of
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import abstract_model
from jax_slowfast.textfiles import read_json_object

if TYPE_CHECKING:
    from jax_slowfast.models.transformer import Transformer


class Checkpoint:
    """A hub id, a published folder, a converted checkpoint or `demo`. None of it is ever run."""

    def __init__(self, name: str, *, quantize: str | None = None) -> None:
        if quantize not in ("int8", None):
            raise InputError(f"quantize must be int8, not {quantize!r}")
        self.name = name
        self.source = Source.find(name)
        if not (self.source.folder / "config.json").is_file():
            raise InputError(f"{name} is not a checkpoint: it has no config.json")
        self.config = Config(read_json_object(self.source.folder / "config.json"))
        self.family = family_of(self.config, [self.source.origin])
        self._manifest = Manifest.read(self.source.folder)
        self._stored_quantize = self._manifest.quantize if self._manifest else None
        self.quantize = quantize or self._stored_quantize
        description = self.family.describe(self.config)
        architecture = replace(description.architecture, int8=self.quantize is not None)
        self.description = replace(description, architecture=architecture)
        self.placements = place(abstract_model(architecture), self.family.tensor_names)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self.source.fetch(TOKENIZER_FILES)
        return Tokenizer(self.source.folder, self.description, self.family)

    @cached_property
    def tensors(self) -> Tensors:
        """The stored tensors, checked to be just those that the config calls for."""
        tensors: Tensors
        if self._manifest:
            # Orbax is slow to import.
            from jax_slowfast.checkpoint.converted import ConvertedTensors

            tensors = ConvertedTensors(self.source, self._manifest)
        else:
            tensors = PublishedTensors(self.source)
            if self.description.architecture.tied_head:
                tensors.drop_tied_head(self.family.head_name, self.family.embedding_name)
        if self.quantize != self._stored_quantize:
            tensors = QuantizedTensors(tensors, self.placements)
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

    def fingerprint(self) -> str:
        """The same for a checkpoint and its conversion. It covers the chat template too."""
        identity = [self.config.entries, self.tensors.fingerprint(), self.quantize]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        self.source.fetch(TOKENIZER_FILES)
        for path in (self.source.folder / name for name in TOKENIZER_FILES):
            digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()

    def load(self, plan: Plan) -> list[Transformer]:
        """One model for each of the plan's replicas."""
        return load(self.tensors, self.placements, plan.models)

    def load_model(self, dtype: str | None = None, *, mesh: str = "data=1") -> Transformer:
        """The model on one device, or spread over several by a `mesh` such as `model=4`."""
        plan = Plan.choose(self.description.architecture, dtype=dtype, mesh=mesh)
        return load(self.tensors, self.placements, plan.models[:1])[0]
