"""The fields that demand a format of the output, in OpenAI's, vLLM's and SGLang's spellings."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import Field

from dsa_runtime.config.schema import check
from dsa_runtime.errors import DsaError
from dsa_runtime.serve.fields import MAX_NAME_LENGTH, require_neutral
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.serve.validation import MAX_ERROR_LENGTH, JsonObject, Model, validate
from dsa_runtime.text.chat.lark import any_of, literal
from dsa_runtime.text.grammar import MAX_GRAMMAR_BYTES
from dsa_runtime.text.grammar_errors import Unenforceable
from dsa_runtime.text.misplaced_schema import refuse_misplaced_schema

MAX_CHOICES = 16_384
MAX_GBNF_LENGTH = 16_384  # characters; Python converts it, in a time that grows faster than its length
GBNF_ROOT = re.compile(r"^[ \t]*root\s{0,64}::=", re.MULTILINE)
ANY_OBJECT: JsonObject = {"type": "object"}
SCHEMA_LABELS = "name", "description", "strict"  # the keys that stand beside a format's schema
WHERE_A_SCHEMA_GOES = 'Send {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}.'


@dataclass(frozen=True)
class ResponseFormat:
    """The demand that a completion, or a reply's content, follow a grammar."""

    field: str  # of the body, for errors to name
    setting: Literal["json_schema", "regex", "grammar"]  # of `SamplingParams`
    value: Any
    is_translated: bool = False  # into Lark, so a position in it would mean nothing to the caller


class NamedSchema(Model):
    json_schema: JsonObject | None = Field(alias="schema", default=None)


class FormatOption(Model):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class FormatBody(Model):
    response_format: FormatOption


def read_format(fields: Mapping[str, Any], own: ResponseFormat | None = None) -> ResponseFormat | None:
    """The one format that a body asks for, if any. `own` is what the route has read from fields of its own."""
    found = [own]
    for field, read in READERS.items():
        if field in fields:
            found.append(read(field, fields[field]))
    return _only_one(found)


def format_settings(wanted: ResponseFormat | None) -> dict[str, Any]:
    """A format as arguments of `SamplingParams`."""
    return {} if wanted is None else {wanted.setting: wanted.value}


@contextmanager
def grammar_blamed_on(wanted: ResponseFormat | None) -> Iterator[None]:
    """The engine's errors about a grammar begin with its own name for it. Put the body's name in that place."""
    try:
        yield
    except DsaError as error:
        subject, _, complaint = str(error).partition(" ")
        if wanted is None or subject != wanted.setting:
            raise
        if isinstance(error, Unenforceable) and wanted.is_translated:
            complaint = f"cannot be enforced: {error.cause}"
        raise refusal_of(wanted.field, f"{wanted.field} {complaint}") from error


def refusal_of(field: str, message: str) -> Refusal:
    """A refusal of a field, which may lie inside another."""
    return Refusal(400, message, field.partition(".")[0])


def _only_one(found: list[ResponseFormat | None]) -> ResponseFormat | None:
    given = [each for each in found if each is not None]
    if len(given) > 1:
        first, second, *_ = [each.field for each in given]
        raise refusal_of(second, f"{first} and {second} cannot be used together. Give one of them.")
    return given[0] if given else None


def _checked(field: str, value: object, annotation: object) -> Any:
    try:
        return check(field, value, annotation)
    except DsaError as error:
        raise refusal_of(field, str(error)) from error


def _response_format(field: str, value: Any) -> ResponseFormat | None:
    option = validate(FormatBody, {field: value}).response_format
    if option.type != "json_schema":
        refuse_misplaced_schema(field, value, WHERE_A_SCHEMA_GOES)
        return None if option.type == "text" else ResponseFormat(field, "json_schema", ANY_OBJECT)
    if option.json_schema is None:
        raise refusal_of(field, f"{field} of the type json_schema needs the key json_schema. {WHERE_A_SCHEMA_GOES}")
    if option.json_schema.json_schema is not None:
        return ResponseFormat(field, "json_schema", option.json_schema.json_schema)

    # OpenAI lets a format have no schema. But then any other key is likely to be a part of one.
    for key, item in value["json_schema"].items():
        if key not in SCHEMA_LABELS and item is not None:
            found = f"{field}.json_schema has the key {key[:MAX_NAME_LENGTH]}, which would be ignored."
            raise refusal_of(field, f"{found} Put the schema under the key schema.")
    refuse_misplaced_schema(field, value | {"json_schema": None}, WHERE_A_SCHEMA_GOES)
    return ResponseFormat(field, "json_schema", ANY_OBJECT)


def _json_schema(field: str, value: object) -> ResponseFormat:
    """The peers also take a schema as JSON text."""
    if isinstance(value, str):
        if len(value) > MAX_GRAMMAR_BYTES:
            raise refusal_of(field, f"{field} may have at most {MAX_GRAMMAR_BYTES:,} bytes. Shorten it.")
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise refusal_of(field, f"{field} is not valid JSON: {error}.") from error
    return ResponseFormat(field, "json_schema", _checked(field, value, dict))


def _json_object(field: str, value: object) -> ResponseFormat | None:
    return ResponseFormat(field, "json_schema", ANY_OBJECT) if _checked(field, value, bool) else None


def _regex(field: str, value: object) -> ResponseFormat:
    return ResponseFormat(field, "regex", _checked(field, value, str))


def _choice(field: str, value: object) -> ResponseFormat:
    if isinstance(value, list) and not 0 < len(value) <= MAX_CHOICES:
        raise refusal_of(field, f"{field} takes 1 to {MAX_CHOICES:,} texts, not {len(value):,}.")
    choices = _checked(field, value, tuple[str, ...])
    lark = f"start: CHOICE\nCHOICE: {any_of(map(literal, choices))}"
    return ResponseFormat(field, "grammar", lark, is_translated=True)


def _grammar(field: str, value: object) -> ResponseFormat:
    """A grammar is in GBNF, which the peers call EBNF, if it defines `root ::=`. Otherwise it is in Lark."""
    text = _checked(field, value, str)
    if not GBNF_ROOT.search(text, endpos=MAX_GRAMMAR_BYTES):
        return ResponseFormat(field, "grammar", text)
    if len(text) > MAX_GBNF_LENGTH:
        raise refusal_of(field, f"{field} may have at most {MAX_GBNF_LENGTH:,} characters of GBNF. Write it in Lark.")
    try:
        return ResponseFormat(field, "grammar", gbnf_to_lark(text), is_translated=True)
    except Exception as error:  # the converter raises bare Exceptions
        raise refusal_of(field, f"{field} is not valid GBNF: {error}"[:MAX_ERROR_LENGTH] + ".") from error


def _structured_outputs(field: str, value: object) -> ResponseFormat | None:
    found = []
    for key, item in _checked(field, value, dict).items():
        place = f"{field}.{key[:MAX_NAME_LENGTH]}"
        if key not in STRUCTURED_OUTPUTS:
            require_neutral(place, item, [False])
        elif item is not None:
            found.append(STRUCTURED_OUTPUTS[key](place, item))
    return _only_one(found)


Reader = Callable[[str, object], ResponseFormat | None]  # given a field's name and its value

STRUCTURED_OUTPUTS: dict[str, Reader] = {
    "json": _json_schema,
    "json_object": _json_object,
    "regex": _regex,
    "choice": _choice,
    "grammar": _grammar,
}
PEERS_READERS: dict[str, Reader] = {
    # vLLM's, and its earlier ones
    "structured_outputs": _structured_outputs,
    "guided_json": _json_schema,
    "guided_regex": _regex,
    "guided_choice": _choice,
    "guided_grammar": _grammar,
    # SGLang's
    "json_schema": _json_schema,
    "regex": _regex,
    "ebnf": _grammar,
}
READERS = {"response_format": _response_format} | PEERS_READERS
