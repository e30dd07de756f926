"""Splits GLM's replies into reasoning, content and tool calls. The result does not depend on where the text is cut.

<think>why</think>text<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
NAME = re.compile(r"\s*([^\s<>]+)\s*")
ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)


class Piece(NamedTuple):
    """Some reasoning, some content, or one whole tool call."""

    kind: Literal["reasoning", "content", "call"]
    text: str  # of a call, its arguments as JSON
    name: str = ""  # of the tool that is called


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _json_types(schema: Any, root: Mapping[str, Any]) -> list[Any]:
    """The JSON types that a schema allows, through its alternatives and its references into `root`."""
    types = []
    unvisited = [schema]
    visited = set()
    while unvisited:
        schema = unvisited.pop()
        if not isinstance(schema, Mapping) or id(schema) in visited:
            continue
        visited.add(id(schema))
        types += _listed(schema.get("type")) + _types_of_constants(schema)
        for key in ("anyOf", "oneOf", "allOf"):
            unvisited += _listed(schema.get(key))
        reference = str(schema.get("$ref"))
        if reference.startswith("#/"):
            with suppress(LookupError, TypeError):
                unvisited.append(reduce(getitem, reference.split("/")[1:], root))
    return types


def _types_of_constants(schema: Mapping[str, Any]) -> list[str]:
    """Whether a schema's `enum` and `const` hold a "string" and a "null". No other type changes how text is read."""
    constants = list(_listed(schema.get("enum", [])))
    if "const" in schema:
        constants.append(schema["const"])
    return ["null" if value is None else "string" for value in constants if isinstance(value, str | None)]


def _argument_value(text: str, types: list[Any]) -> Any:
    """An argument's value. The model writes strings bare and all else as JSON, so only the schema tells "1" from 1."""
    is_null = text == "null" and "null" in types
    if "string" in types and not is_null:
        return text
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which are not JSON
    except (ValueError, RecursionError):
        return text
    return value


class ReplyParser:
    """Parses one reply as its text arrives. Text whose meaning is not yet certain is held back."""

    def __init__(self, thinking: bool, tools: Mapping[str, Mapping[str, Any]]) -> None:
        """`thinking` says that the prompt has opened <think>.

        `tools` has the schema of each tool's parameters, by name. If there are none, a call's markup is plain content.
        """
        self.tools = tools
        self.state: Literal["start", "reasoning", "content", "call"] = "reasoning" if thinking else "start"
        self.held = ""
        self.has_called = False

    def push(self, text: str) -> list[Piece]:
        """Take more text, and return the pieces that it makes certain."""
        self.held += text
        return [piece for piece in self._pieces() if piece.text]

    def finish(self) -> list[Piece]:
        """End the reply, and return what was held back. A call that was cut short is content."""
        if self.state == "reasoning" and END_CALL in self.held:  # the model may call without closing its reasoning
            self.state = "content"
        pieces = self.push("")
        rest = self.held
        self.held = ""
        is_space_after_calls = self.has_called and self.state == "content" and rest.isspace()
        if rest and not is_space_after_calls:
            pieces.append(Piece("reasoning" if self.state == "reasoning" else "content", rest))
        return pieces

    def _pieces(self) -> Iterator[Piece]:
        """Read on in each state, until one needs more text and so stays."""
        readers = {
            "start": self._read_start,
            "reasoning": self._read_reasoning,
            "content": self._read_content,
            "call": self._read_call,
        }
        while True:
            state = self.state
            if (piece := readers[state]()) is not None:
                yield piece
            if self.state == state:
                return

    def _read_start(self) -> Piece | None:
        text = self.held.lstrip()
        if text.startswith(THINK):
            self.state = "reasoning"
            self.held = text.removeprefix(THINK)
        elif not THINK.startswith(text):
            self.state = "content"
        return None

    def _read_reasoning(self) -> Piece:
        tags = [END_THINK]
        if self.tools and END_THINK not in self.held:
            tags.append(CALL)  # hold a call back: it is real only if the reasoning is never closed
        text, tag = self._take_until(tags)
        if tag == END_THINK:
            self.state = "content"
            self.held = self.held.removeprefix(END_THINK)
        return Piece("reasoning", text)

    def _read_content(self) -> Piece:
        if not self.tools:
            text, _ = self._take_until([])
            return Piece("content", text)
        text, tag = self._take_until([CALL])
        content = text.rstrip()
        self.held = text[len(content) :] + self.held  # space before a call, or after the last, is not content
        if tag == CALL:
            self.state = "call"
        return Piece("content", content)

    def _read_call(self) -> Piece | None:
        markup, closing_tag, rest = self.held.partition(END_CALL)
        if not closing_tag:
            return None
        self.state = "content"
        if (call := self._parse_call(markup.lstrip().removeprefix(CALL))) is not None:
            self.has_called = True
            self.held = rest
            return call
        # A malformed call is content. If it opens another call, the first was never closed, and the second may be good.
        second_call = markup.find(CALL, markup.index(CALL) + 1)
        end = second_call if second_call >= 0 else len(markup + closing_tag)
        content = self.held[:end]
        self.held = self.held[end:]
        return Piece("content", content)

    def _take_until(self, tags: Sequence[str]) -> tuple[str, str | None]:
        """Take the held text up to the first of `tags`, or up to what may yet become one. Also returns that tag."""
        held = self.held
        found = [(held.find(tag), tag) for tag in tags if tag in held]
        end, tag = min(found) if found else (_start_of_partial_tag(held, tags), None)
        self.held = held[end:]
        return held[:end], tag

    def _parse_call(self, text: str) -> Piece | None:
        """The call that `text`, from between the tags, spells. None if it is malformed."""
        if (name := NAME.match(text)) is None:
            return None
        schema = self.tools.get(name[1], {})
        properties = schema.get("properties") or {}
        arguments = {}
        position = name.end()
        while argument := ARGUMENT.match(text, position):
            key = argument[1].strip()
            arguments[key] = _argument_value(argument[2], _json_types(properties.get(key), schema))
            position = argument.end()
        if position < len(text):
            return None
        return Piece("call", json.dumps(arguments, ensure_ascii=False), name[1])


def _start_of_partial_tag(text: str, tags: Sequence[str]) -> int:
    """Where an ending of `text` begins that more text could make into one of `tags`. If none does, its length."""
    longest = max(map(len, tags), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(tag.startswith(text[start:]) for tag in tags):
            return start
    return len(text)
