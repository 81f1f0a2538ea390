"""A benchmark's rows from the user's files, in place of the hub's."""

import hashlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.evaluation.tasks.benchmarks import benchmark_named
from jax_slowfast.evaluation.tasks.built_in import Config
from jax_slowfast.io.files import readable
from jax_slowfast.io.records import records
from jax_slowfast.io.terminal import notice

SUBJECT_FIELDS = ("subject", "category", "type", "task")
KINDS = {str: "text", list: "a list", int: "a whole number"}


@dataclass(frozen=True)
class LocalData:
    """A name of `--tasks`, with the files that `--data` gives for it, if any."""

    name: str
    files: Sequence[str]
    example_files: Sequence[str]
    scratch: Path
    digests: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that has been read."""

    def overrides(self, configs: Mapping[str, Config], shots: int | None) -> dict[str, Config]:
        """What each subtask with rows must change in its config."""
        subjects = {task: _plain(_subject_of(config)) for task, config in configs.items()}
        tests = self._read(self.files, set(subjects.values()))
        examples = self._read(self.example_files, set(subjects.values()))
        return {
            task: self._changes(configs[task], tests[subject], examples[subject], shots)
            for task, subject in subjects.items()
            if tests[subject]
        }

    def _changes(
        self, config: Config, tests: list[Config], examples: list[Config], shots: int | None
    ) -> Config:
        fewshot = config.get("fewshot_config") or {}
        names = [config.get(f"{role}_split") for role in ("fewshot", "training", "validation")]
        tested = config.get("test_split") or config["validation_split"]
        source = next(filter(None, [fewshot.get("split"), *names, tested]))
        shots = config.get("num_fewshot") or 0 if shots is None else shots
        splits = dict.fromkeys(filter(None, [source, tested, *names]), self._stored(tests))
        changes: Config = {"custom_dataset": lambda **_: splits}
        if "samples" in fewshot and not (fewshot.get("split") or names[0]):
            if examples:
                notice(f"note: {config['task']} has fixed examples, so {self.name}.train is unused")
        elif examples:
            if shots and (both := len({*map(repr, examples)} & {*map(repr, tests)})):
                notice(f"warning: {both} of {config['task']}'s rows are among its solved examples")
            splits["examples"] = self._stored(examples)
            changes["fewshot_config"] = {**fewshot, "split": "examples"}
        elif shots and source != tested:
            raise InputError(
                f"{config['task']} needs {shots} solved examples: "
                f"give them with --data {self.name}.train=FILE, or use --shots 0"
            )
        return changes

    def _read(self, files: Sequence[str], subjects: Collection[str]) -> dict[str, list[Config]]:
        benchmark, rows = benchmark_named(self.name), defaultdict(list)
        fields, gold = benchmark.fields, benchmark.gold
        for file in files:
            path, count, hopeless = readable(file, self.scratch), 0, []
            for place, row in _rows_of(path, file, [*fields]):
                try:
                    _read_fields(row, fields)
                    subject = _subject(row, path.stem, subjects)
                    if "category" in fields:  # MMLU-Pro keeps only those spelt as on the hub.
                        row["category"] = subject.replace("_", " ")
                    rows[subject].append(row)
                except InputError as error:
                    raise InputError(f"{file}, {place}: {error}") from None
                count += 1
                if gold:
                    row[gold.field] = gold.tidy(row[gold.field])
                    if not gold.can_match(row[gold.field], row):
                        hopeless.append(place)
            if gold and hopeless:
                notice(
                    f"warning: no answer can match the {gold.field} of {len(hopeless)} rows in "
                    f"{file}, first on {hopeless[0]}: it must be {gold.form}"
                )
            if not count:
                raise InputError(f"{file} holds no rows")
            self.digests[file] = hashlib.sha256(path.read_bytes()).hexdigest()
        return rows

    def _stored(self, rows: list[Config]) -> datasets.Dataset:
        """On disk, so that a task's processing is cached, as it is for the hub's data.

        Otherwise GPQA shuffles its choices anew for the examples, and shows a question its answer.
        """
        columns = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            columns[name] = [row.get(name) for row in rows]
            try:
                datasets.Dataset.from_dict({name: columns[name]})
            except (ValueError, TypeError, OverflowError):
                raise InputError(
                    f"the field {name!r} in the data for {self.name} holds values of mixed kinds"
                ) from None
        folder = tempfile.mkdtemp(dir=self.scratch)
        datasets.Dataset.from_dict(columns).save_to_disk(folder)
        return datasets.load_from_disk(folder, keep_in_memory=False)


def _rows_of(path: Path, name: str, fields: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """BBH's own files hold their rows under `examples`."""
    # A task of the harness reads its columns as they are spelt, and has no `fields` here.
    for place, row in records(path, name, fields, fields):
        if isinstance(row, dict) and "canary" in row and isinstance(row.get("examples"), list):
            yield from ((f"example {n}", inner) for n, inner in enumerate(row["examples"], 1))
        else:
            yield place, row


def _read_fields(row: Any, fields: Mapping[str, type]) -> None:
    """Checks and converts them: tools save a number as text, and the reverse."""
    if not isinstance(row, dict):
        raise InputError("a row must be a JSON object")
    for name, kind in fields.items():
        if row.get(name) is None:
            raise InputError(f"no {name} in a row that has {', '.join(row) or 'no fields'}")
        if isinstance(value := row[name], float) and value.is_integer():
            value = row[name] = int(value)
        if kind is str and isinstance(value, int | float):
            row[name] = str(value)
        elif kind is int and isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
            row[name] = int(value)
        if type(row[name]) is not kind:
            raise InputError(f"{name} must be {KINDS[kind]}")
    if "choices" in fields and not (len(row["choices"]) == 4 and 0 <= row["answer"] < 4):
        raise InputError("there must be four choices, and answer must be from 0 to 3")


def _subject(row: Config, file_stem: str, subjects: Collection[str]) -> str:
    """The subtask that a row names, or else its file's name does."""
    if len(subjects) == 1:
        return next(iter(subjects))
    cells = {name.lower(): value for name, value in row.items() if value is not None}
    given = [_plain(str(cells[name])) for name in SUBJECT_FIELDS if name in cells]
    in_name = [subject for subject in subjects if f"_{subject}_" in f"_{_plain(file_stem)}_"]
    for subject in given or sorted(in_name, key=len, reverse=True):
        if subject in subjects:
            return subject
    cause = f"unknown subject {given[0]!r}" if given else "no subject"
    raise InputError(
        f"{cause}: name one, such as {min(subjects)}, in the row's subject field or in the file's "
        f"name{suggestion(given[0], subjects) if given else ''}"
    )


def _subject_of(config: Config) -> str:
    return config.get("dataset_name") or config.get("task_alias") or config["task"]


def _plain(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower().replace("&", " and ")))
