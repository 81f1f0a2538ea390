"""Validates data with pydantic, and words the first mistake as "NAME must be WHAT, not VALUE"."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from jax_slowfast.config.values import Values
from jax_slowfast.errors import InputError, suggestion

Valid = TypeVar("Valid")
Text = Annotated[str, Field(min_length=0)]
"""Any bound makes pydantic refuse half of a surrogate pair, which no tokenizer takes."""

EXPECTED = {
    "string_type": "text",
    "string_unicode": "text",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
}
"""By pydantic's type of error. A union or a bound needs `expecting` or `within`."""


class Fields(BaseModel):
    """The base of a model. No value is coerced, and an unknown key gets a suggestion."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if cls.model_config["extra"] == "forbid" and isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    hint = suggestion(str(key), cls.model_fields)
                    raise InputError(f"unknown key {key!r}{hint}", key)
        return data


def validate(kind: type[Valid], data: Any, name: str = "the input") -> Valid:
    """The data as `kind`, or an `InputError` whose `field` is the outermost field at fault."""
    try:
        return _adapter(kind).validate_python(data)
    except ValidationError as errors:
        error = errors.errors()[0]
    path = [part for part in error["loc"] if isinstance(part, str)]
    place = ".".join(map(str, error["loc"])) or name
    if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
        problem = cause
    elif error["type"] == "missing":
        problem = InputError(f"{place} is missing")
    elif error["type"] in EXPECTED:
        problem = _must_be(place, EXPECTED[error["type"]], error["input"])
    else:
        problem = InputError(f"{place} is not valid: {error['msg']}")
    problem.field = path[0] if path else problem.field
    raise problem


def within(values: Values) -> PlainValidator:
    """For a field that takes what a setting would: `Annotated[int, within(COUNT)] | None`."""
    return PlainValidator(lambda value, info: values.check(info.field_name, value))


def expecting(what: str) -> WrapValidator:
    """Words any mistake in a field: `Annotated[str | int, expecting("text or a number")]`."""

    def check(value: Any, handler: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise _must_be(info.field_name, what, value) from None

    return WrapValidator(check)


def _must_be(name: str | None, what: str, value: Any) -> InputError:
    return InputError(f"{name} must be {what}, not {value!r:.80}")


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
