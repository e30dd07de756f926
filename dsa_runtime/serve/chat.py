"""The route /v1/chat/completions: its body as a request, and the request's output as a choice."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from dsa_runtime.config.schema import Count, check
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.answers import LEAST_LOGPROB, Json, scored_tokens, token_text
from dsa_runtime.serve.calls import COMMON, Call, Refusal, make_call, read_fields, sampling_params
from dsa_runtime.serve.defaults import sampling_defaults
from dsa_runtime.serve.reply import THINK, Piece, ReplyParser
from dsa_runtime.text.tokenizer import Tokenizer

CHAT = "messages", "max_completion_tokens", "top_logprobs", "tools", "tool_choice", "chat_template_kwargs"


def _content(content: object) -> str:
    """A message's content, which may come in parts, as one text."""
    if not isinstance(content, list):
        return check("content", content, str)
    parts = check("content", content, tuple[dict, ...])
    for part in parts:
        check("the type of a content part", part.get("type"), Literal["text"])
    return "".join(check("text", part.get("text"), str) for part in parts)


def _earlier_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call in the conversation so far, with its arguments parsed from JSON."""
    function = check("tool_calls.function", call.get("function"), dict)
    try:
        arguments = json.loads(check("arguments", function.get("arguments") or "{}", str))
    except (ValueError, RecursionError) as error:
        raise DsaError(f"a tool call's arguments are not valid JSON: {error}.") from error
    return call | {"function": function | {"arguments": arguments}}


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """A message as chat templates want it: the content as text, and a tool call's arguments as a mapping."""
    role = check("role", given.get("role"), Literal["system", "developer", "user", "assistant", "tool"])
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = "system" if role == "developer" else role
    message["content"] = _content(given.get("content") or "")
    if "tool_calls" in message:
        calls = check("tool_calls", message["tool_calls"], tuple[dict, ...])
        message["tool_calls"] = tuple(map(_earlier_tool_call, calls))
    return message


def _tool_schemas(tools: tuple[dict[str, Any], ...]) -> dict[str, Mapping[str, Any]]:
    """The schema of each tool's parameters, by name."""
    schemas: dict[str, Mapping[str, Any]] = {}
    for number, tool in enumerate(tools):
        with blame(f"tools[{number}]"):
            check("type", tool.get("type"), Literal["function"])
            function = check("function", tool.get("function"), dict)
            if function.get("strict"):
                raise DsaError("strict is not supported, since nothing constrains decoding. Leave it out.")
            parameters = check("parameters", function.get("parameters") or {}, dict)
            check("properties", parameters.get("properties") or {}, dict)
            schemas[check("function.name", function.get("name"), str)] = parameters
    return schemas


def _chat_max_tokens(given: Mapping[str, Any], default: int) -> int:
    for key in ("max_completion_tokens", "max_tokens"):
        if key in given:
            return check(key, given[key], Count)
    return default


def chat(body: bytes, inputs: InputProcessor, model: str) -> Call:
    """A call to /v1/chat/completions."""
    given = read_fields(body, (*COMMON, *CHAT), model)
    messages = []
    for number, message in enumerate(check("messages", given.get("messages"), tuple[dict, ...])):
        with blame(f"messages[{number}]"):
            messages.append(_message(message))
    if not messages:
        raise Refusal(400, "messages is empty. Give at least one.", "messages")
    tools = check("tools", given.get("tools", ()), tuple[dict, ...])
    if check("tool_choice", given.get("tool_choice", "auto"), Literal["auto", "none"]) == "none":
        tools = ()
    schemas = _tool_schemas(tools)
    tokenizer = inputs.tokenizer
    assert tokenizer is not None
    variables = check("chat_template_kwargs", given.get("chat_template_kwargs", {}), dict)
    tokens = tokenizer.encode_chat(messages, tools, variables, inputs.shapes.max_positions)

    room = max(inputs.max_context - len(tokens), 1)
    logprobs = {key: given[key] for key in ("logprobs", "top_logprobs") if key in given}
    params = sampling_params(sampling_defaults(inputs) | given, max_tokens=_chat_max_tokens(given, room), **logprobs)
    if params.top_logprobs and not params.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs=true.", "top_logprobs")
    thinking = tokenizer.backend.decode(tokens[-16:], skip_special_tokens=False).rstrip().endswith(THINK)
    return replace(make_call(given, [inputs.process(tokens, params)]), thinking=thinking, tools=schemas)


class ChatChoice:
    """A choice of /v1/chat/completions."""

    NAMES = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: Call, number: int, results: OutputCollector, tokenizer: Tokenizer) -> None:
        self.results = results
        self.number = number
        self.stream = call.stream
        self.tokenizer = tokenizer
        self.parser = ReplyParser(call.thinking, call.tools)
        self.tool_calls = 0  # so far

    def chunk(self, first: int, deltas: Sequence[Delta]) -> Json:
        """The chunk for the request's deltas from number `first` on."""
        finish_reason: str | None = deltas[-1].finish_reason
        pieces = self.parser.push("".join(delta.text for delta in deltas))
        if finish_reason:
            pieces += self.parser.finish()
        message = self._message(pieces, is_first=first == 0)
        if finish_reason == "stop" and self.tool_calls:
            finish_reason = "tool_calls"
        return {
            "index": self.number,
            "delta" if self.stream else "message": message,
            "logprobs": self._logprobs(first, deltas) if self.results.request.params.logprobs else None,
            "finish_reason": finish_reason,
        }

    def _message(self, pieces: Sequence[Piece], is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        for piece in pieces:
            if piece.kind == "call":
                message.setdefault("tool_calls", []).append(self._tool_call(piece))
            else:
                key = "content" if piece.kind == "content" else "reasoning_content"
                message[key] = message.get(key, "") + piece.text
        if is_first:
            message.setdefault("content", None if self.tool_calls and not self.stream else "")
        return message

    def _tool_call(self, piece: Piece) -> Json:
        call: Json = {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.text},
        }
        if self.stream:
            call["index"] = self.tool_calls
        self.tool_calls += 1
        return call

    def _logprobs(self, first: int, deltas: Sequence[Delta]) -> Json:
        content = []
        for token, logprob, likeliest in scored_tokens(self.results, first, deltas):
            alternatives = [self._token(other, value) for other, value in likeliest.items()]
            content.append(self._token(token, logprob) | {"top_logprobs": alternatives})
        return {"content": content}

    def _token(self, token: int, logprob: float) -> Json:
        data = self.tokenizer.bytes_of(token)
        return {"token": token_text(data), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}
