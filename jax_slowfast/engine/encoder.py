"""From a request to tokens: the chat template, special tokens, and the model's limits."""

from dataclasses import dataclass

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.request import Continuation, Request
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.errors import InputError

TOO_LONG = "the prompt is too long"


@dataclass(frozen=True)
class Encoder:
    checkpoint: Checkpoint
    context_length: int

    def prompt(self, request: Request, *, raw: bool = False) -> list[int]:
        """Text goes through the chat template, if there is one, unless `raw`."""
        tokenizer = self.checkpoint.tokenizer
        if request.prompt_ids is not None:
            return list(request.prompt_ids)
        if request.prompt is not None and (raw or not tokenizer.chats):
            return tokenizer.encode_prompt(request.prompt)
        if raw:
            raise InputError("messages need the chat template, which raw turns off")
        messages = request.messages or [{"role": "user", "content": request.prompt}]
        return tokenizer.encode_prompt(tokenizer.render_chat(messages))

    def sequence(self, request: Request, index: int, settings: Settings, *, raw: bool) -> Sequence:
        tokenizer, prompt = self.checkpoint.tokenizer, self.prompt(request, raw=raw)
        suffix = [*tokenizer.encode(request.suffix), *tokenizer.closing_ids]
        self._check(prompt + suffix, settings.gen_length)
        stops = request.stops + tokenizer.end_texts
        sequence = Sequence(
            request.id_or(index), prompt, settings, suffix, index=index, stops=stops
        )
        sequence.check(self.checkpoint.conventions)
        return sequence

    def continuation(self, request: Continuation) -> list[list[int]]:
        """The prompt, continuation and closing tokens, split as the models' own code does."""
        tokenizer, prompt = self.checkpoint.tokenizer, request.prompt or ""
        closing = list(tokenizer.closing_ids)
        if self.checkpoint.family.shifted:
            prompt, closing = tokenizer.with_bos(prompt), [tokenizer.end_ids[0]]
        whole = tokenizer.encode_prompt(prompt + request.text)
        split = len(tokenizer.encode_prompt(prompt.rstrip())) if request.text else len(whole)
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

    def _check(self, given: list[int], gen_length: int = 0) -> None:
        if len(given) + gen_length > self.context_length:
            response = f" and gen_length {gen_length}" if gen_length else ""
            raise InputError(
                f"{TOO_LONG}: its {len(given)} tokens{response} "
                f"exceed the model's context of {self.context_length}"
            )
        vocab_size = self.checkpoint.description.architecture.vocab_size
        for token in given:
            if not 0 <= token < vocab_size:
                raise InputError(f"token {token} is outside the model's vocabulary of {vocab_size}")
