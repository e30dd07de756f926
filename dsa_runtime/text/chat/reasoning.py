"""Finds where a reply's reasoning ends, for those who need no more of the parser's work."""

from collections.abc import Iterable
from enum import Enum, auto

from dsa_runtime.text.chat.markup import END_THINK, REASONING_START
from dsa_runtime.text.stop_strings import StopStrings


class ReplyPhase(Enum):
    START = auto()  # the reply may still open its reasoning
    REASONING = auto()
    CONTENT = auto()  # all that follows the reasoning, and all of a plain completion


class ReasoningSplitter:
    """Splits text, as it arrives, into the reasoning with its tags and what follows that."""

    def __init__(self, phase: ReplyPhase) -> None:
        self.phase = phase
        self.held = ""  # a beginning that may yet open the reasoning
        self._tail = ""  # of the reasoning so far, where its closing tag may have begun

    def push(self, text: str) -> tuple[str, str]:
        """The new text that is known to be reasoning, and that which is known not to be."""
        if self.phase is ReplyPhase.START:
            text = self._leave_start(text)
        if self.phase is not ReplyPhase.REASONING:
            return "", text

        recent = self._tail + text
        tag = recent.find(END_THINK)
        if tag < 0:
            self._tail = recent[-len(END_THINK) :]
            return text, ""
        self.phase = ReplyPhase.CONTENT
        end = tag + len(END_THINK) - len(self._tail)
        return text[:end], text[end:]

    def _leave_start(self, text: str) -> str:
        """All text so far, once it shows whether the reasoning opens. Until then, none."""
        text = self.held + text
        opening = REASONING_START.match(text, partial=True)
        if opening is not None and opening.partial:
            self.held = text
            return ""
        self.held = ""
        self.phase = ReplyPhase.CONTENT if opening is None else ReplyPhase.REASONING
        return text


class StopStringsAfterReasoning(StopStrings):
    """Stop strings that let the reasoning pass, since the caller means them for the answer."""

    def __init__(self, stops: Iterable[str], phase: ReplyPhase) -> None:
        super().__init__(stops)
        self._splitter = ReasoningSplitter(phase)

    def push(self, piece: str) -> str:
        reasoning, content = self._splitter.push(piece)
        return reasoning + super().push(content)

    def would_find(self, piece: str) -> bool:
        return self._splitter.phase is ReplyPhase.CONTENT and super().would_find(piece)

    def finish(self) -> str:
        return super().push(self._splitter.held) + super().finish()
