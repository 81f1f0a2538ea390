"""From a request to tokens: the chat template, special tokens, and the model's limits."""

import json
import logging
import re
from dataclasses import dataclass, field
from typing import Any

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.engine.constraints.constraint import Constraint
from jax_slowfast.engine.request import Continuation, Request
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.engine.text.template import Template
from jax_slowfast.engine.text.thoughts import Thoughts
from jax_slowfast.engine.text.tools import Tools, call_format, with_arguments_read
from jax_slowfast.errors import InputError, PromptTooLong, Unsupported
from jax_slowfast.models.families import own_name

NEW_TURN = (
    "a chat ends with the assistant's message, so the answer is a new turn after it; "
    "--continue-final-message goes on with that message"
)
BASE_MODEL = "this base model has a chat template, but may not be tuned for it: --raw leaves it out"
NO_TEMPLATE = "reasoning_effort and chat_template_kwargs change nothing in a prompt that is raw"
GREEDY = "without a temperature no token is drawn, so a prompt's answers may all be the same"

log = logging.getLogger(__name__)


@dataclass
class Encoder:
    checkpoint: Checkpoint
    context_length: int
    _noted: set[str] = field(default_factory=set)

    def prompt(
        self,
        request: Request,
        settings: Settings | Resolved | None = None,
        *,
        raw: bool = False,
        any_length: bool = False,
    ) -> list[int]:
        """Text goes through the chat template, if there is one, unless `raw`."""
        tokenizer, settings = (
            self.checkpoint.tokenizer,
            settings or Settings(),
        )
        variables = self.variables(settings)
        if request.prompt_ids is not None:
            return list(request.prompt_ids)
        if request.prompt is not None and (raw or not tokenizer.chats):
            if request.tools:
                raise InputError("tools need the chat template", "tools")
            if variables:
                self._note(NO_TEMPLATE)
            text, templated = request.prompt, False
        elif raw:
            raise InputError("messages need the chat template, which raw turns off")
        else:
            text, templated = self._chat(request, settings.continue_final_message, variables), True
        if not any_length:
            self._check_size(text)
        return tokenizer.encode_prompt(text, templated=templated)

    def variables(self, settings: Settings | Resolved) -> dict[str, Any]:
        """For the chat template. One that it does not read is refused, unless it is turned off."""
        tokenizer, effort = self.checkpoint.tokenizer, settings.reasoning_effort
        given = json.loads(settings.chat_template_kwargs or "{}")
        for name, value in given.items():
            if value and not tokenizer.takes(name):
                message = f"the chat template of {self.checkpoint.name} takes no {name!r:.80}"
                raise Unsupported(message, "chat_template_kwargs")
        if effort:
            switches = {"enable_thinking": effort != "none", "reasoning_effort": effort}
            if effort != "none" and not any(map(tokenizer.takes, switches)):
                cause = f"the chat template of {self.checkpoint.name} has no switch for thinking"
                raise Unsupported(f"reasoning_effort must be none: {cause}", "reasoning_effort")
            given = switches | given
        return {name: value for name, value in given.items() if tokenizer.takes(name)}

    def _chat(self, request: Request, continues: bool | None, variables: dict[str, Any]) -> str:
        if request.prompt is not None and re.search(
            r"(?i)[-_]base\b", own_name(self.checkpoint.source.origin)
        ):
            self._note(BASE_MODEL)
        messages = request.messages or [{"role": "user", "content": request.prompt}]
        begun = messages[-1]["role"] == "assistant"
        if begun and not continues:
            self._note(NEW_TURN)
        tokenizer, name = self.checkpoint.tokenizer, self.checkpoint.name
        tools = Tools.of(request, tokenizer, name)
        if any(turn.get("tool_calls") for turn in messages):  # Its template would drop them unseen.
            in_order = call_format(tokenizer, name, "messages").in_order
            messages = [part for turn in messages for part in in_order(turn)]
        return tokenizer.render_chat(
            [*map(with_arguments_read, messages)],
            new_turn=not (begun and continues),
            tools=tools.offered if tools else None,
            variables=variables,
        )

    def sequence(self, request: Request, index: int, settings: Resolved, *, raw: bool) -> Sequence:
        tokenizer = self.checkpoint.tokenizer
        texts = [part for part in request.template or () if isinstance(part, str)]
        self._check_size("".join([request.suffix, *texts]))
        prompt = self.prompt(request, settings, raw=raw)
        suffix = tokenizer.encode_suffix(request.suffix)
        template = None
        if request.template:
            template = Template.encode(request.template, tokenizer, settings.gen_length)
            settings = settings.shortened(len(template.tokens))
            self._check([token for token in template.tokens if token != tokenizer.mask_id])
        self._check(prompt + suffix, settings.gen_length)
        if request.sample and not settings.draws:
            self._note(GREEDY)
        stops = request.stops + tokenizer.end_texts
        thoughts = None if template else Thoughts.after(prompt, tokenizer, raw=raw)
        tools = Tools.of(request, tokenizer, self.checkpoint.name)
        if template and tools:
            raise InputError("a template cannot go with tools")
        sequence = Sequence(
            request.id_or(index),
            prompt,
            settings,
            suffix,
            template=template,
            sample=request.sample,
            index=index,
            stops=stops,
            constraint=Constraint.of(settings, tokenizer, stops, thoughts, tools),
            thoughts=thoughts,
            tools=tools,
        )
        sequence.check()
        return sequence

    def continuation(self, request: Continuation) -> list[list[int]]:
        """The prompt, continuation and closing tokens, split as the models' own code does."""
        tokenizer, prompt = self.checkpoint.tokenizer, request.prompt or ""
        self._check_size(prompt + request.text)
        closing = list(tokenizer.closing_ids)
        if self.checkpoint.family.scoring.adds_bos_and_eos:
            prompt, closing = tokenizer.with_bos(prompt), [tokenizer.end_ids[0]]
        whole = tokenizer.encode_prompt(prompt + request.text)
        split = len(whole)
        if request.text:
            bare, spaced = map(tokenizer.encode_prompt, (prompt.rstrip(), prompt))
            # A token that holds a part of both is the continuation's, or that part goes unscored.
            split = min(len(bare), max(_shared(whole, bare), _shared(whole, spaced)))
            if split == len(whole):
                raise InputError(f"the continuation {request.text!r} has no tokens to score")
        if not split and self.checkpoint.conventions.predicts_from_before:
            # As in lm-eval, the first token is predicted from one that marks a document's edge.
            edge = tokenizer.backend.bos_token_id
            whole, split = [tokenizer.end_ids[0] if edge is None else edge, *whole], 1
        self._check(whole + closing)
        return [whole[:split], whole[split:], closing]

    def check_room(self, gen_length: int) -> None:
        description = self.checkpoint.description
        shortest = max(1, len(description.opening_ids)) + len(description.closing_ids)
        if shortest + gen_length > self.context_length:
            raise InputError(
                f"gen_length {gen_length} leaves no room for a prompt in the model's "
                f"context of {self.context_length} tokens"
            )

    def _note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            log.warning(message)

    def _check_size(self, text: str) -> None:
        """Refuses a text that is far too long, without tokenising all of it."""
        if self.checkpoint.tokenizer.is_longer(text, self.context_length):
            raise PromptTooLong(
                f"its {len(text):,} characters exceed the model's context of "
                f"{self.context_length} tokens"
            )

    def _check(self, given: list[int], gen_length: int = 0) -> None:
        if len(given) + gen_length > self.context_length:
            response = f" and gen_length {gen_length}" if gen_length else ""
            raise PromptTooLong(
                f"its {len(given)} tokens{response} "
                f"exceed the model's context of {self.context_length}"
            )
        vocab_size = self.checkpoint.description.architecture.vocab_size
        for token in given:
            if not 0 <= token < vocab_size:
                raise InputError(f"token {token} is outside the model's vocabulary of {vocab_size}")


def _shared(a: list[int], b: list[int]) -> int:
    """How many tokens the two begin with alike."""
    differing = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
