"""What a call must pass before it costs anything: the API key, the engine's health, and the server's room."""

import secrets
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import DsaError, TooLong
from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.bodies import BodyReader
from dsa_runtime.serve.refusal import Refusal

Parsed = TypeVar("Parsed")


class Admission:
    """The checks that all routes share. Each raises a `Refusal`."""

    def __init__(self, engine: AsyncEngine, key: str | None, is_crowded: Callable[[], bool]) -> None:
        settings = engine.core.config.settings
        self.engine = engine
        self.max_queue = settings.serve.max_queue
        self.max_load = settings.parallel.running_groups * settings.scheduler.max_requests + self.max_queue
        self._key = key
        self._is_crowded = is_crowded  # whether the server is short of descriptors
        self._bodies = BodyReader(max_bytes=int(settings.serve.max_body_mb * 1e6))

    def authorize(self, request: Request) -> None:
        """The key may come as OpenAI's clients send it, or as Anthropic's do."""
        if not self._key:
            return
        given = [request.headers.get("x-api-key", "")]
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            given.append(token)
        if not any(secrets.compare_digest(key.encode("latin-1"), self._key.encode()) for key in given):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")

    def require_health(self) -> None:
        if self.engine.failure is not None:
            raise Refusal(503, "The engine has failed. The server's log has the cause.")

    def require_room(self, requests: int) -> None:
        self.require_health()
        if self.engine.load + requests > self.max_load:
            raise Refusal(429, f"{self.max_queue} requests may wait, and the queue is full. Try again later.")

    async def read(self, request: Request, parse: Callable[[bytes, InputProcessor, str], Parsed]) -> Parsed:
        """Check the key, and parse the body on a helper thread. `parse` also gets the inputs and the model's name."""
        self.authorize(request)
        if self._is_crowded():
            raise Refusal(429, "The server has as many connections as its limit on open files allows. Try again later.")
        engine = self.engine
        try:
            return await self._bodies.read(request, lambda body: parse(body, engine.core.inputs, engine.model_name))
        except DsaError as error:
            code = "context_length_exceeded" if isinstance(error, TooLong) else None
            raise Refusal(400, str(error), code=code) from error
