"""The routes for operators and routers, none of which generates text."""

import asyncio
import json
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dsa_runtime.serve import tokenization
from dsa_runtime.serve.admission import Admission
from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.fields import require_served_model
from dsa_runtime.serve.metrics import Metrics
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.version import installed_version

FLUSH_SECONDS = 10  # that /flush_cache waits for the current step


class Operations:
    """The handlers. Those that cost or change anything, or name the model, need the API key."""

    def __init__(self, engine: AsyncEngine, admission: Admission, metrics: Metrics) -> None:
        self.engine = engine
        self.admission = admission
        self.metrics = metrics
        self.started = int(time.time())

    def router(self) -> APIRouter:
        router = APIRouter()
        router.get("/health")(self.health)
        router.head("/health")(self.health)
        router.get("/metrics")(self.report_metrics)
        router.head("/metrics")(self.report_metrics)
        router.get("/version")(self.version)
        router.head("/version")(self.version)
        router.get("/v1/models")(self.models)
        router.get("/v1/models/{name:path}")(self.model)
        router.get("/flush_cache")(self.flush_cache)
        router.post("/flush_cache")(self.flush_cache)
        router.post("/tokenize")(self.tokenize)
        router.post("/detokenize")(self.detokenize)
        return router

    async def health(self) -> Response:
        self.admission.require_health()
        if self.engine.is_stalled:
            raise Refusal(503, "The engine's steps have stopped advancing.")
        return _json({"status": "ok"})

    async def report_metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def version(self) -> Response:
        return _json({"version": installed_version()})

    async def models(self, request: Request) -> Response:
        self.admission.authorize(request)
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request, name: str) -> Response:
        self.admission.authorize(request)
        require_served_model(name, self.engine.model_name)
        return _json(self._model_card())

    async def flush_cache(self, request: Request) -> Response:
        self.admission.authorize(request)
        self.admission.require_health()
        try:
            await asyncio.wait_for(self.engine.flush_cache(), FLUSH_SECONDS)
        except TimeoutError as error:
            raise Refusal(503, "The cache will be flushed only when the current step ends.") from error
        return Response("Cache flushed.\n", media_type="text/plain")

    async def tokenize(self, request: Request) -> Response:
        return _json(await self.admission.read(request, tokenization.tokenize))

    async def detokenize(self, request: Request) -> Response:
        return _json(await self.admission.read(request, tokenization.detokenize))

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self.engine.model_name,
            "object": "model",
            "created": self.started,
            "owned_by": "dsa-runtime",
            "max_model_len": self.engine.core.inputs.max_context,
        }


def _json(value: object) -> Response:
    return Response(json.dumps(value), media_type="application/json")
