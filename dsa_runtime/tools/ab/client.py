"""Calls an OpenAI-compatible server, and notes where its answers break the protocol."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import httpx

from dsa_runtime.errors import DsaError

Json = dict[str, Any]
TIMEOUT = httpx.Timeout(600, connect=10)
DEADLINE = 1800  # seconds for a whole answer, since a server may send for ever


class Unanswered(DsaError):
    """The server gives an error, as a status or in a stream."""


class Refused(Unanswered):
    """The server does not take a request as it is."""


class Stream(NamedTuple):
    """A streamed answer that has ended."""

    arrivals: list[float]  # the times at which chunks with text came
    tokens: int
    choice: Json  # its chunks, joined as in a whole answer


@dataclass
class _Chunks:
    """What a completion's stream has sent so far."""

    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    logprobs: dict[str, list[Any]] = field(default_factory=dict)
    finish_reason: object = None
    usage: Json | None = None

    def add(self, chunk: Json) -> None:
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            if choice["text"]:
                self.arrivals.append(time.perf_counter())
            self.text += choice["text"]
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            for key, values in (choice.get("logprobs") or {}).items():
                self.logprobs.setdefault(key, []).extend(values or ())

    def joined(self) -> Stream:
        tokens = self.usage["completion_tokens"] if self.usage else len(self.arrivals)
        choice = {"text": self.text, "logprobs": self.logprobs, "finish_reason": self.finish_reason}
        return Stream(self.arrivals or [time.perf_counter()], max(tokens, 1), choice)


@dataclass
class _ChatChunks:
    """What a chat completion's stream has sent so far."""

    content: str = ""
    functions: dict[int, Json] = field(default_factory=dict)  # of the tool calls, by index
    finish_reason: object = None
    usage: Json | None = None

    def add(self, chunk: Json) -> None:
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self.content += choice["delta"].get("content") or ""
            for call in choice["delta"].get("tool_calls") or ():
                function = self.functions.setdefault(call["index"], {"name": "", "arguments": ""})
                part = call.get("function") or {}
                function["name"] += part.get("name") or ""
                function["arguments"] += part.get("arguments") or ""

    def message(self) -> Json:
        calls = [{"function": function} for function in self.functions.values()]
        return {"content": self.content, "tool_calls": calls}


@dataclass(frozen=True)
class Server:
    """A server's base URL, and its API key."""

    url: str
    key: str | None = field(repr=False)

    @classmethod
    def at(cls, url: str, key_variable: str) -> Self:
        """Check `url`, and take the key from the environment variable `key_variable`."""
        try:
            parts = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise DsaError(f"That is not a URL: {error}") from error
        if parts.userinfo or parts.query:  # it would stand in every report
            raise DsaError(f"The URL must have no password and no query. Put a key in {key_variable}.")
        if parts.scheme not in ("http", "https") or not parts.host or not 0 <= (parts.port or 0) < 2**16:
            raise DsaError(f"{url} is not a base URL. Give one such as http://localhost:8000/v1.")
        key = os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise DsaError(f"{key_variable} holds a character that a header cannot carry.")
        return cls(url.rstrip("/"), key or None)

    @asynccontextmanager
    async def session(self) -> AsyncIterator["Session"]:
        """Connect, and ask for the server's first model."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=self.url, headers=headers, timeout=TIMEOUT, limits=limits) as client:
            session = Session(self, client)
            answer = await session.call("GET", "models")
            with session.reading("models"):
                model = answer["data"][0]
                session.model = model["id"]
                session.max_context = int(model.get("max_model_len") or 0)
            yield session


class Session:
    """Calls to one server. An unreadable answer raises, and one that breaks the protocol is noted in `faults`."""

    def __init__(self, server: Server, client: httpx.AsyncClient) -> None:
        self.server = server
        self.client = client
        self.model = ""
        self.max_context = 0  # if the server does not tell
        self.faults: list[str] = []

    @contextmanager
    def reading(self, route: str) -> Iterator[None]:
        """Turn what goes wrong while an answer is received or taken apart into a DsaError."""
        try:
            yield
        except (httpx.HTTPError, TimeoutError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = self._quoted(f"{type(error).__name__}: {error}")
            raise DsaError(f"{self.server.url}/{route} gave no valid answer: {cause}") from error

    async def call(self, method: str, route: str, body: Json | None = None) -> Json:
        with self.reading(route):
            async with asyncio.timeout(DEADLINE):
                answer = await self.client.request(method, route, json=body and {"model": self.model, **body})
            await self._require_success(route, answer)
            return dict(answer.json())

    async def complete(self, route: str, body: Json) -> Json:
        """Ask for a whole answer. Returns its one choice, with the answer's `usage` added."""
        answer = await self.call("POST", route, body)
        with self.reading(route):
            [choice] = answer["choices"]
            self._check_end(choice["finish_reason"], answer["usage"], body)
            return dict(choice, usage=answer["usage"])

    async def stream(self, body: Json) -> Stream:
        """Ask for a streamed completion, and read it to its end."""
        chunks = _Chunks()
        await self._read_stream("completions", body, chunks)
        with self.reading("completions"):
            return chunks.joined()

    async def stream_chat(self, body: Json) -> Json:
        """Ask for a streamed chat completion. Returns its one choice, with the deltas joined into a `message`."""
        chunks = _ChatChunks()
        await self._read_stream("chat/completions", body, chunks)
        return {"message": chunks.message(), "finish_reason": chunks.finish_reason}

    async def _read_stream(self, route: str, body: Json, chunks: _Chunks | _ChatChunks) -> None:
        body = {"model": self.model, **body, "stream": True, "stream_options": {"include_usage": True}}
        done = False
        with self.reading(route):
            async with asyncio.timeout(DEADLINE), self.client.stream("POST", route, json=body) as answer:
                await self._require_success(route, answer)
                async for line in answer.aiter_lines():
                    if not line.startswith("data:"):
                        continue
                    data = line.removeprefix("data:")
                    done = data.strip() == "[DONE]"
                    if done:
                        continue
                    chunk = json.loads(data)
                    if chunk.get("error"):
                        raise Unanswered(f"A stream from {self.server.url} fails: {self._quoted(chunk['error'])}")
                    chunks.add(chunk)
            if not done:
                self.faults.append("a stream does not end with [DONE]")
            self._check_end(chunks.finish_reason, chunks.usage, body)

    def _check_end(self, finish_reason: object, usage: Json | None, body: Json) -> None:
        """Note a fault if the finish reason is unknown, or does not fit the request and the count of tokens."""
        if finish_reason not in ("stop", "length", "tool_calls"):
            self.faults.append(f"an answer's finish_reason is {self._quoted(finish_reason)}")
        max_tokens = body["max_tokens"]
        tokens = max_tokens if usage is None else usage["completion_tokens"]
        if tokens > max_tokens or (tokens < max_tokens and finish_reason == "length"):
            self.faults.append(f"an answer ends by {self._quoted(finish_reason)} after {tokens} of {max_tokens} tokens")
        elif finish_reason == "stop" and body.get("ignore_eos"):
            self.faults.append("an answer stops in spite of ignore_eos")

    def _quoted(self, sent: object) -> str:
        """The server's words, short and without the key."""
        words = str(sent).replace(self.server.key, "[key]") if self.server.key else str(sent)
        return " ".join(words.split())[:300]

    async def _require_success(self, route: str, answer: httpx.Response) -> None:
        if answer.status_code != 200:
            words = self._quoted((await answer.aread()).decode(errors="replace"))
            kind = Refused if answer.status_code in (400, 422) else Unanswered
            raise kind(f"{self.server.url}/{route} answers {answer.status_code}: {words}")
