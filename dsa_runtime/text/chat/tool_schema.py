"""Takes a tool's JSON Schema apart into one schema for each argument, since a call writes each in tags of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsa_runtime.config.schema import check
from dsa_runtime.errors import DsaError
from dsa_runtime.text.chat.argument_types import referent
from dsa_runtime.text.chat.conversation import Json
from dsa_runtime.text.chat.string_formats import STRING_FORMATS
from dsa_runtime.text.schema_narrowing import HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS, WITHOUT_EFFECT

MAX_ARGUMENTS = 256
MAX_DEFINITIONS = 1000
MAX_DEPTH = 64
MAX_SUBSCHEMAS = 20_000  # that are copied for one tool. A definition is copied for each argument that uses it

HOLD_BOUNDS = {"minLength", "maxLength", "minItems", "maxItems", "multipleOf"}
HOLD_BOUNDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
ENFORCEABLE = HOLD_SCHEMAS | HOLD_NAMED_SCHEMAS | HOLD_BOUNDS | {"$ref", "type", "enum", "const", "required", "pattern"}
# On the object of all arguments, these would tie one argument to another.
ACROSS_ARGUMENTS = {"allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties", "propertyNames"}
ACROSS_ARGUMENTS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"}


@dataclass(frozen=True)
class Argument:
    key: str | None  # None stands for any number of arguments that the schema does not name
    schema: Json  # it needs no other: its references point to its own `$defs`
    is_required: bool


class ToolSchema:
    """The schema of a tool's parameters. If the tool is not strict, the keywords that llguidance lacks are left out."""

    def __init__(self, root: Mapping[str, Any], is_strict: bool) -> None:
        self._root = root
        self._is_strict = is_strict
        self._subschemas_left = MAX_SUBSCHEMAS

    def whole(self) -> Json:
        return self._standalone(self._root)

    def arguments(self) -> list[Argument]:
        """The arguments in the order in which a call must give them."""
        top = self._top()
        properties = check("properties", top.get("properties") or {}, dict)
        required = check("required", top.get("required") or [], tuple[str, ...])
        if len(properties) > MAX_ARGUMENTS or len(required) > MAX_ARGUMENTS:
            raise DsaError(f"it has more than {MAX_ARGUMENTS} arguments.")

        others = top.get("additionalProperties", True)
        schemas = properties | {key: others for key in required if key not in properties}
        arguments = [Argument(key, self._standalone(schema), key in required) for key, schema in schemas.items()]
        is_free_object = "type" in top and "properties" not in top
        if "additionalProperties" in top or is_free_object:
            arguments.append(Argument(None, self._standalone(others), is_required=False))
        return arguments

    def _top(self) -> Mapping[str, Any]:
        """The schema of the object of all arguments. pydantic puts that of a recursive model behind a reference."""
        top = self._root
        for _ in range(MAX_DEPTH):
            if tying := top.keys() & ACROSS_ARGUMENTS:
                raise DsaError(f"{min(tying)} is not supported at the top of its parameters. Move it into an argument.")
            if top.get("type", "object") != "object":
                raise DsaError("its parameters must have the type object.")
            if "$ref" not in top:
                return top
            if top.keys() & {"properties", "required", "additionalProperties"}:
                raise DsaError("$ref is not supported beside properties at the top of its parameters.")
            top = check("The target of $ref", self._target(top["$ref"]), dict)
        raise DsaError("the $ref at the top of its parameters leads to no object.")

    def _standalone(self, schema: Any) -> Json:
        """A part of the tool's schema, with the definitions that it uses."""
        references: dict[str, int] = {}  # each has the number of its definition
        copy = self._copy(schema, references, depth=0)
        definitions: Json = {}
        while len(definitions) < len(references):  # a definition may bring further references
            if len(references) > MAX_DEFINITIONS:
                raise DsaError(f"it refers to more than {MAX_DEFINITIONS:,} definitions.")
            for reference, number in list(references.items())[len(definitions) :]:
                definitions[str(number)] = self._copy(self._target(reference), references, depth=0)
        return {"allOf": [copy], "$defs": definitions}

    def _copy(self, schema: Any, references: dict[str, int], depth: int) -> Any:
        self._subschemas_left -= 1
        if self._subschemas_left < 0 or depth > MAX_DEPTH:
            raise DsaError(f"it has more than {MAX_SUBSCHEMAS:,} subschemas, or more than {MAX_DEPTH} levels.")
        if isinstance(schema, list):
            return [self._copy(each, references, depth + 1) for each in schema]
        if not isinstance(schema, dict):
            return schema

        copy = self._keywords(schema)
        for keyword, value in copy.items():
            if keyword in HOLD_SCHEMAS:
                copy[keyword] = self._copy(value, references, depth + 1)
            elif keyword in HOLD_NAMED_SCHEMAS:
                named = check(keyword, value, dict)
                copy[keyword] = {name: self._copy(each, references, depth + 1) for name, each in named.items()}
            elif keyword == "$ref":
                number = references.setdefault(check("$ref", value, str), len(references))
                copy[keyword] = f"#/$defs/{number}"
        return copy

    def _keywords(self, schema: Json) -> Json:
        """The keywords of one subschema that are to be enforced."""
        if self._is_strict:
            return {keyword: value for keyword, value in schema.items() if keyword not in WITHOUT_EFFECT}
        kept = {keyword: value for keyword, value in schema.items() if keyword in ENFORCEABLE}
        if "oneOf" in kept:  # llguidance takes it only if it can prove that the alternatives exclude each other
            kept["anyOf"] = kept.pop("oneOf")
        if str(schema.get("format")) in STRING_FORMATS:
            kept["format"] = schema["format"]
        return kept

    def _target(self, reference: Any) -> Any:
        target = self._root if reference == "#" else referent(self._root, reference)
        if target is None:
            raise DsaError(f"the $ref {str(reference)[:100]} is no pointer to a part of its parameters.")
        return target
