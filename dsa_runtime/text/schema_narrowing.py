"""Rewrites the parts of a JSON Schema that pydantic and zod often write, and llguidance would refuse.

Whatever satisfies the result satisfies the original. A part that has no such rewrite stays, for llguidance to refuse.
No subschema moves, since a `$ref` may point to it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dsa_runtime.errors import DsaError
from dsa_runtime.text.chat.argument_types import referent
from dsa_runtime.text.chat.conversation import Json
from dsa_runtime.text.chat.string_formats import STRING_FORMATS

MAX_WORK = 2**20  # subschemas visited, and characters of constants read
LARGEST_BOUND = 9 * 10**18  # llguidance reads a bound as a float, and then needs it to fit 64 bits

# Keywords by what they hold.
HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}
WITHOUT_EFFECT = {"$defs", "definitions", "$schema", "$id", "$comment", "title", "description", "default", "examples"}

FORMATS_OF_ANY_STRING = "binary", "password", "path", "file-path", "directory-path"
FORMAT_PATTERNS = {
    f"uuid{version}": f"[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}"
    for version in range(1, 9)
}
FORMAT_PATTERNS["base64"] = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
FORMAT_PATTERNS["base64url"] = FORMAT_PATTERNS["base64"].replace("+/", "_-")
FORMAT_PATTERNS["byte"] = FORMAT_PATTERNS["base64"]  # OpenAPI's name


def narrowed(schema: Mapping[str, Any]) -> Json:
    """A copy of a schema, with the rewrites."""
    try:
        root: Json = json.loads(json.dumps(dict(schema)))
    except (TypeError, ValueError, RecursionError) as error:
        raise DsaError(f"json_schema cannot be written as JSON: {error}.") from error
    _Narrowing(root).rewrite()
    return root


class _Narrowing:
    """Rewrites one schema in place."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._work_left = MAX_WORK

    def rewrite(self) -> None:
        parts = list(self._reachable([self._root]))
        unions = [part for part in parts if "oneOf" in part]
        tags = {id(union): self._tag(union) for union in unions}
        # A value must fail all branches of a oneOf but one. If they were narrowed, it might fail them for that alone.
        untagged_branches = [union["oneOf"] for union in unions if tags[id(union)] is None]
        fixed = {id(part) for part in self._reachable(untagged_branches)}

        for part in parts:
            self._drop_empty_demands(part)
            if id(part) in fixed:
                continue
            _clamp_bounds(part)
            _spell_out_format(part)
            self._spell_out_key_names(part)
            if (tag := tags.get(id(part))) is not None:
                _require_tag(part, tag)

    def _drop_empty_demands(self, part: Json) -> None:
        if part.get("format") in FORMATS_OF_ANY_STRING:
            del part["format"]
        if "propertyNames" in part and self._key_demands(part) == {}:
            del part["propertyNames"]

    def _spell_out_key_names(self, part: Json) -> None:
        """llguidance lacks `propertyNames`, but can match keys against a pattern."""
        demands = self._key_demands(part)
        if demands and (pattern := self._key_pattern(demands)) is not None:
            del part["propertyNames"]
            _also_demand(part, {"patternProperties": {pattern: True}, "additionalProperties": False})

    def _key_demands(self, part: Json) -> Json | None:
        """The keywords of a part's `propertyNames` that rule out any string. None if they cannot be read."""
        names = part.get("propertyNames")
        if names is True:
            return {}
        if isinstance(names, dict) and names.keys() - WITHOUT_EFFECT == {"$ref"}:
            names = self._target(names["$ref"])
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return None
        self._charge(len(names))
        return {keyword: names[keyword] for keyword in names.keys() - WITHOUT_EFFECT - {"type"}}

    def _key_pattern(self, demands: Json) -> str | None:
        if demands.keys() in ({"enum"}, {"const"}):
            keys = [_escaped(key) for key in self._constants(demands) if isinstance(key, str)]
            return f"^({'|'.join(keys)})$" if keys else None
        if demands.keys() == {"pattern"} and isinstance(demands["pattern"], str):
            self._charge(len(demands["pattern"]))
            return demands["pattern"]
        if demands.keys() == {"format"} and isinstance(demands["format"], str):
            pattern = (STRING_FORMATS | FORMAT_PATTERNS).get(demands["format"])
            return None if pattern is None else f"^({pattern})$"
        if demands.keys() <= {"minLength", "maxLength"} and all(type(bound) is int for bound in demands.values()):
            return rf"^[\s\S]{{{demands.get('minLength', 0)},{demands.get('maxLength', '')}}}$"
        return None

    def _tag(self, union: Json) -> str | None:
        """The property that a `oneOf` names as its discriminator, if no two branches allow the same value for it."""
        tag = _object_at(union, "discriminator").get("propertyName")
        if not isinstance(tag, str) or not isinstance(union["oneOf"], list):
            return None
        taken: set[Any] = set()
        for branch in union["oneOf"]:
            values = self._tag_values(branch, tag)
            if not values or values & taken:
                return None
            taken |= values
        return tag

    def _tag_values(self, branch: Any, tag: str) -> set[Any]:
        """The values that a branch, which may be a union itself, allows for a tag. Empty if it does not list them."""
        values: set[Any] = set()
        waiting = [branch]
        while waiting:
            self._charge(1)
            part = waiting.pop()
            if not isinstance(part, dict):
                return set()
            if constants := self._constants(_object_at(_object_at(part, "properties"), tag)):
                values.update(constants)
            elif "$ref" in part:
                waiting.append(self._target(part["$ref"]))
            elif isinstance(part.get("oneOf"), list):
                waiting += part["oneOf"]
            else:
                return set()
        return values

    def _constants(self, part: Json) -> list[Any]:
        """The values of a `const` or an `enum`. There are none unless all are scalars."""
        constants = [part["const"]] if "const" in part else part.get("enum", [])
        self._charge(len(str(constants)))
        if not isinstance(constants, list) or any(isinstance(each, list | dict) for each in constants):
            return []
        return constants

    def _reachable(self, schemas: Sequence[Any]) -> Iterator[Json]:
        """Each of some schemas and of their subschemas once, through references too."""
        seen = set()
        waiting = list(schemas)
        while waiting:
            self._charge(1)
            part = waiting.pop()
            if isinstance(part, list):
                waiting += part
            elif isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                waiting += [part[keyword] for keyword in part.keys() & HOLD_SCHEMAS]
                for keyword in part.keys() & HOLD_NAMED_SCHEMAS:
                    waiting += _object_at(part, keyword).values()
                if "$ref" in part:
                    waiting.append(self._target(part["$ref"]))

    def _target(self, reference: Any) -> Any:
        return self._root if reference == "#" else referent(self._root, reference)

    def _charge(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise DsaError(f"json_schema takes more than {MAX_WORK:,} steps to read. Simplify it.")


def _clamp_bounds(part: Json) -> None:
    for keyword in ("maximum", "exclusiveMaximum"):
        if type(part.get(keyword)) in (int, float):
            part[keyword] = min(part[keyword], LARGEST_BOUND)
    for keyword in ("minimum", "exclusiveMinimum"):
        if type(part.get(keyword)) in (int, float):
            part[keyword] = max(part[keyword], -LARGEST_BOUND)


def _spell_out_format(part: Json) -> None:
    if str(part.get("format")) in FORMAT_PATTERNS:
        pattern = FORMAT_PATTERNS[part.pop("format")]
        _also_demand(part, {"pattern": f"^{pattern}$"})


def _require_tag(union: Json, tag: str) -> None:
    """pydantic leaves a tag optional if it has a default. Without it, a value might satisfy two branches."""
    _also_demand(union, {"type": "object", "required": [tag]})


def _also_demand(part: Json, demand: Json) -> None:
    earlier = part.setdefault("allOf", [])
    if isinstance(earlier, list):  # llguidance refuses any other
        earlier.append(demand)


def _object_at(part: Json, key: str) -> Json:
    value = part.get(key)
    return value if isinstance(value, dict) else {}


def _escaped(text: str) -> str:
    return "".join(character if character.isalnum() else rf"\x{{{ord(character):x}}}" for character in text)
