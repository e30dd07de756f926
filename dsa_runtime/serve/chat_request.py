"""A request for a reply, in no protocol's terms. Each chat protocol translates its body into one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import TooLong
from dsa_runtime.serve.calls import Call, make_call, sampling_params
from dsa_runtime.serve.defaults import sampling_defaults
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.text.chat.conversation import Conversation, Json
from dsa_runtime.text.chat.format import ChatPrompt
from dsa_runtime.text.chat.reasoning import ReplyPhase


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may call tools, must call one, or must not."""

    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # with "required": the one tool that will do
    allows_parallel_calls: bool = True


@dataclass(frozen=True)
class ResponseFormat:
    """The demand that a reply's content be JSON."""

    field: str  # of the body, for errors to name
    schema: Json


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    fields: Mapping[str, Any]  # those that all routes share, such as SAMPLING and `stream`, from `read_fields`
    tool_choice: ToolChoice
    response_format: ResponseFormat | None
    max_tokens: int | None  # None for the rest of the context
    stops_at_full_context: bool = False  # if `max_tokens` exceeds the room that is left, which is otherwise refused
    logprobs: bool = False
    top_logprobs: int = 0


def render(request: ChatRequest, inputs: InputProcessor) -> ChatPrompt:
    assert inputs.tokenizer is not None
    return inputs.tokenizer.chat.render(_as_the_model_sees_it(request))


def chat_call(request: ChatRequest, inputs: InputProcessor) -> Call:
    """The engine's requests for a reply."""
    _refuse_constraints(request)
    prompt = render(request, inputs)
    assert inputs.tokenizer is not None
    tokens = inputs.tokenizer.encode(prompt.text, special_tokens=False, context=inputs.shapes.max_positions)

    params = sampling_params(
        sampling_defaults(inputs) | dict(request.fields),
        max_tokens=_max_tokens(request, len(tokens), inputs.max_context),
        logprobs=request.logprobs,
        top_logprobs=request.top_logprobs,
    )
    phase = ReplyPhase.REASONING if prompt.in_reasoning else ReplyPhase.START
    engine_request = inputs.process(tokens, params, reply_phase=phase)
    return replace(
        make_call(request.fields, [engine_request]),
        tools=_as_the_model_sees_it(request).tool_schemas,
        allows_parallel_calls=request.tool_choice.allows_parallel_calls,
    )


def _refuse_constraints(request: ChatRequest) -> None:
    """Refuse all that only constrained decoding could promise."""
    if request.response_format is not None:
        field = request.response_format.field
        raise Refusal(400, f"{field} is not supported. Leave it out.", field, "unsupported_parameter")
    if request.tool_choice.mode == "required":
        message = "tool_choice must be auto or none, since nothing can force a call."
        raise Refusal(400, message, "tool_choice", "unsupported_parameter")
    for tool in _as_the_model_sees_it(request).tools:
        if tool["function"].get("strict"):
            message = "A tool's strict is not supported, since nothing constrains decoding. Leave it out."
            raise Refusal(400, message, "tools", "unsupported_parameter")


def _as_the_model_sees_it(request: ChatRequest) -> Conversation:
    """A model that must not call tools is told of none."""
    if request.tool_choice.mode == "none":
        return replace(request.conversation, tools=())
    return request.conversation


def _max_tokens(request: ChatRequest, prompt_length: int, context: int) -> int:
    room = context - prompt_length
    if room < 1:
        cause = f"prompt is too long: {prompt_length} tokens > {context - 1} maximum"  # in Anthropic's words
        raise TooLong(f"The request can never fit: its {cause}. Shorten the conversation.")
    if request.max_tokens is None:
        return room
    if request.stops_at_full_context:
        return min(request.max_tokens, room)
    return request.max_tokens
