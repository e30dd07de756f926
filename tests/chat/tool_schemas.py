"""Tools' schemas for the tests of their grammars."""

import datetime
import ipaddress
import uuid
from typing import Annotated, Literal

from pydantic import Field

from tests.sampling.schemas import Chain, Closed, Colour, Owner, Short


class Booking(Closed):
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}/\d{2}$")]
    colour: Colour
    guest: Short | None
    seats: Annotated[int, Field(ge=1, le=40)] | Literal["all", "1st"]
    start: datetime.datetime | None = None
    host: ipaddress.IPv4Address | ipaddress.IPv6Address | uuid.UUID | None = None


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, parameters, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


STRING = {"type": "string"}
PARAMETERS = [
    Booking.model_json_schema(),
    Owner.model_json_schema(),
    Chain.model_json_schema(),
    {},
    closed(text=STRING, lines={"type": "array", "items": STRING, "minItems": 1}),
    closed(value={"anyOf": [STRING | {"maxLength": 2}, {"type": "integer"}]}, anything={}),
    closed(value={"type": ["string", "number", "boolean", "null", "array"], "minLength": 3, "maxItems": 1}),
    closed(found=STRING | {"pattern": "^ab|[$^|]z|c\\$$"}),
    closed(both={"allOf": [{"minLength": 2}, {"enum": ["a", "bc", 7]}]}),
    closed(value={"enum": ["null", "12", "", " x "]}, number={"type": "number"}),
    closed(**{" größe/値 ": {"const": "a\n\\"}, "same": {"$ref": "#/properties/%20größe~1値%20"}}),
    {"properties": {"a": {"type": "boolean"}, "never": False}, "required": ["b"], "additionalProperties": STRING},
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {"type": "object", "properties": {"child": {"$ref": "#"}}, "additionalProperties": False},
]
