"""The parts of a Responses body that a model of text can serve, on a server that stores nothing."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag, model_validator

from dsa_runtime.serve.validation import (
    BY_KIND_OF_TOOL_CHOICE,
    Items,
    JsonObject,
    Model,
    Parts,
    TokenCount,
    text_as_part,
)
from dsa_runtime.text.chat.conversation import ReasoningEffort
from dsa_runtime.text.misplaced_schema import refuse_misplaced_parameters

BY_TYPE = Field(discriminator="type")


class Text(Model):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class RefusalText(Model):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Texts = Annotated[Parts[Annotated[Text | RefusalText, BY_TYPE]], text_as_part("input_text")]


class Message(Model):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class ReasoningItem(Model):
    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None


class FunctionCall(Model):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class FunctionCallOutput(Model):
    type: Literal["function_call_output"]
    call_id: str
    output: Texts


def _with_type(item: object) -> object:
    """A message may leave out its type."""
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message"}
    return item


def _as_items(given: object) -> object:
    """Plain text is one message from the user."""
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


InputItem = Annotated[Message | ReasoningItem | FunctionCall | FunctionCallOutput, BY_TYPE, BeforeValidator(_with_type)]


class Function(Model):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_its_schema_in_place(cls, given: object) -> object:
        if isinstance(given, dict):
            refuse_misplaced_parameters(given)
        return given


class Namespace(Model):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Parts[Function]


class WebSearch(Model):
    """A tool that OpenAI would run. Codex offers it unasked, so it is left out and not refused."""

    type: Literal["web_search"]


class ForcedFunction(Model):
    type: Literal["function"]
    name: str


class AllowedTools(Model):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Parts[ForcedFunction], Field(min_length=1)]


ToolChoiceOption = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[ForcedFunction, Tag("type function")]
    | Annotated[AllowedTools, Tag("type allowed_tools")],
    BY_KIND_OF_TOOL_CHOICE,
]


class ReasoningOption(Model):
    effort: ReasoningEffort | None = None


class TextFormat(Model):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    json_schema: JsonObject | None = Field(alias="schema", default=None)


class TextOption(Model):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(Model):
    input: Annotated[Items[InputItem], BeforeValidator(_as_items)]
    instructions: str | None = None
    tools: Items[Annotated[Function | Namespace | WebSearch, BY_TYPE]] = Field(default_factory=list)
    tool_choice: ToolChoiceOption = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOption = ReasoningOption()
    text: TextOption = TextOption()
    max_output_tokens: TokenCount | None = None
    include: Parts[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
