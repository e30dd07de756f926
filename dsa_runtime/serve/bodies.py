"""Receives requests' bodies and has them parsed, at a pace that leaves time for the open streams."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from dsa_runtime.serve.refusal import Refusal

UPLOAD_SECONDS = 60  # for a whole body
LARGE_BYTES = 1_000_000  # a body of more is large
LARGE_BRACKETS = 20_000  # and so is one with more opening brackets, since each message takes time to check
MAX_HELD_BYTES = 1_000_000_000  # of all bodies that are arriving, or waiting to be parsed
MAX_PAUSE_SECONDS = 0.5  # after a large body
PARSER_THREADS = 4

Parsed = TypeVar("Parsed")


class BodyReader:
    """Reads bodies on the event loop, and parses them on helper threads.

    A JSON parser holds the GIL from its start to its end, and so stops the engine's thread and the event loop. Large
    bodies are therefore parsed one at a time, with a pause after each. Small ones do not wait for them.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes  # of one body
        self.held_bytes = 0
        self._threads = ThreadPoolExecutor(PARSER_THREADS, thread_name_prefix="parser")
        self._large_turn = asyncio.Lock()

    async def read(self, request: Request, parse: Callable[[bytes], Parsed]) -> Parsed:
        """What `parse` makes of the request's body."""
        parts: list[bytes] = []
        try:
            await self._receive(request, parts)
            if _is_large(parts):
                return await self._parse_in_turn(parts, parse)
            return await self._parse(parts, parse)
        finally:
            self.held_bytes -= sum(map(len, parts))
            parts.clear()  # an error's traceback would keep them until the next full garbage collection

    async def _receive(self, request: Request, parts: list[bytes]) -> None:
        self._require_allowed_size(int(request.headers.get("content-length", 0)))
        size = 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for part in request.stream():
                    parts.append(part)
                    size += len(part)
                    self.held_bytes += len(part)
                    self._require_allowed_size(size)
                    self._require_memory(size)
        except TimeoutError as error:
            raise Refusal(408, f"The body did not arrive within {UPLOAD_SECONDS} seconds.") from error
        except ClientDisconnect as error:
            raise Refusal(400, "The body was cut short.") from error

    async def _parse(self, parts: list[bytes], parse: Callable[[bytes], Parsed]) -> Parsed:
        return await asyncio.get_running_loop().run_in_executor(self._threads, lambda: parse(b"".join(parts)))

    async def _parse_in_turn(self, parts: list[bytes], parse: Callable[[bytes], Parsed]) -> Parsed:
        """The next large body gets its turn after a pause that is as long as this one took."""
        await self._large_turn.acquire()
        began = time.perf_counter()
        try:
            return await self._parse(parts, parse)
        finally:
            pause = min(time.perf_counter() - began, MAX_PAUSE_SECONDS)
            asyncio.get_running_loop().call_later(pause, self._large_turn.release)

    def _require_allowed_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise Refusal(413, f"The body is larger than {self.max_bytes:,} bytes, which serve.max_body_mb allows.")

    def _require_memory(self, size: int) -> None:
        """Only large bodies are turned away, so that slow uploads cannot shut out everyone else."""
        if size > LARGE_BYTES and self.held_bytes > max(MAX_HELD_BYTES, self.max_bytes):
            raise Refusal(429, "Too many large bodies are arriving at once. Try again later.")


def _is_large(parts: list[bytes]) -> bool:
    if sum(map(len, parts)) > LARGE_BYTES:
        return True
    return sum(part.count(b"[") + part.count(b"{") for part in parts) > LARGE_BRACKETS
