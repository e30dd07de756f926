"""The fields of a JSON body: which are read, which are refused, which are ignored, and how large each may be.

Routers and clients send fields of their own, so an unknown field is no mistake. But one that is known to ask for a
result that we cannot give is refused, since ignoring it would answer a different question.
"""

import json
import logging
from collections.abc import Iterable
from typing import Any

from dsa_runtime.config.schema import check
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.text.chat.conversation import MAX_MESSAGES, MAX_TOOLS

log = logging.getLogger(__name__)

MAX_PUNCTUATION = 3_000_000  # commas and opening brackets; they bound the parser's time, during which it holds the GIL
MAX_BRACKETS = 500_000  # opening ones; a list or an object costs the parser far more than a number does
MAX_FIELDS = 256
MAX_NAME_LENGTH = 100  # of a caller's name for something, where an error or the log quotes it
MAX_LOGGED_NAMES = 256
# The most items of a list or a mapping, or characters of a text.
MAX_LENGTHS = {
    "cache_salt": 1024,
    "chat_template_kwargs": 256,
    "messages": MAX_MESSAGES,
    "metadata": 256,
    "stop_token_ids": 1024,
    "stream_options": 256,
    "structured_outputs": 256,
    "tools": MAX_TOOLS,
}

IGNORED = "ignored fields"  # the key under which `read_fields` lists their names
LABELS = "user", "safety_identifier", "prompt_cache_key", "metadata"  # they change no answer, so they are not logged
# Fields that are refused unless a route reads them. Each has the values that ask for nothing, as null always does.
UNSUPPORTED: dict[str, list[object]] = {
    # OpenAI's
    "audio": [],
    "background": [False],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none"],
    "functions": [[]],
    "max_completion_tokens": [],
    "modalities": [["text"]],
    "moderation": [],
    "n": [1],
    "reasoning_effort": [],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
    # Anthropic's
    "container": [],
    "mcp_servers": [[]],
    # vLLM's and SGLang's
    "add_generation_prompt": [True],
    "add_special_tokens": [False],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "chat_template": [],
    "continue_final_message": [False],
    "custom_logit_processor": [],
    "documents": [[]],
    "guided_whitespace_pattern": [],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "kv_transfer_params": [{}],
    "logits_processors": [[]],
    "lora_path": [],
    "no_stop_trim": [False],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "return_hidden_states": [False],
    "return_routed_experts": [False],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "sampling_seed": [],
    "separate_reasoning": [True],
    "skip_special_tokens": [True],
    "stop_regex": [[]],
    "structural_tag": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
}


class IgnoredFieldLog:
    """Logs the name of each ignored field once. Callers choose the names, so it stops after MAX_LOGGED_NAMES."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._logged and len(self._logged) < MAX_LOGGED_NAMES:
                self._logged.add(name)
                log.warning("Requests have the unknown field %a, which is ignored.", name)


def read_fields(body: bytes, known: tuple[str, ...], model: str) -> dict[str, Any]:
    """The `known` fields of a body that are not null, and under IGNORED the names of the unknown ones."""
    given = {name: value for name, value in _parse(body).items() if value is not None}
    fields: dict[str, Any] = {IGNORED: []}
    for name, value in given.items():
        if name in known:
            _require_length(name, value)
            fields[name] = value
        elif name in UNSUPPORTED:
            require_neutral(name, value, UNSUPPORTED[name])
        elif name not in LABELS:
            fields[IGNORED].append(name[:MAX_NAME_LENGTH])

    require_served_model(check("model", given.get("model", model), str), model)
    return fields


def require_served_model(wanted: str, served: str) -> None:
    if wanted != served:
        message = f"The model {wanted[:MAX_NAME_LENGTH]} is not served here; {served} is."
        raise Refusal(404, message, "model", "model_not_found")


def require_neutral(name: str, value: object, neutral_values: list[object]) -> None:
    """Refuse a field that we do not support, unless its value asks for nothing."""
    if value is None or value in neutral_values:
        return
    remedy = "Leave it out"
    if neutral_values:
        remedy += f", or set it to {json.dumps(neutral_values[0])}"
    raise Refusal(400, f"{name} is not supported. {remedy}.", name, "unsupported_parameter")


def _parse(body: bytes) -> dict[str, Any]:
    brackets = body.count(b"[") + body.count(b"{")
    if brackets + body.count(b",") > MAX_PUNCTUATION:
        raise Refusal(400, f"The body may hold at most {MAX_PUNCTUATION:,} commas and opening brackets. Send less.")
    if brackets > MAX_BRACKETS:
        raise Refusal(400, f"The body may hold at most {MAX_BRACKETS:,} opening brackets. Send less.")
    try:
        parsed = json.loads(body, parse_float=_parse_float, object_hook=_keep_object)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from error
    if isinstance(parsed, dict) and len(parsed) > MAX_FIELDS:
        raise Refusal(400, f"The body may have at most {MAX_FIELDS} fields.")
    return check("The body", parsed, dict)


def _parse_float(text: str) -> float:
    """Floats are the slowest values to parse. Between calls of a Python function, other threads get the GIL."""
    return float(text)


def _keep_object(value: dict[str, Any]) -> dict[str, Any]:
    """It does nothing, but like `_parse_float` it lets other threads get the GIL."""
    return value


def _require_length(name: str, value: object) -> None:
    limit = MAX_LENGTHS.get(name)
    if limit is not None and isinstance(value, str | list | dict) and len(value) > limit:
        unit = "characters" if isinstance(value, str) else "items"
        raise Refusal(400, f"{name} takes at most {limit:,} {unit}, not {len(value):,}.", name)
