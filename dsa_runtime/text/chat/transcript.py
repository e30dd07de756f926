"""Builds messages from protocols that send a turn in several pieces."""

from dataclasses import dataclass, field
from typing import Literal

from dsa_runtime.text.chat.conversation import Json, read_messages

PARAGRAPH_BREAK = "\n\n"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str | None = None

    def message(self) -> Json:
        separator = "" if self.role == "assistant" else PARAGRAPH_BREAK  # a reply's pieces were one text
        return {
            "role": self.role,
            "content": separator.join(self.texts),
            "reasoning": "".join(self.reasoning) or None,
            "tool_calls": self.tool_calls or None,
            "tool_call_id": self.tool_call_id,
        }


class Transcript:
    """A conversation's messages so far. Neighbouring pieces of one role make one message."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: Literal["system", "user", "assistant"], text: str) -> None:
        self._turn_of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        self._turn_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").tool_calls.append(call)

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._turns.append(_Turn("tool", texts, tool_call_id=call_id))

    def messages(self) -> list[Json]:
        return read_messages([turn.message() for turn in self._turns])

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool in the form that `read_tools` takes."""
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}
