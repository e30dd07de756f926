"""Writes a request's output as one of OpenAI's `choices`, chunk by chunk.

An answer that is not streamed is a single chunk of all its tokens, so the two forms cannot differ.
"""

from collections.abc import Sequence
from typing import Any

from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.calls import Call
from dsa_runtime.text.tokenizer import Tokenizer

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


def token_text(data: bytes) -> str:
    """A token's bytes as text. A part of a character is spelt in hex, which also keeps two such tokens apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def scored_tokens(
    results: OutputCollector, first: int, deltas: Sequence[Delta]
) -> list[tuple[int, float, dict[int, float]]]:
    """Each token of `deltas`, the first of which is the output's number `first`, with its logprob and top logprobs."""
    tokens = (token for delta in deltas for token in delta.token_ids)
    return [(token, results.logprobs[at], results.top_logprobs[at]) for at, token in enumerate(tokens, first)]


class TextChoice:
    """A choice of /v1/completions."""

    NAMES = "cmpl", "text_completion", "text_completion"  # the id's prefix; `object` when whole, and in a chunk

    def __init__(self, call: Call, number: int, results: OutputCollector, tokenizer: Tokenizer) -> None:
        self.results = results
        self.number = number
        self.tokenizer = tokenizer
        self.text_offset = 0  # in characters, of the next token

    def chunk(self, first: int, deltas: Sequence[Delta]) -> Json:
        """The chunk for the request's deltas from number `first` on. Each but an abort's has one token."""
        logprobs = self._logprobs(first, deltas) if self.results.request.params.logprobs else None
        text = "".join(delta.text for delta in deltas)
        return {"index": self.number, "text": text, "logprobs": logprobs, "finish_reason": deltas[-1].finish_reason}

    def _logprobs(self, first: int, deltas: Sequence[Delta]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, likeliest in scored_tokens(self.results, first, deltas):
            data = self.tokenizer.bytes_of(token)
            alternatives = {
                token_text(self.tokenizer.bytes_of(other)): max(value, LEAST_LOGPROB)
                for other, value in (likeliest | {token: logprob}).items()
            }
            columns["tokens"].append(token_text(data))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(alternatives)
            columns["text_offset"].append(self.text_offset)
            self.text_offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the UTF-8 characters that begin in it
        return columns


def usage(collectors: Sequence[OutputCollector]) -> Json:
    """OpenAI's counts of tokens, over all the requests of a call."""
    prompt_tokens = sum(len(collector.request.prompt) for collector in collectors)
    completion_tokens = sum(collector.generated_tokens for collector in collectors)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(collector.cached_tokens for collector in collectors)},
    }
