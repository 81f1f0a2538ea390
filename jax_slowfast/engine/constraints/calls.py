"""Tool calls as a grammar: each tool's arguments by its schema, inside the model's own markers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jsonschema_rs import CanonicalSchema
from jsonschema_rs import canonical as views

from jax_slowfast.engine.constraints.json_grammar import GrammarWriter, reachable
from jax_slowfast.engine.constraints.json_objects import WRITTEN, Member, Members
from jax_slowfast.engine.constraints.languages import Language, read_schema
from jax_slowfast.engine.text.tools import BARE_KEY, CallFormat
from jax_slowfast.errors import InputError

ANY_TEXT = "/(?s:.*)/"


def of_calls(
    form: CallFormat,
    tokens: Mapping[str, int],
    schemas: Mapping[str, Mapping[str, Any] | None],
    *,
    required: bool,
    parallel: bool,
    answer: Language | None,
) -> Language:
    """Unless calls are `required`, it also allows `answer`, or without one any text before them."""
    read = {}
    for name, schema in schemas.items():
        try:
            read[name] = read_schema(json.dumps(schema or {"type": "object"}))
        except InputError as error:
            raise InputError(f"in the parameters of {name}, {error}") from None

    def grammar(steers: bool) -> str:
        writers: list[GrammarWriter]
        if form.quote:
            opening, closing = (f"<[{tokens[text]}]>" for text in (form.opening, form.closing))
            quote = tokens[form.quote]
            writers = [_BareWriter(schema, quote) for schema, _ in read.values()]
            heads = [json.dumps(f"call:{name}") for name in read]
            lines = [f"text: {ANY_TEXT} opening", f"opening: {opening}", f"closing: {closing}"]
        else:
            writers = [GrammarWriter(schema, steers) for schema, _ in read.values()]
            heads = [_json_head(name, steers) for name in read]
            lines = [
                f"text[lazy]: {ANY_TEXT} {json.dumps(form.opening)}",
                f"opening: {json.dumps(form.opening)}",
                f'closing: "}}" /\\n?/ {json.dumps(form.closing)}',
            ]
        calls = " | ".join(f"{head} arguments{n}" for n, head in enumerate(heads))
        more = r"(/\s{1,2}/? opening call)*" if parallel else ""
        lines += [f"call: ({calls}) closing", rf"calls: call {more} /\s{{1,2}}/?"]
        lines += [_nested(f"arguments{n}", w.grammar(padded=False)) for n, w in enumerate(writers)]
        start = r"/\s{1,2}/? opening calls"
        if answer:
            start += " | answer"
            lines.append(_nested("answer", (steers and answer.steering) or answer.grammar))
        elif not required:
            start = f"{ANY_TEXT} | text calls"
        return "\n".join([f"start: {start}", *lines])

    def fault_in(text: str) -> str | None:
        if required:
            return "it has no call that can be read"
        return answer.fault_in(text) if answer else None

    steering = grammar(steers=True) if not form.quote or (answer and answer.steering) else None
    arguments = {name: fault_in for name, (_, fault_in) in read.items()}
    return Language(grammar(steers=False), fault_in, steering, arguments)


def _json_head(name: str, steers: bool) -> str:
    """A call up to its arguments. For the marks that steering has, see `for_steering`."""
    parts = ["{", '"name":', json.dumps(name), ",", '"arguments":']
    gap = f" /[ {WRITTEN}]{{1,2}}/? " if steers else ' " "? '
    return r"/\n/? " + gap.join(map(json.dumps, parts)) + ' " "?'


def _nested(rule: str, grammar: str) -> str:
    return f"{rule}: %lark {{\n{grammar}\n}}"


class _BareWriter(GrammarWriter):
    """Gemma's arguments: keys are bare, and a string lies unescaped between two special tokens.

    A string's pattern or format is left to the validator.
    """

    def __init__(self, root: CanonicalSchema, quote: int) -> None:
        super().__init__(root, steers=False)
        self._quote = f"<[{quote}]>"

    def _quoted(self, body: str) -> str:
        return self._define("string", f"{self._quote} {body} {self._quote}")

    def _of_length(self, least: int | None, most: int | None) -> str:
        if most == 0:
            return self._quoted("")
        text = self._terminal(f"/(?s:.{{{least or 1},{most or ''}}})/")
        return self._quoted(text if least else f"{text}?")

    def _string(self, view: views.StringView) -> str:
        return self._of_length(view.min_length, reachable(view.max_length))

    def _any_of_kind(self, kind: str) -> str:
        if kind == "object":
            member = Member(self._terminal(f"/{BARE_KEY}/"), self._rule(None))
            return self._members(Members(others=[member]))
        return self._of_length(None, None) if kind == "string" else super()._any_of_kind(kind)

    def _constants(self, values: Sequence[Any]) -> Iterator[str]:
        texts = [value for value in values if isinstance(value, str)]
        yield from (self._quoted(_literal(text) if text else "") for text in texts)
        yield from super()._constants([value for value in values if not isinstance(value, str)])

    def _member(self, name: str, value: CanonicalSchema | None) -> Member:
        return Member(self._terminal(_literal(name)), self._rule(value))

    def _others(self, view: views.ObjectView, names: Sequence[str]) -> list[Member]:
        """Beside named ones only if the schema asks, since a model may make them up for ever."""
        is_short = (view.min_properties or 0) > len(names)
        is_asked = view.pattern_properties or view.additional_properties or is_short
        if (view.properties and not is_asked) or not super()._others(view, names):
            return []
        value = None if view.pattern_properties else view.additional_properties
        key = " & ".join([f"/{BARE_KEY}/", *(f"~{_literal(name)}" for name in names)])
        return [Member(self._terminal(key), self._rule(value))]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
