"""A conversation, checked and in the one form that every chat format renders."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from pydantic_core import from_json

from dsa_runtime.config.schema import check
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.text.chat.markup import MAX_NAME

Json = dict[str, Any]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MAX_MESSAGES = 65_536
MAX_TOOLS = 4096


@dataclass(frozen=True)
class Conversation:
    """What the model is to reply to. Messages and tools come from `read_messages` and `read_tools`."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the format, such as `enable_thinking`
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False  # the reply goes on from the last message, which is the assistant's

    def __post_init__(self) -> None:
        if not self.messages:
            raise DsaError("messages is empty. Give at least one.")
        last = self.messages[-1]
        if self.continue_final_message and (last["role"] != "assistant" or last.get("tool_calls")):
            raise DsaError("continue_final_message needs a last message from the assistant, without tool calls.")

    @property
    def tool_schemas(self) -> dict[str, Mapping[str, Any]]:
        """The schema of each tool's parameters, by the tool's name."""
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}

    @property
    def all_variables(self) -> Json:
        """The variables, with those that `reasoning_effort` stands for where they are not given."""
        if self.reasoning_effort is None:
            return dict(self.variables)
        implied = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        return implied | dict(self.variables)


def read_messages(given: object) -> list[Json]:
    """Messages in OpenAI's form, as chat templates want them: content as text, and arguments as a mapping."""
    messages = []
    for number, message in enumerate(_objects("messages", given, MAX_MESSAGES)):
        with blame(f"messages[{number}]"):
            messages.append(_message(message))
    return _with_results_in_call_order(messages)


def read_tools(given: object) -> tuple[Json, ...]:
    """Function tools in OpenAI's form, checked."""
    tools = _objects("tools", given, MAX_TOOLS)
    for number, tool in enumerate(tools):
        with blame(f"tools[{number}]"):
            _check_tool(tool)
    return tools


def _with_results_in_call_order(messages: list[Json]) -> list[Json]:
    """Clients match a result to its call by id, but the model sees only their order."""
    ordered: list[Json] = []
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        neighbours = list(group)
        if is_result and ordered:
            places = {str(call.get("id")): place for place, call in enumerate(ordered[-1].get("tool_calls", ()))}
            if places.keys() == {str(result.get("tool_call_id")) for result in neighbours}:
                neighbours = _sorted_results(neighbours, places)
        ordered += neighbours
    return ordered


def _sorted_results(results: list[Json], places: Mapping[str, int]) -> list[Json]:
    if len(places) < len(results):  # the ids do not tell the calls apart
        return results
    return sorted(results, key=lambda result: places[str(result.get("tool_call_id"))])


def _objects(name: str, given: object, limit: int) -> tuple[Json, ...]:
    if isinstance(given, list | tuple) and len(given) > limit:
        raise DsaError(f"{name} takes at most {limit:,} items, and has {len(given):,}.")
    return check(name, given, tuple[dict, ...])


def _check_tool(tool: Json) -> None:
    check("type", tool.get("type"), Literal["function"])
    function = check("function", tool.get("function"), dict)
    parameters = check("parameters", function.get("parameters") or {}, dict)
    check("properties", parameters.get("properties") or {}, dict)
    name = check("function.name", function.get("name"), str)
    if not 0 < len(name) <= MAX_NAME or name != name.strip() or set(name) & set('<>"'):
        raise DsaError(f'function.name must have 1 to {MAX_NAME} characters, without <, >, " or space around them.')


def _message(given: Json) -> Json:
    message = {key: value for key, value in given.items() if value is not None}
    if check("role", given.get("role"), str) == "developer":
        message["role"] = "system"
    message["content"] = _content(given.get("content") or "")
    if "reasoning_content" in message or "reasoning" in message:  # clients and templates use either name
        reasoning = check("reasoning", message.get("reasoning_content") or message.get("reasoning", ""), str)
        message["reasoning_content"] = reasoning
        message["reasoning"] = reasoning
    if "tool_calls" in message:
        calls = _objects("tool_calls", message["tool_calls"], MAX_TOOLS)
        message["tool_calls"] = [_earlier_call(call) for call in calls]
    return message


def _content(content: object) -> str:
    """A message's content, which may come in parts, as one text."""
    if not isinstance(content, list):
        return check("content", content, str)
    texts = []
    for part in _objects("content", content, MAX_MESSAGES):
        kind = check("the type of a content part", part.get("type"), Literal["text", "refusal"])
        texts.append(check(kind, part.get(kind), str))
    return "".join(texts)


def _earlier_call(call: Json) -> Json:
    """A tool call in the conversation so far. Its arguments may be given as JSON or as a mapping."""
    function = check("tool_calls.function", call.get("function", call), dict)
    check("a tool call's name", function.get("name"), str)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    return call | {"function": function | {"arguments": check("a tool call's arguments", arguments, dict)}}


def _parse_arguments(text: str) -> object:
    """A client may send back a call that was cut short. Its arguments are read as far as they go."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError):
            return from_json(text.encode(), allow_partial="trailing-strings")
        raise DsaError(f"a tool call's arguments are not valid JSON: {error}.") from error
