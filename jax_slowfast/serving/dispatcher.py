"""Joins the thread that steps each preset's engine to the handlers on the event loop."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import format_exc
from typing import Any

from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.model import ServedModel

log = logging.getLogger(__name__)


class Mailbox:
    """One request's outputs. Only each sequence's latest is kept, so none pile up for a client."""

    def __init__(self, preset: str) -> None:
        self.preset = preset
        self._latest: dict[Sequence, Output] = {}
        self._error: ApiError | None = None
        self._filled = asyncio.Event()

    def put(self, output: Output) -> None:
        self._latest[output.sequence] = output
        self._filled.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._filled.set()

    async def take(self) -> list[Output]:
        await self._filled.wait()
        if self._error:
            raise self._error
        self._filled.clear()
        outputs, self._latest = self._latest, {}
        return list(outputs.values())


class Dispatcher:
    """`run` is the engine's thread. Only the event loop touches the mailboxes."""

    def __init__(self, model: ServedModel, loop: asyncio.AbstractEventLoop) -> None:
        self.model, self._loop = model, loop
        self._mailboxes: dict[Sequence, Mailbox] = {}
        self._woken = threading.Event()

    @contextmanager
    def mailbox(self, preset: str, sequences: list[Sequence]) -> Iterator[Mailbox]:
        """However the block ends, the sequences then give up their slots."""
        mailbox = Mailbox(preset)
        self._mailboxes |= dict.fromkeys(sequences, mailbox)
        try:
            yield mailbox
        finally:
            for sequence in sequences:
                del self._mailboxes[sequence]
                self.model.engines[preset].abort(sequence)

    def submit(self, preset: str, sequences: list[Sequence]) -> None:
        """For a worker thread, since it builds each sequence's recipe."""
        request = object()
        try:
            for sequence in sequences:
                self.model.engines[preset].add(sequence, owner=request)
        finally:
            self._woken.set()

    def run(self, server: threading.Thread) -> None:
        """Steps the presets in turn, one step each, for as long as the HTTP server lives."""
        while server.is_alive():
            self._woken.clear()
            busy = [preset for preset, engine in self.model.engines.items() if engine.has_work]
            if not busy:
                self._woken.wait(0.1)
            for preset in busy:
                self._step(preset, takes_turns=len(busy) > 1)

    def _step(self, preset: str, takes_turns: bool) -> None:
        try:
            if outputs := self.model.engines[preset].step(max_steps=1, takes_turns=takes_turns):
                self._on_the_loop(self._deliver, outputs)
            return
        except Exception:
            log.error("the preset %s starts anew, as a step failed:\n%s", preset, format_exc())
        # Outside the handler, whose traceback would keep the old batch on the device.
        self.model.engines[preset].restart()
        self._on_the_loop(self._fail, preset)

    def _on_the_loop(self, *call: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(*call)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if mailbox := self._mailboxes.get(output.sequence):
                mailbox.put(output)

    def _fail(self, preset: str) -> None:
        for mailbox in self._mailboxes.values():
            if mailbox.preset == preset:
                mailbox.fail(ApiError("the model failed in a step: try again", status=500))
