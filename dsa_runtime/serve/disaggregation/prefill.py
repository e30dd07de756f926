"""The role `prefill`: it computes a prompt, and keeps its pages on the host until a decode server has read them."""

import asyncio
import secrets
from dataclasses import dataclass
from functools import partial

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Gauge

from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.scheduler.prefix_exchange import HeldPrefix
from dsa_runtime.serve.admission import Admission
from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.calls import Call
from dsa_runtime.serve.disaggregation import wire
from dsa_runtime.serve.disaggregation.role import TransferringRole, one_request_per_prompt
from dsa_runtime.serve.metrics import PREFIX
from dsa_runtime.serve.protocol import Json
from dsa_runtime.serve.refusal import Refusal

HANDLE_BYTES = 32  # of randomness
POLL_SECONDS = 0.001  # between two looks at whether a prompt's pages have reached the host
OUTCOMES = "released", "expired", "not_offered"


@dataclass
class _Kept:
    """What a handle stands for."""

    prefix: HeldPrefix
    prompt_digest: str
    expiry: asyncio.TimerHandle
    is_claimed: bool = False


class PrefillRole(TransferringRole):
    """A handle is claimed once, and then released. It expires if either takes longer than `serve.handoff_s`."""

    def __init__(self, engine: AsyncEngine) -> None:
        super().__init__(engine)
        self._kept: dict[str, _Kept] = {}  # by handle
        for outcome in OUTCOMES:
            self.handoffs.labels(outcome)

    def attach(self, app: FastAPI, admission: Admission, registry: CollectorRegistry) -> None:
        super().attach(app, admission, registry)
        self._admission = admission
        app.get(wire.IDENTITY_ROUTE)(self.identity)
        app.post(wire.CLAIM_ROUTE)(self.claim)
        app.post(wire.RELEASE_ROUTE)(self.release)
        handles = Gauge("open_handles", "Prompts that are kept for decode servers", namespace=PREFIX, registry=registry)
        handles.set_function(lambda: len(self._kept))

    def check(self, call: Call) -> None:
        params = wire.read_params(call.kv_transfer_params)
        if params.do_remote_prefill:
            raise self.wrong_role("do_remote_prefill")
        if params.do_remote_decode and call.stream:
            raise Refusal(400, f"Only a whole answer has {wire.FIELD}. Set stream to false.", "stream")

    async def reply_fields(self, call: Call) -> Json:
        if not wire.read_params(call.kv_transfer_params).do_remote_decode:
            return {}
        handles = await asyncio.gather(*map(self._keep, one_request_per_prompt(call)))
        params = wire.TransferParams(
            do_remote_prefill=True, version=wire.VERSION, remote_engine_id=self.engine_id, handles=handles
        )
        return {wire.FIELD: msgspec.to_builtins(params)}

    async def identity(self, request: Request) -> Response:
        self._admission.authorize(request)
        return _json(wire.Identity(self.engine_id))

    async def claim(self, request: Request) -> Response:
        handle = await self._admission.read(request, wire.read_handle)
        self._admission.require_health()
        kept = self._kept.get(handle)
        if kept is None or kept.is_claimed:
            raise _unknown_handle()
        kept.is_claimed = True
        kept.expiry.cancel()
        kept.expiry = self._expire_later(handle)
        addresses = {
            component: {
                number: self.memory.address(component, kept.prefix.group, unit) for number, unit in units.items()
            }
            for component, units in kept.prefix.units.items()
        }
        length = len(kept.prefix.keys)
        return _json(wire.Offer(self.fingerprint, kept.prompt_digest, length, addresses, self.transport.metadata))

    async def release(self, request: Request) -> Response:
        """Its success tells the decode server that the pages were held, and so unchanged, for all of its reading."""
        handle = await self._admission.read(request, wire.read_handle)
        if handle not in self._kept:
            raise _unknown_handle()
        self._let_go(handle, "released")
        return _json({})

    async def _keep(self, request: EngineCoreRequest) -> str | None:
        """A handle for a prompt that has just been computed, or None if nothing of it can be offered."""
        prefix = await self.engine.between_steps(partial(self._export, request))
        if prefix is None:
            self.handoffs.labels("not_offered").inc()
            return None
        while not await self.engine.between_steps(partial(self.exchanges[prefix.group].is_written, prefix)):
            await asyncio.sleep(POLL_SECONDS)
        handle = secrets.token_urlsafe(HANDLE_BYTES)
        self._kept[handle] = _Kept(prefix, wire.prompt_digest(request), self._expire_later(handle))
        return handle

    def _export(self, request: EngineCoreRequest) -> HeldPrefix | None:
        """On the engine's thread. The group that has the most of a prompt is one that has computed it."""
        exchange = max(self.exchanges, key=lambda each: each.cached_tokens(request.namespace, request.prompt))
        return exchange.export(request.namespace, request.prompt)

    def _expire_later(self, handle: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.settings.handoff_s, self._let_go, handle, "expired")

    def _let_go(self, handle: str, outcome: str) -> None:
        kept = self._kept.pop(handle)
        kept.expiry.cancel()
        self.release_prefix(kept.prefix)
        self.handoffs.labels(outcome).inc()


def _json(message: object) -> Response:
    return Response(msgspec.json.encode(message), media_type="application/json")


def _unknown_handle() -> Refusal:
    return Refusal(404, "The handle is unknown, has been used, or has expired.", "handle")
