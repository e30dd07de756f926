"""Varied JSON Schemas. Their strings and arrays are short, so that a small model that knows no JSON soon ends them."""

import datetime
import enum
import random
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

NAMES = ["id", "name", "größe", "値", 'a "b"', "x/y", "items", "$ref", "🙂"]
CONSTANTS = [
    "naïve",
    "日本語",
    "🙂🙃",
    "line\nbreak",
    "back\\slash",
    "<|user|>",
    "",
    0,
    -1.5,
    True,
    None,
    [1],
    {"k": "é"},
]
PATTERNS = [r"^[a-f]{2,5}$", r"^[A-Z][0-9]{3}$", r"^(да|нет)$", r"^x-[α-ω]{1,3}$"]  # noqa: RUF001
FORMATS = ["date", "ipv4", "uuid"]

Short = Annotated[str, Field(max_length=8)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Colour(enum.Enum):
    RED = "красный"
    BLUE = "蓝色"


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Closed):
    kind: Literal["dog"]
    name: Short | None = None


class Owner(Closed):
    pet: Cat | Dog = Field(discriminator="kind")
    colours: list[Colour] = Field(max_length=2)
    born: datetime.date


class Chain(Closed):
    link: tuple[bool, Short]
    rest: "Chain | None" = None


PYDANTIC_MODELS = [Cat, Dog, Owner, Chain]


def varied_schemas(count):
    chance = random.Random(0)
    schemas = [model.model_json_schema() for model in PYDANTIC_MODELS]
    while len(schemas) < count:
        definitions = {}
        schemas.append(_schema(chance, definitions, depth=2) | {"$defs": definitions})
    return schemas


def _schema(chance, definitions, depth):
    if not depth:
        return _scalar(chance)

    def inner():
        return _schema(chance, definitions, chance.randrange(depth))

    match chance.choice(["object", "object", "array", "tuple", "union", "reference"]):
        case "object":
            names = chance.sample(NAMES, chance.randint(1, 3))
            properties = {name: inner() for name in names}
            required = names[: chance.randint(1, len(names))]
            return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        case "array":
            return {"type": "array", "items": inner(), "minItems": chance.randint(0, 2), "maxItems": 2}
        case "tuple":
            return {"type": "array", "prefixItems": [inner(), inner()], "items": False, "minItems": 2}
        case "union":
            return {"anyOf": [inner(), inner()]}
        case _:
            definition = inner()
            name = f"d{len(definitions)}"
            definitions[name] = definition
            return {"$ref": f"#/$defs/{name}"}


def _scalar(chance):
    low = chance.randint(-500, 500)
    return chance.choice(
        [
            {"type": "string", "minLength": chance.randint(0, 3), "maxLength": 6},
            {"type": "string", "pattern": chance.choice(PATTERNS)},
            {"type": "string", "format": chance.choice(FORMATS)},
            {"type": "integer", "minimum": low, "exclusiveMaximum": low + chance.randint(1, 300)},
            {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
            {"type": "number", "minimum": low / 8, "maximum": low / 8 + 2.5},
            {"type": ["boolean", "null"]},
            {"enum": chance.sample(CONSTANTS, 3)},
            {"const": chance.choice(CONSTANTS)},
        ]
    )
