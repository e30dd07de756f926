"""The application, and its routes that generate text. operations.py has the others."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.errors import DsaError
from dsa_runtime.serve import calls
from dsa_runtime.serve.admission import Admission
from dsa_runtime.serve.answers import TextAnswer
from dsa_runtime.serve.async_engine import AsyncEngine, Job
from dsa_runtime.serve.calls import Call
from dsa_runtime.serve.chat import ChatAnswer, chat
from dsa_runtime.serve.disaggregation.role import Role
from dsa_runtime.serve.fields import IgnoredFieldLog
from dsa_runtime.serve.messages.answer import MessagesAnswer, anthropic_error
from dsa_runtime.serve.messages.request import count_tokens, messages_call
from dsa_runtime.serve.metrics import Metrics
from dsa_runtime.serve.operations import Operations
from dsa_runtime.serve.protocol import Answer
from dsa_runtime.serve.refusal import Refusal, openai_error
from dsa_runtime.serve.responses.answer import ResponsesAnswer
from dsa_runtime.serve.responses.request import responses_call
from dsa_runtime.serve.writer import AnswerWriter

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
AnyCall = TypeVar("AnyCall", bound=Call)


def _json(value: object, status: int = 200) -> Response:
    # Escaped, since a message may quote a caller's lone surrogate.
    return Response(json.dumps(value), status, HEADERS.get(status), "application/json")


class Endpoint:
    """The handlers of the routes that generate text."""

    def __init__(self, engine: AsyncEngine, admission: Admission, metrics: Metrics, role: Role) -> None:
        self.engine = engine
        self.role = role
        self.admission = admission
        self.metrics = metrics
        self.ignored_fields = IgnoredFieldLog()
        self.writer = AnswerWriter()
        self.name = engine.model_name
        self.watchers: set[asyncio.Task[None]] = set()  # the loop keeps only weak references

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, calls.completion, TextAnswer)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, chat, ChatAnswer)

    async def responses(self, request: Request) -> Response:
        return await self._answer(request, responses_call, ResponsesAnswer)

    async def messages(self, request: Request) -> Response:
        return await self._answer(request, messages_call, MessagesAnswer)

    async def count_message_tokens(self, request: Request) -> Response:
        return _json(await self.admission.read(request, count_tokens))

    async def _answer(
        self,
        request: Request,
        parse: Callable[[bytes, InputProcessor, str], AnyCall],
        make_answer: Callable[[AnyCall, Sequence[OutputCollector], str], Answer],
    ) -> Response:
        arrived = time.perf_counter()
        try:
            call = await self._accept(request, parse)
        except Refusal as refusal:
            self.metrics.calls.labels(refusal.status).inc()
            raise
        job = await self.role.start(call, arrived)
        request.state.job = job  # for the log
        self.watchers.add(watcher := asyncio.create_task(self._watch(request, job)))
        watcher.add_done_callback(self.watchers.discard)

        answer = make_answer(call, job.collectors, self.name)
        chunks = self._chunks(call, job, answer, arrived)
        if call.stream:
            events = _events(chunks, answer)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for _ in chunks:
            pass
        more_fields = await self.role.reply_fields(call)
        return Response(await self.writer.whole(answer, job, more_fields), media_type="application/json")

    async def _accept(self, request: Request, parse: Callable[[bytes, InputProcessor, str], AnyCall]) -> AnyCall:
        admission = self.admission
        admission.authorize(request)
        admission.require_room(1)  # before the work of reading it
        call = await admission.read(request, parse)
        self.role.check(call)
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

    async def _chunks(self, call: Call, job: Job, answer: Answer, arrived: float) -> AsyncIterator[str]:
        """Give the job's output to the answer, piece by piece. Without `stream` there is one piece for each request."""
        outcome = "aborted"
        try:
            async for number, first, deltas in job.deltas():
                if not first and deltas[0].token_ids:
                    self.metrics.first_token.observe(time.perf_counter() - arrived)
                if deltas[-1].finish_reason == "abort":  # a caller who has left hears nothing of this
                    raise Refusal(503, "The server shut down before the answer was complete.")
                if call.stream:
                    yield await self.writer.add(answer, job, number, first, deltas)
                elif deltas[-1].finish_reason:
                    yield await self.writer.add(answer, job, number, 0, job.collectors[number].deltas)
            outcome = "200"
            self.metrics.duration.observe(time.perf_counter() - arrived)
        except (DsaError, RuntimeError) as error:
            outcome = "500"
            raise Refusal(500, str(error)) from error
        finally:
            self.metrics.calls.labels(outcome).inc()
            self.engine.abort(job)


async def _events(chunks: AsyncIterator[str], answer: Answer) -> AsyncIterator[str]:
    try:
        async for text in chunks:
            if text:
                yield text
        yield answer.end()
    except Refusal as refusal:  # the status has already gone out
        yield answer.fail(refusal)


def make_app(engine: AsyncEngine, key: str | None, is_crowded: Callable[[], bool], role: Role | None = None) -> FastAPI:
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}.")
        refusal = error if isinstance(error, Refusal) else Refusal(500, "The server failed. Its log has the cause.")
        if request.scope["path"].startswith("/v1/messages"):
            return _json(anthropic_error(refusal), refusal.status)
        return _json(openai_error(refusal), refusal.status)

    admission = Admission(engine, key, is_crowded)
    metrics = Metrics(engine)
    role = role or Role(engine)
    endpoint = Endpoint(engine, admission, metrics, role)
    app = FastAPI(openapi_url=None)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(Operations(engine, admission, metrics).router())
    app.post("/v1/completions")(endpoint.completions)
    app.post("/v1/chat/completions")(endpoint.chat)
    app.post("/v1/responses")(endpoint.responses)
    app.post("/v1/messages")(endpoint.messages)
    app.post("/v1/messages/count_tokens")(endpoint.count_message_tokens)
    role.attach(app, admission, metrics.registry)
    return app
