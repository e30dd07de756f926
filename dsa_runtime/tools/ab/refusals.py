"""The gate on refusals: does the candidate take every kind of request that the control takes?"""

from collections.abc import Mapping

from dsa_runtime.tools.ab.client import Json, Session, Unanswered
from dsa_runtime.tools.ab.outputs import Gate
from dsa_runtime.tools.ab.validity import CITY_FORMAT, NAMED_TOOL, TOOL, WEATHER

QUESTION = {"role": "user", "content": "What is the weather in Lisbon? Answer in JSON."}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Lisbon"}'}}
TOOL_ROUND_TRIP = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Sunny"},
]
# What SDKs, agents, routers and evaluation harnesses send. Each stands alone, so that a refusal names its cause.
CHAT_FIELDS: dict[str, Json] = {
    "chat": {},
    "a system message": {"messages": [{"role": "system", "content": "Be brief."}, QUESTION]},
    "content in parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION["content"]}]}]},
    "sampling": {"temperature": 0.7, "top_p": 0.95, "seed": 1},
    "penalties": {"frequency_penalty": 0.1, "presence_penalty": 0.1},
    "logit_bias": {"logit_bias": {"100": -1}},
    "stop strings": {"stop": ["Observation:"]},
    "n=2": {"n": 2, "temperature": 1},
    "top_logprobs": {"logprobs": True, "top_logprobs": 2},
    "reasoning_effort": {"reasoning_effort": "low"},
    "a router's defaults": {"no_stop_trim": False, "skip_special_tokens": True, "separate_reasoning": True},
    "JSON mode": {"response_format": {"type": "json_object"}},
    "a JSON schema": {"response_format": CITY_FORMAT},
    "tools": {"tools": [TOOL]},
    "a tool's result": {"tools": [TOOL], "messages": TOOL_ROUND_TRIP},
    "a strict tool": {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]},
    "a required tool": {"tools": [TOOL], "tool_choice": "required"},
    "a named tool": {"tools": [TOOL], "tool_choice": NAMED_TOOL},
    "parallel_tool_calls=false": {"tools": [TOOL], "parallel_tool_calls": False},
}
COMPLETION_FIELDS: dict[str, Json] = {
    "several prompts": {"prompt": ["import", "def"]},
    "token ids": {"prompt": [100, 101]},
    "a prompt's logprobs": {"prompt": "import os", "echo": True, "logprobs": 1},
}


async def find_refusals(session: Session, max_tokens: int) -> dict[str, str]:
    """Send each kind of request once. Returns the server's error for each kind that it does not answer."""
    requests = {kind: ("chat/completions", {"messages": [QUESTION]} | fields) for kind, fields in CHAT_FIELDS.items()}
    requests |= {kind: ("completions", fields) for kind, fields in COMPLETION_FIELDS.items()}
    errors = {}
    for kind, (route, body) in requests.items():
        try:
            await session.call("POST", route, body | {"max_tokens": max_tokens})
        except Unanswered as error:
            errors[kind] = str(error)
    return errors


def refusals_gate(a_errors: Mapping[str, str], b_errors: Mapping[str, str]) -> Gate:
    """It fails if the candidate refuses what the control takes. What both refuse is named, but is no loss."""
    lost = [kind for kind in b_errors if kind not in a_errors]
    if lost:
        return Gate("refusals", "fail", f"b alone refuses {', '.join(lost)}; {b_errors[lost[0]]}")
    if b_errors:
        return Gate("refusals", "pass", f"both refuse {', '.join(b_errors)}")
    return Gate("refusals", "pass", f"b takes all {len(CHAT_FIELDS) + len(COMPLETION_FIELDS)} kinds of request")
