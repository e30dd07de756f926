"""OpenAI's choices, chunk by chunk. A whole answer is one chunk of all its tokens, so the two cannot differ."""

import secrets
from collections.abc import Sequence
from typing import Any

from dsa_runtime.scheduler.request import Delta, Request
from dsa_runtime.serve.calls import Call
from dsa_runtime.serve.reply import ReplyParser
from dsa_runtime.text.tokenizer import Tokenizer

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


def _spelling(data: bytes) -> str:
    """A part of a character is spelt out, which also keeps two such tokens apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _scored(request: Request, first: int, deltas: Sequence[Delta]) -> list[tuple[int, float, dict[int, float]]]:
    tokens = (token for delta in deltas for token in delta.token_ids)
    return [(token, request.logprobs[at], request.top_logprobs[at]) for at, token in enumerate(tokens, first)]


class TextChoice:
    NAMES = "cmpl", "text_completion", "text_completion"  # of the id, a whole answer and a chunk

    def __init__(self, call: Call, number: int, tokenizer: Tokenizer) -> None:
        self.request, self.number, self.tokenizer, self.offset = call.requests[number], number, tokenizer, 0

    def chunk(self, first: int, deltas: Sequence[Delta]) -> Json:
        """For the request's deltas from number `first` on. Each but an abort's has one token."""
        logprobs = self._logprobs(first, deltas) if self.request.params.logprobs else None
        text, ending = "".join(delta.text for delta in deltas), deltas[-1].finish_reason
        return {"index": self.number, "text": text, "logprobs": logprobs, "finish_reason": ending}

    def _logprobs(self, first: int, deltas: Sequence[Delta]) -> Json:
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        spell = self.tokenizer.bytes_of
        for token, logprob, likeliest in _scored(self.request, first, deltas):
            best = {
                _spelling(spell(t)): max(value, LEAST_LOGPROB) for t, value in (likeliest | {token: logprob}).items()
            }
            for column, value in zip(
                found.values(), (_spelling(spell(token)), logprob, best, self.offset), strict=True
            ):
                column.append(value)
            self.offset += sum(byte & 0xC0 != 0x80 for byte in spell(token))  # the characters that begin in it
        return found


class ChatChoice:
    NAMES = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: Call, number: int, tokenizer: Tokenizer) -> None:
        self.request, self.stream, self.tokenizer = call.requests[number], call.stream, tokenizer
        self.parser, self.calls = ReplyParser(call.thinking, call.tools), 0

    def chunk(self, first: int, deltas: Sequence[Delta]) -> Json:
        ending: str | None = deltas[-1].finish_reason
        pieces = self.parser.push("".join(delta.text for delta in deltas)) + (self.parser.finish() if ending else [])
        message: Json = {} if first else {"role": "assistant"}
        for kind, text, name in pieces:
            if kind == "call":
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                call_json = {**call, "function": {"name": name, "arguments": text}}
                message.setdefault("tool_calls", []).append(call_json | ({"index": self.calls} if self.stream else {}))
                self.calls += 1
            else:
                key = "content" if kind == "content" else "reasoning_content"
                message[key] = message.get(key, "") + text
        if not first:
            message.setdefault("content", None if self.calls and not self.stream else "")
        logprobs = None
        if self.request.params.logprobs:
            scored = _scored(self.request, first, deltas)
            logprobs = {"content": [self._token(t, value, top_logprobs=best) for t, value, best in scored]}
        ending = "tool_calls" if ending == "stop" and self.calls else ending
        return {
            "index": 0,
            "delta" if self.stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": ending,
        }

    def _token(self, token: int, logprob: float, top_logprobs: dict[int, float] | None = None) -> Json:
        data = self.tokenizer.bytes_of(token)
        found: Json = {"token": _spelling(data), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}
        return (
            found if top_logprobs is None else found | {"top_logprobs": [self._token(*t) for t in top_logprobs.items()]}
        )


def usage(requests: Sequence[Request]) -> Json:
    prompt, total = sum(request.prompt_length for request in requests), sum(len(request.tokens) for request in requests)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": total - prompt,
        "total_tokens": total,
        "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens or 0 for request in requests)},
    }
