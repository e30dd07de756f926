"""Gates for servers: is what they send well formed?"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dsa_runtime.tools.ab.client import Json, Session, Unanswered
from dsa_runtime.tools.ab.outputs import NOT_MEASURED, Gate

CITIES = "Lisbon", "Nairobi", "Osaka", "Quito"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": PARAMETERS}}
QUESTIONS = {
    "JSON": 'Answer with one JSON object and nothing else. Give it the keys "city" and "country", for {}.',
    "tool calls": "Use the tool to find today's weather in {}.",
}


def _names_a_city(text: object) -> bool:
    """Whether `text` is a JSON object with a city, perhaps inside a Markdown code fence."""
    try:
        return isinstance(json.loads(re.sub(r"^\s*```(json)?|```\s*$", "", str(text)))["city"], str)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


async def count_valid(session: Session, max_tokens: int) -> dict[str, int]:
    """Ask each kind of question about every city, and count the valid answers by kind."""
    return {kind: sum([await _is_valid(session, kind, city, max_tokens) for city in CITIES]) for kind in QUESTIONS}


async def _is_valid(session: Session, kind: str, city: str, max_tokens: int) -> bool:
    messages = [{"role": "user", "content": QUESTIONS[kind].format(city)}]
    body: Json = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    if kind == "tool calls":
        body["tools"] = [TOOL]
    try:
        choice = await session.complete("chat/completions", body)
    except Unanswered:
        return False
    with session.reading("chat/completions"):
        if kind == "JSON":
            return _names_a_city(choice["message"]["content"])
        calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
        return bool(calls) and all(
            call["name"] == "weather" and isinstance(call["arguments"], str) and _names_a_city(call["arguments"])
            for call in calls
        )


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
