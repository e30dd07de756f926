"""Checks plain values against annotations, with errors that name the key."""

import math
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from numbers import Integral, Real
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, cast, get_args, get_origin, get_type_hints

from dsa_runtime.errors import DsaError


class Between(NamedTuple):
    """Inclusive bounds on an annotated number."""

    low: float
    high: float = math.inf


Count = Annotated[int, Between(1, 2**31 - 1)]


def suggestion(key: object, known: Iterable[str]) -> str:
    close = get_close_matches(str(key), list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def check(name: str, value: Any, kind: Any) -> Any:
    """`value` as the annotation `kind`, or a DsaError about `name`."""

    def refuse(expected: str) -> DsaError:
        return DsaError(f"{name} must be {expected}, not {reprlib.repr(value)}.")

    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # only ever `something | None`
        return None if value is None else check(name, value, args[0])
    if origin is Annotated:
        number, (low, high) = check(name, value, args[0]), args[1]
        if not low <= number <= high:
            raise refuse(f"at least {low}" if high == math.inf else f"between {low} and {high}")
        return number
    if origin is Literal:
        if value not in args:
            raise refuse(" or ".join(map(str, args)))
        return value
    if origin is tuple:
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise refuse("a list")
        return tuple(check(f"{name}[{index}]", item, args[0]) for index, item in enumerate(value))
    if kind is dict or is_dataclass(kind):
        if not isinstance(value, Mapping):
            raise refuse("a mapping")
        return dict(value) if kind is dict else _build(f"{name}." if name else "", value, kind)
    if kind is bool and not isinstance(value, bool):
        raise refuse("true or false")
    if kind is int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise refuse("an integer")
    if kind is float and (isinstance(value, bool) or not isinstance(value, Real) or not abs(cast(float, value)) < 1e38):
        raise refuse("a finite number")
    if kind is str and not isinstance(value, str | os.PathLike):
        raise refuse("text")
    return kind(value)


def _build(prefix: str, values: Mapping[str, Any], kind: Any) -> Any:
    kinds = get_type_hints(kind, include_extras=True)
    for key in values.keys() - kinds.keys():
        raise DsaError(f"{prefix}{key} is not a setting.{suggestion(f'{prefix}{key}', (prefix + k for k in kinds))}")
    for field in fields(kind):
        if field.name not in values:
            raise DsaError(f"The setting {prefix}{field.name} is missing.")
    return kind(**{key: check(prefix + key, value, kinds[key]) for key, value in values.items()})
