"""Streamed decoding of tokens into text, with stop strings."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from dsa_runtime.text.chat.reasoning import ReplyPhase, StopStringsAfterReasoning
from dsa_runtime.text.stop_strings import StopStrings
from dsa_runtime.text.tokenizer import Tokenizer

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to, and so do invalid bytes
UNFINISHED_TOKENS = 3  # an unfinished character has at most three bytes, so it spans no more tokens
MAX_UNDECODED_TOKENS = 32  # the stream decodes all of them again for each further one
SURROGATES = range(0xD800, 0xE000)  # characters that no decoded text holds


class Detokenizer:
    """Decodes token by token. It holds back an unfinished character, and whatever may yet become a stop string.

    Special tokens add no text. One that a stop string spells out is searched as a marker, which is then removed.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], phase: ReplyPhase = ReplyPhase.CONTENT, min_tokens: int = 0
    ) -> None:
        """`phase` is where the text begins. Stop strings apply neither to reasoning nor to the first `min_tokens`."""
        self._backend = tokenizer.backend
        self._special_tokens = tokenizer.special_tokens
        self._stream = DecodeStream()
        self._undecoded: list[int] = []  # those that the stream has given no text for yet
        self._given_early = 0  # the characters of their text that have been passed on all the same
        self._tokens_until_stops = min_tokens + 1
        self.stopped = False

        self._markers = _markers(tokenizer, stops)
        self._without_markers = dict.fromkeys(map(ord, self._markers.values()))
        marked_stops = list(stops)
        for token, marker in self._markers.items():
            marked_stops = [stop.replace(self._special_tokens[token], marker) for stop in marked_stops]
        self._stop_spellings = dict(zip(marked_stops, stops, strict=True)) | {stop: stop for stop in stops}
        self._stops = _stop_strings(list(self._stop_spellings), phase)

    @property
    def stop_string(self) -> str | None:
        """The stop string that has ended the text, if one has."""
        if self._stops is None or not self._stops.found:
            return None
        return self._stop_spellings[self._stops.match]

    def push(self, token: int) -> str:
        """The text that this token makes certain."""
        if self._tokens_until_stops and self._stops is not None:
            self._tokens_until_stops -= 1
            self._stops.may_stop = not self._tokens_until_stops
        if token in self._special_tokens:
            return self._pass_on(self._markers.get(token, ""))

        text = self._stream.step(self._backend, token)
        if text is None:
            return self._push_undecoded(token)
        if self._undecoded:
            text = text[self._given_early :]
            self._undecoded = []
            self._given_early = 0
        return self._pass_on(text)

    def finish(self) -> str:
        """All that was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._pass_on(self._undecoded_text())
        if self._stops is not None:
            text += self._stops.finish().translate(self._without_markers)
        return text

    def _pass_on(self, text: str) -> str:
        if self._stops is None:
            return text
        text = self._stops.push(text)
        self.stopped = self._stops.found
        return text.translate(self._without_markers) if self._markers else text

    def _push_undecoded(self, token: int) -> str:
        """Take a token after which the text ends in an unfinished character or in invalid bytes."""
        self._undecoded.append(token)
        if len(self._undecoded) > MAX_UNDECODED_TOKENS:
            return self._pass_on(self._restart_stream())
        if self._stops is None:
            return ""
        # Whole characters can stand before the unfinished one, and they may already complete a stop string.
        whole = self._undecoded_text().rstrip(UNFINISHED)
        return self._pass_on(whole) if self._stops.would_find(whole) else ""

    def _restart_stream(self) -> str:
        """Give up a long run of undecoded tokens but for its last character, which alone can still change."""
        certain = self._undecoded_text()[:-1]
        self._undecoded = self._undecoded[-UNFINISHED_TOKENS:]
        self._given_early = len(self._backend.decode(self._undecoded)[:-1])
        self._stream = DecodeStream()
        for token in self._undecoded:
            self._stream.step(self._backend, token)
        return certain

    def _undecoded_text(self) -> str:
        return self._backend.decode(self._undecoded)[self._given_early :]


def _stop_strings(stops: Sequence[str], phase: ReplyPhase) -> StopStrings | None:
    if not stops:
        return None
    if phase is ReplyPhase.CONTENT:
        return StopStrings(stops)
    return StopStringsAfterReasoning(stops, phase)


def _markers(tokenizer: Tokenizer, stops: Sequence[str]) -> dict[int, str]:
    """A character for each special token that a stop string spells out."""
    if not stops:
        return {}
    all_stops = "\0".join(stops)
    spelled = (token for token, spelling in tokenizer.special_tokens.items() if spelling in all_stops)
    return dict(zip(spelled, map(chr, SURROGATES), strict=False))
