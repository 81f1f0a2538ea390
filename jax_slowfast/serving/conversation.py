"""One person's chat with a model, on one compiled program."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import TypedDict

from jax_slowfast.checkpoint.source import DEMO_FOLDER
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import LARGEST, MOST_SHOTS, unseen_chats
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Frame, Request
from jax_slowfast.errors import PromptTooLong
from jax_slowfast.serving.presets import DEFAULT, batch_sizes, prompt_limit

log = logging.getLogger(__name__)

Message = dict[str, str]


class Toy(TypedDict):
    """What a person must know to chat with the demo."""

    note: str
    questions: list[str]
    most_turns: int
    """It was trained with no more than these before a question, and fails after more."""


def toy_of(generator: Generator) -> Toy | None:
    if generator.checkpoint.source.folder.resolve() != DEMO_FOLDER.resolve():
        return None
    return Toy(
        note="The demo is a toy. It knows only word problems of one form, with two or three "
        f"steps and numbers up to {LARGEST}.",
        questions=[problem.question for _, problem in unseen_chats(3, shots=0)],
        most_turns=MOST_SHOTS,
    )


class Conversation:
    """Every turn runs in the same slot, so a causal model computes only what is new."""

    def __init__(
        self,
        generator: Generator,
        settings: Settings,
        *,
        system: str | None = None,
        stops: Sequence[str] = (),
        max_prompt_tokens: int | None = None,
    ) -> None:
        self._generator, self._stops = generator, stops
        self._system = [{"role": "system", "content": system}] if system else []
        self._history: list[Message] = []
        self._turns, self.toy = count(), toy_of(generator)
        self._engine = Engine(generator, settings)
        limit = prompt_limit(generator, [self._engine.settings], max_prompt_tokens)
        self._room = min(limit, generator.context_length - self._engine.settings.gen_length)
        # Both refuse what cannot work, before any weight loads.
        self._fitted("Hello")
        batch_sizes(generator, {DEFAULT: self._engine.settings}, {}, self._room)
        self._engine.reserve(self._room, slots=1, requests=1)

    def clear(self) -> None:
        self._history = []

    def ask(self, text: str, is_stopped: Callable[[], bool]) -> Iterator[Frame]:
        """The answer's frames. If it is stopped, the part that was settled stays in the history."""
        if self.toy:
            del self._history[: -2 * self.toy["most_turns"]]
        history, request = self._fitted(text)
        if dropped := (len(self._history) - len(history)) // 2:
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            log.warning(
                "the chat no longer fits in %d tokens: its oldest %s left out", self._room, turns
            )
        engine, answer = self._engine, ""
        sequence = engine.add_request(request, next(self._turns), streams=True)
        try:
            while engine.has_work and not is_stopped():
                for output in engine.step():
                    for frame in self._generator.detokenizer.frames(output):
                        answer = frame.text
                        yield frame
        finally:
            engine.abort(sequence)
        said = [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
        self._history = history + said if answer.strip() else history

    def _fitted(self, text: str) -> tuple[list[Message], Request]:
        """The latest turns that fit before this message, and the request that they make.

        Dropping a turn makes a causal model compute all the others anew. So it drops enough to
        free half the room, and the next turns find their history cached.
        """
        checkpoint, room = self._generator.checkpoint, self._room
        encode = partial(self._generator.encoder.prompt, settings=self._engine.settings)
        said = {"role": "user", "content": text}
        encode(Request(messages=[*self._system, said]))  # It refuses a huge one.
        for start in range(0, len(self._history) + 1, 2):
            history = self._history[start:]
            ids = encode(Request(messages=[*self._system, *history, said]), any_length=True)
            length = len(ids) + len(checkpoint.tokenizer.closing_ids)
            # The last turn, to which the message most likely refers, stays if it can.
            if length <= (room if len(history) > 2 else self._room):
                return history, Request(prompt_ids=ids, stop=self._stops)
            if checkpoint.conventions.causality:
                room = self._room // 2
        raise PromptTooLong(
            f"this message alone makes {length} tokens, and --max-prompt-tokens and "
            f"the model's context leave room for {self._room}"
        )
