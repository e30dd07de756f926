"""Holds a grammar back until the model has ended its reasoning."""

from collections.abc import Sequence

from dsa_runtime.text.chat.markup import END_THINK
from dsa_runtime.text.vocabulary import Mask, Vocabulary


class ReasoningGate:
    """Finds the end of the reasoning in a reply's bytes, however its tokens spell the closing tag.

    A reply's *progress* is the part of the tag that its text ends in so far, or None once the tag is complete.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tag = END_THINK.encode()
        self._beginnings = [self._tag[:length] for length in reversed(range(len(self._tag)))]
        self._masks = {progress: self._mask_at(progress) for progress in self._beginnings}

    def advance(self, progress: bytes | None, tokens: Sequence[int]) -> tuple[bytes | None, list[int]]:
        """The progress after some tokens, and those of them that come after the reasoning."""
        for count, token in enumerate(tokens):
            if progress is None:
                return None, list(tokens[count:])
            text = progress + self._vocabulary.token_bytes[token]
            progress = None if self._tag in text else next(filter(text.endswith, self._beginnings))
        return progress, []

    def mask(self, progress: bytes) -> Mask:
        """The tokens that may come next while the model reasons."""
        return self._masks[progress]

    def _mask_at(self, progress: bytes) -> Mask:
        """The reply may not end, nor may one token both close the reasoning and write past the grammar's sight."""
        by_token = enumerate(self._vocabulary.token_bytes)
        overshooting = [token for token, text in by_token if self._tag in (progress + text)[:-1]]
        return self._vocabulary.mask_without([*self._vocabulary.eos_tokens, *overshooting])
