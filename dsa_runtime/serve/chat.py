"""The route /v1/chat/completions: its body as a `ChatRequest`, and each reply as a choice."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS
from dsa_runtime.config.schema import check
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.answers import LEAST_LOGPROB, ChoicesAnswer, scored_tokens, token_text
from dsa_runtime.serve.calls import COMMON, Call
from dsa_runtime.serve.chat_request import ChatRequest, ToolChoice, chat_call
from dsa_runtime.serve.fields import IGNORED, read_fields, require_neutral
from dsa_runtime.serve.formats import read_format
from dsa_runtime.serve.protocol import Json, new_id
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.serve.replies import Reply
from dsa_runtime.serve.validation import BY_KIND_OF_TOOL_CHOICE, Model, Parts, TokenCount, validate
from dsa_runtime.text.chat.conversation import Conversation, ReasoningEffort, read_messages, read_tools
from dsa_runtime.text.chat.events import Arguments, CallStart, Content, Event, Reasoning
from dsa_runtime.text.misplaced_schema import misplaced_key

Role = Literal["system", "user", "assistant", "tool"]


class NamedFunction(Model):
    name: str


class ForcedFunction(Model):
    type: Literal["function"]
    function: NamedFunction


class AllowedTools(Model):
    mode: Literal["auto", "required"]
    tools: Annotated[Parts[ForcedFunction], Field(min_length=1)]


class AllowedToolsChoice(Model):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoiceOption = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[ForcedFunction, Tag("type function")]
    | Annotated[AllowedToolsChoice, Tag("type allowed_tools")],
    BY_KIND_OF_TOOL_CHOICE,
]


class ChatBody(Model):
    """The fields of a chat completion, but for those that all routes share and those that the chat layer checks."""

    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tool_choice: ToolChoiceOption = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


FIELDS = *COMMON, *ChatBody.model_fields, "messages", "tools", "reasoning_effort"


def chat(body: bytes, inputs: InputProcessor, model: str) -> Call:
    """A call to /v1/chat/completions."""
    fields = read_fields(body, FIELDS, model)
    given = validate(ChatBody, fields)
    require_neutral("add_generation_prompt", given.add_generation_prompt, [not given.continue_final_message])
    if given.top_logprobs and not given.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs=true.", "top_logprobs")

    conversation = Conversation(
        _messages(fields.get("messages")),
        () if given.tool_choice == "none" else read_tools(fields.get("tools", ())),
        variables=given.chat_template_kwargs,
        reasoning_effort=_effort(fields.get("reasoning_effort")),
        continue_final_message=given.continue_final_message,
    )
    fields[IGNORED] += _misplaced_tool_keys(conversation.tools)
    request = ChatRequest(
        conversation,
        fields,
        _tool_choice(given),
        read_format(fields),
        max_tokens=given.max_completion_tokens or given.max_tokens,
        logprobs=given.logprobs,
        top_logprobs=given.top_logprobs,
    )
    return chat_call(request, inputs)


def _messages(given: object) -> list[Json]:
    messages = read_messages(given)
    if not messages:
        raise Refusal(400, "messages is empty. Give at least one.", "messages")
    for number, message in enumerate(messages):
        check(f"messages[{number}].role", message["role"], Role)
    return messages


def _misplaced_tool_keys(tools: Sequence[Json]) -> set[str]:
    """Keys that are meant to bind a tool's arguments, and do not. The template may still show them to the model."""
    names = set()
    for tool in tools:
        if tool.get("strict"):
            names.add("tools.strict")
        if key := misplaced_key(tool):
            names.add(f"tools.{key}")
        if (key := misplaced_key(tool["function"])) and not tool["function"].get("parameters"):
            names.add(f"tools.function.{key}")
    return names


def _effort(given: object) -> ReasoningEffort | None:
    return None if given is None else check("reasoning_effort", given, ReasoningEffort)


def _tool_choice(given: ChatBody) -> ToolChoice:
    option = given.tool_choice
    if isinstance(option, ForcedFunction):
        return ToolChoice.one_call_of(option.function.name)
    if isinstance(option, AllowedToolsChoice):
        names = [tool.function.name for tool in option.allowed_tools.tools]
        return ToolChoice(option.allowed_tools.mode, names, given.parallel_tool_calls)
    return ToolChoice(option, None, given.parallel_tool_calls)


class ChatChoice:
    """A choice of /v1/chat/completions."""

    def __init__(self, call: Call, number: int, results: OutputCollector) -> None:
        self.results = results
        self.number = number
        self.stream = call.stream
        self.reply = Reply(call, results)
        self.tool_calls = 0  # that have begun so far

    def chunk(self, first: int, deltas: Sequence[Delta]) -> Json:
        """The chunk for the request's deltas from number `first` on."""
        message = self._message(self.reply.read(deltas), is_first=first == 0)
        return {
            "index": self.number,
            "delta" if self.stream else "message": message,
            "logprobs": self._logprobs(first, deltas) if self.results.request.params.logprobs else None,
            "finish_reason": self.reply.ending,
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
        return items

    def _begin_call(self, name: str) -> Json:
        call: Json = {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}
        if self.stream:
            call["index"] = self.tool_calls
        self.tool_calls += 1
        return call

    def _logprobs(self, first: int, deltas: Sequence[Delta]) -> Json:
        content = []
        for token, logprob, likeliest in scored_tokens(self.results, first, deltas):
            alternatives = [self._token(other, value) for other, value in likeliest.items()]
            content.append(self._token(token, logprob) | {"top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        tokenizer = self.results.request.tokenizer
        assert tokenizer is not None
        data = tokenizer.bytes_of(token)
        return {"token": token_text(data), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}


class ChatAnswer(ChoicesAnswer):
    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, call: Call, collectors: Sequence[OutputCollector], model: str) -> None:
        super().__init__(call, collectors, model)
        self.choices = [ChatChoice(call, number, results) for number, results in enumerate(collectors)]

    def choice(self, number: int, first: int, deltas: Sequence[Delta]) -> Json:
        return self.choices[number].chunk(first, deltas)

    def usage(self) -> Json:
        reasoning_tokens = sum(choice.reply.reasoning_tokens for choice in self.choices)
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}
