"""A request for a reply, in no protocol's terms. Each chat protocol translates its body into one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import DsaError, TooLong
from dsa_runtime.serve.calls import Call, make_call, sampling_params
from dsa_runtime.serve.defaults import sampling_defaults
from dsa_runtime.serve.fields import MAX_NAME_LENGTH
from dsa_runtime.serve.formats import ResponseFormat, format_settings, grammar_blamed_on, refusal_of
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.text.chat.conversation import Conversation, Json
from dsa_runtime.text.chat.format import ChatPrompt
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.chat.tool_grammar import CallDemand, ToolGrammar, tool_grammar


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may call tools, must call one, or must not."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # of the tools that it may call, if not all. It is told of all even so
    allows_parallel_calls: bool = True

    @classmethod
    def one_call_of(cls, name: str) -> "ToolChoice":
        return cls("required", [name], allows_parallel_calls=False)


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
    """The engine's requests for a reply. It waits for their grammar to compile, so keep it off the event loop."""
    demand = _call_demand(request)
    prompt = render(request, inputs)
    assert inputs.tokenizer is not None
    tokens = inputs.tokenizer.encode(prompt.text, special_tokens=False, context=inputs.shapes.max_positions)
    max_tokens = _max_tokens(request, len(tokens), inputs.max_context)

    wanted = request.response_format
    grammar = None
    if demand is not None:
        grammar = _tool_grammar(request, demand, prompt, inputs)
        wanted = ResponseFormat("tools", "grammar", grammar.lark, is_translated=True)

    params = sampling_params(
        sampling_defaults(inputs) | dict(request.fields),
        max_tokens=max_tokens,
        logprobs=request.logprobs,
        top_logprobs=request.top_logprobs,
        **format_settings(wanted),
    )
    with grammar_blamed_on(wanted):
        engine_request = inputs.process(tokens, params, reply_phase=_first_phase(request, prompt))
    return replace(
        make_call(request.fields, [engine_request]),
        tools=_as_the_model_sees_it(request).tool_schemas,
        tool_grammar=grammar,
    )


def _call_demand(request: ChatRequest) -> CallDemand | None:
    """What a grammar must enforce of the tool calls, or None if they are free or the model is told of no tools."""
    choice = request.tool_choice
    tools = _callable_tools(request)
    is_forced = choice.mode == "required"
    if not tools:
        if is_forced:
            raise Refusal(400, "tool_choice forces a call, but there are no tools. Give at least one.", "tool_choice")
        return None

    content_schema = None
    if (wanted := request.response_format) is not None:
        if wanted.setting != "json_schema":
            raise refusal_of(wanted.field, f"{wanted.field} cannot be used with tools; only a JSON schema can.")
        if not is_forced:
            content_schema = wanted.value

    has_strict_tool = any(tool["function"].get("strict") for tool in tools)
    is_restricted = choice.names is not None or not choice.allows_parallel_calls
    if is_forced or is_restricted or has_strict_tool or content_schema is not None:
        return CallDemand(tools, is_forced, choice.allows_parallel_calls, content_schema)
    return None


def _callable_tools(request: ChatRequest) -> Sequence[Json]:
    tools = _as_the_model_sees_it(request).tools
    names = request.tool_choice.names
    if names is None:
        return tools
    by_name = {tool["function"]["name"]: tool for tool in tools}
    for name in names:
        if name not in by_name:
            raise Refusal(400, f"tool_choice names {name[:MAX_NAME_LENGTH]}, which is not in tools.", "tool_choice")
    return [by_name[name] for name in names]


def _tool_grammar(request: ChatRequest, demand: CallDemand, prompt: ChatPrompt, inputs: InputProcessor) -> ToolGrammar:
    if demand.content_schema is not None:
        with grammar_blamed_on(request.response_format):  # it is tried alone, so that its faults are not the tools'
            inputs.compile_grammar(SamplingParams(json_schema=demand.content_schema))

    assert inputs.tokenizer is not None
    try:
        return tool_grammar(demand, inputs.tokenizer.chat.markup, prompt.in_reasoning, inputs.compile_grammar)
    except DsaError as error:
        raise Refusal(400, str(error), "tools") from error


def _first_phase(request: ChatRequest, prompt: ChatPrompt) -> ReplyPhase:
    """Unless the prompt has opened the reasoning, a format or a forced call leaves no room for it."""
    if prompt.in_reasoning:
        return ReplyPhase.REASONING
    if request.response_format is not None or request.tool_choice.mode == "required":
        return ReplyPhase.CONTENT
    return ReplyPhase.START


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
