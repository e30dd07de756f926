"""Reads a request's output as a reply: its reasoning, its content and its tool calls."""

from collections.abc import Sequence
from typing import Literal

from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.calls import Call
from dsa_runtime.text.chat.constrained_reply import ConstrainedReplyParser
from dsa_runtime.text.chat.events import CallEnd, CallStart, Event, without_incomplete_call
from dsa_runtime.text.chat.markup import CallMarkup
from dsa_runtime.text.chat.reasoning import ReasoningSplitter, ReplyPhase
from dsa_runtime.text.chat.reply import ReplyParser

Ending = Literal["stop", "length", "tool_calls"]


class Reply:
    """One request's reply, as far as it has been read."""

    def __init__(self, call: Call, results: OutputCollector) -> None:
        request = results.request
        assert request.tokenizer is not None
        self.results = results
        self.reasoning_tokens = 0  # with those of the tags
        self.ending: Ending | None = None

        self._call = call
        self._parser = _parser(call, request.tokenizer.chat.markup, request.reply_phase)
        self._splitter = ReasoningSplitter(request.reply_phase)
        self._tokens_read = 0
        self._has_complete_call = False
        self._is_in_call = False

    def read(self, deltas: Sequence[Delta]) -> list[Event]:
        """The events that the request's next deltas make certain. Without `stream`, give all deltas at once."""
        self._count_reasoning(deltas)
        events = self._parser.push("".join(delta.text for delta in deltas))
        finish_reason = deltas[-1].finish_reason
        if finish_reason:
            was_cut = finish_reason != "stop" or self.results.stop_string is not None
            events += self._parser.finish(was_cut)
        if not self._call.stream and self._call.tool_grammar is None:  # under a grammar, markup is never content
            events = without_incomplete_call(events)
        self._follow_calls(events)

        if finish_reason == "length":
            self.ending = "length"
        elif finish_reason:
            self.ending = "tool_calls" if self._has_complete_call and not self._is_in_call else "stop"
        return events

    def _count_reasoning(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            if self._splitter.phase is ReplyPhase.CONTENT:
                return
            self._tokens_read += len(delta.token_ids)
            reasoning, _ = self._splitter.push(delta.text)
            if reasoning or self._splitter.phase is ReplyPhase.REASONING:
                self.reasoning_tokens = self._tokens_read

    def _follow_calls(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, CallStart):
                self._is_in_call = True
            elif isinstance(event, CallEnd) and event.is_complete:
                self._is_in_call = False
                self._has_complete_call = True


def _parser(call: Call, markup: CallMarkup, phase: ReplyPhase) -> ReplyParser:
    if call.tool_grammar is None:
        return ReplyParser(markup, call.tools, phase)
    return ConstrainedReplyParser(markup, call.tools, phase, call.tool_grammar)
