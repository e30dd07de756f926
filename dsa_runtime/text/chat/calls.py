"""Reads one tool call of a reply."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import regex

from dsa_runtime.text.chat.arguments import ArgumentWriter
from dsa_runtime.text.chat.events import Arguments, CallEnd, CallStart, Content, Event
from dsa_runtime.text.chat.markup import MAX_SPACE, CallMarkup
from dsa_runtime.text.chat.scanner import Scanner, Waits

ToolSchemas = Mapping[str, Mapping[str, Any]]  # the JSON Schema of each declared tool's parameters, by its name

NOT_SPACE = regex.compile(rf"\s{{0,{MAX_SPACE}}}\S|\s{{{MAX_SPACE + 1}}}")


class _Sequel(Enum):
    """What follows a value's closing tag."""

    MARKUP = auto()  # another argument; or the end of the call, and then another call or nothing
    CONTENT = auto()  # the end of the call, and then other text
    TEXT = auto()  # anything else, so the tag is only quoted


class CallReader:
    """Reads the calls of one reply, in any family's markup.

    Values are not escaped, so one may quote any tag. A closing tag ends a value if it closes nothing that the value
    itself has opened, and if the call goes on properly after it.
    """

    def __init__(self, scanner: Scanner, markup: CallMarkup, tools: ToolSchemas, emit: Callable[[Event], None]) -> None:
        self.scanner = scanner
        self.markup = markup
        self.tools = tools
        self.emit = emit

    def call_at(self, position: int) -> Waits[regex.Match[str] | None]:
        """The opening of a call at `position`, if an argument or the call's end follows it."""
        opening = yield from self.scanner.match(self.markup.call_start, position)
        if opening is None:
            return None
        for pattern in (self.markup.value_start, self.markup.call_end):
            if (yield from self.scanner.match(pattern, opening.end())):
                return opening
        return None

    def read(self, opening: regex.Match[str]) -> Waits[int]:
        """Emit the call that `call_at` found, and return where it ends. A call of an undeclared tool is content."""
        name = opening["name"].strip()
        is_declared = name in self.tools

        def write(json_text: str) -> None:
            if json_text and is_declared:
                self.emit(Arguments(json_text))

        if is_declared:
            self.emit(CallStart(name))
        end = yield from self._read_arguments(name, opening.end(), write)
        markup = self.scanner.text[opening.start() : end]
        self.emit(CallEnd(end is not None, markup) if is_declared else Content(markup))
        return opening.start() + len(markup)

    def ends_after_space(self, position: int) -> Waits[bool]:
        """Whether the reply has nothing but a little space from `position` on."""
        return (yield from self.scanner.match(NOT_SPACE, position)) is None

    def _read_arguments(self, name: str, position: int, write: Callable[[str], None]) -> Waits[int | None]:
        """Returns where the call ends, or None if the reply ends inside it."""
        writer = ArgumentWriter(self.tools.get(name, {}))
        while argument := (yield from self.scanner.match(self.markup.value_start, position)):
            stated = argument.groupdict().get("is_string")
            writer.start_value(argument["key"].strip(), None if stated is None else stated == "true")
            value_end = yield from self._read_value(argument.end(), lambda text: write(writer.add_text(text)))
            if value_end is None:
                write(writer.cut_call())
                return None
            write(writer.end_value())
            position = value_end + len(self.markup.value_end)

        end = yield from self._end_of_call(position)
        write(writer.cut_call() if end is None else writer.end_call())
        return end

    def _read_value(self, start: int, take: Callable[[str], None]) -> Waits[int | None]:
        """Give a value's text to `take`. Returns where its closing tag is, or None if it has none."""
        scanner = self.scanner
        position = start
        taken = start
        quoted_values = 0  # that this value has opened and not closed
        doubtful_end = None  # it ends here unless a better end comes, so the text from here on is held back
        doubt_is_quotation = False

        while not (yield from scanner.ends_at(position)):
            if (yield from scanner.starts_with(self.markup.value_end, position)):
                sequel = yield from self._sequel(position + len(self.markup.value_end))
                is_quoted = quoted_values > 0
                if sequel is _Sequel.MARKUP and not is_quoted:
                    take(scanner.text[taken:position])
                    return position
                may_end = sequel is _Sequel.MARKUP or (sequel is _Sequel.CONTENT and not is_quoted)
                if may_end and doubtful_end is None:
                    doubtful_end = position
                    doubt_is_quotation = is_quoted
                quoted_values = max(quoted_values - 1, 0)
            elif scanner.text[position] == "<" and (yield from scanner.match(self.markup.value_start, position)):
                quoted_values += 1
            position = scanner.next_tag(position)
            if doubtful_end is None:
                take(scanner.text[taken:position])
                taken = position

        if doubt_is_quotation and scanner.was_cut:  # the better end was still to come
            return None
        return doubtful_end

    def _sequel(self, position: int) -> Waits[_Sequel]:
        if (yield from self.scanner.match(self.markup.value_start, position)):
            return _Sequel.MARKUP
        end = yield from self._end_of_call(position)
        if end is None:
            return _Sequel.TEXT
        if (yield from self.ends_after_space(end)) or (yield from self.call_at(end)):
            return _Sequel.MARKUP
        return _Sequel.CONTENT

    def _end_of_call(self, position: int) -> Waits[int | None]:
        """Where the tags that close a call end, if they are at `position`."""
        closing = yield from self.scanner.match(self.markup.call_end, position)
        if closing is None:
            return None
        if self.markup.after_last_call is not None:
            closing = (yield from self.scanner.match(self.markup.after_last_call, closing.end())) or closing
        return closing.end()
