"""Parses a reply that a tool grammar has bound. The grammar settles all that the plain parser must guess."""

import json
from collections.abc import Callable

import regex

from dsa_runtime.text.chat.call_rules import ArgumentRules
from dsa_runtime.text.chat.calls import CallReader, ToolSchemas
from dsa_runtime.text.chat.events import Content, Event
from dsa_runtime.text.chat.markup import SPACE, CallMarkup
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.chat.reply import ReplyParser
from dsa_runtime.text.chat.scanner import Scanner, Waits
from dsa_runtime.text.chat.tool_grammar import ToolGrammar

Write = Callable[[str], None]

JSON_CONTENT = regex.compile(rf"{SPACE}[^\s<]")  # how it begins, and no call does


class ConstrainedReplyParser(ReplyParser):
    """Finds calls only where the grammar allows them, and so never in the reasoning or in a string of JSON content."""

    def __init__(self, markup: CallMarkup, tools: ToolSchemas, phase: ReplyPhase, grammar: ToolGrammar) -> None:
        super().__init__(markup, tools, phase)
        self._grammar = grammar
        self._calls = ConstrainedCallReader(self._scanner, markup, tools, self._events.append, grammar)

    def _start_of_final_calls(self, text: str) -> int:
        return len(text)

    def _read_content(self, position: int) -> Waits[None]:
        """From the first call on, all is markup. So what is left of a call that was cut in its opening is dropped."""
        if self._grammar.allows_free_text:
            position = yield from self._read_free_text(position)
        elif (yield from self._scanner.match(JSON_CONTENT, position)):
            position = yield from self._read_to_end(position)
        while opening := (yield from self._calls.call_at(position)):
            position = yield from self._calls.read(opening)

    def _read_free_text(self, position: int) -> Waits[int]:
        """Returns where the calls begin, or the reply ends."""
        scanner = self._scanner
        first_call = regex.compile(SPACE + regex.escape(self._markup.spelling.reserved))
        while not (yield from scanner.ends_at(position)) and not (yield from scanner.match(first_call, position)):
            end = self._next_possible_call(position)
            self._send(Content, position, end)
            position = end
        return position

    def _read_to_end(self, position: int) -> Waits[int]:
        while not (yield from self._scanner.ends_at(position)):
            self._send(Content, position, len(self._scanner.text))
            position = len(self._scanner.text)
        return position


class ConstrainedCallReader(CallReader):
    """A bare value ends at its first closing tag, and a JSON value at the first one outside its strings."""

    def __init__(
        self,
        scanner: Scanner,
        markup: CallMarkup,
        tools: ToolSchemas,
        emit: Callable[[Event], None],
        grammar: ToolGrammar,
    ) -> None:
        super().__init__(scanner, markup, tools, emit)
        self.grammar = grammar

    def _read_arguments(self, name: str, position: int, write: Write) -> Waits[int | None]:
        rules = self.grammar.arguments.get(name)
        if rules is None:
            return (yield from super()._read_arguments(name, position, write))

        write("{")
        separator = ""
        while argument := (yield from self.scanner.match(self.markup.value_start, position)):
            write(f"{separator}{_json(argument['key'])}: ")
            separator = ", "
            if (yield from self._is_json(argument, rules)):
                value_end = yield from self._read_json(argument.end(), write)
            else:
                value_end = yield from self._read_string(argument.end(), write)
            if value_end is None:
                return None
            position = value_end + len(self.markup.value_end)

        end = yield from self._end_of_call(position)
        if end is not None:
            write("}")
        return end

    def _is_json(self, argument: regex.Match[str], rules: ArgumentRules) -> Waits[bool]:
        if self.markup.spelling.marks_strings:
            return argument["is_string"] == "false"
        beginning = yield from self.scanner.match(rules.json_beginning(argument["key"]), argument.end())
        return beginning is not None

    def _read_string(self, start: int, write: Write) -> Waits[int | None]:
        write('"')
        end = yield from self._read_value(start, lambda text: write(_json(text)[1:-1]))
        if end is not None:
            write('"')
        return end

    def _read_value(self, start: int, take: Write) -> Waits[int | None]:
        scanner = self.scanner
        position = start
        while not (yield from scanner.ends_at(position)):
            if (yield from scanner.starts_with(self.markup.value_end, position)):
                return position
            end = scanner.next_tag(position)
            take(scanner.text[position:end])
            position = end
        return None

    def _read_json(self, start: int, write: Write) -> Waits[int | None]:
        """Pass a JSON value on as it is written. Returns where its closing tag is, or None if it has none."""
        scanner = self.scanner
        position = start
        is_in_string = False
        is_escaped = False
        while not (yield from scanner.ends_at(position)):
            arrived = scanner.text[position:]
            for offset, character in enumerate(arrived):
                if is_escaped:
                    is_escaped = False
                elif character == "\\":
                    is_escaped = True
                elif character == '"':
                    is_in_string = not is_in_string
                elif character == "<" and not is_in_string:
                    write(arrived[:offset])
                    is_closed = yield from scanner.starts_with(self.markup.value_end, position + offset)
                    return position + offset if is_closed else None
            write(arrived)
            position += len(arrived)
        return None


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
