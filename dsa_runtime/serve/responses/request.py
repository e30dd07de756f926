"""Translates a Responses body into a `ChatRequest`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.serve.calls import SHARED, Call
from dsa_runtime.serve.chat_request import ChatRequest, ToolChoice, chat_call
from dsa_runtime.serve.fields import IGNORED, MAX_NAME_LENGTH, read_fields, require_neutral
from dsa_runtime.serve.formats import ANY_OBJECT, ResponseFormat, read_format
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.serve.responses.body import (
    AllowedTools,
    ForcedFunction,
    Function,
    FunctionCall,
    Message,
    Namespace,
    ReasoningItem,
    ResponsesBody,
    WebSearch,
)
from dsa_runtime.serve.validation import validate
from dsa_runtime.text.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Json, read_tools
from dsa_runtime.text.chat.transcript import Transcript, function_tool
from dsa_runtime.text.misplaced_schema import refuse_misplaced_schema

STORED = "previous_response_id", "conversation", "prompt"  # each names something that the server would have kept
# `store` has no effect, and the response says so. It is not refused, since it is on by default, and routers send it.
FIELDS = *SHARED, *ResponsesBody.model_fields, *STORED, "store", "truncation"
REPEATED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "tool_choice", "tools"}
LOGPROBS = "message.output_text.logprobs"
WHERE_A_SCHEMA_GOES = 'Send {"type": "json_schema", "name": ..., "schema": ...} as text.format.'


class FunctionName(NamedTuple):
    name: str
    namespace: str | None

    @property
    def for_model(self) -> str:
        """Chat formats know no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


@dataclass(frozen=True, kw_only=True)
class ResponsesCall(Call):
    function_names: dict[str, FunctionName]  # by the names that the model knows
    repeated_fields: Json  # of the body, which a response has too


def responses_call(body: bytes, inputs: InputProcessor, model: str) -> ResponsesCall:
    """A call to /v1/responses."""
    fields = read_fields(body, FIELDS, model)
    for name in STORED:
        if name in fields:
            message = f"{name} is not supported, since the server stores nothing. Send all items in input."
            raise Refusal(400, message, name, "unsupported_parameter")
    require_neutral("truncation", fields.get("truncation"), ["disabled"])
    _require_few_items(fields)
    given = validate(ResponsesBody, fields)
    if LOGPROBS in given.include:
        raise Refusal(400, f"include cannot have {LOGPROBS}. Use /v1/chat/completions for logprobs.", "include")
    if any(isinstance(tool, WebSearch) for tool in given.tools):
        fields[IGNORED].append("tools.web_search")

    functions = _functions(given)
    tools = [
        function_tool(name.for_model, function.description, function.parameters, function.strict)
        for name, function in functions.items()
    ]
    conversation = Conversation(_messages(given), read_tools(tools), given.chat_template_kwargs, given.reasoning.effort)
    wanted = read_format(fields, _response_format(given, fields.get("text", {})))
    request = ChatRequest(conversation, fields, _tool_choice(given), wanted, given.max_output_tokens)
    return ResponsesCall(
        **vars(chat_call(request, inputs)),
        function_names={name.for_model: name for name in functions},
        repeated_fields=given.model_dump(include=REPEATED) | {"text": {"format": _repeated_format(given)}},
    )


def _require_few_items(fields: Json) -> None:
    """Refuse long lists before each of their items is validated."""
    items = fields.get("input")
    if isinstance(items, list) and len(items) > MAX_MESSAGES:
        raise Refusal(400, f"input takes at most {MAX_MESSAGES:,} items, not {len(items):,}.", "input")
    tools = fields.get("tools")
    if isinstance(tools, list):
        members = [tool.get("tools") for tool in tools if isinstance(tool, dict)]
        if sum(len(functions) for functions in members if isinstance(functions, list)) > MAX_TOOLS:
            raise Refusal(400, f"The namespaces in tools may have at most {MAX_TOOLS:,} functions together.", "tools")


def _messages(given: ResponsesBody) -> list[Json]:
    transcript = Transcript()
    if given.instructions:
        transcript.add_text("system", given.instructions)
    for item in given.input:
        if isinstance(item, Message):
            for part in item.content:
                transcript.add_text("system" if item.role == "developer" else item.role, part.text)
        elif isinstance(item, ReasoningItem):
            for part in item.content or item.summary or ():
                transcript.add_reasoning(part.text)
        elif isinstance(item, FunctionCall):
            transcript.add_call(item.call_id, FunctionName(item.name, item.namespace).for_model, item.arguments)
        else:
            transcript.add_result(item.call_id, [part.text for part in item.output])
    messages = transcript.messages()
    if not messages:
        raise Refusal(400, "input is empty. Give at least one message.", "input")
    return messages


def _functions(given: ResponsesBody) -> dict[FunctionName, Function]:
    functions = {}
    taken = set()
    for name, function in _declared_functions(given):
        if name.for_model in taken:
            raise Refusal(400, f"Two tools are named {name.for_model[:MAX_NAME_LENGTH]}. Rename one.", "tools")
        taken.add(name.for_model)
        functions[name] = function
    return functions


def _declared_functions(given: ResponsesBody) -> Iterator[tuple[FunctionName, Function]]:
    for tool in given.tools:
        if isinstance(tool, Function):
            yield FunctionName(tool.name, None), tool
        elif isinstance(tool, Namespace):
            for function in tool.tools:
                yield FunctionName(function.name, tool.name), function


def _tool_choice(given: ResponsesBody) -> ToolChoice:
    option = given.tool_choice
    if isinstance(option, ForcedFunction):
        return ToolChoice.one_call_of(option.name)
    if isinstance(option, AllowedTools):
        return ToolChoice(option.mode, [tool.name for tool in option.tools], given.parallel_tool_calls)
    return ToolChoice(option, None, given.parallel_tool_calls)


def _response_format(given: ResponsesBody, text_field: Json) -> ResponseFormat | None:
    """`text_field` is `given.text` as it was sent, with its unknown keys."""
    wanted = given.text.format
    if wanted is None:
        refuse_misplaced_schema("text", text_field, WHERE_A_SCHEMA_GOES)
        return None
    if wanted.type != "json_schema":
        refuse_misplaced_schema("text.format", text_field["format"], WHERE_A_SCHEMA_GOES)
        return None if wanted.type == "text" else ResponseFormat("text.format", "json_schema", ANY_OBJECT)
    if wanted.json_schema is None:
        raise Refusal(400, f"text.format of the type json_schema needs the key schema. {WHERE_A_SCHEMA_GOES}", "text")
    return ResponseFormat("text.format", "json_schema", wanted.json_schema)


def _repeated_format(given: ResponsesBody) -> Json:
    wanted = given.text.format
    if wanted is None:
        return {"type": "text"}
    if wanted.type == "json_schema":
        return wanted.model_dump(by_alias=True)
    return {"type": wanted.type}
