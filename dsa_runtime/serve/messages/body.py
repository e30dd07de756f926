"""The parts of a Messages body that a model of text can serve."""

from typing import Annotated, Any, Literal

from pydantic import Field

from dsa_runtime.serve.calls import MAX_STOP_LENGTH, MAX_STOPS
from dsa_runtime.serve.validation import Items, JsonObject, Model, Parts, TokenCount, text_as_part
from dsa_runtime.text.chat.conversation import ReasoningEffort

BY_TYPE = Field(discriminator="type")


class Tool(Model):
    type: Literal["custom"] | None = None  # the other types are tools that Anthropic defines or runs
    name: str
    description: str | None = None
    input_schema: JsonObject
    strict: bool | None = None


class Text(Model):
    type: Literal["text"]
    text: str


class Thinking(Model):
    type: Literal["thinking"]
    thinking: str


class RedactedThinking(Model):
    """Another model's reasoning, which only Anthropic can read."""

    type: Literal["redacted_thinking"]


class ToolUse(Model):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class FoundTool(Model):
    """A tool that the client's own tool search has found."""

    type: Literal["tool_reference"]
    tool_name: str


class ToolResult(Model):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Parts[Annotated[Text | FoundTool, BY_TYPE]], text_as_part("text")] | None = None
    is_error: bool | None = None


class ToolReference(Model):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Model):
    type: Literal["tool_definition"]
    definition: Tool


class ToolAddition(Model):
    type: Literal["tool_addition"]
    tool: Annotated[ToolReference | ToolDefinition, BY_TYPE]


class ToolRemoval(Model):
    type: Literal["tool_removal"]
    tool: ToolReference


class UserMessage(Model):
    role: Literal["user"]
    content: Annotated[Parts[Annotated[Text | ToolResult, BY_TYPE]], text_as_part("text")]


class AssistantMessage(Model):
    role: Literal["assistant"]
    content: Annotated[Parts[Annotated[Text | Thinking | RedactedThinking | ToolUse, BY_TYPE]], text_as_part("text")]


class SystemMessage(Model):
    role: Literal["system"]
    content: Annotated[Parts[Annotated[Text | ToolAddition | ToolRemoval, BY_TYPE]], text_as_part("text")]


class ToolChoiceOption(Model):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOption(Model):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Model):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(Model):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class PromptBody(Model):
    """All that decides the prompt. It is the body of count_tokens."""

    messages: Items[Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]]
    system: Annotated[Parts[Text], text_as_part("text")] = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoiceOption = ToolChoiceOption()
    thinking: ThinkingOption = ThinkingOption(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class MessagesBody(PromptBody):
    max_tokens: TokenCount
    stop_sequences: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        default_factory=list, max_length=MAX_STOPS, fail_fast=True
    )
