"""What the pydantic models of the routes' bodies share."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, JsonValue, ValidationError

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


def _kind_of_tool_choice(given: object) -> str:
    """A tag that is no key of a tool choice, so that `_steps_in` leaves it out."""
    if isinstance(given, str):
        return "mode"
    kind = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
    return f"type {kind}"


# For a union whose members have the tags above. Only the member that is meant is tried.
BY_KIND_OF_TOOL_CHOICE = Discriminator(
    _kind_of_tool_choice,
    custom_error_type="tool_choice",
    custom_error_message="Input should be auto, none, required, or an object of the type function or allowed_tools",
)


def validate(model: type[Body], fields: Mapping[str, Any]) -> Body:
    """The fields as a `model`, or a refusal that names the first mistake and its place."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        mistake = error.errors(include_url=False)[0]
        steps = _steps_in(fields, mistake["loc"], is_missing=mistake["type"] == "missing")
        place = ".".join(str(step) for step in steps[:MAX_PATH_STEPS])
        cause = mistake["msg"]
        if mistake["type"] == "literal_error":
            cause += f", not {reprlib.repr(mistake['input'])}"
        raise Refusal(400, f"{place}: {cause}"[:MAX_ERROR_LENGTH] + ".", str(mistake["loc"][0])) from error


def _steps_in(body: Any, location: Sequence[str | int], is_missing: bool) -> list[str | int]:
    """The keys and indices in pydantic's location of a mistake. It also has the tags of unions, which no body has."""
    steps = []
    value = body
    for step in location[:-1] if is_missing else location:
        is_key = isinstance(value, Mapping) and step in value
        is_index = isinstance(value, list) and isinstance(step, int) and step < len(value)
        if is_key or is_index:
            steps.append(step)
            value = value[step]
    return [*steps, location[-1]] if is_missing else steps
