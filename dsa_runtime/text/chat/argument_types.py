"""What a tool's JSON Schema says of its arguments' types.

GLM writes strings bare and all else as JSON, so only the schema tells "1" from 1. This is no validator: it reads
`type`, `enum` and `const`, wherever the schema applies them to an argument.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

import regex

Verdict = bool | None  # whether a schema allows a value; None if it says nothing of it
Judge = Callable[[Mapping[str, Any]], Verdict]

# A schema is a caller's input, and its references may loop. Beyond these limits it says nothing.
MAX_VISITS = 2000  # subschemas, for one question
MAX_DEPTH = 32
MAX_ITEMS = 2000  # of one keyword
CONSTANTS_PER_VISIT = 50  # comparing so many costs about one visit
VISITS_PER_PATTERN = 40
MAX_PATTERN = 256  # characters
PATTERN_TIMEOUT_S = 0.005
INLINE_FLAG = regex.compile(r"\(\?[-+\w]")  # not in JSON Schema's dialect, and it could hide a repeat
COUNTED_REPEAT = regex.compile(r"\{(\d*),?\d*\}")
MAX_REPEATS = 1000  # compiling a pattern unrolls its counted repeats

TYPE_NAMES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def json_or_text(text: str) -> Any:
    """The value that `text` spells in JSON. If it spells none, the text itself."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which are not JSON
    except (ValueError, RecursionError):
        return text
    return value


def allows(parameters: Mapping[str, Any], key: str, value: Any, others: Mapping[str, str]) -> bool:
    """Whether a tool's schema expressly allows `value` for the argument `key`.

    `others` has the text of the call's other arguments, which may rule out some of the schema's alternatives.
    """
    return _Question(parameters, others).of_argument(parameters, key, value) is True


def referent(root: Mapping[str, Any], reference: Any) -> Any:
    """The part of a tool's schema that a `$ref` points to, or None. Nothing is ever fetched."""
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name)] if isinstance(target, list) else target[name]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _all_of(verdicts: Iterable[Verdict]) -> Verdict:
    given = [verdict for verdict in verdicts if verdict is not None]
    return all(given) if given else None


def _any_of(verdicts: Iterable[Verdict]) -> Verdict:
    given = [verdict for verdict in verdicts if verdict is not None]
    return any(given) if given else None


def _list_at(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value[:MAX_ITEMS] if isinstance(value, list) else [value]


def _mapping_at(schema: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, Mapping) else {}


def _judge_value(schema: Mapping[str, Any], value: Any) -> Verdict:
    """The verdict of a schema's `type`, `enum` and `const`."""
    verdicts = []
    if "type" in schema:
        names = _list_at(schema, "type")
        is_nullable = value is None and schema.get("nullable") is True  # OpenAPI's spelling
        verdicts.append(is_nullable or any(name in names for name in TYPE_NAMES[type(value)]))
    if "enum" in schema:
        constants = _list_at(schema, "enum")
        is_read_whole = len(constants) < MAX_ITEMS
        has_same_type = any(type(constant) is type(value) for constant in constants)
        verdicts.append(value in constants if is_read_whole else has_same_type)
    if "const" in schema:
        verdicts.append(value == schema["const"])
    return _all_of(verdicts)


class _Question:
    """One walk through a tool's schema."""

    def __init__(self, root: Mapping[str, Any], others: Mapping[str, str]) -> None:
        self.root = root
        self.others = others
        self.visits_left = MAX_VISITS
        self.path: list[int] = []  # the ids of the schemas that are being visited

    def of_argument(self, schema: Any, key: str, value: Any) -> Verdict:
        """The verdict on one argument, of a schema for all the arguments."""

        def judge(part: Mapping[str, Any]) -> Verdict:
            verdicts = [self._of_value(each, value) for each in self._property_schemas(part, key)]
            for keyword in ("anyOf", "oneOf"):
                branches = self._possible(_list_at(part, keyword), key)
                verdicts.append(_any_of(self.of_argument(branch, key, value) for branch in branches))
            verdicts.append(_any_of(self.of_argument(branch, key, value) for branch in self._conditional(part, key)))
            return _all_of(verdicts)

        return self._visit(schema, judge)

    def _of_value(self, schema: Any, value: Any) -> Verdict:
        def judge(part: Mapping[str, Any]) -> Verdict:
            constants = len(_list_at(part, "enum")) + len(_list_at(part, "type"))
            self.visits_left -= constants // CONSTANTS_PER_VISIT
            verdicts = [_judge_value(part, value)]
            for keyword in ("anyOf", "oneOf"):
                verdicts.append(_any_of(self._of_value(branch, value) for branch in _list_at(part, keyword)))
            return _all_of(verdicts)

        return self._visit(schema, judge)

    def _visit(self, schema: Any, judge: Judge) -> Verdict:
        """The joint verdict of a schema and of those that it includes, through `allOf` and `$ref`."""
        self.visits_left -= 1
        if not isinstance(schema, Mapping) or id(schema) in self.path:
            return None
        if self.visits_left < 0 or len(self.path) >= MAX_DEPTH:
            return None
        self.path.append(id(schema))
        included = _list_at(schema, "allOf")
        if "$ref" in schema:
            included.append(referent(self.root, schema["$ref"]))
        verdict = _all_of([judge(schema), *(self._visit(each, judge) for each in included)])
        self.path.pop()
        return verdict

    def _property_schemas(self, schema: Mapping[str, Any], key: str) -> list[Any]:
        patterns = islice(_mapping_at(schema, "patternProperties").items(), MAX_ITEMS)
        found = [each for pattern, each in patterns if self._matches(pattern, key)]
        properties = _mapping_at(schema, "properties")
        if key in properties:
            found.append(properties[key])
        return found or [schema.get("additionalProperties")]

    def _matches(self, pattern: str, key: str) -> bool:
        self.visits_left -= VISITS_PER_PATTERN
        if self.visits_left < 0 or len(pattern) > MAX_PATTERN or INLINE_FLAG.search(pattern):
            return False
        repeats = 1
        for least in COUNTED_REPEAT.findall(pattern):
            repeats *= max(int(least or 1), 1)
        if repeats > MAX_REPEATS:
            return False
        try:
            return regex.search(pattern, key, timeout=PATTERN_TIMEOUT_S) is not None
        except (regex.error, TimeoutError, RecursionError, OverflowError, ValueError):
            return False

    def _conditional(self, schema: Mapping[str, Any], key: str) -> list[Any]:
        """The subschemas that may apply, of those that depend on the other arguments."""
        branches = list(islice(_mapping_at(schema, "dependentSchemas").values(), MAX_ITEMS))
        if "if" in schema:
            holds = self._fits_others(schema["if"], key)
            if holds is not False:
                branches.append(schema.get("then"))
            if holds is not True:
                branches.append(schema.get("else"))
        return branches

    def _possible(self, branches: list[Any], key: str) -> list[Any]:
        """The alternatives that the other arguments leave. If they fit none, they decide nothing."""
        return [branch for branch in branches if self._fits_others(branch, key) is not False] or branches

    def _fits_others(self, schema: Any, key: str) -> Verdict:
        def judge(part: Mapping[str, Any]) -> Verdict:
            properties = _mapping_at(part, "properties")
            verdicts = []
            for other, text in self.others.items():
                if other != key and other in properties:
                    readings = text, json_or_text(text)
                    verdicts.append(_any_of(self._of_value(properties[other], reading) for reading in readings))
            return _all_of(verdicts)

        return self._visit(schema, judge)
