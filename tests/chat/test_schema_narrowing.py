"""Schemas that llguidance takes only once they are rewritten. The jsonschema library judges by the original."""

import enum
import json
import random
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from jsonschema import Draft202012Validator
from pydantic import UUID4, Base64Bytes, BaseModel, Field, SecretStr, create_model

from dsa_runtime import DsaError, SamplingParams
from dsa_runtime.text.chat.markup import GLM_MARKUP
from tests.chat.replies import glm_calls
from tests.chat.test_tool_grammar import Family, forced, optional, validate
from tests.chat.tool_schemas import STRING, closed, tool

ID = "123e4567-e89b-42d3-a456-426614174000"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    is_wild: Literal[False] = False


class Tiger(BaseModel):
    kind: Literal["cat"] = "cat"
    is_wild: Literal[True] = True


class Dog(BaseModel):
    kind: Literal["dog", "wolf"] = "dog"


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = '蓝 (a|b).\n"/'


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Feline = Annotated[Cat | Tiger, Field(discriminator="is_wild")]

# A type, a value that must be possible, and one that must not.
TYPES = {
    "tagged union": (Pet | None, {"kind": "wolf"}, {}),
    "nested unions": (Annotated[Feline | Dog, Field(discriminator="kind")], {"kind": "cat", "is_wild": True}, {}),
    "uuid4": (UUID4, ID, ID.replace("-4", "-1")),
    "path": (Path, "/a b", None),
    "bytes": (bytes, "abc", None),
    "base64": (Base64Bytes, "YQ==", "Y"),
    "secret": (SecretStr, "abc", None),
    "enum keys": (dict[Colour, bool], {Colour.BLUE.value: True, "red": False}, {"red": 1}),
    "constant key": (dict[Literal["a"], Pet], {"a": {"kind": "cat"}}, {"b": {"kind": "cat"}}),
    "uuid keys": (dict[UUID, bool], {ID: True}, {"a": True}),
    "bounded keys": (dict[Annotated[str, Field(min_length=1, max_length=3)], bool], {"é": True}, {"": True}),
    "int64": (Annotated[int, Field(ge=-(2**63), lt=2**63)], -(2**62), 2**63),
    "float32": (Annotated[float, Field(ge=-3.4e38, le=3.4e38)], 0.5, 10**39),
}
RECORD = {"type": "object", "propertyNames": STRING, "additionalProperties": {"type": "boolean"}}
ZODS = {
    "record": (RECORD, {"a": True}, {"a": 1}),
    "keys with a pattern": (RECORD | {"propertyNames": STRING | {"pattern": "^a+$"}}, {"aa": True}, {"b": True}),
    "record in a union": ({"oneOf": [RECORD, {"type": "null"}]}, {"a": True}, {"a": 1}),
}


@pytest.fixture(scope="module")
def family():
    return Family(GLM_MARKUP, glm_calls)


def allows_as_json(family, schema, value):
    matcher = family.compiler.compile(SamplingParams(json_schema=schema)).new_matcher()
    tokens = family.encode(json.dumps(value, ensure_ascii=False))
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", TYPES | ZODS)
def test_a_common_schema_is_enforced_as_a_format_and_as_a_tool(family, name):
    kind, possible, impossible = (TYPES | ZODS)[name]
    schema = closed(x=kind) if name in ZODS else create_model("Model", x=(kind, ...)).model_json_schema()
    original = json.dumps(schema)
    demand = forced(tool("f", schema), allows_parallel_calls=False)
    assert allows_as_json(family, schema, {"x": possible})
    assert not allows_as_json(family, schema, {"x": impossible})
    assert family.allows(demand, family.write([("f", {"x": possible})]))
    beside_tools = optional(tool("g", {}), content_schema=schema)
    assert family.allows(beside_tools, json.dumps({"x": possible}, ensure_ascii=False))

    chance = random.Random(0)
    for _ in range(8):
        [(_, arguments)] = family.parse(demand, [family.walk(demand, chance)])
        validate(arguments, schema)
    assert json.dumps(schema) == original


def tagged(*branches):
    return {"oneOf": list(branches), "discriminator": {"propertyName": "kind"}}


CAT = {"type": "object", "properties": {"kind": {"const": "cat"}}, "required": ["a"]}
DOG = {"type": "object", "properties": {"kind": {"const": "dog"}}, "required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (tagged(CAT, CAT | {"required": ["b"]}), {"kind": "cat", "a": 1, "b": 1}),
        (tagged(CAT, {"type": "object"}), {"kind": "cat", "a": 1}),
        ({"oneOf": [tagged(CAT, DOG), closed(a={})]}, {"a": 1}),
    ],
)
def test_branches_that_overlap_are_still_refused(family, schema, value):
    assert not Draft202012Validator(schema).is_valid(value)
    with pytest.raises(DsaError, match="oneOf"):
        allows_as_json(family, schema, value)


def test_names_and_constants_are_not_taken_for_keywords(family):
    constant = {"format": "path", "maximum": 10**18}
    schema = closed(format={"const": constant}, propertyNames=STRING)
    assert allows_as_json(family, schema, {"format": constant, "propertyNames": "a"})


def test_a_union_that_holds_itself_is_refused(family):
    with pytest.raises(DsaError, match="steps to read"):
        allows_as_json(family, tagged({"$ref": "#"}), {})
