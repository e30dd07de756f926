"""The application, and its routes that generate text. operations.py has the others."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import DsaError
from dsa_runtime.serve import calls
from dsa_runtime.serve.admission import Admission
from dsa_runtime.serve.answers import Json, TextChoice, usage
from dsa_runtime.serve.async_engine import AsyncEngine, Job
from dsa_runtime.serve.calls import Call, Refusal
from dsa_runtime.serve.chat import ChatChoice, chat
from dsa_runtime.serve.fields import IgnoredFieldLog
from dsa_runtime.serve.metrics import Metrics
from dsa_runtime.serve.operations import Operations

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
Form = type[TextChoice] | type[ChatChoice]


def _json(value: object, status: int = 200) -> Response:
    # Escaped, since a message may quote a caller's lone surrogate.
    return Response(json.dumps(value), status, HEADERS.get(status), "application/json")


def _error(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class Endpoint:
    """The handlers of the routes that generate text."""

    def __init__(self, engine: AsyncEngine, admission: Admission, metrics: Metrics) -> None:
        self.engine = engine
        self.admission = admission
        self.metrics = metrics
        self.inputs = engine.core.inputs
        self.ignored_fields = IgnoredFieldLog()
        self.name = engine.model_name
        self.watchers: set[asyncio.Task[None]] = set()  # the loop keeps only weak references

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
        admission = self.admission
        admission.authorize(request)
        admission.require_room(1)  # before the work of reading it
        call = await admission.read(request, parse)
        self.ignored_fields.add(call.ignored_fields)
        if len(call.requests) > admission.max_load:
            raise Refusal(400, f"This server takes at most {admission.max_load} prompts at once.", "prompt")
        admission.require_room(len(call.requests))
        return call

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

    admission = Admission(engine, key, is_crowded)
    metrics = Metrics(engine)
    endpoint = Endpoint(engine, admission, metrics)
    app = FastAPI(openapi_url=None)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(Operations(engine, admission, metrics).router())
    app.post("/v1/completions")(endpoint.completions)
    app.post("/v1/chat/completions")(endpoint.chat)
    return app
