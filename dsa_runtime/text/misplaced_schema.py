"""Finds a JSON Schema under a key where nothing would read it. Callers mix up the protocols' keys."""

from collections.abc import Mapping
from typing import Any

from dsa_runtime.errors import DsaError
from dsa_runtime.text.chat.markup import MAX_NAME

SCHEMA_KEYS = "schema", "json_schema", "input_schema", "parameters", "properties"


def misplaced_key(holder: object) -> str | None:
    """The key that seems to hold a schema, in an object from which none was read."""
    if not isinstance(holder, Mapping):
        return None
    return next((key for key in SCHEMA_KEYS if holder.get(key)), None)


def refuse_misplaced_schema(place: str, holder: object, advice: str) -> None:
    """`holder` is an object from which no schema was read, and `place` is its name."""
    if key := misplaced_key(holder):
        raise DsaError(f"{place} has the key {key}, which would be ignored. {advice}")


def refuse_misplaced_parameters(function: Mapping[str, Any]) -> None:
    if not function.get("parameters"):
        name = str(function.get("name"))[:MAX_NAME]
        refuse_misplaced_schema(f"The tool {name}", function, "Put its schema under parameters.")
