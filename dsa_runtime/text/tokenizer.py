"""The checkpoint's tokenizer and its chat format."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers.decoders import ByteLevel

from dsa_runtime.errors import DsaError, TooLong
from dsa_runtime.text.chat.choice import choose_format
from dsa_runtime.text.chat.conversation import Conversation, read_messages
from dsa_runtime.text.chat.format import ChatPrompt


class Tokenizer:
    """Built from tokenizer.json alone, so no code from the checkpoint runs."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is the path of a Jinja file, which replaces the checkpoint's chat format."""
        from transformers import PreTrainedTokenizerFast  # takes seconds, which runs on token ids are spared

        try:
            self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise DsaError(f"Cannot load the tokenizer in {folder}: {error}. Download its files again.") from error
        self.backend = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.chat = choose_format(folder, self._tokenizer, chat_template)

    def encode(self, text: str, special_tokens: bool = True, context: int | None = None) -> list[int]:
        """Text that cannot fit the `context` is refused unread."""
        if context is not None and len(text) > context and len(text) > context * self._longest:
            raise TooLong(f"The prompt's {len(text):,} characters exceed the model's {context} tokens. Shorten it.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DsaError(f"The prompt is not valid Unicode at character {error.start + 1}.") from error
        # Unlike `encode`, this lets go of the GIL, which a running engine needs.
        return self.backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> ChatPrompt:
        """The prompt for a reply to `messages`."""
        return self.chat.render(Conversation(read_messages(messages)))

    def bytes_of(self, token: int) -> bytes:
        """What a token stands for, which may be a part of a character."""
        piece, alphabet = self.backend.id_to_token(token) or "", self._byte_alphabet
        if token in self._added or not piece or any(letter not in alphabet for letter in piece):
            return self.backend.decode([token], skip_special_tokens=False).encode()
        return bytes(alphabet[letter] for letter in piece)

    @property
    def is_byte_level(self) -> bool:
        """Whether any bytes can be written as tokens, each of which stands for the same bytes wherever it is."""
        return isinstance(self.backend.decoder, ByteLevel)

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that decoded text leaves out, with their spellings."""
        added = self.backend.get_added_tokens_decoder()
        return {token: entry.content for token, entry in added.items() if entry.special}

    @cached_property
    def _longest(self) -> float:
        """The most characters that a token can stand for. Only byte-level tokens keep all of a text."""
        return max(map(len, self.backend.get_vocab())) if self._byte_alphabet else math.inf

    @cached_property
    def _added(self) -> set[int]:
        return set(self.backend.get_added_tokens_decoder())

    @cached_property
    def _byte_alphabet(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        by_letter = {letter: byte for byte, letter in bytes_to_unicode().items()}
        return by_letter if self.is_byte_level else {}
