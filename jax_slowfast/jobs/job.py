"""Answers the rows of an input, leaving out those that an earlier run finished."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import length_of, resolve
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import (
    Customised,
    Frame,
    Request,
    Result,
    settings_of,
    stored_fields,
)
from jax_slowfast.errors import InputError
from jax_slowfast.io.progress import progress
from jax_slowfast.jobs.fingerprints import FORMAT_VERSION, PARTS, Fingerprints
from jax_slowfast.jobs.inputs import InputRow
from jax_slowfast.jobs.outputs import ResultFile, Sink
from jax_slowfast.jobs.programs import Group, by_program
from jax_slowfast.jobs.tally import WORK, Tally


class Job:
    """One model under one set of settings, over rows that can be iterated more than once.

    Under `n`, the rows must be `Samples`. With `likelihoods`, they hold continuations to score, and
    with `row_settings` some have settings of their own. `watchers` are called with each frame of
    the first row that is computed.
    """

    def __init__(
        self,
        generator: Generator,
        settings: Settings,
        rows: Iterable[InputRow],
        *,
        raw: bool,
        likelihoods: bool = False,
        row_settings: bool = False,
        watchers: Sequence[Callable[[Frame], None]] = (),
    ) -> None:
        # A sample does not depend on how many there are, so a run may resume with more.
        asked, settings = settings, settings.override({"n": None})
        self.resolved = generator.resolve(settings)
        self.generator, self.settings, self.rows, self.raw = generator, settings, rows, raw
        self._likelihoods, self._watchers = likelihoods, watchers
        self._row_settings, self._canvas_tokens = row_settings, 0
        self.in_force = resolve(asked, self.resolved.conventions).in_force()
        self._fingerprints = Fingerprints(generator, self.resolved, raw)
        self._finished: set[int] = set()
        self.tally = Tally(generator)

    def resume(self, output: ResultFile) -> None:
        """Keeps the rows that `output` holds, if all are of this model, input and settings.

        Rows that failed are tried again, and their input may have been mended or deleted.
        """
        earlier: dict[str, tuple[int, str, bool]] = {}
        for offset, row in output.earlier_rows():
            fingerprint, failed = str(row["fingerprint"]), row["finish_reason"] == "error"
            # Without --n, a field named sample is the input's own.
            sample = row.get("sample") if fingerprint.count("-") == len(PARTS) else None
            earlier[_name(row["id"], sample)] = offset, fingerprint, failed
        for index, input_row in enumerate(self.rows):
            name = _name(input_row.request.id, input_row.request.sample)
            if found := earlier.pop(name, None):
                offset, fingerprint, failed = found
                ours = self._fingerprints.run if failed else self._fingerprints.of(*input_row)
                if cause := self._fingerprints.mismatch(fingerprint, ours):
                    raise InputError(
                        f"cannot resume: the row with {name} in {output.file.name} came from "
                        f"{cause}, delete the file, or use --overwrite or another output"
                    )
                if not failed:
                    output.keep(index, offset)
                    self._finished.add(index)
        if lacking := [name for name, (*_, failed) in earlier.items() if not failed]:
            name = lacking[0]
            raise InputError(
                f"cannot resume: {output.file.name} holds the row with {name}, which this run's "
                "input lacks; restore that row, the higher --limit or the earlier --n (rows with "
                "and without it do not mix), or use --overwrite or another output"
            )

    def run(self, sink: Sink, total: int, title: str | None = None) -> None:
        complete, clock = False, self.generator.usage.clock
        try:
            with progress(
                title=title, total=total, initial=len(self._finished), clock=clock
            ) as bar:
                for group in self._groups(total):
                    for index, row, result in self._run_group(group):
                        sink.add(index, self._result_row(result, row))
                        bar.update()
            complete = True
        finally:
            sink.close(complete=complete)

    def stats(self) -> dict[str, Any]:
        """The figures of the rows that this run computed, and all that is needed to repeat it."""
        counts, seconds = self.tally.counts, self.tally.seconds
        return {
            "format_version": FORMAT_VERSION,
            **{name: counts[name] for name in ("rows", "errors", "empty_answers", *WORK)},
            "canvas_tokens": self._canvas_tokens,
            "resumed_rows": len(self._finished),
            "load_seconds": counts["load_seconds"],
            "compile_seconds": counts["compile_seconds"],
            "generate_seconds": seconds,
            "tokens_per_second": counts["tokens"] / seconds,
            "slot_occupancy": self.tally.slot_occupancy,
            **self.generator.record(),
            "batch_size": self.generator.latest and self.generator.latest.slots,
            "context_length": self.generator.context_length,
            "chat_template": self.generator.checkpoint.tokenizer.chats and not self.raw,
            "settings": self.in_force,
        }

    def _groups(self, total: int) -> list[Group]:
        pending = set(range(total)) - self._finished
        if not (self._row_settings and pending):
            return [Group(self.settings, pending)]
        requests = ((n, row.request) for n, row in enumerate(self.rows) if n in pending)
        groups = by_program(requests, self.resolved, self.generator)
        for group in groups:
            self.generator.resolve(group.settings)
        return groups

    def _run_group(self, group: Group) -> Iterator[tuple[int, InputRow, Result]]:
        in_flight: dict[int, tuple[int, InputRow]] = {}

        def requests() -> Iterator[Request]:
            for number, (index, row) in enumerate(self._rows_of(group)):
                in_flight[number] = index, row
                yield self._request(row, group)

        results = self._results(requests(), group.settings, self._longest_context(group))
        for result in self.tally.measure(results):
            index, row = in_flight.pop(result.index)
            settings = settings_of(row.request, self.settings)
            self._canvas_tokens += length_of(settings, self.resolved.conventions)
            yield index, row, result

    def _rows_of(self, group: Group) -> Iterator[tuple[int, InputRow]]:
        return (pair for pair in enumerate(self.rows) if pair[0] in group.rows)

    def _request(self, row: InputRow, group: Group) -> Request:
        """With all its settings spelt out, since its group's are those of another row."""
        if not self._row_settings:
            return row.request
        changes = dict.fromkeys(group.settings.given)
        changes.update(settings_of(row.request, self.settings).given)
        fields: Any = vars(row.request) | {"changes": changes}
        return Customised(**fields)

    def _longest_context(self, group: Group) -> int:
        """Needed only for an input that is longer than what the generator reads ahead."""
        count = len(group.rows)
        if self._likelihoods or count <= self.generator.read_ahead:
            return 0
        rows = progress(self._rows_of(group), title="measuring prompts", total=count, leave=False)
        requests = (self._request(row, group) for _, row in rows)
        return self.generator.longest_context(requests, group.settings, raw=self.raw)

    def _results(
        self, requests: Iterator[Request], settings: Settings, longest: int
    ) -> Iterator[Result]:
        taken = 0
        while self._watchers and (request := next(requests, None)):
            watchers = self._watchers
            for event in self.generator.stream(request, settings, raw=self.raw):
                if isinstance(event, Frame):
                    self._watchers = ()
                    for watch in watchers:
                        watch(event)
                if result := event.result if isinstance(event, Frame) else event:
                    yield dataclasses.replace(result, index=taken)
            taken += 1
        answer: Any = partial(self.generator.generate_many, raw=self.raw, longest=longest)
        answer = self.generator.score_many if self._likelihoods else answer
        for result in answer(requests, settings):
            yield dataclasses.replace(result, index=taken + result.index)

    def _result_row(self, result: Result, source: InputRow) -> dict[str, Any]:
        row = {**stored_fields(result), "fingerprint": self._fingerprints.of(*source)}
        del row["index"]
        for name, value in source.extras.items():
            while name in row:
                name = f"input_{name}"
            row[name] = value
        if result.error is None:
            del row["error"]
        return row


def _name(row_id: object, sample: object = None) -> str:
    return f"id {row_id!r}" if sample is None else f"id {row_id!r} and sample {sample}"
