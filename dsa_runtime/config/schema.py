"""Validates plain values against annotations with pydantic, and words its errors so that they name the key.

Neither of pydantic's own modes suits values from users. The lax one takes "3" and True for integers, and the strict one
refuses numpy's integers, paths, and a list in place of a tuple. So scalars follow the rules below, and containers the
lax mode.
"""

import math
import os
import reprlib
from collections.abc import Iterable
from dataclasses import is_dataclass
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints, overload

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    create_model,
)

from dsa_runtime.errors import DsaError

Value = TypeVar("Value")
LARGEST_FLOAT = 1e38  # so that a number stays finite in float32


class Between(NamedTuple):
    """Inclusive bounds on a number, as in `Annotated[int, Between(0, 20)]`."""

    low: float
    high: float = math.inf


Count = Annotated[int, Between(1, 2**31 - 1)]


def suggestion(key: object, known: Iterable[str]) -> str:
    """A sentence that offers the known key nearest to a misspelt one, or nothing."""
    close = get_close_matches(str(key), list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


@overload
def check(name: str, value: object, annotation: type[Value]) -> Value: ...
@overload
def check(name: str, value: object, annotation: object) -> Any: ...
def check(name: str, value: object, annotation: Any) -> Any:
    """Return `value` converted to `annotation`, or raise a DsaError about `name`.

    An annotation is bool, int, float, str, dict, a Literal, a number with `Between`, `tuple[X, ...]`, `X | None`, or a
    dataclass of these, whose value is a mapping with exactly its fields.
    """
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise DsaError(_first_complaint(name, annotation, error)) from None


def _as_int(value: object) -> object:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return value


def _as_finite_float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) < LARGEST_FLOAT:  # type: ignore[operator]
        raise ValueError("not a finite number")
    return float(value)


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_SCALARS: dict[object, Any] = {
    bool: StrictBool,
    int: Annotated[StrictInt, BeforeValidator(_as_int)],
    float: Annotated[float, BeforeValidator(_as_finite_float)],
    str: Annotated[StrictStr, BeforeValidator(_as_text)],
}
_DESCRIPTIONS: dict[object, str] = {bool: "true or false", int: "an integer", float: "a finite number", str: "text"}


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_for_pydantic(annotation))


def _for_pydantic(annotation: Any) -> Any:
    """The same annotation with our rules for its scalars, and with pydantic's spelling of its bounds."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return _for_pydantic(arguments[0]) | None
    if origin is Annotated:
        number, (low, high) = arguments
        return Annotated[_for_pydantic(number), Field(ge=low, le=None if high == math.inf else high)]
    if origin is tuple:
        item = _for_pydantic(arguments[0])
        return Annotated[tuple[item, ...], Field(fail_fast=True)]  # type: ignore[valid-type]
    if isinstance(annotation, type) and is_dataclass(annotation):
        fields: dict[str, Any] = {key: (_for_pydantic(hint), ...) for key, hint in _fields(annotation).items()}
        model = create_model(annotation.__name__, __config__=ConfigDict(extra="forbid"), **fields)
        return Annotated[model, AfterValidator(lambda checked: annotation(**dict(checked)))]
    return _SCALARS.get(annotation, annotation)


def _fields(dataclass: Any) -> dict[str, Any]:
    return get_type_hints(dataclass, include_extras=True)


def _without_none(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) in (Union, UnionType) else annotation


def _first_complaint(name: str, annotation: Any, error: ValidationError) -> str:
    """Follow the location of pydantic's first error down the annotation, and say what was expected there."""
    problems = error.errors()
    unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or problems)[0]  # a misspelt key also makes the right one missing
    annotation = _without_none(annotation)
    for key in problem["loc"]:
        if get_origin(annotation) is tuple:
            name = f"{name}[{key}]"
            annotation = _without_none(get_args(annotation)[0])
            continue
        prefix = f"{name}." if name else ""
        fields = _fields(annotation)
        name = f"{prefix}{key}"
        if key not in fields:
            return f"{name} is not a setting.{suggestion(name, (prefix + field for field in fields))}"
        annotation = _without_none(fields[str(key)])

    if problem["type"] == "missing":
        return f"The setting {name} is missing."
    out_of_bounds = problem["type"] in ("greater_than_equal", "less_than_equal")
    return f"{name} must be {_expected(annotation, out_of_bounds)}, not {reprlib.repr(problem['input'])}."


def _expected(annotation: Any, out_of_bounds: bool) -> str:
    origin = get_origin(annotation)
    if origin is Annotated:
        number, (low, high) = get_args(annotation)
        if not out_of_bounds:
            return _DESCRIPTIONS[number]
        return f"at least {low}" if high == math.inf else f"between {low} and {high}"
    if origin is Literal:
        return " or ".join(map(str, get_args(annotation)))
    if origin is tuple:
        return "a list"
    return _DESCRIPTIONS.get(annotation, "a mapping")
