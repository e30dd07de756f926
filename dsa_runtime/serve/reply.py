"""Splits GLM's replies into reasoning, content and tool calls. The result does not depend on where the text is cut.

<think>why</think>text<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
NAME = re.compile(r"\s*([^\s<>]+)\s*")
ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str  # of a call, its arguments as JSON
    name: str = ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _kinds(schema: Any, root: Mapping[str, Any]) -> list[Any]:
    """The JSON types that a schema names, and those of its strings and nulls. It may refer to others in `root`."""
    found, waiting, seen = [], [schema], set()
    while waiting:
        if not isinstance(own := waiting.pop(), Mapping) or id(own) in seen:
            continue
        seen.add(id(own))
        values = _listed(own.get("enum", [])) + ([own["const"]] if "const" in own else [])
        found += _listed(own.get("type"))
        found += ["null" if value is None else "string" for value in values if isinstance(value, str | None)]
        waiting += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(own.get(key))]
        if (reference := str(own.get("$ref"))).startswith("#/"):
            with suppress(LookupError, TypeError):
                waiting.append(reduce(getitem, reference.split("/")[1:], root))
    return found


def _value(text: str, kinds: list[Any]) -> Any:
    """Strings come bare and all else as JSON, so only the schema tells "1" from 1."""
    if "string" in kinds and not (text == "null" and "null" in kinds):
        return text
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


class ReplyParser:
    def __init__(self, thinking: bool, tools: Mapping[str, Mapping[str, Any]]) -> None:
        """`thinking` says that the prompt has opened it. Without `tools`, each with its parameters, calls are text."""
        self.tools, self.held, self.called = tools, "", False
        self.state = "reasoning" if thinking else "start"

    def push(self, text: str) -> list[Piece]:
        """What this text makes certain."""
        self.held += text
        return [piece for piece in self._pieces() if piece.text]

    def finish(self) -> list[Piece]:
        """What was held back. A call that was cut short is content."""
        if self.state == "reasoning" and END_CALL in self.held:  # the model may call without closing its reasoning
            self.state = "content"
        pieces, rest, self.held = self.push(""), self.held, ""
        if not rest or (self.called and self.state == "content" and rest.isspace()):
            return pieces
        return [*pieces, Piece("reasoning" if self.state == "reasoning" else "content", rest)]

    def _pieces(self) -> Iterator[Piece]:
        if self.state == "start":
            if (text := self.held.lstrip()).startswith(THINK):
                self.state, self.held = "reasoning", text.removeprefix(THINK)
            elif THINK.startswith(text):
                return
            else:
                self.state = "content"
        if self.state == "reasoning":
            may_call = bool(self.tools) and END_THINK not in self.held  # before that tag, a call is only a thought
            text, tag = self._until(END_THINK, *[CALL] * may_call)
            yield Piece("reasoning", text)
            if tag != END_THINK:
                return
            self.state, self.held = "content", self.held.removeprefix(END_THINK)
        if not self.tools:
            yield Piece("content", self._until()[0])
        while self.tools:
            if self.state == "content":
                text, tag = self._until(CALL)
                yield Piece("content", shown := text.rstrip())
                self.held = text[len(shown) :] + self.held  # space before a call, or after the last, is not content
                if tag is None:
                    return
                self.state = "call"
            whole, closed, rest = self.held.partition(END_CALL)
            if not closed:
                return
            self.state, self.held, call = "content", rest, self._call(whole.lstrip().removeprefix(CALL))
            if call is None and (again := whole.find(CALL, whole.index(CALL) + 1)) >= 0:  # the first was never closed
                self.held, whole, closed = whole[again:] + closed + rest, whole[:again], ""
            self.called = self.called or call is not None
            yield call or Piece("content", whole + closed)

    def _until(self, *tags: str) -> tuple[str, str | None]:
        """Take the text up to the first tag, or up to what may yet become one."""
        held = self.held
        at, tag = min(((held.find(tag), tag) for tag in tags if tag in held), default=(None, None))
        if at is None:
            ends = range(max(len(held) - len(CALL), 0), len(held))
            at = next((start for start in ends if any(tag.startswith(held[start:]) for tag in tags)), len(held))
        self.held = held[at:]
        return held[:at], tag

    def _call(self, text: str) -> Piece | None:
        if (name := NAME.match(text)) is None:
            return None
        arguments, at, schema = {}, name.end(), self.tools.get(name[1], {})
        while found := ARGUMENT.match(text, at):
            key, at = found[1].strip(), found.end()
            arguments[key] = _value(found[2], _kinds((schema.get("properties") or {}).get(key), schema))
        return Piece("call", json.dumps(arguments, ensure_ascii=False), name[1]) if at == len(text) else None
