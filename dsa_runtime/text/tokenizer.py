"""The checkpoint's tokenizer and its chat template."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

from tokenizers.decoders import ByteLevel

from dsa_runtime.errors import DsaError, TooLong


class Tokenizer:
    """Built from tokenizer.json alone, so no code from the checkpoint runs."""

    def __init__(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast  # takes seconds, which runs on token ids are spared

        try:
            self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise DsaError(f"Cannot load the tokenizer in {folder}: {error}. Download its files again.") from error
        self.backend = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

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

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        context: int | None = None,
    ) -> list[int]:
        """transformers renders the template in Jinja's sandbox."""
        if not (template := self._tokenizer.chat_template):
            raise DsaError("The checkpoint has no chat template. Give a prompt instead of messages.")
        if tools and "tools" not in str(template):
            raise DsaError("The checkpoint's chat template has no place for tools. Leave them out.")
        render, variables = self._tokenizer.apply_chat_template, variables or {}
        reserved = {"messages", *signature(render).parameters}  # such as the template itself
        for name in sorted(variables.keys() & reserved):
            raise DsaError(f"{name} is not a variable that a caller may give the chat template. Leave it out.")
        try:
            text = render(messages, tools=list(tools) or None, tokenize=False, add_generation_prompt=True, **variables)
        except Exception as error:  # a template can fail in any way on messages that it did not expect
            raise DsaError(f"The chat template refused the messages: {error}.") from error
        return self.encode(text, special_tokens=False, context=context)  # the template has placed them

    def bytes_of(self, token: int) -> bytes:
        """What a token stands for, which may be a part of a character."""
        piece, alphabet = self.backend.id_to_token(token) or "", self._byte_alphabet
        if token in self._added or not piece or any(letter not in alphabet for letter in piece):
            return self.backend.decode([token], skip_special_tokens=False).encode()
        return bytes(alphabet[letter] for letter in piece)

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
        return by_letter if isinstance(self.backend.decoder, ByteLevel) else {}
