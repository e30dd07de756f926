"""Translates a Messages body into a `ChatRequest`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.serve.calls import SHARED, Call
from dsa_runtime.serve.chat_request import ChatRequest, ToolChoice, chat_call, render
from dsa_runtime.serve.fields import read_fields
from dsa_runtime.serve.formats import ResponseFormat, read_format
from dsa_runtime.serve.messages.body import (
    MessagesBody,
    PromptBody,
    Text,
    Thinking,
    ToolAddition,
    ToolDefinition,
    ToolRemoval,
    ToolResult,
    ToolUse,
)
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.serve.validation import validate
from dsa_runtime.text.chat.conversation import Conversation, Json, read_tools
from dsa_runtime.text.chat.transcript import Transcript, function_tool
from dsa_runtime.text.misplaced_schema import refuse_misplaced_schema

HINTS = "cache_control", "context_management", "service_tier"  # on how Anthropic is to run a call; they do not apply
FIELDS = *SHARED, *MessagesBody.model_fields, *HINTS
MAX_COUNTED_CHARACTERS = 8_000_000
WHERE_A_SCHEMA_GOES = 'Send {"type": "json_schema", "schema": ...} as output_config.format.'
# Claude Code's first system block. It differs between conversations, so they could share no cached prefix.
BILLING_HEADER = "x-anthropic-billing-header:"


@dataclass(frozen=True, kw_only=True)
class MessagesCall(Call):
    shows_thinking: bool
    max_tokens: int  # as the caller gave it; the context may have room for fewer


def messages_call(body: bytes, inputs: InputProcessor, model: str) -> MessagesCall:
    """A call to /v1/messages."""
    fields = read_fields(body, FIELDS, model)
    given = validate(MessagesBody, fields)
    if given.stop_sequences:
        fields["stop"] = given.stop_sequences
    request = replace(_chat_request(given, fields), max_tokens=given.max_tokens, stops_at_full_context=True)
    return MessagesCall(
        **vars(chat_call(request, inputs)),
        shows_thinking=bool(request.conversation.variables["enable_thinking"]),
        max_tokens=given.max_tokens,
    )


def count_tokens(body: bytes, inputs: InputProcessor, model: str) -> Json:
    """The answer of /v1/messages/count_tokens. The prompt need not fit the context."""
    fields = read_fields(body, FIELDS, model)
    prompt = render(_chat_request(validate(PromptBody, fields), fields), inputs)
    if len(prompt.text) > MAX_COUNTED_CHARACTERS:
        raise Refusal(400, f"count_tokens takes a prompt of at most {MAX_COUNTED_CHARACTERS:,} characters.")
    assert inputs.tokenizer is not None
    return {"input_tokens": len(inputs.tokenizer.encode(prompt.text, special_tokens=False))}


def _chat_request(given: PromptBody, fields: Mapping[str, Any]) -> ChatRequest:
    if not given.messages:
        raise Refusal(400, "messages is empty. Give at least one.", "messages")
    messages = _messages(given)
    is_prefilled = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    conversation = Conversation(
        messages,
        _tools(given),
        variables={"enable_thinking": given.thinking.type != "disabled"} | given.chat_template_kwargs,
        reasoning_effort=given.output_config.effort,
        continue_final_message=is_prefilled,
    )
    if given.output_config.format is None:
        refuse_misplaced_schema("output_config", fields.get("output_config"), WHERE_A_SCHEMA_GOES)
    wanted = read_format(fields, _response_format(given))
    return ChatRequest(conversation, fields, _tool_choice(given), wanted, max_tokens=None)


def _messages(given: PromptBody) -> list[Json]:
    transcript = Transcript()
    for instruction in given.system:
        if instruction.text and not instruction.text.startswith(BILLING_HEADER):
            transcript.add_text("system", instruction.text)
    for message in given.messages:
        # Results must follow their calls at once, wherever the user's text stands.
        for block in sorted(message.content, key=lambda block: not isinstance(block, ToolResult)):
            if isinstance(block, Text):
                transcript.add_text(message.role, block.text)
            elif isinstance(block, Thinking):
                transcript.add_reasoning(block.thinking)
            elif isinstance(block, ToolUse):
                transcript.add_call(block.id, block.name, block.input)
            elif isinstance(block, ToolResult):
                transcript.add_result(block.tool_use_id, _result_texts(block))
    return transcript.messages()


def _result_texts(result: ToolResult) -> list[str]:
    texts = [part.text if isinstance(part, Text) else part.tool_name for part in result.content or ()]
    if result.is_error:  # no chat format has a mark for that
        return ["Error:", *texts]
    return texts


def _tools(given: PromptBody) -> tuple[Json, ...]:
    """The tools that are on offer at the conversation's end. Those with `defer_loading` are on offer from the start."""
    tools = {tool.name: tool for tool in given.tools}
    removed = set()
    for change in _tool_changes(given):
        if isinstance(change, ToolRemoval):
            removed.add(change.tool.name)
        elif isinstance(change.tool, ToolDefinition):
            tools[change.tool.definition.name] = change.tool.definition
            removed.discard(change.tool.definition.name)
        else:
            removed.discard(change.tool.name)
    offered = [tool for name, tool in tools.items() if name not in removed]
    return read_tools([function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in offered])


def _tool_changes(given: PromptBody) -> Iterable[ToolAddition | ToolRemoval]:
    for message in given.messages:
        for block in message.content:
            if isinstance(block, ToolAddition | ToolRemoval):
                yield block


def _tool_choice(given: PromptBody) -> ToolChoice:
    option = given.tool_choice
    allows_parallel_calls = not option.disable_parallel_tool_use
    if option.type == "any":
        return ToolChoice("required", None, allows_parallel_calls)
    if option.type == "tool":
        if option.name is None:
            raise Refusal(400, "tool_choice of the type tool needs a name.", "tool_choice")
        return ToolChoice.one_call_of(option.name)
    return ToolChoice(option.type, None, allows_parallel_calls)


def _response_format(given: PromptBody) -> ResponseFormat | None:
    if given.output_config.format is not None:
        return ResponseFormat("output_config.format", "json_schema", given.output_config.format.json_schema)
    if given.output_format is not None:
        return ResponseFormat("output_format", "json_schema", given.output_format.json_schema)
    return None
