"""What a regex or a schema allows: a grammar to steer by, and a validator to judge by.

The two come from different libraries, so that a fault in the grammar gives no wrong answer.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jsonschema_rs as schemas
from llguidance import LLMatcher

from jax_slowfast.engine.constraints.dialects import Entries, modernised, respelt, rewritten
from jax_slowfast.engine.constraints.json_grammar import json_grammar
from jax_slowfast.errors import InputError

COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "unevaluatedItems", "unevaluatedProperties"}
COMBINING |= {"dependencies", "dependentRequired", "dependentSchemas"}
REGEX_BYTES = 2**25
"""The most that the validator may take for one compiled regex."""
OPTIONS: dict[str, Any] = {
    "validate_formats": True,
    "offline": True,
    "pattern_options": schemas.FancyRegexOptions(size_limit=REGEX_BYTES),
}


Judge = Callable[[str], str | None]
"""Says why a whole text is not valid, if it is not."""


class Language(NamedTuple):
    grammar: str
    """In llguidance's Lark."""
    fault_in: Judge
    steering: str | None = None
    """A narrower grammar for the positions that are forced: see `json_grammar.py`."""
    arguments: Mapping[str, Judge] = {}
    """For an answer that calls tools: the judge of each one's arguments, by its name."""


def of_regex(pattern: str) -> Language:
    grammar = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]
    engine = schemas.RegexOptions(size_limit=REGEX_BYTES, syntax="engine")
    # The line break ends a comment at the pattern's end, and is otherwise ignored.
    whole = {"pattern": f"\\A(?:{pattern}(?x)\n)\\z"}
    with suppress(schemas.ValidationError):
        matches = schemas.validator_for(whole, pattern_options=engine).is_valid
        return Language(grammar, lambda text: None if matches(text) else "it does not match")
    # Either llguidance will say what is wrong with it, or only llguidance can hold its repeats.
    return Language(grammar, lambda _: None)


def of_schema(text: str) -> Language:
    canonical, fault_in = read_schema(text)
    return Language(json_grammar(canonical), fault_in, json_grammar(canonical, steers=True))


def read_schema(text: str) -> tuple[schemas.CanonicalSchema, Judge]:
    declared = rewritten(_parsed(text), respelt)
    schema = rewritten(declared, modernised)
    validators = []
    if "$schema" in declared:  # An answer must also satisfy that draft, where it differs.
        with suppress(ValueError, schemas.ReferencingError):
            validators.append(schemas.validator_for(declared, **OPTIONS))
    try:
        validators.append(schemas.validator_for(schema, **OPTIONS))
    except (ValueError, schemas.ReferencingError) as error:
        if not validators:
            raise InputError(_described(error)) from None
        schema = declared  # Such as one with the anchors of an old draft.

    def fault_in(answer: str) -> str | None:
        try:
            for validator in validators:
                validator.validate(json.loads(answer))
        except (ValueError, RecursionError) as error:
            return _described(error)
        return None

    return _canonical(schema), fault_in


def _canonical(schema: Entries) -> schemas.CanonicalSchema:
    try:
        canonical = schemas.canonicalize(schema, **OPTIONS)
        if isinstance(canonical.view(), schemas.canonical.RawView):  # It has too many cases.
            canonical = schemas.canonicalize(rewritten(schema, _plainer), **OPTIONS)
    except ValueError as error:
        raise InputError(_described(error)) from None
    if isinstance(canonical.view(), schemas.canonical.FalseView):
        raise InputError("no value satisfies it")
    return canonical


def _parsed(text: str) -> Entries:
    def number(digits: str) -> float:
        """Old drafts refuse a count that is written as 2.0."""
        return int(value) if (value := float(digits)).is_integer() and abs(value) < 2**53 else value

    return json.loads(text, parse_float=number)


def _plainer(keywords: Entries) -> Entries:
    return {key: value for key, value in keywords.items() if key not in COMBINING}


def _described(error: Exception) -> str:
    if not isinstance(error, schemas.ValidationError):
        return f"{error!s:.300}"
    path = "".join(f"/{part}" for part in error.instance_path)
    return f"at {path:.200}, {error.message:.300}" if path else f"{error.message:.300}"
