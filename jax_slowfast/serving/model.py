"""A model as it is served: its compiled programs, and the sequences that a query asks of them."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from jax_slowfast.config.settings import Settings, shortened, without_idle_filters
from jax_slowfast.decoding.resolve import Resolved, resolve
from jax_slowfast.engine.batch.scheduler import context_width_for
from jax_slowfast.engine.constraints.constraint import Constraint, vocabulary
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.errors import InputError, PromptTooLong
from jax_slowfast.models.causality import Causality
from jax_slowfast.serving.conversation import toy_of
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.logprobs import PromptScorer
from jax_slowfast.serving.presets import batch_sizes, prompt_limit
from jax_slowfast.serving.query import Query, blaming

CHARACTERS_A_TOKEN = 32
"""A prompt with more than this for each token allowed is refused without being tokenised."""
NO_PROMPT_LOGPROBS = (
    "echo with logprobs needs a model that is causal by token: this one predicts masked "
    "positions, and so has no exact probability for a token given those before it"
)


class ServedModel:
    """Loads the weights and compiles every program when it is made, so that no request does."""

    def __init__(
        self,
        generator: Generator,
        chosen: Mapping[str, Resolved],
        extras: Mapping[str, Resolved],
        *,
        name: str | None = None,
        max_prompt_tokens: int | None = None,
    ) -> None:
        self.generator, self.name = generator, name or generator.checkpoint.name
        self._created = int(time.time())
        self.prompt_limit = prompt_limit(generator, [*chosen.values()], max_prompt_tokens)
        self.scorer, reserved = None, 0
        if generator.checkpoint.conventions.causality is Causality.TOKENS:
            self.scorer = PromptScorer(generator, context_width_for(self.prompt_limit))
            reserved = self.scorer.bytes_needed
        self.slots = batch_sizes(generator, chosen, extras, self.prompt_limit, reserved)
        # All compile before any takes its KV cache, since a GPU's autotuner needs the room.
        served = {**chosen, **extras}
        self.engines = {name: self._engine(served[name], n) for name, n in self.slots.items()}
        for engine in self.engines.values():
            # A program's first call is slow, and is where a lack of memory would show.
            trial = engine.add_request(Request(prompt_ids=[0]))
            engine.step(max_steps=1)
            engine.abort(trial)

    def card(self) -> dict[str, Any]:
        """Its entry in /v1/models."""
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "slowfast",
            "max_prompt_tokens": self.prompt_limit,
            "toy": toy_of(self.generator),
            "presets": [
                {
                    "name": name,
                    "max_tokens": engine.settings.gen_length,
                    "batch_size": self.slots[name],
                }
                for name, engine in self.engines.items()
            ],
        }

    def check_name(self, name: str | None) -> None:
        if name and name not in (self.name, PurePath(self.name).name):
            message = f"this server has only the model {self.name!r}, and not {name!r}"
            raise ApiError(message, "model", 404, "model_not_found")

    def preset_for(self, query: Query) -> str:
        self.check_name(query.model)
        if query.preset is not None and query.preset not in self.engines:
            raise ApiError(f"preset must be one of {', '.join(self.engines)}", "preset")
        return query.preset or next(iter(self.engines))

    def sequences(self, query: Query, preset: str) -> list[Sequence]:
        """One for each choice. With a seed, they are those of `generate` on the same prompts."""
        if query.echo and query.logprobs and not self.scorer:
            raise ApiError(NO_PROMPT_LOGPROBS, "logprobs", code="unsupported_parameter")
        settings = self._settings(query, preset)
        requests = [self._tokenised(request, settings, query.chat) for request in query.requests]
        with blaming(query.constraint_field):
            Constraint.of(settings, self.generator.checkpoint.tokenizer)
        engine, sequences = self.engines[preset], []
        for index, request in enumerate(requests):
            for sample in range(query.n):
                choice = replace(request, sample=sample)
                sequences.append(engine.encode(choice, index, settings, streams=query.stream))
        return sequences

    def _engine(self, settings: Resolved, slots: int) -> Engine:
        engine = Engine(self.generator, settings.said)
        speculates = settings.speculate or settings.sampler == "self-speculative"
        constraints = not speculates and _reads_bytes(self.generator)
        engine.reserve(
            self.prompt_limit, slots, constraints=constraints, steerable=True, chunked=True
        )
        return engine

    def _settings(self, query: Query, preset: str) -> Resolved:
        engine = self.engines[preset]
        base = engine.settings
        said, changes = base.said, without_idle_filters(query.changes, base.said)
        if query.length is not None:
            if query.length > base.gen_length:
                raise ApiError(
                    f"max_tokens is {query.length}, over this server's limit of "
                    f"{base.gen_length}, which --gen-length sets",
                    "max_tokens",
                )
            said = shortened(said, max(1, query.length))
        if changes.get("temperature", base.temperature):
            changes.setdefault("seed", secrets.randbits(64))
        settings = resolve(said.override(changes), base.conventions)
        if engine.accepts(settings):
            return settings
        names = [k for k, v in changes.items() if _needs_compiling(engine, said, {k: v})]
        names = names or [*changes] or ["max_tokens"]
        raise ApiError(
            f"{' and '.join(names)} would need another program than that of the preset {preset}, "
            "and no request may compile one: put it in a config, start the server with that as "
            "a further --config, and name it in the field preset",
            names[0],
        )

    def _tokenised(self, request: Request, settings: Resolved, chat: bool) -> Request:
        """The request with its prompt as tokens, if that is not too long."""
        field, generator = "messages" if chat else "prompt", self.generator
        limit = min(self.prompt_limit, generator.context_length - settings.gen_length)
        cause = "--max-prompt-tokens" if limit == self.prompt_limit else "max_tokens"

        def check(length: int, most: int, unit: str) -> None:
            if length > most:
                message = f"it has {length} {unit}, and {cause} leaves room for {most}"
                raise PromptTooLong(message, field)

        texts = [request.prompt or "", request.suffix]
        texts += [turn["role"] + turn["content"] for turn in request.messages or ()]
        check(sum(map(len, texts)), limit * CHARACTERS_A_TOKEN, "characters")
        with blaming(field):
            continues = settings.continue_final_message
            ids = generator.encoder.prompt(request, raw=not chat, continues=continues)
        tokenizer = generator.checkpoint.tokenizer
        after = len(tokenizer.encode_suffix(request.suffix))
        check(len(ids) + after, limit, "tokens")
        return replace(request, prompt=None, messages=None, prompt_ids=ids)


def _reads_bytes(generator: Generator) -> bool:
    """Whether a regex can be followed. It builds the vocabulary, so that no request does."""
    with suppress(InputError):
        vocabulary(generator.checkpoint.tokenizer)
        return True
    return False


def _needs_compiling(engine: Engine, said: Settings, change: Mapping[str, Any]) -> bool:
    with suppress(InputError):  # The change makes sense only beside another.
        return not engine.accepts(resolve(said.override(change), engine.settings.conventions))
    return False
