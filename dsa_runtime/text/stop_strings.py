"""Stop strings, found in text that arrives piece by piece."""

from bisect import bisect_right
from collections.abc import Iterable


class StopStrings:
    """Passes text on until a stop string appears. It holds back whatever may yet become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self.held = ""
        self.may_stop = True  # otherwise a stop string that ends now passes as text
        self.found = False
        self.match = ""  # the stop string that was found

    def push(self, piece: str) -> str:
        """The text that is now known to lie before any stop string."""
        if not self.held and self._first_characters.isdisjoint(piece):
            return piece

        text = self.held + piece
        present = [stop for stop in self._stops if stop in text]
        if present and self.may_stop:
            self.found = True
            self.match = min(present, key=text.index)
            self.held = ""
            return text[: text.index(self.match)]
        cut = self._start_of_open_end(text)
        self.held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """What is still held back when the text ends."""
        return self.held

    def would_find(self, piece: str) -> bool:
        text = self.held + piece
        return self.may_stop and any(stop in text for stop in self._stops)

    def _start_of_open_end(self, text: str) -> int:
        """Where the longest end of a text begins that is also the beginning of a stop string."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                end = text[start:]
                place = bisect_right(self._stops, end)  # of the first longer stop string that could begin so
                if place < len(self._stops) and self._stops[place].startswith(end):
                    return start
        return len(text)
