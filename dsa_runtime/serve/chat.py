"""The route /v1/chat/completions: its body as a request, and the request's output as a choice."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from dsa_runtime.config.schema import Count, check
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.answers import LEAST_LOGPROB, Json, scored_tokens, token_text
from dsa_runtime.serve.calls import COMMON, Call, Refusal, make_call, read_fields, sampling_params
from dsa_runtime.serve.defaults import sampling_defaults
from dsa_runtime.serve.fields import require_neutral
from dsa_runtime.text.chat.conversation import Conversation, ReasoningEffort, read_messages, read_tools
from dsa_runtime.text.chat.events import (
    Arguments,
    CallEnd,
    CallStart,
    Content,
    Event,
    Reasoning,
    without_incomplete_call,
)
from dsa_runtime.text.tokenizer import Tokenizer

CHAT = (
    "messages",
    "max_completion_tokens",
    "top_logprobs",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "reasoning_effort",
    "continue_final_message",
    "add_generation_prompt",
)
Role = Literal["system", "user", "assistant", "tool"]


def _conversation(given: Mapping[str, Any]) -> Conversation:
    messages = read_messages(given.get("messages"))
    if not messages:
        raise Refusal(400, "messages is empty. Give at least one.", "messages")
    for number, message in enumerate(messages):
        check(f"messages[{number}].role", message["role"], Role)

    tool_choice = check("tool_choice", given.get("tool_choice", "auto"), Literal["auto", "none"])
    tools = read_tools(given.get("tools", ())) if tool_choice == "auto" else ()
    continues = check("continue_final_message", given.get("continue_final_message", False), bool)
    require_neutral("add_generation_prompt", given.get("add_generation_prompt"), [not continues])
    effort = given.get("reasoning_effort")
    if effort is not None:
        check("reasoning_effort", effort, ReasoningEffort)
    return Conversation(
        messages,
        tools,
        variables=check("chat_template_kwargs", given.get("chat_template_kwargs", {}), dict),
        reasoning_effort=effort,
        continue_final_message=continues,
    )


def _chat_max_tokens(given: Mapping[str, Any], default: int) -> int:
    for key in ("max_completion_tokens", "max_tokens"):
        if key in given:
            return check(key, given[key], Count)
    return default


def chat(body: bytes, inputs: InputProcessor, model: str) -> Call:
    """A call to /v1/chat/completions."""
    given = read_fields(body, (*COMMON, *CHAT), model)
    conversation = _conversation(given)
    tokenizer = inputs.tokenizer
    assert tokenizer is not None
    prompt = tokenizer.chat.render(conversation)
    tokens = tokenizer.encode(prompt.text, special_tokens=False, context=inputs.shapes.max_positions)

    room = max(inputs.max_context - len(tokens), 1)
    logprobs = {key: given[key] for key in ("logprobs", "top_logprobs") if key in given}
    params = sampling_params(sampling_defaults(inputs) | given, max_tokens=_chat_max_tokens(given, room), **logprobs)
    if params.top_logprobs and not params.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs=true.", "top_logprobs")
    call = make_call(given, [inputs.process(tokens, params)])
    return replace(call, thinking=prompt.in_reasoning, tools=conversation.tool_schemas)


class ChatChoice:
    """A choice of /v1/chat/completions."""

    NAMES = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: Call, number: int, results: OutputCollector, tokenizer: Tokenizer) -> None:
        self.results = results
        self.number = number
        self.stream = call.stream
        self.tokenizer = tokenizer
        self.parser = tokenizer.chat.parser(call.tools, in_reasoning=call.thinking)
        self.tool_calls = 0  # that have begun so far
        self.is_in_call = False

    def chunk(self, first: int, deltas: Sequence[Delta]) -> Json:
        """The chunk for the request's deltas from number `first` on."""
        finish_reason: str | None = deltas[-1].finish_reason
        events = self.parser.push("".join(delta.text for delta in deltas))
        if finish_reason:
            events += self.parser.finish(was_cut=finish_reason != "stop")
        if not self.stream:
            events = without_incomplete_call(events)
        message = self._message(events, is_first=first == 0)
        if finish_reason == "stop" and self.tool_calls and not self.is_in_call:
            finish_reason = "tool_calls"
        return {
            "index": self.number,
            "delta" if self.stream else "message": message,
            "logprobs": self._logprobs(first, deltas) if self.results.request.params.logprobs else None,
            "finish_reason": finish_reason,
        }

    def _message(self, events: Sequence[Event], is_first: bool) -> Json:
        message: Json = {"role": "assistant", "refusal": None} if is_first else {}
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        if content := "".join(event.text for event in events if isinstance(event, Content)):
            message["content"] = content
        if tool_calls := self._tool_calls(events):
            message["tool_calls"] = tool_calls
        if is_first:
            message.setdefault("content", None if self.tool_calls and not self.stream else "")
        return message

    def _tool_calls(self, events: Sequence[Event]) -> list[Json]:
        """One item for each call that the events begin or continue."""
        items = []
        for event in events:
            if isinstance(event, CallStart):
                items.append(self._begin_call(event.name))
            elif isinstance(event, Arguments):
                if not items:  # the call began in an earlier chunk
                    items.append({"index": self.tool_calls - 1, "function": {"arguments": ""}})
                items[-1]["function"]["arguments"] += event.text
            elif isinstance(event, CallEnd) and event.is_complete:
                self.is_in_call = False
        return items

    def _begin_call(self, name: str) -> Json:
        call: Json = {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }
        if self.stream:
            call["index"] = self.tool_calls
        self.tool_calls += 1
        self.is_in_call = True
        return call

    def _logprobs(self, first: int, deltas: Sequence[Delta]) -> Json:
        content = []
        for token, logprob, likeliest in scored_tokens(self.results, first, deltas):
            alternatives = [self._token(other, value) for other, value in likeliest.items()]
            content.append(self._token(token, logprob) | {"top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = self.tokenizer.bytes_of(token)
        return {"token": token_text(data), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}
