"""What a regex or a schema allows: a grammar to steer by, and a validator to judge by.

The two come from different libraries, so that a fault in the grammar gives no wrong answer.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jsonschema_rs as schemas
from llguidance import LLMatcher

from jax_slowfast.engine.constraints.json_grammar import json_grammar
from jax_slowfast.errors import InputError

DRAFTS = {
    schemas.Draft202012: schemas.Draft202012Validator,
    schemas.Draft201909: schemas.Draft201909Validator,
    schemas.Draft7: schemas.Draft7Validator,
    schemas.Draft6: schemas.Draft6Validator,
    schemas.Draft4: schemas.Draft4Validator,
}
COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "unevaluatedItems", "unevaluatedProperties"}
COMBINING |= {"dependencies", "dependentRequired", "dependentSchemas"}
REGEX_BYTES = 2**25
"""The most that the validator may take for one compiled regex."""
OPTIONS: dict[str, Any] = {
    "validate_formats": True,
    "offline": True,
    "pattern_options": schemas.FancyRegexOptions(size_limit=REGEX_BYTES),
}


class Language(NamedTuple):
    grammar: str
    fault_in: Callable[[str], str | None]
    """Says why a whole answer is not valid, if it is not."""


def of_regex(pattern: str) -> Language:
    grammar = LLMatcher.grammar_from_regex(pattern)
    engine = schemas.RegexOptions(size_limit=REGEX_BYTES, syntax="engine")
    # The line break ends a comment at the pattern's end, and is otherwise ignored.
    whole = {"pattern": f"\\A(?:{pattern}(?x)\n)\\z"}
    with suppress(schemas.ValidationError):
        matches = schemas.validator_for(whole, pattern_options=engine).is_valid
        return Language(grammar, lambda text: None if matches(text) else "it does not match")
    # Either llguidance will say what is wrong with it, or only llguidance can hold its repeats.
    return Language(grammar, lambda _: None)


def of_schema(text: str) -> Language:
    schema = _parsed(text)
    try:
        draft, validator = _validator(schema)
        canonical = schemas.canonicalize(_undeclared(schema), draft=draft, **OPTIONS)
        if isinstance(canonical.view(), schemas.canonical.RawView):  # It has too many cases.
            plain = _parsed(text, lambda keys: {k: keys[k] for k in keys.keys() - COMBINING})
            canonical = schemas.canonicalize(_undeclared(plain), draft=draft, **OPTIONS)
    except schemas.ValidationError as error:
        raise InputError(_described(error)) from None
    except (ValueError, schemas.ReferencingError) as error:
        raise InputError(str(error)) from None
    if isinstance(canonical.view(), schemas.canonical.FalseView):
        raise InputError("no value satisfies it")

    def fault_in(answer: str) -> str | None:
        try:
            validator.validate(json.loads(answer))
        except schemas.ValidationError as error:
            return _described(error)
        except (ValueError, RecursionError) as error:
            return f"it cannot be read as JSON ({error})"
        return None

    return Language(LLMatcher.grammar_from_lark(json_grammar(canonical)), fault_in)


def _parsed(text: str, object_hook: Callable[[dict[str, Any]], Any] = dict) -> dict[str, Any]:
    def number(digits: str) -> float:
        """Old drafts refuse a count that is written as 2.0."""
        return int(value) if (value := float(digits)).is_integer() and abs(value) < 2**53 else value

    return json.loads(text, parse_float=number, object_hook=object_hook)


def _validator(schema: dict[str, Any]) -> tuple[int, schemas.Validator]:
    """Under the draft that the schema declares, or else the newest that it is written in."""
    declared = None
    with suppress(ValueError, schemas.ReferencingError):
        declared = schemas.validator_cls_for({"$schema": schema.get("$schema")})
    errors = []
    for draft in sorted(DRAFTS, key=lambda draft: DRAFTS[draft] is not declared):
        try:
            return draft, DRAFTS[draft](_undeclared(schema), **OPTIONS)
        except schemas.ValidationError as error:
            errors.append(error)
    raise errors[0]


def _undeclared(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "$schema"}


def _described(error: schemas.ValidationError) -> str:
    path = "".join(f"/{part}" for part in error.instance_path)
    return f"at {path:.200}, {error.message:.300}" if path else f"{error.message:.300}"
