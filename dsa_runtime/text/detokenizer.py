"""Streamed decoding of tokens into text, with stop strings."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from dsa_runtime.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes token by token. It holds back an unfinished character, and whatever may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._backend, self._stops = tokenizer.backend, stops
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that this token makes certain."""
        self._undecoded.append(token)
        if (text := self._decoder.step(self._backend, token)) is not None:
            self._undecoded.clear()
            return self._release(text)
        # Whole characters can stand before the unfinished one, and they may already complete a stop string.
        whole = self._backend.decode(self._undecoded).rstrip("\ufffd") if self._stops else ""
        return self._release(whole) if any(stop in self._held + whole for stop in self._stops) else ""

    def finish(self) -> str:
        """All that was held back. An unfinished character becomes U+FFFD."""
        text = "" if self.stopped else self._release(self._backend.decode(self._undecoded))
        return text + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        open_ends = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = next(open_ends, len(text))
        self._held = text[cut:]
        return text[:cut]
