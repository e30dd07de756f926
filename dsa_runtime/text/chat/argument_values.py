"""The values that a schema allows an argument: its strings, which a call writes bare, and the types of all others."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any

import regex
from llguidance import regex_to_lark

from dsa_runtime.config.schema import Between, check
from dsa_runtime.errors import DsaError
from dsa_runtime.text.chat.argument_types import TYPE_NAMES
from dsa_runtime.text.chat.conversation import Json
from dsa_runtime.text.chat.lark import ANY_TEXT, all_of, any_of, literal
from dsa_runtime.text.chat.string_formats import STRING_FORMATS

MAX_VISITS = 1000  # alternatives and references of one argument, which may loop
MAX_DEPTH = 32
MAX_EXPRESSION_LENGTH = 2**18
Length = Annotated[int, Between(0, 2**31 - 1)]

JSON_TYPES = frozenset({"null", "boolean", "integer", "number", "array", "object"})
PATTERN_PIECE = regex.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|.", regex.DOTALL)  # an escape, a class or a character


@dataclass(frozen=True)
class Values:
    strings: str | None  # a Lark expression, or None if no string is allowed
    json_types: frozenset[str]  # of the other values; llguidance enforces the rest of the schema on those

    def __and__(self, other: "Values") -> "Values":
        json_types = self.json_types & other.json_types
        if self.strings is None or other.strings is None:
            return Values(None, json_types)
        if self.strings == ANY_TEXT:
            return Values(other.strings, json_types)
        if other.strings == ANY_TEXT:
            return Values(self.strings, json_types)
        return Values(all_of([self.strings, other.strings]), json_types)


ALL_VALUES = Values(ANY_TEXT, JSON_TYPES)


def allowed_values(schema: Json) -> Values:
    """`schema` is an `Argument`'s. It is for llguidance to refuse the keywords that are not read here."""
    return _Walk(schema["$defs"]).values(schema, depth=0)


class _Walk:
    """One walk through the subschemas that apply to the argument itself, and not to its parts."""

    def __init__(self, definitions: Json) -> None:
        self.definitions = definitions
        self.visits_left = MAX_VISITS

    def values(self, schema: Any, depth: int) -> Values:
        self.visits_left -= 1
        if self.visits_left < 0 or depth > MAX_DEPTH:
            raise DsaError(f"it has more than {MAX_VISITS:,} alternatives and references, or {MAX_DEPTH} levels.")
        if isinstance(schema, bool):
            return ALL_VALUES if schema else _union([])

        schema = check("A schema", schema, dict)
        demands = list(_own_demands(schema))
        if "$ref" in schema:
            definition = self.definitions[schema["$ref"].removeprefix("#/$defs/")]
            demands.append(self.values(definition, depth + 1))
        demands += self._of_each(schema, "allOf", depth)
        for keyword in ("anyOf", "oneOf"):  # llguidance refuses a oneOf whose alternatives overlap
            if keyword in schema:
                demands.append(_union(self._of_each(schema, keyword, depth)))

        values = reduce(operator.and_, demands, ALL_VALUES)
        if len(values.strings or "") > MAX_EXPRESSION_LENGTH:
            raise DsaError(f"its strings take more than {MAX_EXPRESSION_LENGTH:,} characters to describe.")
        return values

    def _of_each(self, schema: Json, keyword: str, depth: int) -> list[Values]:
        return [self.values(each, depth + 1) for each in _list_at(schema, keyword)]


def _own_demands(schema: Json) -> Iterator[Values]:
    """What each of a schema's keywords allows, apart from those that hold other schemas."""
    if "type" in schema:
        names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        yield _of_types(set(check("type", names, tuple[str, ...])))
    if "enum" in schema:
        yield _union([_of_constant(constant) for constant in _list_at(schema, "enum")])
    if "const" in schema:
        yield _of_constant(schema["const"])
    if "minLength" in schema or "maxLength" in schema:
        yield _of_length(schema)
    if "pattern" in schema:
        yield _if_string(_search(check("pattern", schema["pattern"], str)))
    if str(schema.get("format")) in STRING_FORMATS:
        yield _if_string(_regex(STRING_FORMATS[schema["format"]]))


def _list_at(schema: Json, keyword: str) -> list[Any]:
    items = schema.get(keyword, [])
    if not isinstance(items, list):
        raise DsaError(f"{keyword} must be a list.")
    return items


def _union(alternatives: list[Values]) -> Values:
    strings = [each.strings for each in alternatives if each.strings is not None]
    json_types = frozenset(name for each in alternatives for name in each.json_types)
    return Values(any_of(strings) if strings else None, json_types)


def _of_types(names: set[str]) -> Values:
    if "number" in names:
        names = names | {"integer"}
    return Values(ANY_TEXT if "string" in names else None, JSON_TYPES & names)


def _of_constant(constant: Any) -> Values:
    if isinstance(constant, str):
        return Values(literal(constant), frozenset())
    return _of_types(set(TYPE_NAMES[type(constant)]))


def _of_length(schema: Json) -> Values:
    """Both bounds are in one expression, which llguidance checks far faster than the intersection of two."""
    shortest = check("minLength", schema.get("minLength", 0), Length)
    if "maxLength" not in schema:
        return _if_string(f"/(?s:.{{{shortest},}})/")
    longest = check("maxLength", schema["maxLength"], Length)
    if longest < shortest:
        return Values(None, JSON_TYPES)
    return _if_string(f"/(?s:.{{{shortest},{longest}}})/")


def _if_string(expression: str) -> Values:
    return Values(expression, JSON_TYPES)


def _search(pattern: str) -> str:
    """The texts in which a `pattern` is found. Lark's expressions match a whole text, and know no anchors."""
    branches = []
    for pieces in _branches(pattern):
        before = ANY_TEXT
        after = ANY_TEXT
        if pieces[:1] == ["^"]:
            before = ""
            pieces = pieces[1:]
        if pieces[-1:] == ["$"]:
            after = ""
            pieces = pieces[:-1]
        if "^" in pieces or "$" in pieces:
            raise DsaError("its pattern has ^ or $ inside a group or in the middle. Put them at the ends.")
        branches.append(f"{before} {_regex(''.join(pieces))} {after}")
    return any_of(branches)


def _branches(pattern: str) -> list[list[str]]:
    """The pieces of each of a pattern's outermost alternatives."""
    branches: list[list[str]] = [[]]
    open_groups = 0
    for piece in PATTERN_PIECE.findall(pattern):
        if piece == "(":
            open_groups += 1
        elif piece == ")":
            open_groups -= 1
        if piece == "|" and open_groups == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches


def _regex(pattern: str) -> str:
    r"""In JSON Schema's dialect, \d and \w match only ASCII."""
    try:
        return f"/(?:{regex_to_lark(pattern, 'dw')})/"
    except UnicodeEncodeError as error:
        raise DsaError("its pattern is not valid Unicode.") from error
