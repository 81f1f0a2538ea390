"""A user's own function and tokenizer, in the place of a checkpoint."""

import copy
import hashlib
import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import Tensors
from jax_slowfast.checkpoint.tokenizer import NoMask
from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.config.values import COUNT
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.families.base import Description, Family
from jax_slowfast.models.families.llama import LLAMA
from jax_slowfast.models.functions import HostModel, JaxModel, probe, vocab_size_of
from jax_slowfast.models.interface import Conventions

OWN_MODELS: dict[str, Callable[[], "OwnCheckpoint"]] = {}
"""What `register_model` has named."""


class OwnCheckpoint(Checkpoint):
    """It has no files but its tokenizer's, which are saved so that they are read as any others."""

    def __init__(
        self,
        network: JaxModel | HostModel,
        tokenizer: Any,
        *,
        context_length: int,
        mask_id: int | None = None,
        end_ids: Sequence[int] = (),
        shifted: bool = False,
        mesh: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not hasattr(tokenizer, "save_pretrained"):
            raise InputError(
                "the tokenizer must be one of transformers: wrap a tokenizers.Tokenizer in "
                "PreTrainedTokenizerFast(tokenizer_object=..., mask_token=..., eos_token=...)"
            )
        self.name, self.code_digest = "your model", uuid.uuid4().hex
        """Only a registered model's code is known, so any other is never taken for the same."""
        self.mesh, self.batch_size = mesh, batch_size
        """They stay with a registered model, unless a command's flags give others."""
        self._scratch = tempfile.TemporaryDirectory()
        tokenizer.save_pretrained(self._scratch.name)
        self.source = Source(Path(self._scratch.name))
        self._sources, self._adapter, self._chat = [self.source], None, False
        self.adapter = self.quantize = self.variant = self.in_memory = None

        self._context_length = COUNT.check("context_length", context_length)
        self.network = self._checked(network)
        # The engine sizes things by an architecture. Only the vocabulary of this one is true.
        sizes = dict.fromkeys(["width", "mlp_width"], 2) | dict.fromkeys(["heads", "kv_heads"], 1)
        vocab_size = vocab_size_of(self.network)
        # What the tokenizer puts around a text, such as [CLS] and [SEP], the model was trained on.
        around = tokenizer("a", return_special_tokens_mask=True)
        ids = around["input_ids"]
        inside = [n for n, is_added in enumerate(around["special_tokens_mask"]) if not is_added]
        self.description = Description(
            architecture=Architecture(
                vocab_size=vocab_size,
                layers=(LayerSpec(1.0),),
                norm_eps=1.0,
                **sizes,  # type: ignore[arg-type]
            ),
            context_length=self._context_length,
            mask_id=mask_id,
            end_ids=tuple(end_ids),
            opening_ids=tuple(ids[: min(inside, default=len(ids))]),
            closing_ids=tuple(ids[max(inside, default=len(ids)) + 1 :]),
        )
        self.family = Family(
            describe=lambda _: self.description,
            tensor_names={},
            turn_ends=LLAMA.turn_ends,
            shifted=shifted,
        )
        self.defaults = {}
        try:
            end_ids = self.tokenizer.end_ids
        except NoMask:  # Its message names the scratch folder.
            raise NoMask(
                "no token of the model's is the mask: give the tokenizer a mask_token, or mask_id"
            ) from None
        if not end_ids:
            raise InputError("nothing ends an answer: give the tokenizer an eos_token, or end_ids")

    @cached_property
    def conventions(self) -> Conventions:
        usual = super().conventions
        preset = {k: v for k, v in usual.preset.items() if "cache" not in (k, OPTIONS[k].kind)}
        return replace(usual, preset=preset, has_layers=False)

    @cached_property
    def stored(self) -> Tensors:
        raise InputError(f"{self.name} is a function, and has no published tensors to write")

    def with_network(self, network: Any) -> "OwnCheckpoint":
        other = copy.copy(self)
        other.network = self._checked(network)
        if vocab_size_of(other.network) != (size := self.description.architecture.vocab_size):
            raise InputError(f"the network must give logits for {size} tokens, as the first did")
        return other

    def fingerprint(self) -> str:
        said = (
            self.code_digest,
            self.description.mask_id,
            self.tokenizer.end_ids,
            self.family.shifted,
        )
        digest = hashlib.sha256(repr(said).encode())
        # Its logits stand for weights that the function holds outside `params`.
        for array in [*jax.tree.leaves(self.network), jnp.nan_to_num(probe(self.network))]:
            is_key = jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
        for content in self.tokenizer_files().values():
            digest.update(content)
        return digest.hexdigest()

    def load(self, shapes: Sequence[Any]) -> list[Any]:
        """A copy on each replica's device."""
        places = (jax.tree.map(lambda like: like.sharding, model) for model in shapes)
        return [jax.device_put(self.network, place) for place in places]

    def _checked(self, network: Any) -> JaxModel | HostModel:
        if not isinstance(network, JaxModel | HostModel):
            raise InputError(f"give a JaxModel or a HostModel, not a {type(network).__name__}")
        return network.replace(_longest=self._context_length)


def open_checkpoint(name: str, **options: Any) -> Checkpoint:
    """A registered model, or else what `Checkpoint` opens."""
    if name not in OWN_MODELS:
        return Checkpoint(name, **options)
    if given := [option for option, value in options.items() if value]:
        raise InputError(f"{given[0]} would have no effect: {name} is a function of your own")
    return OWN_MODELS[name]()
