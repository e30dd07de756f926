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
    """The server gives an error's status."""


class Refused(Unanswered):
    """The server does not take a request as it is."""


class Stream(NamedTuple):
    arrivals: list[float]  # of the chunks with text
    tokens: int
    choice: Json  # its chunks, joined as in a whole answer


@dataclass(frozen=True)
class Server:
    url: str
    key: str | None = field(repr=False)

    @classmethod
    def at(cls, url: str, key_variable: str) -> Self:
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
        headers, limits = (
            {"Authorization": f"Bearer {self.key}"} if self.key else {},
            httpx.Limits(max_connections=None),
        )
        async with httpx.AsyncClient(base_url=self.url, headers=headers, timeout=TIMEOUT, limits=limits) as client:
            session = Session(self, client)
            answer = await session.call("GET", "models")
            with session.reading("models"):
                session.model, session.context = (
                    answer["data"][0]["id"],
                    int(answer["data"][0].get("max_model_len") or 0),
                )
            yield session


class Session:
    """An answer that cannot be read raises. One that can, but is wrong, goes into `faults`."""

    def __init__(self, server: Server, client: httpx.AsyncClient) -> None:
        self.server, self.client, self.model, self.context, self.faults = server, client, "", 0, list[str]()

    @contextmanager
    def reading(self, route: str) -> Iterator[None]:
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
        """The one choice, with the answer's usage."""
        answer = await self.call("POST", route, body)
        with self.reading(route):
            [choice] = answer["choices"]
            self._check_end(choice["finish_reason"], answer["usage"], body)
            return dict(choice, usage=answer["usage"])

    async def stream(self, body: Json) -> Stream:
        body = {"model": self.model, **body, "stream": True, "stream_options": {"include_usage": True}}
        arrivals, text, scores, ending, usage, done = [], "", dict[str, list[Any]](), None, None, False
        with self.reading("completions"):
            async with asyncio.timeout(DEADLINE), self.client.stream("POST", "completions", json=body) as answer:
                await self._require_success("completions", answer)
                async for line in answer.aiter_lines():
                    if line.startswith("data:") and not (done := line[5:].strip() == "[DONE]"):
                        chunk = json.loads(line[5:])
                        if chunk.get("error"):
                            raise DsaError(f"A stream from {self.server.url} fails: {self._quoted(chunk['error'])}")
                        usage = chunk.get("usage") or usage
                        for choice in chunk["choices"]:
                            arrivals += [time.perf_counter()] * bool(choice["text"])
                            text, ending = text + choice["text"], choice.get("finish_reason") or ending
                            for key, values in (choice.get("logprobs") or {}).items():
                                scores.setdefault(key, []).extend(values or ())
            self.faults += ["a stream does not end with [DONE]"] * (not done)
            self._check_end(ending, usage, body)
            tokens = max(usage["completion_tokens"] if usage else len(arrivals), 1)
            joined = {"text": text, "logprobs": scores, "finish_reason": ending}
            return Stream(arrivals or [time.perf_counter()], tokens, joined)

    def _check_end(self, ending: object, usage: Json | None, body: Json) -> None:
        if ending not in ("stop", "length", "tool_calls"):
            self.faults.append(f"an answer's finish_reason is {self._quoted(ending)}")
        most = body["max_tokens"]
        tokens = most if usage is None else usage["completion_tokens"]
        if tokens > most or (tokens < most and ending == "length"):
            self.faults.append(f"an answer ends by {self._quoted(ending)} after {tokens} of {most} tokens")
        elif ending == "stop" and body.get("ignore_eos"):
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
