"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from importlib import metadata

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import DsaError, TooLong
from dsa_runtime.serve import calls, tokenization
from dsa_runtime.serve.answers import Json, TextChoice, usage
from dsa_runtime.serve.async_engine import AsyncEngine, Job
from dsa_runtime.serve.calls import Call, Refusal
from dsa_runtime.serve.chat import ChatChoice, chat
from dsa_runtime.serve.fields import IgnoredFieldLog
from dsa_runtime.serve.metrics import Metrics

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
UPLOAD_SECONDS = 60  # for a whole body
FLUSH_SECONDS = 10  # that /flush_cache waits for the current step
Form = type[TextChoice] | type[ChatChoice]


def _json(value: object, status: int = 200) -> Response:
    # Escaped, since a message may quote a caller's lone surrogate.
    return Response(json.dumps(value), status, HEADERS.get(status), "application/json")


def _error(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class Endpoint:
    """The routes' handlers, over one engine."""

    def __init__(self, engine: AsyncEngine, key: str | None, is_crowded: Callable[[], bool]) -> None:
        settings = engine.core.config.settings
        self.engine = engine
        self.inputs = engine.core.inputs
        self.key = key
        self.is_crowded = is_crowded  # whether the server is short of descriptors
        self.limits = settings.serve
        self.metrics = Metrics(engine)
        self.ignored_fields = IgnoredFieldLog()
        self.name = engine.model_name
        self.started = int(time.time())
        self.max_load = settings.scheduler.max_requests + settings.serve.max_queue
        self.watchers: set[asyncio.Task[None]] = set()  # the loop keeps only weak references

    async def health(self) -> Response:
        self._require_health()
        if self.engine.is_stalled:
            raise Refusal(503, "The engine's steps have stopped advancing.")
        return _json({"status": "ok"})

    async def report(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request, name: str) -> Response:
        self._authorize(request)
        if name != self.name:
            message = f"The model {name[:100]} is not served here; {self.name} is."
            raise Refusal(404, message, "model", "model_not_found")
        return _json(self._model_card())

    async def version(self) -> Response:
        try:
            return _json({"version": metadata.version("dsa-runtime")})
        except metadata.PackageNotFoundError:
            return _json({"version": "(not installed)"})

    async def flush_cache(self, request: Request) -> Response:
        self._authorize(request)
        self._require_health()
        try:
            await asyncio.wait_for(self.engine.flush_cache(), FLUSH_SECONDS)
        except TimeoutError as error:
            raise Refusal(503, "The cache will be flushed only when the current step ends.") from error
        return Response("Cache flushed.\n", media_type="text/plain")

    async def tokenize(self, request: Request) -> Response:
        return await self._convert(request, tokenization.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._convert(request, tokenization.detokenize)

    async def _convert(self, request: Request, convert: Callable[[bytes, InputProcessor, str], Json]) -> Response:
        """Answer a call that needs only the tokenizer."""
        self._authorize(request)
        self._require_connection()
        try:
            return _json(await asyncio.to_thread(convert, await self._body(request), self.inputs, self.name))
        except DsaError as error:
            raise Refusal(400, str(error)) from error

    def _model_card(self) -> Json:
        card = {"id": self.name, "object": "model", "created": self.started, "owned_by": "dsa-runtime"}
        return card | {"max_model_len": self.inputs.max_context}

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, calls.completion, TextChoice)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, chat, ChatChoice)

    async def _answer(
        self, request: Request, parse: Callable[[bytes, InputProcessor, str], Call], form: Form
    ) -> Response:
        arrived = time.perf_counter()
        try:
            call = await self._accept(request, parse)
        except Refusal as refusal:
            self.metrics.calls.labels(refusal.status).inc()
            raise
        job = self.engine.add(call.requests, arrived)
        request.state.job = job  # for the log
        self.watchers.add(watcher := asyncio.create_task(self._watch(request, job)))
        watcher.add_done_callback(self.watchers.discard)

        prefix, whole, part = form.NAMES
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": self.name}
        chunks = self._chunks(call, job, form, arrived)
        if call.stream:
            events = _events(head | {"object": part}, chunks, call, job)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        choices = sorted([choice async for choice in chunks], key=lambda choice: choice["index"])
        return _json(head | {"object": whole, "choices": choices, "usage": usage(job.collectors, call)})

    async def _accept(self, request: Request, parse: Callable[[bytes, InputProcessor, str], Call]) -> Call:
        self._authorize(request)
        self._require_connection()
        self._require_room(1)  # before the work of reading it
        try:
            call = await asyncio.to_thread(parse, await self._body(request), self.inputs, self.name)
        except DsaError as error:
            raise Refusal(
                400, str(error), code="context_length_exceeded" if isinstance(error, TooLong) else None
            ) from error
        self.ignored_fields.add(call.ignored_fields)
        if len(call.requests) > self.max_load:
            raise Refusal(400, f"This server takes at most {self.max_load} prompts at once.", "prompt")
        self._require_room(len(call.requests))
        return call

    async def _body(self, request: Request) -> bytes:
        most = int(self.limits.max_body_mb * 1e6)
        body = bytearray()
        too_large = Refusal(413, f"The body is larger than {most:,} bytes, which serve.max_body_mb allows.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > most:
                        raise too_large
        except TimeoutError as error:
            raise Refusal(408, f"The body did not arrive within {UPLOAD_SECONDS} seconds.") from error
        except ClientDisconnect as error:
            raise Refusal(400, "The body was cut short.") from error
        else:
            return bytes(body)
        finally:
            body.clear()  # an error's traceback would keep it until the next full garbage collection

    async def _watch(self, request: Request, job: Job) -> None:
        """Abort a job when its caller leaves. The server also reports a disconnect once the answer is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.engine.abort(job)

    async def _chunks(self, call: Call, job: Job, form: Form, arrived: float) -> AsyncIterator[Json]:
        """The answer's choices, piece by piece. Without `stream` there is one piece for each request."""
        tokenizer = self.inputs.tokenizer
        assert tokenizer is not None
        choices = [form(call, number, collector, tokenizer) for number, collector in enumerate(job.collectors)]
        outcome = "aborted"
        try:
            async for number, first, deltas in job.deltas():
                if not first and deltas[0].token_ids:
                    self.metrics.first_token.observe(time.perf_counter() - arrived)
                if deltas[-1].finish_reason == "abort":  # a caller who has left hears nothing of this
                    raise Refusal(503, "The server shut down before the answer was complete.")
                if call.stream:
                    yield choices[number].chunk(first, deltas)
                elif deltas[-1].finish_reason:
                    yield choices[number].chunk(0, job.collectors[number].deltas)
            outcome = "200"
            self.metrics.duration.observe(time.perf_counter() - arrived)
        except (DsaError, RuntimeError) as error:
            outcome = "500"
            raise Refusal(500, str(error)) from error
        finally:
            self.metrics.calls.labels(outcome).inc()
            self.engine.abort(job)

    def _authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self.key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), self.key.encode())
        ):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _require_health(self) -> None:
        if self.engine.failure is not None:
            raise Refusal(503, "The engine has failed. The server's log has the cause.")

    def _require_connection(self) -> None:
        if self.is_crowded():
            raise Refusal(429, "The server has as many connections as its limit on open files allows. Try again later.")

    def _require_room(self, count: int) -> None:
        self._require_health()
        if self.engine.load + count > self.max_load:
            raise Refusal(429, f"{self.limits.max_queue} requests may wait, and the queue is full. Try again later.")


async def _events(head: Json, chunks: AsyncIterator[Json], call: Call, job: Job) -> AsyncIterator[str]:
    def event(value: Json) -> str:
        return f"data: {json.dumps(value)}\n\n"

    try:
        async for choice in chunks:
            yield event(head | {"choices": [choice]})
        if call.stream_usage:
            yield event(head | {"choices": [], "usage": usage(job.collectors, call)})
    except Refusal as refusal:  # the status has already gone out
        yield event(_error(refusal))
    yield "data: [DONE]\n\n"


def make_app(engine: AsyncEngine, key: str | None, is_crowded: Callable[[], bool]) -> FastAPI:
    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}.")
        refusal = error if isinstance(error, Refusal) else Refusal(500, "The server failed. Its log has the cause.")
        return _json(_error(refusal), refusal.status)

    endpoint = Endpoint(engine, key, is_crowded)
    app = FastAPI(openapi_url=None)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.get("/health")(endpoint.health)
    app.get("/metrics")(endpoint.report)
    app.get("/v1/models")(endpoint.models)
    app.get("/v1/models/{name:path}")(endpoint.model)
    app.get("/version")(endpoint.version)
    app.api_route("/flush_cache", methods=["GET", "POST"])(endpoint.flush_cache)
    app.post("/tokenize")(endpoint.tokenize)
    app.post("/detokenize")(endpoint.detokenize)
    app.post("/v1/completions")(endpoint.completions)
    app.post("/v1/chat/completions")(endpoint.chat)
    return app
