"""Writes the answers that are a list of OpenAI's `choices`, and the choices of /v1/completions."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache

from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.calls import Call
from dsa_runtime.serve.protocol import Answer, Json, data_event, new_id
from dsa_runtime.serve.refusal import Refusal, openai_error

DONE = "data: [DONE]\n\n"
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

    def __init__(self, call: Call, number: int, results: OutputCollector) -> None:
        tokenizer = results.request.tokenizer
        assert tokenizer is not None
        self.results = results
        self.number = number
        self.echo = call.echoes[number // call.n] if call.echoes else None
        self.prompt_only = call.prompt_only
        self.bytes_of = cache(tokenizer.bytes_of)
        self.text_offset = -self.echo.hidden_characters if self.echo else 0  # in characters, of the next token

    def chunk(self, first: int, deltas: Sequence[Delta]) -> Json:
        """The chunk for the request's deltas from number `first` on. Each but an abort's has one token."""
        finish_reason = deltas[-1].finish_reason
        if self.prompt_only:
            finish_reason = "length"
            deltas = []

        text = "".join(delta.text for delta in deltas)
        if self.echo and first == 0:
            text = self.echo.text + text
        logprobs = self._logprobs(first, deltas) if self.results.request.params.logprobs else None
        return {"index": self.number, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, first: int, deltas: Sequence[Delta]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if self.echo and first == 0:
            self._add_prompt(columns)
        for token, logprob, likeliest in scored_tokens(self.results, first, deltas):
            self._add_token(columns, token, logprob, likeliest)
        return columns

    def _add_prompt(self, columns: Json) -> None:
        results = self.results
        first_token, *later_tokens = results.request.prompt
        self._add_token(columns, first_token, None, {})  # nothing predicts it
        for index, token in enumerate(later_tokens):
            likeliest = results.prompt_top_logprobs[index] if results.request.prompt_top_logprobs else {}
            self._add_token(columns, token, results.prompt_logprobs[index], likeliest)

    def _add_token(self, columns: Json, token: int, logprob: float | None, likeliest: dict[int, float]) -> None:
        data = self.bytes_of(token)
        columns["tokens"].append(token_text(data))
        columns["text_offset"].append(max(self.text_offset, 0))
        self.text_offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the UTF-8 characters that begin in it
        if logprob is None:
            columns["token_logprobs"].append(None)
            columns["top_logprobs"].append(None)
            return
        alternatives = likeliest | {token: logprob}
        columns["token_logprobs"].append(max(logprob, LEAST_LOGPROB))
        columns["top_logprobs"].append(
            {token_text(self.bytes_of(other)): max(value, LEAST_LOGPROB) for other, value in alternatives.items()}
        )


class ChoicesAnswer(Answer):
    """An answer with a choice for each request of its call."""

    ID_PREFIX: str
    WHOLE_OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, call: Call, collectors: Sequence[OutputCollector], model: str) -> None:
        self.call = call
        self.collectors = collectors
        self.head = {
            "id": new_id(self.ID_PREFIX),
            "object": self.CHUNK_OBJECT if call.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self.whole_choices: dict[int, Json] = {}

    @abstractmethod
    def choice(self, number: int, first: int, deltas: Sequence[Delta]) -> Json:
        """The chunk of choice `number`, for its request's deltas from number `first` on."""

    def add(self, number: int, first: int, deltas: Sequence[Delta]) -> str:
        choice = self.choice(number, first, deltas)
        if not self.call.stream:
            self.whole_choices[number] = choice
            return ""
        chunk = self.head | {"choices": [choice]}
        if self.call.usage_in_each_chunk:
            chunk["usage"] = self._usage_of_choice(number, first + len(deltas))
        return data_event(chunk)

    def end(self) -> str:
        if self.call.stream_usage:
            return data_event(self.head | {"choices": [], "usage": self.usage()}) + DONE
        return DONE

    def fail(self, refusal: Refusal) -> str:
        return data_event(openai_error(refusal)) + DONE

    def whole(self) -> Json:
        choices = [self.whole_choices[number] for number in range(len(self.collectors))]
        return self.head | {"choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        """The counts of tokens over all choices. A prompt counts once, whatever the call's `n`."""
        first_choices = self.collectors[:: self.call.n]
        prompt_tokens = sum(len(collector.request.prompt) for collector in first_choices)
        completion_tokens = sum(collector.generated_tokens for collector in self.collectors)
        if self.call.prompt_only:
            completion_tokens = 0
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(collector.cached_tokens for collector in first_choices)},
        }

    def _usage_of_choice(self, number: int, deltas_sent: int) -> Json:
        """One choice's counts so far. Each delta has one token, and the request may have more that are not sent."""
        prompt_tokens = len(self.collectors[number].request.prompt)
        completion_tokens = 0 if self.call.prompt_only else deltas_sent
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


class TextAnswer(ChoicesAnswer):
    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, call: Call, collectors: Sequence[OutputCollector], model: str) -> None:
        super().__init__(call, collectors, model)
        self.choices = [TextChoice(call, number, results) for number, results in enumerate(collectors)]

    def choice(self, number: int, first: int, deltas: Sequence[Delta]) -> Json:
        return self.choices[number].chunk(first, deltas)
