"""Splits a reply into reasoning, content and tool calls. The result does not depend on where the text is cut."""

from dsa_runtime.text.chat.calls import CallReader, ToolSchemas
from dsa_runtime.text.chat.events import CallEnd, Content, Event, Reasoning
from dsa_runtime.text.chat.markup import END_THINK, MAX_SPACE, REASONING_START, CallMarkup
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.chat.scanner import Scanner, Waits


class ReplyParser:
    """Parses one reply as its text arrives. Text whose meaning is not yet certain is held back."""

    def __init__(self, markup: CallMarkup, tools: ToolSchemas, phase: ReplyPhase) -> None:
        """`phase` is where the reply begins. Without `tools`, a call's markup is plain content."""
        self._markup = markup
        self._tools = tools
        self._events: list[Event] = []
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, markup, tools, self._events.append)
        self._reading = self._read_reply(phase)

    def push(self, text: str) -> list[Event]:
        """Take more text, and return the events that it makes certain."""
        self._scanner.text += text
        next(self._reading, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def finish(self, was_cut: bool) -> list[Event]:
        """End the reply, and return what was held back. `was_cut` says that the model had not finished."""
        self._scanner.has_ended = True
        self._scanner.was_cut = was_cut
        return self.push("")

    def _read_reply(self, phase: ReplyPhase) -> Waits[None]:
        position = 0
        if phase is ReplyPhase.REASONING:
            position = yield from self._read_reasoning(0)
        elif phase is ReplyPhase.START and (opening := (yield from self._scanner.match(REASONING_START, 0))):
            position = yield from self._read_reasoning(opening.end())
        yield from self._read_content(position)

    def _read_reasoning(self, position: int) -> Waits[int]:
        """Returns where the content begins. From a call on, the text is held back until the reasoning ends."""
        scanner = self._scanner
        sent = position
        has_call = False
        while not (yield from scanner.ends_at(position)):
            if (yield from scanner.starts_with(END_THINK, position)):
                self._send(Reasoning, sent, position)
                return position + len(END_THINK)
            if self._tools and not has_call and scanner.text[position] == "<":
                has_call = (yield from self._calls.call_at(position)) is not None
            position = scanner.next_tag(position)
            if not has_call:
                self._send(Reasoning, sent, position)
                sent = position

        if has_call and not scanner.was_cut:
            position = sent + self._start_of_final_calls(scanner.text[sent:])
        self._send(Reasoning, sent, position)
        return position

    def _start_of_final_calls(self, text: str) -> int:
        """Where the calls that end `text` begin. A model may make those without closing its reasoning."""
        parser = ReplyParser(self._markup, self._tools, ReplyPhase.CONTENT)
        start = 0
        position = 0
        for event in parser.push(text) + parser.finish(was_cut=False):
            if isinstance(event, Content):
                position += len(event.text)
                start = position
            elif isinstance(event, CallEnd):
                position += len(event.markup)
                if not event.is_complete:
                    start = position
        return start

    def _read_content(self, position: int) -> Waits[None]:
        scanner = self._scanner
        while not (yield from scanner.ends_at(position)):
            if not self._tools:
                end = len(scanner.text)
                self._send(Content, position, end)
            elif opening := (yield from self._calls.call_at(position)):
                end = yield from self._calls.read(opening)
                if opening["name"].strip() in self._tools and (yield from self._calls.ends_after_space(end)):
                    return
            else:
                end = self._next_possible_call(position)
                self._send(Content, position, end)
            position = end

    def _next_possible_call(self, position: int) -> int:
        """The next place after `position` where a call could begin. The space before a call belongs to it."""
        tag = self._scanner.next_tag(position)
        before_space = position + len(self._scanner.text[position:tag].rstrip())
        return max(before_space, tag - MAX_SPACE, position + 1)

    def _send(self, kind: type[Reasoning] | type[Content], start: int, end: int) -> None:
        if start < end:
            self._events.append(kind(self._scanner.text[start:end]))
