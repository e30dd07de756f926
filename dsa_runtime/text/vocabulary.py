"""A model's tokens as grammars see them: each stands for some bytes of the output's text."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from dsa_runtime.errors import DsaError
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.text.tokenizer import Tokenizer

Mask = NDArray[np.int32]  # bit t % 32 of word t // 32 says that token t may be sampled


def mask_words(vocab: int) -> int:
    return cdiv(vocab, 32)


class Vocabulary:
    """The bytes of each of a model's tokens, and llguidance's trie over them. Making one takes about a second."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_tokens: Sequence[int]) -> None:
        """`size` is the model's, which may be padded beyond its tokenizer's."""
        if not tokenizer.is_byte_level:
            raise DsaError("Structured output needs a byte-level tokenizer, and the model has another kind.")
        if tokenizer.backend.get_vocab_size() > size:
            raise DsaError(f"Structured output is impossible: the tokenizer has more tokens than the model's {size}.")
        if not eos_tokens:
            raise DsaError("Structured output needs an end token, and the checkpoint names no eos_token_id.")
        self.size = size
        self.eos_tokens = list(eos_tokens)
        source = _TokenSource(tokenizer, size, eos_tokens[0])
        self.trie = LLTokenizer(TokenizerWrapper(source), eos_token=self.eos_tokens)

        self.token_bytes = list(source.tokens)
        for token in source.special_token_ids:
            self.token_bytes[token] = b""

    def mask_without(self, tokens: Sequence[int]) -> Mask:
        allowed = np.ones(32 * mask_words(self.size), bool)
        allowed[list(tokens)] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)


class _TokenSource:
    """What llguidance reads of a tokenizer.

    Left to read tokenizer.json itself, it would take added tokens such as <tool_call> for special ones, which no text
    in a grammar matches. Here a token is special only if the output's text leaves it out.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token: int) -> None:
        self.eos_token_id = eos_token
        self.tokens = [tokenizer.bytes_of(token) for token in range(size)]
        self.special_token_ids = list(tokenizer.special_tokens)
        self._backend = deepcopy(tokenizer.backend)
        self._backend.encode_special_tokens = True  # as ordinary text, where a grammar spells one
        self._backend.normalizer = None

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that a grammar forces."""
        return self._backend.encode(text, add_special_tokens=False).ids
