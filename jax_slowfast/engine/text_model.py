"""The library's text interface: `load`, and the `TextModel` that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jax_slowfast.checkpoint.adapters.saving import write_adapter
from jax_slowfast.checkpoint.own import open_checkpoint
from jax_slowfast.checkpoint.writer import write
from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import plain
from jax_slowfast.decoding.canvas import Canvas, lay_out
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import TOOL_FIELDS, Frame, Request, Result, field_for, samples_of
from jax_slowfast.engine.text.stops import Stops
from jax_slowfast.engine.text.thoughts import Thoughts
from jax_slowfast.errors import InputError
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import Transformer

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
    variant: str | None = None,
) -> TextModel:
    """Opens a hub id, a folder or `demo`. The weights load when they are first needed."""
    adapter = None if adapter is None else os.fspath(adapter)
    checkpoint = open_checkpoint(
        os.fspath(name), quantize=quantize, adapter=adapter, chat=chat, variant=variant
    )
    return TextModel(
        Generator(
            checkpoint, dtype=dtype, mesh=mesh, batch_size=batch_size, context_length=context_length
        )
    )


class TextModel:
    """A checkpoint with its tokenizer, as `load` gives it.

    The methods' keyword `settings` are those of `Settings`, and override `config`. There,
    `sampler` and `processor` may also be objects of your own. `raw` turns the chat template off.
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

    @property
    def adapter(self) -> str | None:
        """The name of the adapter that is merged into the weights, if any."""
        return self._generator.checkpoint.adapter

    def fingerprint(self) -> str:
        """Tells models apart by their config, tokenizer and a sample of their weights."""
        self._generator.follow_network()
        return self._generator.checkpoint.fingerprint()

    def with_network(self, network: Transformer) -> TextModel:
        """This model with other weights, such as trained ones. It compiles nothing anew."""
        return TextModel(self._generator.with_network(network))

    def save(self, folder: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """Writes the family's published layout to a new or empty folder, whole or not at all.

        By default, a tensor that has not changed is written as it was stored.
        """
        self._generator.follow_network()
        write(self._generator.checkpoint, os.fspath(folder), dtype=dtype, published=True)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes only the network's `nnx.LoRA` layers, as peft saves them."""
        self._generator.follow_network()
        write_adapter(self._generator.checkpoint, os.fspath(folder))

    def generate(
        self, prompt: Prompt, config: Config = None, *, raw: bool = False, **settings: Any
    ) -> Result:
        """Answers one prompt, or raises `InputError`."""
        chosen = _chosen(config, settings)
        (result,) = self._generator.generate_many([_request(prompt)], chosen, raw=raw)
        _raise_if_failed(result)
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
        With the setting `n`, each prompt has n results, which `sample` tells apart.
        """
        if isinstance(prompts, str | bytes | Request | Mapping):
            raise InputError("generate_many takes a list of prompts: for one, use generate")
        if hasattr(prompts, "columns"):
            raise InputError('a table is no list of prompts: give its column, as table["prompt"]')
        chosen = _chosen(config, settings)
        requests = _requests(prompts, chosen)
        results = self._generator.generate_many(requests, chosen.override({"n": None}), raw=raw)
        return (_for_its_prompt(result, chosen.n) for result in results)

    def stream(
        self, prompt: Prompt, config: Config = None, *, raw: bool = False, **settings: Any
    ) -> Iterator[Frame]:
        """Yields a frame after each step. The last has the result that `generate` would give."""
        chosen = _chosen(config, settings)
        for frame in self._generator.stream(_request(prompt), chosen, raw=raw):
            _raise_if_failed(frame.result if isinstance(frame, Frame) else frame)
            assert isinstance(frame, Frame)
            yield frame

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt's tokens, as `generate` would put them before the response."""
        settings = Settings(
            continue_final_message=continue_final_message,
            reasoning_effort=reasoning_effort,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._generator.encoder.prompt(_request(prompt), settings, raw=raw, any_length=True)

    def lay_out(
        self,
        prompts: Iterable[Prompt],
        gen_length: int,
        *,
        raw: bool = False,
        context_width: int | None = None,
    ) -> Canvas:
        """The canvas that `generate` would fill, with suffixes and the model's closing tokens."""
        requests, tokenizer = [*map(_request, prompts)], self._generator.checkpoint.tokenizer
        if any(request.template for request in requests):
            raise InputError("a canvas takes no template: give its texts with Canvas.keep")
        return lay_out(
            [self.encode(request, raw=raw) for request in requests],
            gen_length,
            tokenizer.mask_id,
            suffixes=[tokenizer.encode_suffix(request.suffix) for request in requests],
            context_width=context_width,
        )

    def decode(self, token_ids: Sequence[int] | ArrayLike) -> str:
        """One sequence's text, up to its first end token and without its thinking."""
        ids, tokenizer = np.asarray(token_ids).tolist(), self._generator.checkpoint.tokenizer
        end = next((place for place, token in enumerate(ids) if token in tokenizer.end_ids), None)
        return Stops(tokenizer, (), 0, Thoughts.after([], tokenizer, raw=False)).text(ids[:end])


def _raise_if_failed(result: Result | None) -> None:
    if result and result.error:
        error = InputError(result.error)
        error.code = result.error_code
        raise error


def _request(prompt: Prompt) -> Request:
    if isinstance(prompt, Request):
        return prompt
    prompt = plain(prompt)
    if isinstance(prompt, list | tuple) and any(isinstance(part, str) for part in prompt):
        raise InputError("a list is one chat's messages: for many prompts, use generate_many")
    if isinstance(prompt, Mapping):
        raise InputError(
            'a dict is no prompt: a chat is a list of them, and for a row give row["prompt"]'
        )
    fields: dict[str, Any] = {field_for(prompt): prompt}
    return Request(**fields)


def _requests(prompts: Iterable[Prompt], settings: Settings) -> Iterator[Request | InputError]:
    for index, prompt in enumerate(prompts):
        try:
            request = _request(prompt)
        except InputError as error:
            yield from [error] * (settings.n or 1)
        else:
            yield from samples_of(replace(request, id=request.id_or(index)), settings)


def _for_its_prompt(result: Result, n: int | None) -> Result:
    """The generator counts samples, and does not know the id or sample of a prompt that is bad."""
    if n is None:
        return result
    index, sample = divmod(result.index, n)
    if result.sample is None:
        result = replace(result, id=index, sample=sample)
    return replace(result, index=index)


def _chosen(config: Config, changes: dict[str, Any]) -> Settings:
    for name in changes.keys() & {"stop", "suffix", "template", "sample", *TOOL_FIELDS}:
        if changes.pop(name) is not None:
            raise InputError(f"{name} belongs to a prompt: give Request(prompt, {name}=...)")
    if isinstance(config, str | os.PathLike):
        config = load_settings(os.fspath(config))
    elif not isinstance(config, Settings):
        config = Settings(**config or {})
    return config.override(changes)
