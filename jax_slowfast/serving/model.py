"""A model as it is served: its compiled programs, and the sequences that a query asks of them."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from jax_slowfast.config.settings import MOST_TOP
from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.engine.batch.scheduler import context_width_for
from jax_slowfast.engine.constraints.constraint import Constraint, vocabulary
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.likelihood.prompts import PromptScorer
from jax_slowfast.engine.request import Request
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.engine.text.detokenizer import NON_FINITE
from jax_slowfast.errors import Conflict, InputError, PromptTooLong
from jax_slowfast.models.causality import Causality
from jax_slowfast.serving.api.logprobs import Token, tokens_of
from jax_slowfast.serving.api.query import Query, blaming
from jax_slowfast.serving.conversation import toy_of
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.presets import batch_sizes, prompt_limit

CHARACTERS_A_TOKEN = 32
"""A prompt with more than this for each token allowed is refused without being tokenised."""
SCORED_PROMPT = 2048
"""The default limit for echo with logprobs, which has a slot of its own."""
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
        self.scorer, reserved = None, 0
        limit_beside = partial(prompt_limit, generator, [*chosen.values()], max_prompt_tokens)
        self.prompt_limit = limit_beside()
        if (conventions := generator.checkpoint.conventions).causality is Causality.TOKENS:
            width = context_width_for(max_prompt_tokens or min(self.prompt_limit, SCORED_PROMPT))
            self.scorer = PromptScorer(generator.replicas, conventions, width, MOST_TOP)
            reserved = self.scorer.peak_bytes - generator.plan.weight_bytes
            self.prompt_limit = limit_beside(reserved)
        self.slots = batch_sizes(generator, chosen, extras, self.prompt_limit, reserved)
        # All compile before any takes its KV cache, since a GPU's autotuner needs the room.
        served = {**chosen, **extras}
        self.engines = {name: self._engine(served[name], n) for name, n in self.slots.items()}
        for engine in self.engines.values():
            # A program's first call is slow, and is where a lack of memory would show.
            trial = engine.add_request(Request(prompt_ids=[0]))
            engine.step(max_steps=1)
            engine.abort(trial)

    def cards(self) -> list[dict[str, Any]]:
        """The entries of /v1/models. Each preset has one too, for a model picker to choose."""
        presets = self.engines if len(self.engines) > 1 else ()
        return [*map(self.card, [self.name, *(f"{self.name}:{preset}" for preset in presets)])]

    def card(self, name: str) -> dict[str, Any]:
        self._preset_in(name)
        return {
            "id": name,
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

    def preset_for(self, query: Query) -> str:
        named = self._preset_in(query.model)
        if query.preset is not None and query.preset not in self.engines:
            raise ApiError(f"preset must be one of {', '.join(self.engines)}", "preset")
        if named and query.preset not in (None, named):
            raise ApiError(f"preset is {query.preset}, but the model's name says {named}", "preset")
        return query.preset or named or next(iter(self.engines))

    def sequences(self, query: Query, preset: str) -> list[Sequence]:
        """One for each choice. With a seed, they are those of `generate` on the same prompts."""
        if query.echo and query.logprobs and not self.scorer:
            raise ApiError(NO_PROMPT_LOGPROBS, "logprobs", code="unsupported_parameter")
        settings = self._settings(query, preset)
        requests = [self._tokenised(request, settings, query) for request in query.requests]
        with blaming(query.constraint_field):
            Constraint.of(settings, self.generator.checkpoint.tokenizer)
        encode = partial(self.engines[preset].encode, raw=not query.chat, streams=query.stream)
        sequences: list[Sequence] = []
        for index, (request, room) in enumerate(requests):
            fitted, samples = settings.shortened(room), range(query.n)
            with blaming("tools" if request.tools else query.prompt_field):
                sequences += (encode(replace(request, sample=n), index, fitted) for n in samples)
        return sequences

    def _preset_in(self, name: str | None) -> str | None:
        """The one that a model's name chooses, if any, as in `demo:fast` or just `fast`."""
        own = self.name, PurePath(self.name).name
        if not name or name in own:
            return None
        for preset in self.engines:
            if name in (preset, *(f"{model}:{preset}" for model in own)):
                return preset
        message = f"this server has only the model {self.name!r}, and not {name!r}"
        raise ApiError(message, "model", 404, "model_not_found")

    def score(self, ids: list[int], top: int) -> list[Token]:
        """A prompt's tokens, each with the `top` likeliest at its position."""
        assert self.scorer
        if len(ids) > (longest := self.scorer.width):
            limit = f"echo with logprobs takes {longest}, unless --max-prompt-tokens says more"
            raise PromptTooLong(f"it has {len(ids)} tokens, and {limit}", "prompt")
        targets, bests, best_ids = self.scorer.score(ids)
        if not np.isfinite(bests).all():
            raise ApiError(NON_FINITE, status=500)
        pairs = zip(best_ids[:, :top].tolist(), bests[:, :top].tolist(), strict=True)
        likeliest = [[*zip(*pair, strict=True)] for pair in pairs]
        tokenizer = self.generator.checkpoint.tokenizer
        return [*tokens_of(tokenizer, ids, [None, *targets.tolist()], [(), *likeliest])]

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
        changes = base.without_idle_filters(query.changes)
        if query.length is not None:
            base = base.shortened(max(1, query.length))
        if query.ignore_eos or query.min_tokens is not None:
            least = LONGEST if query.ignore_eos else query.min_tokens or 0
            changes["min_length"] = min(least, base.gen_length)
        # Any sampler may draw. A client that sends a temperature of 0 wants one answer each time.
        if changes.get("temperature") != 0:
            changes.setdefault("seed", secrets.randbits(64))
        try:
            settings = base.override(changes)
        except InputError as error:
            blamed = error.names if isinstance(error, Conflict) else [error.field]
            error.field = next(filter(None, map(query.field_giving, blamed)), blamed[0])
            raise
        if engine.accepts(settings):
            return settings
        changes.pop("seed", None)  # It never compiles, and may not be the client's.
        names = [k for k, v in changes.items() if _needs_compiling(engine, base, {k: v})]
        names = names or [*changes] or ["max_tokens"]
        raise ApiError(
            f"{' and '.join(names)} would need another program than that of the preset {preset}, "
            "and no request may compile one: put it in a config, start the server with that as "
            "a further --config, and name it in the field preset",
            names[0],
        )

    def _tokenised(self, request: Request, settings: Resolved, query: Query) -> tuple[Request, int]:
        """The request with its prompt as tokens, and the room that it leaves for an answer."""
        field, generator = query.prompt_field, self.generator
        limit, context = self.prompt_limit, generator.context_length
        cause = "the model's context" if limit == context - 1 else "--max-prompt-tokens"

        def check(length: int, most: int, unit: str) -> None:
            if length > most:
                message = f"it has {length} {unit}, and {cause} leaves room for {most}"
                raise PromptTooLong(message, field)

        texts = [request.prompt or "", request.suffix]
        texts += [turn["role"] + turn["content"] for turn in request.messages or ()]
        check(sum(map(len, texts)), limit * CHARACTERS_A_TOKEN, "characters")
        with blaming(field):
            ids = generator.encoder.prompt(request, settings, raw=not query.chat)
        tokenizer = generator.checkpoint.tokenizer
        after = len(tokenizer.encode_suffix(request.suffix))
        check(len(ids) + after, limit, "tokens")
        room = context - len(ids) - after
        return replace(request, prompt=None, messages=None, prompt_ids=ids), room


def _reads_bytes(generator: Generator) -> bool:
    """Whether a regex can be followed. It builds the vocabulary, so that no request does."""
    with suppress(InputError):
        vocabulary(generator.checkpoint.tokenizer)
        return True
    return False


def _needs_compiling(engine: Engine, base: Resolved, change: Mapping[str, Any]) -> bool:
    with suppress(InputError):  # The change makes sense only beside another.
        return not engine.accepts(base.override(change))
    return False
