"""What the pydantic models of the routes' bodies share."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from dsa_runtime.serve.refusal import Refusal

MAX_PARTS = 4096  # of one message
MAX_PATH_STEPS = 8  # of the place that an error names
MAX_ERROR_LENGTH = 400

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # whose length has a limit of its own
Parts = Annotated[list[Item], Field(max_length=MAX_PARTS, fail_fast=True)]
JsonObject = dict[str, JsonValue]  # without NaN, and not too deep to be written again
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class Model(BaseModel):
    """A body, or a part of one. No value is converted to another type, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


Body = TypeVar("Body", bound=Model)


def text_as_part(part_type: str) -> BeforeValidator:
    """For a list of parts that may also be given as plain text."""

    def as_parts(given: object) -> object:
        return [{"type": part_type, "text": given}] if isinstance(given, str) else given

    return BeforeValidator(as_parts)


def validate(model: type[Body], fields: Mapping[str, Any]) -> Body:
    """The fields as a `model`, or a refusal that names the first mistake and its place."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        mistake = error.errors(include_url=False)[0]
        place = ".".join(str(step) for step in mistake["loc"][:MAX_PATH_STEPS])
        cause = mistake["msg"]
        if mistake["type"] == "literal_error":
            cause += f", not {reprlib.repr(mistake['input'])}"
        raise Refusal(400, f"{place}: {cause}"[:MAX_ERROR_LENGTH] + ".", str(mistake["loc"][0])) from error
