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
ASKS = {
    "JSON": 'Answer with one JSON object and nothing else. Give it the keys "city" and "country", for {}.',
    "tool calls": "Use the tool to find today's weather in {}.",
}


def _names_a_city(text: object) -> bool:
    try:
        return isinstance(json.loads(re.sub(r"^\s*```(json)?|```\s*$", "", str(text)))["city"], str)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


async def is_valid(session: Session, kind: str, city: str, max_tokens: int) -> bool:
    body: Json = {"messages": [{"role": "user", "content": ASKS[kind].format(city)}], "max_tokens": max_tokens}
    try:
        choice = await session.complete(
            "chat/completions", body | {"temperature": 0} | ({} if kind == "JSON" else {"tools": [TOOL]})
        )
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
    """A control that breaks the protocol is no measure, and one that gives nothing valid shows no loss."""
    a, b = ([fault for trial in arm for fault in trial["faults"]] for arm in zip(*pairs, strict=True))
    gates = [Gate("protocol", "pass", "every answer is complete")]
    if a or b:
        gates = [Gate("protocol", "open" if a else "fail", f"{'a' if a else 'b'}: {(a or b)[0]}; {len(a or b)} in all")]
    for kind in ASKS:
        before, after = (trial["valid"][kind] for trial in pairs[0])
        detail = f"{before} of a's {len(CITIES)} answers are valid, and {after} of b's"
        lost = before - after  # one may be a near-tie that rounding flipped
        gates.append(
            Gate(kind, "fail" if lost > 1 else "open" if lost == 1 else "pass" if before else NOT_MEASURED, detail)
        )
    return gates
