"""Looks ahead in a text that is still arriving."""

from collections.abc import Generator
from typing import TypeVar

import regex

Result = TypeVar("Result")
Waits = Generator[None, None, Result]  # yields whenever it needs more text, and returns its result


class Scanner:
    """A reply's text so far. Its methods wait until more text could not change their answer."""

    def __init__(self) -> None:
        self.text = ""
        self.has_ended = False
        self.was_cut = False  # it was ended by a limit, and not by the model

    def match(self, pattern: regex.Pattern[str], position: int) -> Waits[regex.Match[str] | None]:
        while True:
            found = pattern.match(self.text, position, partial=not self.has_ended)
            if found is None or not found.partial:
                return found
            yield

    def starts_with(self, tag: str, position: int) -> Waits[bool]:
        while True:
            ahead = self.text[position : position + len(tag)]
            if ahead == tag:
                return True
            if self.has_ended or not tag.startswith(ahead):
                return False
            yield

    def ends_at(self, position: int) -> Waits[bool]:
        while position >= len(self.text) and not self.has_ended:
            yield
        return position >= len(self.text)

    def next_tag(self, position: int) -> int:
        """The next place after `position` where a tag could begin. The end of the text so far is one."""
        found = self.text.find("<", position + 1)
        return found if found >= 0 else len(self.text)
