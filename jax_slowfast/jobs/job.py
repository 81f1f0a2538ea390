"""Answers many rows into a sink, leaving out those that an earlier run finished."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from jax_slowfast.engine.environment import environment
from jax_slowfast.engine.request import Frame
from jax_slowfast.errors import InputError
from jax_slowfast.io.progress import progress

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.engine.generator import Generator
    from jax_slowfast.engine.request import Request, Result
    from jax_slowfast.jobs.inputs import InputRow
    from jax_slowfast.jobs.outputs import ResultFile, Sink

FORMAT_VERSION = 1
"""Of result rows, where it leads the fingerprint, and of the stats."""


class BatchRun:
    """One model under one set of settings, over rows that can be gone through more than once.

    With `scores`, the rows hold continuations, and their likelihoods are the results. `watchers`
    see each step of the first row that is computed.
    """

    def __init__(
        self,
        generator: Generator,
        settings: Settings,
        rows: Iterable[InputRow],
        *,
        raw: bool,
        scores: bool = False,
        watchers: Sequence[Callable[[Frame], None]] = (),
    ) -> None:
        generator.check(settings)
        self.generator, self.settings, self.rows, self.raw = generator, settings, rows, raw
        self._scores, self._watchers = scores, watchers
        self.in_force = settings.in_force(generator.checkpoint.conventions.rules)
        self._model_print = model_print(generator)
        self._settings_print = digest([self.in_force, raw])
        self._finished: set[int] = set()
        self._totals: Counter[str] = Counter()
        self._figures: dict[str, Any] = {}

    @property
    def errors(self) -> int:
        return self._totals["errors"]

    def resume(self, output: ResultFile) -> None:
        """Keeps the rows that `output` holds, if all are of this model, input and settings.

        Rows that failed are tried again, since more memory or a longer context may now be there.
        """
        earlier: dict[str, tuple[int, str, bool]] = {}
        for offset, row in output.earlier_rows():
            failed = row["finish_reason"] == "error"
            earlier[repr(row["id"])] = offset, str(row["fingerprint"]), failed
        for index, input_row in enumerate(self.rows):
            if found := earlier.pop(repr(input_row.request.id), None):
                offset, fingerprint, failed = found
                parts = ("release", "model or dtype", "choice of settings", "input")
                pairs = zip(
                    fingerprint.split("-"), self._fingerprint(input_row).split("-"), strict=False
                )
                for part, (theirs, ours) in zip(parts, pairs, strict=False):
                    if theirs != ours:
                        raise _mismatch(output, repr(input_row.request.id), part)
                if not failed:
                    output.keep(index, offset)
                    self._finished.add(index)
        for row_id in earlier:
            raise _mismatch(output, row_id, "input")

    def run(self, sink: Sink, total: int, title: str | None = None) -> None:
        began, before = self.generator.usage.clock(), dataclasses.replace(self.generator.usage)
        in_flight: dict[int, tuple[int, InputRow]] = {}

        def requests() -> Iterator[Request]:
            for number, (index, row) in enumerate(self._pending()):
                in_flight[number] = index, row
                yield row.request

        complete = False
        try:
            longest, done = self._longest_context(total), len(self._finished)
            clock = self.generator.usage.clock
            with progress(title=title, total=total, initial=done, clock=clock) as bar:
                for result in self._results(requests(), longest):
                    index, row = in_flight.pop(result.index)
                    sink.add(index, self._result_row(result, row))
                    self._count(result)
                    bar.update()
            complete = True
        finally:
            sink.close(complete=complete)

        used = {
            name: value - getattr(before, name)
            for name, value in vars(self.generator.usage).items()
        }
        seconds = self.generator.usage.clock() - began
        self._figures = {
            "load_seconds": used["load_seconds"],
            "compile_seconds": used["compile_seconds"],
            "generate_seconds": seconds,
            "tokens_per_second": self._totals["tokens"] / seconds,
            "slot_occupancy": used["live_steps"] / used["slot_steps"]
            if used["slot_steps"]
            else None,
        }

    def stats(self) -> dict[str, Any]:
        """The figures of the rows that this run computed, and all that is needed to repeat it."""
        counts = ("rows", "errors", "empty_answers", "tokens", "steps", "passes", "rows_computed")
        return {
            "format_version": FORMAT_VERSION,
            **{name: self._totals[name] for name in counts},
            "canvas_tokens": self._totals["rows"] * self.settings.gen_length,
            "resumed_rows": len(self._finished),
            **self._figures,
            **environment(),
            "model": self.generator.checkpoint.name,
            "adapter": self.generator.checkpoint.adapter,
            "dtype": self.generator.dtype,
            "quantize": self.generator.checkpoint.quantize,
            "mesh": self.generator.plan.mesh,
            "batch_size": self.generator.latest and self.generator.latest.slots,
            "context_length": self.generator.context_length,
            "chat_template": self.generator.checkpoint.tokenizer.chats and not self.raw,
            "settings": self.in_force,
        }

    def _pending(self) -> Iterator[tuple[int, InputRow]]:
        return (pair for pair in enumerate(self.rows) if pair[0] not in self._finished)

    def _longest_context(self, total: int) -> int:
        """Measured only where the generator would not see the whole input before it compiles."""
        count = total - len(self._finished)
        if self._scores or count <= self.generator.read_ahead:
            return 0
        rows = progress(self._pending(), title="measuring prompts", total=count, leave=False)
        requests = (row.request for _, row in rows)
        return self.generator.longest_context(requests, self.settings, raw=self.raw)

    def _results(self, requests: Iterator[Request], longest: int) -> Iterator[Result]:
        taken, unwatched = 0, bool(self._watchers)
        while unwatched and (request := next(requests, None)):
            for event in self.generator.stream(request, self.settings, raw=self.raw):
                if isinstance(event, Frame):
                    unwatched = False
                    for watch in self._watchers:
                        watch(event)
                if result := event.result if isinstance(event, Frame) else event:
                    yield dataclasses.replace(result, index=taken)
            taken += 1
        answer: Any = partial(self.generator.generate_many, raw=self.raw, longest=longest)
        answer = self.generator.score_many if self._scores else answer
        for result in answer(requests, self.settings):
            yield dataclasses.replace(result, index=taken + result.index)

    def _count(self, result: Result) -> None:
        failed = result.error is not None
        self._totals.update(
            rows=1,
            errors=int(failed),
            empty_answers=int(not failed and not result.text.strip()),
            tokens=result.tokens,
            steps=result.steps,
            passes=result.passes,
            rows_computed=result.rows_computed,
        )

    def _result_row(self, result: Result, source: InputRow) -> dict[str, Any]:
        row = {**vars(result), "fingerprint": self._fingerprint(source)}
        del row["index"]
        for name, value in source.extras.items():
            while name in row:
                name = f"input_{name}"
            row[name] = value
        if result.error is None:
            del row["error"]
        return row

    def _fingerprint(self, row: InputRow) -> str:
        source = digest([vars(row.request), row.extras])
        return f"v{FORMAT_VERSION}-{self._model_print}-{self._settings_print}-{source}"


def model_print(generator: Generator) -> str:
    return digest([generator.checkpoint.fingerprint(), generator.dtype])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _mismatch(output: ResultFile, row_id: str, part: str) -> InputError:
    return InputError(
        f"cannot resume: the row with id {row_id} in {output.file.name} came from another {part}; "
        "restore that, delete the file, or use --overwrite or another output"
    )
