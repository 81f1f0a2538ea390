"""The library's text interface: `load`, and the `TextModel` that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.settings import OPTIONS, Settings
from jax_slowfast.config.values import plain
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Frame, Request, Result, field_for
from jax_slowfast.errors import InputError
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import Transformer
from jax_slowfast.samplers.base import Sampler

Prompt = str | list[Mapping[str, Any]] | Request
"""Text, a chat's messages, or a request."""
Config = str | os.PathLike[str] | Settings | Mapping[str, Any] | None
"""A preset's name, a config file, or settings."""


def load(
    name: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    mesh: str | None = None,
    batch_size: int | None = None,
    context_length: int | None = None,
    chat: bool = False,
) -> TextModel:
    """Opens a hub id, a folder or `demo`. The weights load when they are first needed."""
    adapter = None if adapter is None else os.fspath(adapter)
    checkpoint = Checkpoint(os.fspath(name), quantize=quantize, adapter=adapter, chat=chat)
    return TextModel(
        Generator(
            checkpoint, dtype=dtype, mesh=mesh, batch_size=batch_size, context_length=context_length
        )
    )


class TextModel:
    """A checkpoint with its tokenizer, as `load` gives it.

    The methods' keyword `settings` are the fields of `Settings`, and override `config`. There,
    `sampler` may also be a `Sampler` of your own. `raw` turns the chat template off.
    """

    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    @property
    def network(self) -> Transformer:
        """The weights, as a Flax NNX module. Called on tokens `[B, S]`, it gives their logits."""
        return self._generator.network

    @property
    def conventions(self) -> Conventions:
        return self._generator.checkpoint.conventions

    def generate(
        self, prompt: Prompt, config: Config = None, *, raw: bool = False, **settings: Any
    ) -> Result:
        """Answers one prompt, or raises `InputError`."""
        (result,) = self.generate_many([prompt], config, raw=raw, **settings)
        if result.error:
            raise InputError(result.error)
        return result

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        config: Config = None,
        *,
        raw: bool = False,
        **settings: Any,
    ) -> Iterator[Result]:
        """Answers in batches, and yields each result as it is ready: `index` gives its prompt.

        A prompt that cannot be answered gives a result with an `error`, and the others go on.
        """
        if isinstance(prompts, str | bytes | Request | Mapping):
            raise InputError("generate_many takes a list of prompts: for one, use generate")
        chosen, sampler = _choose(config, settings)
        requests = map(_request_or_error, prompts)
        return self._generator.generate_many(requests, chosen, raw=raw, sampler=sampler)

    def stream(
        self, prompt: Prompt, config: Config = None, *, raw: bool = False, **settings: Any
    ) -> Iterator[Frame]:
        """Yields a frame after each step. The last has the result that `generate` would give."""
        chosen, sampler = _choose(config, settings)
        for frame in self._generator.stream(_request(prompt), chosen, raw=raw, sampler=sampler):
            result = frame.result if isinstance(frame, Frame) else frame
            if result and result.error:
                raise InputError(result.error)
            assert isinstance(frame, Frame)
            yield frame

    def encode(
        self, prompt: Prompt, *, raw: bool = False, continue_final_message: bool = False
    ) -> list[int]:
        """The prompt's tokens, as `generate` would put them before the response."""
        return self._generator.encoder.prompt(
            _request(prompt), raw=raw, continues=continue_final_message
        )

    def decode(self, token_ids: Sequence[int] | ArrayLike) -> str:
        """One sequence's text, up to its first end token."""
        ids, tokenizer = np.asarray(token_ids).tolist(), self._generator.checkpoint.tokenizer
        end = next((place for place, token in enumerate(ids) if token in tokenizer.end_ids), None)
        return tokenizer.decode(ids[:end])


def _request(prompt: Prompt) -> Request:
    if isinstance(prompt, Request):
        return prompt
    prompt = plain(prompt)
    if isinstance(prompt, list | tuple) and any(isinstance(each, str) for each in prompt):
        raise InputError("a list is one chat's messages: for many prompts, use generate_many")
    if isinstance(prompt, Mapping):
        raise InputError(
            "a dict is no prompt: a chat is a list of them, and a row is Request(**row)"
        )
    fields: dict[str, Any] = {field_for(prompt): prompt}
    return Request(**fields)


def _request_or_error(prompt: Prompt) -> Request | InputError:
    try:
        return _request(prompt)
    except InputError as error:
        return error


def _choose(config: Config, changes: dict[str, Any]) -> tuple[Settings, Sampler | None]:
    for name in changes.keys() & {"stop", "suffix"}:
        if changes.pop(name) is not None:
            raise InputError(f"{name} belongs to a prompt: give Request(prompt, {name}=...)")
    if isinstance(config, str | os.PathLike):
        config = load_settings(os.fspath(config))
    elif not isinstance(config, Settings):
        config = Settings().override(config or {})
    if not isinstance(sampler := changes.get("sampler"), Sampler):
        return config.override(changes), None
    others = {name: value for name, value in changes.items() if name != "sampler"}
    for name in others:
        if name in OPTIONS and (owner := OPTIONS[name].owner) and owner[0] == "sampler":
            raise InputError(f"{name} would have no effect beside a sampler of your own")
    # The config's measure of confidence was meant for the config's own sampler.
    return config.override({"confidence": None, **others}), sampler
