"""Gates for servers: is what they send well formed?"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dsa_runtime.tools.ab.client import Json, Session, Unanswered
from dsa_runtime.tools.ab.outputs import NOT_MEASURED, Gate

CITIES = "Lisbon", "Nairobi", "Osaka", "Quito"
STREAMED_CITIES = "Osaka", "Quito"
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": list(CITIES)}},
    "required": ["city"],
    "additionalProperties": False,
}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "strict": True, "schema": CITY_SCHEMA}}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY_SCHEMA}
TOOL = {"type": "function", "function": WEATHER}
NAMED_TOOL = {"type": "function", "function": {"name": "weather"}}


class Question(NamedTuple):
    """A chat request that is sent for each city, and the test of its answer."""

    text: str  # with {} for the city
    fields: Json  # the rest of the body
    is_valid: Callable[[Json], bool]  # given the answer's message


def _parsed(text: object) -> Any:
    """The value of a JSON text, or None if it is not one."""
    try:
        return json.loads(text) if isinstance(text, str) else None
    except (ValueError, RecursionError):
        return None


def _names_a_city(text: object) -> bool:
    value = _parsed(text)
    return isinstance(value, dict) and isinstance(value.get("city"), str)


def _is_json(message: Json) -> bool:
    """Whether the content is a JSON object with a city, perhaps inside a Markdown code fence."""
    return _names_a_city(re.sub(r"^\s*```(json)?|```\s*$", "", str(message["content"])))


def _fits_the_schema(message: Json) -> bool:
    return _parsed(message["content"]) in [{"city": city} for city in CITIES]


def _calls_the_tool(message: Json) -> bool:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return bool(calls) and all(call["name"] == "weather" and _names_a_city(call["arguments"]) for call in calls)


# A model would answer this in prose, so a server that ignores a constraint gives no valid answer.
GREETING = "Greet a visitor from {}."
QUESTIONS = {
    "JSON": Question(
        'Answer with one JSON object and nothing else. Give it the keys "city" and "country", for {}.', {}, _is_json
    ),
    "tool calls": Question("Use the tool to find today's weather in {}.", {"tools": [TOOL]}, _calls_the_tool),
    "structured output": Question(GREETING, {"response_format": CITY_FORMAT}, _fits_the_schema),
    "required tool": Question(GREETING, {"tools": [TOOL], "tool_choice": "required"}, _calls_the_tool),
    "named tool": Question(GREETING, {"tools": [TOOL], "tool_choice": NAMED_TOOL}, _calls_the_tool),
}


async def count_valid(session: Session, max_tokens: int) -> dict[str, int]:
    """Ask each kind of question about every city, and count the valid answers by kind."""
    counts = {}
    for kind, question in QUESTIONS.items():
        counts[kind] = sum([await _is_answered(session, question, city, max_tokens) for city in CITIES])
    return counts


async def _is_answered(session: Session, question: Question, city: str, max_tokens: int) -> bool:
    messages = [{"role": "user", "content": question.text.format(city)}]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **question.fields}
    try:
        if city in STREAMED_CITIES:
            choice = await session.stream_chat(body)
        else:
            choice = await session.complete("chat/completions", body)
    except Unanswered:
        return False
    with session.reading("chat/completions"):
        return question.is_valid(choice["message"])


def judge_validity(pairs: Sequence[Sequence[Mapping[str, Any]]]) -> list[Gate]:
    """The gate on the protocol, and one for each kind of question."""
    a_faults = [fault for a, _ in pairs for fault in a["faults"]]
    b_faults = [fault for _, b in pairs for fault in b["faults"]]
    a, b = pairs[0]
    answer_gates = [_answers_gate(kind, a["valid"][kind], b["valid"][kind]) for kind in QUESTIONS]
    return [_protocol_gate(a_faults, b_faults), *answer_gates]


def _protocol_gate(a_faults: Sequence[str], b_faults: Sequence[str]) -> Gate:
    if a_faults:  # a control that breaks the protocol is no measure for the candidate
        return Gate("protocol", "open", f"a: {a_faults[0]}; {len(a_faults)} in all")
    if b_faults:
        return Gate("protocol", "fail", f"b: {b_faults[0]}; {len(b_faults)} in all")
    return Gate("protocol", "pass", "every answer is complete")


def _answers_gate(kind: str, a_valid: int, b_valid: int) -> Gate:
    detail = f"{a_valid} of a's {len(CITIES)} answers are valid, and {b_valid} of b's"
    lost = a_valid - b_valid
    if lost > 1:
        return Gate(kind, "fail", detail)
    if lost == 1:  # it may be a near-tie that rounding flipped
        return Gate(kind, "open", detail)
    if a_valid == 0:  # so no loss could show
        return Gate(kind, NOT_MEASURED, detail)
    return Gate(kind, "pass", detail)
